//! The queue of orders to switch nodes on. It does no I/O, and is given the time.
//!
//! Each subnet is taken for one set of fuses, and so has a pace of its own.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use ipnet::Ipv4Net;
use rigboot_formats::Mac;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PowerOn {
    Wake,
    Cycle,
}

/// The orders of an earlier variant are carried out first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Requester {
    Operator,
    Rollout,
    Recovery,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PowerOrder {
    pub mac: Mac,
    pub method: PowerOn,
    pub requester: Requester,
}

type Rank = (Requester, u64);

#[derive(Default)]
struct SubnetQueue {
    waiting: BTreeMap<Rank, PowerOrder>,
    last_switched: Option<Instant>,
}

#[derive(Default)]
pub struct PowerQueue {
    subnets: HashMap<Ipv4Net, SubnetQueue>,
    places: HashMap<(Mac, PowerOn), (Ipv4Net, Rank)>,
    orders_taken: u64,
}

impl PowerQueue {
    /// An order that is already waiting moves up if its new requester outranks the old one.
    pub fn push(&mut self, subnet: Ipv4Net, order: PowerOrder) {
        let key = (order.mac, order.method);
        if let Some(&(subnet, rank)) = self.places.get(&key) {
            if rank.0 <= order.requester {
                return;
            }
            self.subnets.entry(subnet).or_default().waiting.remove(&rank);
        }
        self.orders_taken += 1;
        let rank = (order.requester, self.orders_taken);
        self.places.insert(key, (subnet, rank));
        self.subnets.entry(subnet).or_default().waiting.insert(rank, order);
    }

    /// An order that is no longer `wanted` is dropped, and does not delay the next.
    pub fn pop(
        &mut self,
        stagger: Duration,
        now: Instant,
        wanted: impl Fn(&PowerOrder) -> bool,
    ) -> Option<PowerOrder> {
        let is_due =
            |queue: &&mut SubnetQueue| queue.last_switched.is_none_or(|last| now >= last + stagger);
        let mut due = Vec::from_iter(self.subnets.values_mut().filter(is_due));
        due.sort_by_key(|queue| queue.last_switched);
        for queue in due {
            while let Some((_, order)) = queue.waiting.pop_first() {
                self.places.remove(&(order.mac, order.method));
                if wanted(&order) {
                    queue.last_switched = Some(now);
                    return Some(order);
                }
            }
        }
        None
    }

    /// Returns whether the order was still waiting.
    pub fn remove(&mut self, mac: Mac, method: PowerOn) -> bool {
        let Some((subnet, rank)) = self.places.remove(&(mac, method)) else { return false };
        self.subnets.entry(subnet).or_default().waiting.remove(&rank).is_some()
    }

    pub fn has(&self, mac: Mac, method: PowerOn) -> bool {
        self.places.contains_key(&(mac, method))
    }

    pub fn holds(&self, mac: Mac) -> bool {
        self.has(mac, PowerOn::Wake) || self.has(mac, PowerOn::Cycle)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_order_of_a_subnet_waits_for_the_whole_stagger() {
        let mut queue = PowerQueue::default();
        for number in 1..=2 {
            let requester = Requester::Operator;
            let order = PowerOrder { mac: Mac([number; 6]), method: PowerOn::Cycle, requester };
            queue.push(Ipv4Net::default(), order);
        }
        let start = Instant::now();
        let stagger = Duration::from_millis(500);
        let switched = [0, 0, 499, 500].map(|ms| {
            let order = queue.pop(stagger, start + Duration::from_millis(ms), |_| true);
            order.map(|order| order.mac.0[0])
        });
        assert_eq!(switched, [Some(1), None, None, Some(2)]);
    }

    #[test]
    fn subnets_go_side_by_side_and_the_operator_goes_first() {
        let mut queue = PowerQueue::default();
        let start = Instant::now();
        let second = Duration::from_secs(1);
        let orders = [1, 2, 3, 4, 11, 12].map(|number| (number, Requester::Recovery));
        for (number, requester) in orders.into_iter().chain([(4, Requester::Operator)]) {
            let subnet = format!("10.0.{}.0/24", number / 10).parse().unwrap();
            queue.push(
                subnet,
                PowerOrder { mac: Mac([number; 6]), method: PowerOn::Wake, requester },
            );
        }
        let switched = [0, 1, 2, 3].map(|seconds| {
            let next = || queue.pop(second, start + second * seconds, |order| order.mac.0[0] != 1);
            let mut numbers = Vec::from_iter(std::iter::from_fn(next).map(|order| order.mac.0[0]));
            numbers.sort();
            numbers
        });
        assert_eq!(switched, [&[4, 11][..], &[2, 12], &[3], &[]]);
        assert!(!queue.holds(Mac([1; 6])));
    }
}
