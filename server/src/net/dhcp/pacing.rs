//! Flow control towards DHCP relays.
//!
//! All replies to a rack pass through one relay's small buffer. Answering a boot storm at full
//! speed overflows it, and each lost reply costs a node seconds. So only a window of offers is
//! under way for each subnet, and a client's request makes room for the next.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use ipnet::Ipv4Net;
use rigboot_formats::Mac;

const WINDOW: usize = 96;
/// Firmware may hold an offer for seconds, long after the relay has passed it on.
const OFFER_TRANSIT: Duration = Duration::from_millis(40);
/// Clients at the back of a longer queue would have asked again by their turn.
const MAX_WAITING: usize = 10_000;

struct RelayQueue<T> {
    waiting: VecDeque<(Mac, T)>,
    under_way: VecDeque<(Mac, Instant)>,
}

pub struct Pacer<T>(HashMap<Ipv4Net, RelayQueue<T>>);

impl<T> Default for Pacer<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<T> Pacer<T> {
    pub fn queue(&mut self, subnet: Ipv4Net, mac: Mac, discover: T) {
        let queue = self
            .0
            .entry(subnet)
            .or_insert_with(|| RelayQueue { waiting: VecDeque::new(), under_way: VecDeque::new() });
        if queue.waiting.len() < MAX_WAITING {
            queue.waiting.push_back((mac, discover));
        }
    }

    pub fn heard_from(&mut self, subnet: Ipv4Net, mac: Mac) {
        if let Some(queue) = self.0.get_mut(&subnet) {
            queue.under_way.retain(|(other, _)| *other != mac);
        }
    }

    /// Returns the next request that may be answered now.
    pub fn release(&mut self, now: Instant) -> Option<T> {
        self.0.values_mut().find_map(|queue| {
            while queue.under_way.pop_front_if(|(_, sent)| *sent + OFFER_TRANSIT <= now).is_some() {
            }
            let (mac, discover) = queue.waiting.pop_front_if(|_| queue.under_way.len() < WINDOW)?;
            queue.under_way.push_back((mac, now));
            Some(discover)
        })
    }

    /// Returns the time at which to call `release` again, if no request arrives before.
    pub fn next_release(&self) -> Option<Instant> {
        let blocked = self.0.values().filter(|queue| !queue.waiting.is_empty());
        blocked.filter_map(|queue| Some(queue.under_way.front()?.1 + OFFER_TRANSIT)).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_or_time_makes_room_and_racks_do_not_wait_for_each_other() {
        let [rack, other]: [Ipv4Net; 2] =
            ["10.1.0.0/24", "10.2.0.0/24"].map(|subnet| subnet.parse().unwrap());
        let mut pacer = Pacer::default();
        let start = Instant::now();
        (0..200).for_each(|client| pacer.queue(rack, Mac([client; 6]), client));
        let released =
            |pacer: &mut Pacer<u8>, now| Vec::from_iter(std::iter::from_fn(|| pacer.release(now)));
        assert_eq!(released(&mut pacer, start), Vec::from_iter(0..96));
        pacer.queue(other, Mac([255; 6]), 255);
        assert_eq!(released(&mut pacer, start), [255]);
        pacer.heard_from(rack, Mac([7; 6]));
        assert_eq!(released(&mut pacer, start), [96]);
        assert_eq!(pacer.next_release(), Some(start + OFFER_TRANSIT));
        assert_eq!(released(&mut pacer, start + OFFER_TRANSIT), Vec::from_iter(97..193));
    }
}
