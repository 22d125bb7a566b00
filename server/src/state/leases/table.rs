//! Who holds which address. A lease is keyed on the MAC alone, since one boot brings several
//! client identifiers, and it stays with that MAC until the pool has nothing else left.

use std::collections::{BTreeSet, HashMap};
use std::net::Ipv4Addr;

use rigboot_formats::Mac;

use crate::config::AddressRange;
use crate::model::lease::Lease;

#[derive(Clone, Copy)]
struct AddressUse {
    /// An address has no holder if it was given up, or if an unknown machine uses it.
    holder: Option<Mac>,
    /// An address that was only offered is not acknowledged.
    acknowledged: bool,
    expires: u64,
}

/// The table holds at most one entry for each address of the pools, however many MACs ask.
#[derive(Default)]
pub struct LeaseTable {
    by_mac: HashMap<Mac, Ipv4Addr>,
    by_address: HashMap<Ipv4Addr, AddressUse>,
    /// Abandoned offers are reused first, and then leases, starting with the longest expired.
    by_age: BTreeSet<(bool, u64, Ipv4Addr)>,
    /// The search for a never-used address goes on from its pool's cursor.
    cursors: HashMap<AddressRange, Ipv4Addr>,
    /// This holds the last address that each client declined.
    declined: HashMap<Mac, Ipv4Addr>,
}

impl LeaseTable {
    pub fn address_of(&self, mac: Mac) -> Option<Ipv4Addr> {
        self.by_mac.get(&mac).copied()
    }

    pub fn is_free_for(&self, address: Ipv4Addr, mac: Mac, now: u64) -> bool {
        self.by_address
            .get(&address)
            .is_none_or(|slot| slot.holder == Some(mac) || slot.expires <= now)
    }

    pub fn find_free(
        &mut self,
        range: AddressRange,
        reserved: impl Fn(Ipv4Addr) -> bool,
        now: u64,
    ) -> Option<Ipv4Addr> {
        let cursor = self.cursors.entry(range).or_insert(range.first);
        let unused = (*cursor..=range.last)
            .find(|address| !self.by_address.contains_key(address) && !reserved(*address));
        *cursor = unused.unwrap_or(range.last);
        let expired = |acknowledged| {
            self.by_age.range(
                (acknowledged, 0, Ipv4Addr::UNSPECIFIED)..=(acknowledged, now, Ipv4Addr::BROADCAST),
            )
        };
        unused.or_else(|| {
            let mut oldest = expired(false).chain(expired(true)).map(|&(_, _, address)| address);
            oldest.find(|&address| range.contains(address) && !reserved(address))
        })
    }

    /// Call this when the reserved addresses may have changed.
    pub fn restart_search(&mut self) {
        self.cursors.clear();
    }

    /// Never shortens what the client was promised before.
    pub fn offer(&mut self, lease: Lease) {
        let own = self.by_address.get(&lease.address).filter(|slot| slot.holder == Some(lease.mac));
        let (acknowledged, expires) =
            own.map_or((false, 0), |slot| (slot.acknowledged, slot.expires));
        self.assign(
            lease.address,
            AddressUse {
                holder: Some(lease.mac),
                acknowledged,
                expires: expires.max(lease.expires),
            },
        );
    }

    pub fn acknowledge(&mut self, lease: Lease) {
        self.assign(
            lease.address,
            AddressUse { holder: Some(lease.mac), acknowledged: true, expires: lease.expires },
        );
    }

    /// A client quarantines one address at a time, since behind proxy ARP it would decline them all.
    pub fn quarantine(&mut self, mac: Mac, address: Ipv4Addr, now: u64, until: u64) {
        let quarantined = |expires| AddressUse { holder: None, acknowledged: true, expires };
        if self.declined.len() > self.by_address.len() {
            self.declined.clear();
        }
        if let Some(earlier) = self.declined.insert(mac, address)
            && self.by_address.get(&earlier).is_some_and(|slot| slot.holder.is_none())
        {
            self.assign(earlier, quarantined(now));
        }
        self.assign(address, quarantined(until));
    }

    fn assign(&mut self, address: Ipv4Addr, slot: AddressUse) {
        if let Some(left) =
            slot.holder.and_then(|mac| self.address_of(mac)).filter(|&left| left != address)
        {
            self.assign(left, AddressUse { holder: None, acknowledged: false, expires: 0 });
        }
        if let Some(old) = self.by_address.insert(address, slot) {
            self.by_age.remove(&(old.acknowledged, old.expires, address));
            old.holder.and_then(|mac| self.by_mac.remove(&mac));
        }
        self.by_age.insert((slot.acknowledged, slot.expires, address));
        self.by_mac.extend(slot.holder.map(|mac| (mac, address)));
    }
}
