//! Keeps the logs of all strangers together within one limit, however many MACs they make up.

use hashlink::LinkedHashMap;
use rigboot_formats::Mac;

const MAX_BYTES: u64 = 64 << 20;
/// A folder and its first file each take a block of the disk.
const FOLDER_BYTES: u64 = 8 << 10;

/// The stranger that wrote last is at the back.
#[derive(Default)]
pub struct StrangerLogs {
    bytes: LinkedHashMap<Mac, u64>,
    total: u64,
}

impl StrangerLogs {
    /// Counts bytes that were written, and returns the machines whose logs must go for that.
    pub fn add(&mut self, mac: Mac, bytes: u64) -> Vec<Mac> {
        let own = self.remove(mac).unwrap_or(FOLDER_BYTES) + bytes;
        self.bytes.insert(mac, own);
        self.total += own;
        let oldest = std::iter::from_fn(|| {
            let oldest = *self.bytes.front().filter(|_| self.total > MAX_BYTES)?.0;
            self.remove(oldest).map(|_| oldest)
        });
        oldest.collect()
    }

    pub fn remove(&mut self, mac: Mac) -> Option<u64> {
        self.bytes.remove(&mac).inspect(|bytes| self.total -= bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_logs_that_were_written_longest_ago_go_first() {
        let mut logs = StrangerLogs::default();
        let third = MAX_BYTES / 3 - FOLDER_BYTES;
        assert!([1, 2, 3].into_iter().all(|byte| logs.add(Mac([byte; 6]), third).is_empty()));
        assert_eq!(logs.add(Mac([1; 6]), 100), [Mac([2; 6])]);
        logs.remove(Mac([3; 6]));
        assert_eq!(logs.add(Mac([4; 6]), third), []);
    }
}
