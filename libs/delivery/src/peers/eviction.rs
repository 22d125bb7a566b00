//! Decides how long blobs stay in the cache. This module does no I/O.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use rigboot_formats::{Blob, Hash};

/// A node that boots later than this can fetch from other nodes that booted late too.
const KEEP_TIME: Duration = Duration::from_secs(300);

pub(super) struct EvictionPolicy {
    max_bytes: u64,
    /// The files' own times are of no use, because the clock is set in mid-boot.
    first_seen: HashMap<Hash, Instant>,
}

impl EvictionPolicy {
    pub fn new(max_bytes: u64) -> Self {
        Self { max_bytes, first_seen: HashMap::new() }
    }

    /// Takes the blobs that the node itself no longer needs, and returns those to evict. The oldest
    /// blobs stay, so that one large blob does not push out all others.
    pub fn evictions(
        &mut self,
        unpinned: impl IntoIterator<Item = Blob>,
        now: Instant,
    ) -> Vec<Hash> {
        let since = |blob: Blob| (*self.first_seen.entry(blob.hash).or_insert(now), blob);
        let mut unpinned = Vec::from_iter(unpinned.into_iter().map(since));
        unpinned.sort_by_key(|(since, blob)| (*since, blob.size));
        let mut room = self.max_bytes;
        let mut to_evict = Vec::new();
        for (since, blob) in unpinned {
            match room.checked_sub(blob.size).filter(|_| now - since < KEEP_TIME) {
                Some(left) => room = left,
                None => to_evict.push(blob.hash),
            }
        }
        to_evict
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blobs_go_when_they_are_old_or_do_not_fit() {
        let [first, large, small] = [60, 50, 40].map(|size| Blob::of(&vec![0; size]));
        let mut eviction = EvictionPolicy::new(100);
        let start = Instant::now();
        let later = start + Duration::from_secs(10);
        assert_eq!(eviction.evictions([first], start), []);
        assert_eq!(eviction.evictions([large, small, first], later), [large.hash]);
        assert_eq!(eviction.evictions([small, first], start + KEEP_TIME), [first.hash]);
        assert_eq!(eviction.evictions([small], later + KEEP_TIME), [small.hash]);
    }
}
