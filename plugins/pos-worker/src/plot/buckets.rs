//! Groups a table's positions by y, in place of sorting.

use std::sync::atomic::Ordering;

use rigboot_proofs::pos::functions::BUCKET_SPAN;
use rigboot_proofs::pos::layout::BUCKET_SLOTS;

use super::pages;
use super::records::Records;
use crate::threads;

/// More threads would mostly write to each other's cache lines.
const MAX_THREADS: usize = 8;

#[derive(Clone, Copy)]
pub struct Buckets<'a> {
    pub slots: &'a [u32],
    /// Each count covers all entries that fell into a bucket, whether they were kept or not.
    pub counts: &'a [u32],
}

impl<'a> Buckets<'a> {
    pub fn positions(self, bucket: usize) -> &'a [u32] {
        &self.slots[bucket * BUCKET_SLOTS..][..BUCKET_SLOTS.min(self.counts[bucket] as usize)]
    }
}

/// Each bucket keeps its first entries, in the order of their positions. Returns the counts.
pub fn fill(slots: &mut [u32], records: &Records, threads: usize) -> Vec<u32> {
    let buckets = slots.len() / BUCKET_SLOTS;
    let stripes = records.lengths.len();
    let shares = threads.min(MAX_THREADS);
    let share = |number: usize| stripes * number / shares..stripes * (number + 1) / shares;
    let count = |number: usize| {
        let mut counts = vec![0_u32; buckets];
        records.each(share(number), |_, y| counts[(y / BUCKET_SPAN) as usize] += 1);
        counts
    };
    // In each bucket, a thread's share starts where the earlier shares will have ended.
    let mut starts = vec![vec![0; buckets]];
    for (number, counts) in threads::map(shares, 0..shares - 1, || count).iter().enumerate() {
        starts.push(starts[number].iter().zip(counts).map(|(start, own)| start + own).collect());
    }
    let slots = pages::shared(slots).as_chunks::<BUCKET_SLOTS>().0;
    let place = |(number, mut next): (usize, Vec<u32>)| {
        records.each(share(number), |position, y| {
            let bucket = (y / BUCKET_SPAN) as usize;
            let slot = next[bucket];
            next[bucket] = slot.wrapping_add(1);
            if let Some(slot) = slots[bucket].get(slot as usize) {
                slot.store(position, Ordering::Relaxed);
            }
        });
        next
    };
    threads::map(shares, starts.into_iter().enumerate(), || place).pop().unwrap_or_default()
}
