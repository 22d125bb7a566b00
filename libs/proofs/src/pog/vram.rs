//! The arithmetic of the memory proof: cells that are slow to make, and walks that read them.

use std::num::NonZeroU32;

use rigboot_formats::{Hash, Hex};

use super::task::derive_key;
use crate::Seed;
use crate::tree::{self, Key, draws};

pub const SAMPLES: usize = 32;
pub const MEBIBYTE: u64 = 1 << 20;
pub const CELL_BYTES: u64 = 64;
const CELLS_PER_WALK: u64 = 64;
const STEPS: usize = 16;
/// One epoch makes this many reads for each MiB.
pub const READS_PER_MEBIBYTE: f64 = (MEBIBYTE / CELL_BYTES / CELLS_PER_WALK) as f64 * STEPS as f64;
/// Making a cell costs this many times what a step of a walk does.
const FILL_ROUNDS: usize = 256;

/// Sixteen words make a cell, or the state of a walk.
pub type Words = [u32; 16];

/// Inlining makes the indices constants, so that the words stay in registers.
#[inline(always)]
fn quarter_round(x: &mut Words, [a, b, c, d]: [usize; 4]) {
    for (sum, addend, rotated, bits) in [(a, b, d, 16), (c, d, b, 12), (a, b, d, 8), (c, d, b, 7)] {
        x[sum] = x[sum].wrapping_add(x[addend]);
        x[rotated] = (x[rotated] ^ x[sum]).rotate_left(bits);
    }
}

/// Applies ChaCha's eight rounds, and adds the input back. Libraries offer this function only on
/// keystream blocks.
fn mix(input: Words) -> Words {
    let mut x = input;
    for _ in 0..4 {
        quarter_round(&mut x, [0, 4, 8, 12]);
        quarter_round(&mut x, [1, 5, 9, 13]);
        quarter_round(&mut x, [2, 6, 10, 14]);
        quarter_round(&mut x, [3, 7, 11, 15]);
        quarter_round(&mut x, [0, 5, 10, 15]);
        quarter_round(&mut x, [1, 6, 11, 12]);
        quarter_round(&mut x, [2, 7, 8, 13]);
        quarter_round(&mut x, [3, 4, 9, 14]);
    }
    std::array::from_fn(|word| x[word].wrapping_add(input[word]))
}

/// Returns block `counter` of ChaCha8's stream 0.
pub fn block(key: &Key, counter: u64) -> Words {
    let state = [&b"expand 32-byte k"[..], key, &counter.to_le_bytes(), &[0; 8]].concat();
    mix(std::array::from_fn(|word| u32::from_le_bytes(state.as_chunks().0[word])))
}

pub fn to_bytes(words: Words) -> Hex<64> {
    Hex(std::array::from_fn(|byte| words[byte / 4].to_le_bytes()[byte % 4]))
}

#[derive(Clone, Debug)]
pub struct MemoryTask {
    pub epochs: NonZeroU32,
    index: u32,
    bytes: u64,
    pub fill_key: Key,
    pub leaf_key: Key,
    pub node_key: Key,
}

impl MemoryTask {
    pub fn new(seed: &Seed, index: u32, mebibytes: NonZeroU32, epochs: NonZeroU32) -> Self {
        let bytes = u64::from(mebibytes.get()) * MEBIBYTE;
        let [fill_key, leaf_key, node_key] = ["vram fill", "vram leaf", "vram node"]
            .map(|label| derive_key(label, seed, index, bytes));
        Self { epochs, index, bytes, fill_key, leaf_key, node_key }
    }

    pub fn cells(&self) -> u64 {
        self.bytes / CELL_BYTES
    }

    pub fn walks_per_epoch(&self) -> u64 {
        self.cells() / CELLS_PER_WALK
    }

    pub fn cell(&self, address: u64) -> Words {
        (1..FILL_ROUNDS).fold(block(&self.fill_key, address), |words, _| mix(words))
    }

    pub fn first_epoch_key(&self, nonce: &Seed) -> Key {
        derive_key("vram walk", nonce, self.index, self.bytes)
    }

    pub fn next_epoch_key(key: &Key, root: Hash) -> Key {
        blake3::keyed_hash(key, &root.0).into()
    }

    /// Returns a walk's final state. A prover's `read` looks the cell up, and a verifier's computes
    /// it.
    pub fn walk(&self, epoch_key: &Key, walk: u64, mut read: impl FnMut(u64) -> Words) -> Words {
        (0..STEPS).fold(block(epoch_key, walk), |state, _| {
            let cell = read((u64::from(state[1]) << 32 | u64::from(state[0])) % self.cells());
            mix(std::array::from_fn(|word| state[word] ^ cell[word]))
        })
    }

    pub fn leaf(&self, state: Words) -> Hash {
        blake3::keyed_hash(&self.leaf_key, &to_bytes(state).0).into()
    }

    /// Returns the sampled pairs of epoch and walk.
    pub fn samples(&self, pick: &Seed) -> [(usize, u64); SAMPLES] {
        let mut draw = draws(&derive_key("vram pick", pick, self.index, self.bytes));
        std::array::from_fn(|_| {
            ((draw() % u64::from(self.epochs.get())) as usize, draw() % self.walks_per_epoch())
        })
    }

    /// Takes each sampled walk again, from the seed alone, and names the fault if there is one.
    pub fn check(
        &self,
        nonce: &Seed,
        roots: &[Hash],
        pick: &Seed,
        paths: &[Vec<Hash>],
    ) -> Result<(), String> {
        if roots.len() != self.epochs.get() as usize || paths.len() != SAMPLES {
            return Err(format!(
                "it sent {} roots and {} paths, not {} and {SAMPLES}",
                roots.len(),
                paths.len(),
                self.epochs
            ));
        }
        let advance = |key: &mut Key, root: &Hash| {
            Some(std::mem::replace(key, Self::next_epoch_key(key, *root)))
        };
        let keys = Vec::from_iter(roots.iter().scan(self.first_epoch_key(nonce), advance));
        for ((epoch, walk), path) in self.samples(pick).into_iter().zip(paths) {
            let leaf = self.leaf(self.walk(&keys[epoch], walk, |address| self.cell(address)));
            if tree::root_from_path(&self.node_key, leaf, walk, self.walks_per_epoch(), path)
                != Some(roots[epoch])
            {
                return Err(format!(
                    "walk {walk} of epoch {epoch} did not read what the memory should hold"
                ));
            }
        }
        Ok(())
    }
}
