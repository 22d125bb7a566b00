//! In a storm, probes a pool's next addresses before anyone asks for them, so that only the first
//! clients wait. It does no I/O, and is given the time.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use crate::config::AddressRange;

/// A probe's result counts for this long.
const FRESH: Duration = Duration::from_secs(5);
/// This many new clients within that time make a storm.
const STORM: u32 = 16;
const AHEAD_FOR_EACH_CLIENT: u32 = 32;
const MOST_AHEAD: u32 = 4096;

struct Storm {
    last_client: Instant,
    clients: u32,
    /// All addresses up to this one have been probed, or are being probed.
    probed_to: u32,
}

pub struct LookAhead<Probe> {
    storms: HashMap<AddressRange, Storm>,
    /// Each probe is kept with the time at which it began.
    probes: HashMap<Ipv4Addr, (Instant, Probe)>,
}

impl<Probe> Default for LookAhead<Probe> {
    fn default() -> Self {
        Self { storms: HashMap::new(), probes: HashMap::new() }
    }
}

impl<Probe> LookAhead<Probe> {
    /// Notes that a client is to get this new address, and returns the further ones to probe now.
    pub fn after(
        &mut self,
        address: Ipv4Addr,
        range: AddressRange,
        now: Instant,
    ) -> impl Iterator<Item = Ipv4Addr> + use<Probe> {
        let calm = || Storm { last_client: now, clients: 0, probed_to: 0 };
        let storm = self.storms.entry(range).or_insert_with(calm);
        if now - storm.last_client > FRESH {
            *storm = calm();
            self.probes.retain(|_, (began, _)| now - *began < FRESH);
        }
        (storm.last_client, storm.clients) = (now, storm.clients.saturating_add(1));
        let ahead = storm
            .clients
            .saturating_sub(STORM)
            .saturating_mul(AHEAD_FOR_EACH_CLIENT)
            .min(MOST_AHEAD);
        let first = storm.probed_to.max(address.to_bits()) + 1;
        let last = address.to_bits().saturating_add(ahead).min(range.last.to_bits());
        storm.probed_to = storm.probed_to.max(last);
        (first..=last).map(Ipv4Addr::from)
    }

    pub fn keep(&mut self, address: Ipv4Addr, probe: Probe, now: Instant) {
        self.probes.insert(address, (now, probe));
    }

    pub fn take(&mut self, address: Ipv4Addr, now: Instant) -> Option<Probe> {
        let (began, probe) = self.probes.remove(&address)?;
        (now - began < FRESH).then_some(probe)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_storm_probes_ahead_and_each_address_once_and_results_do_not_keep() {
        let range = "10.0.0.1-10.0.0.200".parse().unwrap();
        let mut look_ahead = LookAhead::default();
        let now = Instant::now();
        let mut after = |host| {
            Vec::from_iter(
                look_ahead.after([10, 0, 0, host].into(), range, now).map(|own| own.octets()[3]),
            )
        };
        assert!((1..=16).all(|host| after(host).is_empty()));
        assert_eq!(Vec::from_iter((17..=60).flat_map(after)), Vec::from_iter(18..=200));

        let [one, other] = [[10, 0, 0, 61].into(), [10, 0, 0, 62].into()];
        [one, other].into_iter().for_each(|address| look_ahead.keep(address, address, now));
        assert_eq!([look_ahead.take(one, now), look_ahead.take(one, now)], [Some(one), None]);
        assert_eq!(look_ahead.take(other, now + FRESH), None);
    }
}
