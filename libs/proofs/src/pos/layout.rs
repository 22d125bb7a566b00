//! How the worker lays its tables out. The head needs their size, to know how many fill a share
//! of a node's RAM.

use super::K;
use super::functions::{BUCKET_SPAN, TABLES};

/// A bucket gets 236 entries on average, and keeps the first this many.
pub const BUCKET_SLOTS: usize = 304;
/// The matches of this many buckets with their right neighbours form a stripe. Threads share out
/// whole stripes, so an entry's position does not depend on their number.
pub const STRIPE_BUCKETS: usize = 32;
/// A stripe gets 7,557 entries on average.
pub const STRIPE_SLOTS: usize = 8192;

impl K {
    pub fn buckets(self) -> usize {
        (1_usize << self.y_bits()).div_ceil(BUCKET_SPAN as usize)
    }

    pub fn stripes(self) -> usize {
        (self.buckets() - 1).div_ceil(STRIPE_BUCKETS)
    }

    pub fn position_bits(self) -> u32 {
        self.get() + 1
    }

    /// A link is the positions of an entry's two parents.
    pub fn link_bits(self) -> usize {
        2 * self.position_bits() as usize
    }

    /// Returns the size of all the links of one table.
    pub fn links_bytes(self) -> usize {
        self.stripes() * STRIPE_SLOTS * self.link_bits() / 8
    }

    /// A record is an entry's y and then its metadata, in 32-bit words.
    pub fn record_words(self, table: usize) -> usize {
        (self.y_bits() + self.metadata_bits(table)).div_ceil(32) as usize
    }

    /// Returns the size of all the records of one table.
    pub fn records_bytes(self, table: usize) -> usize {
        self.stripes() * STRIPE_SLOTS * self.record_words(table) * 4
    }

    /// Returns the size of a finished plot, which keeps the links, and a position and a tag in each
    /// bucket slot.
    pub fn held_bytes(self) -> u64 {
        ((TABLES - 1) * self.links_bytes() + self.buckets() * BUCKET_SLOTS * 5) as u64
    }

    /// Returns an upper bound on the extra RAM that a plot takes while it is built.
    pub fn scratch_bytes(self) -> u64 {
        let beyond = |table: usize| {
            let records = self.records_bytes(table - 1) + self.records_bytes(table);
            records.saturating_sub((TABLES - table) * self.links_bytes())
        };
        // Huge pages round up, and threads have buffers.
        (2..=TABLES).map(beyond).max().unwrap_or_default() as u64 + (4 << 20)
    }
}
