//! Bounds how much of something the clients hold at once, so that no one client takes it all.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::Arc;

use parking_lot::Mutex;

#[derive(Default)]
struct Held {
    total: usize,
    by_client: HashMap<Ipv4Addr, usize>,
}

#[derive(Default)]
pub struct Quota<const EACH: usize, const TOTAL: usize>(Arc<Mutex<Held>>);

/// Dropping this gives its unit back.
pub struct Permit(Arc<Mutex<Held>>, Ipv4Addr);

impl<const EACH: usize, const TOTAL: usize> Quota<EACH, TOTAL> {
    pub fn take(&self, client: Ipv4Addr) -> Option<Permit> {
        let mut held = self.0.lock();
        if held.total >= TOTAL || held.by_client.get(&client).is_some_and(|own| *own >= EACH) {
            return None;
        }
        held.total += 1;
        *held.by_client.entry(client).or_default() += 1;
        Some(Permit(self.0.clone(), client))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut held = self.0.lock();
        held.total -= 1;
        if let Some(own) = held.by_client.remove(&self.1).filter(|own| *own > 1) {
            held.by_client.insert(self.1, own - 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_client_leaves_room_for_another() {
        let quota = Quota::<2, 3>::default();
        let take = |host| quota.take([10, 0, 0, host].into());
        let held = [1, 1, 1, 2, 3].map(take);
        assert_eq!(held.each_ref().map(Option::is_some), [true, true, false, true, false]);
        drop(held);
        assert!(quota.0.lock().by_client.is_empty());
        assert!(take(3).is_some());
    }
}
