//! Whose turn it is to be switched on. It does no I/O, and is given the time.
//!
//! Each subnet is taken for one set of fuses, and so has a pace of its own.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use ipnet::Ipv4Net;
use rigboot_formats::Mac;

use super::Switch;

/// The first goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Asker {
    Operator,
    Rollout,
    Recovery,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Order {
    pub mac: Mac,
    pub switch: Switch,
    pub asker: Asker,
}

type Rank = (Asker, u64);

#[derive(Default)]
struct Line {
    waiting: BTreeMap<Rank, Order>,
    last_turn: Option<Instant>,
}

#[derive(Default)]
pub struct Queue {
    lines: HashMap<Ipv4Net, Line>,
    places: HashMap<(Mac, Switch), (Ipv4Net, Rank)>,
    orders_taken: u64,
}

impl Queue {
    /// An order that waits already moves up, or stays where it is.
    pub fn push(&mut self, subnet: Ipv4Net, order: Order) {
        let key = (order.mac, order.switch);
        if let Some(&(subnet, rank)) = self.places.get(&key) {
            if rank.0 <= order.asker {
                return;
            }
            self.lines.entry(subnet).or_default().waiting.remove(&rank);
        }
        self.orders_taken += 1;
        let rank = (order.asker, self.orders_taken);
        self.places.insert(key, (subnet, rank));
        self.lines.entry(subnet).or_default().waiting.insert(rank, order);
    }

    /// An order that is no longer `wanted` is dropped, and uses up no turn.
    pub fn pop(
        &mut self,
        stagger: Duration,
        now: Instant,
        wanted: impl Fn(&Order) -> bool,
    ) -> Option<Order> {
        let is_due = |line: &&mut Line| line.last_turn.is_none_or(|last| now >= last + stagger);
        let mut due = Vec::from_iter(self.lines.values_mut().filter(is_due));
        due.sort_by_key(|line| line.last_turn);
        for line in due {
            while let Some((_, order)) = line.waiting.pop_first() {
                self.places.remove(&(order.mac, order.switch));
                if wanted(&order) {
                    line.last_turn = Some(now);
                    return Some(order);
                }
            }
        }
        None
    }

    pub fn holds(&self, mac: Mac) -> bool {
        [Switch::Wake, Switch::Cycle].iter().any(|&switch| self.places.contains_key(&(mac, switch)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn subnets_go_side_by_side_and_the_operator_goes_first() {
        let (mut queue, start, second) = (Queue::default(), Instant::now(), Duration::from_secs(1));
        let orders = [1, 2, 3, 4, 11, 12].map(|number| (number, Asker::Recovery));
        for (number, asker) in orders.into_iter().chain([(4, Asker::Operator)]) {
            let subnet = format!("10.0.{}.0/24", number / 10).parse().unwrap();
            queue.push(subnet, Order { mac: Mac([number; 6]), switch: Switch::Wake, asker });
        }
        let turns = [0, 1, 2, 3].map(|seconds| {
            let next = || queue.pop(second, start + second * seconds, |order| order.mac.0[0] != 1);
            let mut numbers = Vec::from_iter(std::iter::from_fn(next).map(|order| order.mac.0[0]));
            numbers.sort();
            numbers
        });
        assert_eq!(turns, [&[4, 11][..], &[2, 12], &[3], &[]]);
        assert!(!queue.holds(Mac([1; 6])));
    }
}
