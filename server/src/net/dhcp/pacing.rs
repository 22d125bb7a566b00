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
    /// The urgent requests are in the first list.
    waiting: [VecDeque<(Mac, T)>; 2],
    under_way: VecDeque<(Mac, Instant)>,
}

pub struct Pacer<T>(HashMap<Ipv4Net, RelayQueue<T>>);

impl<T> Default for Pacer<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<T> Pacer<T> {
    /// Urgent requests go before all others.
    pub fn queue(&mut self, subnet: Ipv4Net, mac: Mac, discover: T, is_urgent: bool) {
        let queue = self.0.entry(subnet).or_insert_with(|| RelayQueue {
            waiting: Default::default(),
            under_way: VecDeque::new(),
        });
        let waiting = &mut queue.waiting[usize::from(!is_urgent)];
        if waiting.len() < MAX_WAITING {
            waiting.push_back((mac, discover));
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
            let has_room = queue.under_way.len() < WINDOW;
            let (mac, discover) =
                queue.waiting.iter_mut().find_map(|list| list.pop_front_if(|_| has_room))?;
            queue.under_way.push_back((mac, now));
            Some(discover)
        })
    }

    /// Returns the time at which to call `release` again, if no request arrives before.
    pub fn next_release(&self) -> Option<Instant> {
        let blocked =
            self.0.values().filter(|queue| queue.waiting.iter().any(|list| !list.is_empty()));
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
        (0..200).for_each(|client| pacer.queue(rack, Mac([client; 6]), client, false));
        let released =
            |pacer: &mut Pacer<u8>, now| Vec::from_iter(std::iter::from_fn(|| pacer.release(now)));
        assert_eq!(released(&mut pacer, start), Vec::from_iter(0..96));
        pacer.queue(other, Mac([255; 6]), 255, false);
        assert_eq!(released(&mut pacer, start), [255]);
        pacer.heard_from(rack, Mac([7; 6]));
        assert_eq!(released(&mut pacer, start), [96]);
        assert_eq!(pacer.next_release(), Some(start + OFFER_TRANSIT));
        assert_eq!(released(&mut pacer, start + OFFER_TRANSIT), Vec::from_iter(97..193));
        pacer.queue(rack, Mac([254; 6]), 254, true);
        assert_eq!(released(&mut pacer, start + 2 * OFFER_TRANSIT)[0], 254);
    }
}
