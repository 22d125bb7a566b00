//! Who holds which address. A lease is keyed on the MAC alone, since one boot brings several
//! client identifiers, and it stays with that MAC until the pool has nothing else left.

use std::collections::{BTreeSet, HashMap};
use std::net::Ipv4Addr;

use rigboot_formats::Mac;

use crate::config::AddressRange;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lease {
    pub mac: Mac,
    pub address: Ipv4Addr,
    /// In Unix seconds.
    pub expires: u64,
}

#[derive(Clone, Copy)]
struct Slot {
    /// `None` for an address that was given up, or that a stranger uses.
    holder: Option<Mac>,
    /// False for a mere offer.
    acknowledged: bool,
    expires: u64,
}

/// It holds at most one entry for each address of the pools, however many MACs ask.
#[derive(Default)]
pub struct Leases {
    by_mac: HashMap<Mac, Ipv4Addr>,
    by_address: HashMap<Ipv4Addr, Slot>,
    /// The order of reuse: abandoned offers, then leases, the longest expired first.
    by_age: BTreeSet<(bool, u64, Ipv4Addr)>,
    /// For each pool, where the search for a never-used address goes on.
    cursors: HashMap<AddressRange, Ipv4Addr>,
    /// The last address that each client declined.
    declined: HashMap<Mac, Ipv4Addr>,
}

impl Leases {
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

    /// To be called when reservations may have changed.
    pub fn search_anew(&mut self) {
        self.cursors.clear();
    }

    /// Never shortens what the client was promised before.
    pub fn offer(&mut self, lease: Lease) {
        let own = self.by_address.get(&lease.address).filter(|slot| slot.holder == Some(lease.mac));
        let (acknowledged, expires) =
            own.map_or((false, 0), |slot| (slot.acknowledged, slot.expires));
        self.assign(
            lease.address,
            Slot { holder: Some(lease.mac), acknowledged, expires: expires.max(lease.expires) },
        );
    }

    pub fn acknowledge(&mut self, lease: Lease) {
        self.assign(
            lease.address,
            Slot { holder: Some(lease.mac), acknowledged: true, expires: lease.expires },
        );
    }

    /// One client rests one address at a time: behind proxy ARP it would decline the whole pool.
    pub fn quarantine(&mut self, mac: Mac, address: Ipv4Addr, now: u64, until: u64) {
        let resting = |expires| Slot { holder: None, acknowledged: true, expires };
        if self.declined.len() > self.by_address.len() {
            self.declined.clear();
        }
        if let Some(earlier) = self.declined.insert(mac, address)
            && self.by_address.get(&earlier).is_some_and(|slot| slot.holder.is_none())
        {
            self.assign(earlier, resting(now));
        }
        self.assign(address, resting(until));
    }

    fn assign(&mut self, address: Ipv4Addr, slot: Slot) {
        if let Some(left) =
            slot.holder.and_then(|mac| self.address_of(mac)).filter(|&left| left != address)
        {
            self.assign(left, Slot { holder: None, acknowledged: false, expires: 0 });
        }
        if let Some(old) = self.by_address.insert(address, slot) {
            self.by_age.remove(&(old.acknowledged, old.expires, address));
            old.holder.and_then(|mac| self.by_mac.remove(&mac));
        }
        self.by_age.insert((slot.acknowledged, slot.expires, address));
        self.by_mac.extend(slot.holder.map(|mac| (mac, address)));
    }
}
