//! Decides how long blobs stay on the shelf. It does no I/O.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use rigboot_formats::{Blob, Hash};

/// Nodes that boot later than this find others that booted later too.
const KEEP_TIME: Duration = Duration::from_secs(300);

pub(super) struct Keeper {
    most_bytes: u64,
    /// Files' own times are no use: the clock is set in mid-boot.
    first_seen: HashMap<Hash, Instant>,
}

impl Keeper {
    pub fn new(most_bytes: u64) -> Self {
        Self { most_bytes, first_seen: HashMap::new() }
    }

    /// Takes the blobs that the node itself no longer needs, and returns those that must go.
    /// The oldest stay, so that one large blob does not push out all others.
    pub fn surplus(&mut self, spare: impl IntoIterator<Item = Blob>, now: Instant) -> Vec<Hash> {
        let since = |blob: Blob| (*self.first_seen.entry(blob.hash).or_insert(now), blob);
        let mut spare = Vec::from_iter(spare.into_iter().map(since));
        spare.sort_by_key(|(since, blob)| (*since, blob.size));
        let (mut room, mut surplus) = (self.most_bytes, Vec::new());
        for (since, blob) in spare {
            match room.checked_sub(blob.size).filter(|_| now - since < KEEP_TIME) {
                Some(left) => room = left,
                None => surplus.push(blob.hash),
            }
        }
        surplus
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blobs_go_when_they_are_old_or_do_not_fit() {
        let [first, large, small] = [60, 50, 40].map(|size| Blob::of(&vec![0; size]));
        let (mut keeper, start) = (Keeper::new(100), Instant::now());
        let later = start + Duration::from_secs(10);
        assert_eq!(keeper.surplus([first], start), []);
        assert_eq!(keeper.surplus([large, small, first], later), [large.hash]);
        assert_eq!(keeper.surplus([small, first], start + KEEP_TIME), [first.hash]);
        assert_eq!(keeper.surplus([small], later + KEEP_TIME), [small.hash]);
    }
}
