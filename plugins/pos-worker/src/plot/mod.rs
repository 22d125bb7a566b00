//! One seed's seven tables, built without sorting and pruned to what a proof needs.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod buckets;
mod hashing;
mod kernel;
mod matching;
mod pages;
mod records;
mod stripe;

use anyhow::Result;
use buckets::Buckets;
pub use kernel::Kernel;
use memmap2::MmapMut;
use records::Records;
use rigboot_formats::Hash;
use rigboot_proofs::Seed;
use rigboot_proofs::pos::functions::{BUCKET_SPAN, EXTRA_BITS, TABLES};
use rigboot_proofs::pos::layout::{BUCKET_SLOTS, STRIPE_BUCKETS, STRIPE_SLOTS};
use rigboot_proofs::pos::{K, LEAVES, Proof};
use stripe::TableBuilder;

use crate::threads;

pub struct Plot {
    k: K,
    /// The pages hold three parts, in the order in which they are first written. First come the
    /// buckets' positions, which end up as table 7's. The links of tables 2 to 7 follow, and then a
    /// tag for each of those positions.
    pages: MmapMut,
    counts: Vec<u32>,
}

/// Returns the offsets at which the links and the tags begin.
fn offsets(k: K) -> (usize, usize) {
    let links = 4 * k.buckets() * BUCKET_SLOTS;
    (links, links + (TABLES - 1) * k.links_bytes())
}

/// A bucket spans fewer than 256 indices, so the low byte tells them apart.
fn tag(index: u32) -> u8 {
    index as u8
}

impl Plot {
    /// The result depends on neither the kernel nor the number of threads.
    pub fn build(k: K, seed: &Seed, kernel: Kernel, threads: usize) -> Result<Self> {
        let mut pages = pages::zeroed(k.held_bytes() as usize)?;
        let threads = threads.max(1);
        let (rest, tags) = pages.split_at_mut(offsets(k).1);
        let (slots, links) = rest.split_at_mut(offsets(k).0);
        let slots = bytemuck::cast_slice_mut(slots);

        let mut records = Records::first(k, seed, threads)?;
        for (table, links) in (2..).zip(links.chunks_mut(k.links_bytes())) {
            let counts = buckets::fill(slots, &records, threads);
            let buckets = Buckets { slots, counts: &counts };
            let builder = TableBuilder { k, table, kernel, parents: &records, buckets };
            let mut next = Records::empty(k, table)?;
            let stripes =
                next.stripes_mut().zip(links.chunks_mut(STRIPE_SLOTS * k.link_bits() / 8));
            next.lengths = threads::map(threads, stripes.enumerate(), || builder.worker());
            records = next;
        }

        let counts = buckets::fill(slots, &records, threads);
        let buckets = Buckets { slots, counts: &counts };
        let words = records.words();
        let y_in = records.y_in();
        let label = |(stripe, tags): (usize, &mut [u8])| {
            for (bucket, tags) in (stripe * STRIPE_BUCKETS..).zip(tags.chunks_mut(BUCKET_SLOTS)) {
                for (own, &position) in tags.iter_mut().zip(buckets.positions(bucket)) {
                    *own = tag(y_in(words[position as usize]) >> EXTRA_BITS);
                }
            }
        };
        threads::map(threads, tags.chunks_mut(STRIPE_BUCKETS * BUCKET_SLOTS).enumerate(), || label);
        Ok(Self { k, pages, counts })
    }

    /// Returns the position in table 7 of the first entry that answers `index`.
    fn scan(&self, index: u32) -> Option<u32> {
        let first_y = (index < self.k.indices()).then_some(index << EXTRA_BITS)?;
        let last_y = first_y + (1 << EXTRA_BITS) - 1;
        let (links, tags) = offsets(self.k);
        let buckets =
            Buckets { slots: bytemuck::cast_slice(&self.pages[..links]), counts: &self.counts };
        (first_y / BUCKET_SPAN..=last_y / BUCKET_SPAN).find_map(|bucket| {
            let positions = buckets.positions(bucket as usize);
            let tags = &self.pages[tags + bucket as usize * BUCKET_SLOTS..][..positions.len()];
            Some(positions[tags.iter().position(|&own| own == tag(index))?])
        })
    }

    pub fn answers(&self, index: u32) -> bool {
        self.scan(index).is_some()
    }

    /// Faulty RAM gives a wrong proof or none, and no panic.
    pub fn prove(&self, index: u32) -> Option<Proof> {
        let k = self.k;
        let mut positions = [0; LEAVES];
        positions[0] = self.scan(index)?;
        let bits = k.position_bits();
        // The tree is followed a level at a time, so that the cache misses of a level overlap.
        for table in (2..=TABLES).rev() {
            let links = &self.pages[offsets(k).0 + (table - 2) * k.links_bytes()..];
            for place in (0..1 << (TABLES - table)).rev() {
                let bit = positions[place] as usize * k.link_bits();
                let link = u64::from_le_bytes(*links.get(bit / 8..)?.first_chunk()?) >> (bit % 8);
                let parent = |side| (link >> (side * bits)) % (1 << bits);
                positions[2 * place] = parent(0) as u32;
                positions[2 * place + 1] = parent(1) as u32;
            }
        }
        Some(Proof::from_leaves(k, &positions))
    }

    /// Hashes every byte of the plot's pages.
    pub fn fingerprint(&self) -> Hash {
        Hash::of(&self.pages)
    }
}
