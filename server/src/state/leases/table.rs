//! Who holds which address. A lease is keyed on the MAC alone, since one boot brings several
//! client identifiers, and it stays with that MAC until the pool has nothing else left.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::Ipv4Addr;
use std::ops::RangeInclusive;

use rigboot_formats::Mac;

use crate::config::AddressRange;
use crate::model::lease::Lease;

/// What a probe has found holds for this long. That spans the rounds of DHCP in one boot.
const PROBE_SECONDS: u64 = 120;

/// The last probe of an address for a machine that is using it.
#[derive(Clone, Copy)]
enum Probe {
    Running,
    FreeFor { mac: Mac, at: u64 },
    InUse { at: u64 },
}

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
    probes: HashMap<Ipv4Addr, Probe>,
    /// A probe is running for each of these clients.
    awaiting_probe: HashSet<Mac>,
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

    pub fn is_unused(&self, address: Ipv4Addr) -> bool {
        !self.by_address.contains_key(&address)
    }

    pub fn is_live(&self, address: Ipv4Addr, now: u64) -> bool {
        self.by_address.get(&address).is_some_and(|slot| slot.expires > now)
    }

    pub fn has_leased(&self, mac: Mac, address: Ipv4Addr) -> bool {
        self.by_address
            .get(&address)
            .is_some_and(|slot| slot.holder == Some(mac) && slot.acknowledged)
    }

    /// Says whether a probe of the address is running, or has just found a machine.
    pub fn is_blocked(&self, address: Ipv4Addr, now: u64) -> bool {
        match self.probes.get(&address) {
            Some(Probe::Running) => true,
            Some(Probe::InUse { at }) => now.abs_diff(*at) < PROBE_SECONDS,
            _ => false,
        }
    }

    /// Says whether a probe has just found the address free for this client. That then holds for
    /// as long as the client keeps asking, since from now on it may answer probes itself.
    pub fn renew_clearance(&mut self, address: Ipv4Addr, client: Mac, now: u64) -> bool {
        match self.probes.get_mut(&address) {
            Some(Probe::FreeFor { mac, at })
                if *mac == client && now.abs_diff(*at) < PROBE_SECONDS =>
            {
                *at = now;
                true
            }
            _ => false,
        }
    }

    pub fn awaits_probe(&self, mac: Mac) -> bool {
        self.awaiting_probe.contains(&mac)
    }

    pub fn begin_probe(&mut self, mac: Mac, address: Ipv4Addr) {
        self.probes.insert(address, Probe::Running);
        self.awaiting_probe.insert(mac);
    }

    /// An address that is in use keeps its holder, who may be the machine that has answered.
    pub fn end_probe(&mut self, mac: Mac, address: Ipv4Addr, is_in_use: bool, now: u64) {
        self.awaiting_probe.remove(&mac);
        let found =
            if is_in_use { Probe::InUse { at: now } } else { Probe::FreeFor { mac, at: now } };
        self.probes.insert(address, found);
        if self.by_address.get(&address).is_none_or(|slot| slot.holder.is_none()) {
            // The search for a never-used address has passed this one, and it is now the last choice.
            self.assign(address, AddressUse { holder: None, acknowledged: true, expires: now });
        }
    }

    /// Returns an address that was never used, or else one that has expired and whose last holder
    /// `may_lose` it.
    pub fn find_free(
        &mut self,
        range: AddressRange,
        reserved: impl Fn(Ipv4Addr) -> bool,
        may_lose: impl Fn(Mac) -> bool,
        now: u64,
    ) -> Option<Ipv4Addr> {
        let cursor = self.cursors.get(&range).copied().unwrap_or(range.first);
        let is_usable = |address| {
            range.contains(address) && !reserved(address) && !self.is_blocked(address, now)
        };
        let unused =
            (cursor..=range.last).find(|&address| self.is_unused(address) && is_usable(address));
        let found = unused.or_else(|| self.find_promised(0..=now, is_usable, may_lose));
        self.cursors.insert(range, unused.unwrap_or(range.last));
        found
    }

    /// Returns an address that is promised until a time in `expiry`, and whose holder `may_lose` it.
    pub fn find_promised(
        &self,
        expiry: RangeInclusive<u64>,
        is_usable: impl Fn(Ipv4Addr) -> bool,
        may_lose: impl Fn(Mac) -> bool,
    ) -> Option<Ipv4Addr> {
        let among = |acknowledged| {
            let [first, last] =
                [(*expiry.start(), Ipv4Addr::UNSPECIFIED), (*expiry.end(), Ipv4Addr::BROADCAST)];
            self.by_age.range((acknowledged, first.0, first.1)..=(acknowledged, last.0, last.1))
        };
        let mut oldest_first = among(false).chain(among(true)).map(|&(_, _, address)| address);
        oldest_first.find(|&address| {
            is_usable(address)
                && self
                    .by_address
                    .get(&address)
                    .is_some_and(|slot| slot.holder.is_none_or(&may_lose))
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
        if matches!(self.probes.get(&lease.address), Some(Probe::InUse { .. })) {
            self.probes.remove(&lease.address);
        }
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
