//! One table's entries in the order of their making, for as long as the next table needs them.
//!
//! A record is the y and then the metadata, top bit first and padded with zeros. That is just how
//! the next hash's input begins, and from table 4 on how the last hash's output did.

use anyhow::Result;
use memmap2::MmapMut;
use rigboot_proofs::Seed;
use rigboot_proofs::pos::K;
use rigboot_proofs::pos::functions::{EXTRA_BITS, Keystream};
use rigboot_proofs::pos::layout::STRIPE_SLOTS;

use super::pages;
use crate::threads;

pub struct Records {
    k: K,
    /// One record has this many words.
    pub width: usize,
    pages: MmapMut,
    /// Each length is the number of entries in one stripe.
    pub lengths: Vec<usize>,
}

impl Records {
    pub fn empty(k: K, table: usize) -> Result<Self> {
        let pages = pages::zeroed(k.records_bytes(table))?;
        Ok(Self { k, width: k.record_words(table), pages, lengths: Vec::new() })
    }

    /// Makes table 1, in which an entry's position is its x.
    pub fn first(k: K, seed: &Seed, threads: usize) -> Result<Self> {
        let mut records = Self::empty(k, 1)?;
        let bits = k.get() as usize;
        let stripes = records.stripes_mut().take(k.indices() as usize / STRIPE_SLOTS).enumerate();
        records.lengths = threads::map(threads, stripes, || {
            let mut keystream = Keystream::new(seed);
            let mut bytes = vec![0; STRIPE_SLOTS * bits / 8 + 8];
            move |(stripe, words): (usize, &mut [u32])| {
                let first = stripe * STRIPE_SLOTS;
                keystream.read((first * bits / 32) as u32, &mut bytes);
                for (place, record) in words.as_chunks_mut().0.iter_mut().enumerate() {
                    let window = bytes[place * bits / 8..].first_chunk().unwrap_or(&[0; 8]);
                    let field = u64::from_be_bytes(*window) << (place * bits % 8);
                    let x = ((first + place) as u64) << (64 - bits);
                    let y = field & !(u64::MAX >> bits) | (x & !(u64::MAX >> EXTRA_BITS)) >> bits;
                    let both = y | x >> k.y_bits();
                    *record = [(both >> 32) as u32, both as u32];
                }
                STRIPE_SLOTS
            }
        });
        Ok(records)
    }

    pub fn words(&self) -> &[u32] {
        bytemuck::cast_slice(&self.pages)
    }

    pub fn stripes_mut(&mut self) -> std::slice::ChunksMut<'_, u32> {
        bytemuck::cast_slice_mut(&mut self.pages).chunks_mut(STRIPE_SLOTS * self.width)
    }

    /// Returns a function that extracts the y from a record's first word.
    pub fn y_in(&self) -> impl Fn(u32) -> u32 + Copy + use<> {
        let spare_bits = 32 - self.k.y_bits();
        move |word| word >> spare_bits
    }

    /// Calls `take` with the position and the y of each entry in these stripes.
    pub fn each(&self, stripes: std::ops::Range<usize>, mut take: impl FnMut(u32, u32)) {
        let y_in = self.y_in();
        for stripe in stripes {
            let first = stripe * STRIPE_SLOTS;
            let words = &self.words()[first * self.width..][..self.lengths[stripe] * self.width];
            for (place, record) in words.chunks_exact(self.width).enumerate() {
                take((first + place) as u32, y_in(record[0]));
            }
        }
    }
}
