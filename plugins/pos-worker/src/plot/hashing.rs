//! Makes the next table's records from pairs, eight at a time.
//!
//! BLAKE3 is written out here, since the `blake3` crate hashes in parallel only whole blocks.

use rigboot_proofs::pos::K;
use rigboot_proofs::pos::functions::joins_metadata;

pub const LANES: usize = 8;
/// The widest record, at K = 25, has this many words.
pub const MAX_WIDTH: usize = 5;
/// The longest input has this many words.
const INPUT_WORDS: usize = 8;

const IV: [u32; 8] = [
    0x6a09_e667,
    0xbb67_ae85,
    0x3c6e_f372,
    0xa54f_f53a,
    0x510e_527f,
    0x9b05_688c,
    0x1f83_d9ab,
    0x5be0_cd19,
];
/// The block starts and ends its chunk, which is the root.
const FLAGS: u32 = 1 | 2 | 8;
const PERMUTATION: [usize; 16] = [2, 6, 3, 10, 7, 0, 4, 13, 1, 11, 12, 5, 9, 14, 15, 8];

/// Lanes hold eight records, word by word.
pub type Lanes = [[u32; LANES]; MAX_WIDTH];

#[derive(Clone, Copy, Default)]
#[repr(align(32))]
pub struct Batch {
    pub left: Lanes,
    pub right: Lanes,
    pub made: Lanes,
}

/// Where the fields lie for one table.
pub struct RecordLayout {
    y_mask: u32,
    /// The right record's metadata moves this far, to follow the left record's.
    parent_bits: u32,
    input_bytes: u32,
    /// These masks select the bits of the new record that come from the hash, and those that come
    /// from the hash's input.
    from_hash: [u32; MAX_WIDTH],
    from_input: [u32; MAX_WIDTH],
}

impl RecordLayout {
    pub fn new(k: K, table: usize) -> Self {
        let first_bits = |bits: u32| -> [u32; MAX_WIDTH] {
            std::array::from_fn(|word| {
                !u32::MAX.unbounded_shr(bits.saturating_sub(32 * word as u32))
            })
        };
        let y = first_bits(k.y_bits());
        let record = first_bits(k.y_bits() + k.metadata_bits(table));
        let parent_bits = k.metadata_bits(table - 1);
        let from_hash = if joins_metadata(table) { y } else { record };
        Self {
            y_mask: y[0],
            parent_bits,
            input_bytes: (k.y_bits() + 2 * parent_bits).div_ceil(8),
            from_hash,
            from_input: std::array::from_fn(|word| record[word] & !from_hash[word]),
        }
    }
}

/// A 32-bit word in each of one or more lanes.
pub trait Word: Copy {
    const LANES: usize;

    fn splat(word: u32) -> Self;
    fn load(lanes: &[u32]) -> Self;
    fn store(self, lanes: &mut [u32]);
    fn add(self, other: Self) -> Self;
    fn and(self, other: Self) -> Self;
    fn xor(self, other: Self) -> Self;
    /// A shift by 32 gives zero.
    fn shift_left(self, bits: u32) -> Self;
    fn shift_right(self, bits: u32) -> Self;
    fn rotate_right(self, bits: u32) -> Self;
    fn swap_bytes(self) -> Self;
}

impl Word for u32 {
    const LANES: usize = 1;

    fn splat(word: u32) -> Self {
        word
    }

    fn load(lanes: &[u32]) -> Self {
        lanes[0]
    }

    fn store(self, lanes: &mut [u32]) {
        lanes[0] = self;
    }

    fn add(self, other: Self) -> Self {
        self.wrapping_add(other)
    }

    fn and(self, other: Self) -> Self {
        self & other
    }

    fn xor(self, other: Self) -> Self {
        self ^ other
    }

    fn shift_left(self, bits: u32) -> Self {
        self.unbounded_shl(bits)
    }

    fn shift_right(self, bits: u32) -> Self {
        self.unbounded_shr(bits)
    }

    fn rotate_right(self, bits: u32) -> Self {
        self.rotate_right(bits)
    }

    fn swap_bytes(self) -> Self {
        self.swap_bytes()
    }
}

/// Applies half of BLAKE3's G to four columns or diagonals. They go step by step together, so that
/// the processor always has four independent instructions at hand.
#[inline(always)]
fn mix<W: Word>(state: &mut [W; 16], groups: [[usize; 4]; 4], words: [W; 4], bits: [u32; 2]) {
    for ([a, b, _, _], word) in groups.into_iter().zip(words) {
        state[a] = state[a].add(word).add(state[b]);
    }
    for [a, _, _, d] in groups {
        state[d] = state[d].xor(state[a]).rotate_right(bits[0]);
    }
    for [_, _, c, d] in groups {
        state[c] = state[c].add(state[d]);
    }
    for [_, b, c, _] in groups {
        state[b] = state[b].xor(state[c]).rotate_right(bits[1]);
    }
}

#[inline(always)]
fn round<W: Word>(state: &mut [W; 16], message: &mut [W; 16]) {
    const COLUMNS: [[usize; 4]; 4] = [[0, 4, 8, 12], [1, 5, 9, 13], [2, 6, 10, 14], [3, 7, 11, 15]];
    const DIAGONALS: [[usize; 4]; 4] =
        [[0, 5, 10, 15], [1, 6, 11, 12], [2, 7, 8, 13], [3, 4, 9, 14]];
    let m = *message;
    mix(state, COLUMNS, [m[0], m[2], m[4], m[6]], [16, 12]);
    mix(state, COLUMNS, [m[1], m[3], m[5], m[7]], [8, 7]);
    mix(state, DIAGONALS, [m[8], m[10], m[12], m[14]], [16, 12]);
    mix(state, DIAGONALS, [m[9], m[11], m[13], m[15]], [8, 7]);
    for (word, &from) in message.iter_mut().zip(&PERMUTATION) {
        *word = m[from];
    }
}

/// The seven rounds are written out, so that the message's zero words cost nothing.
#[inline(always)]
fn compress<W: Word>(mut message: [W; 16], bytes: u32) -> [W; 16] {
    let [a, b, c, d, e, f, g, h] = IV;
    let mut state = [W::splat(0); 16];
    for (own, word) in
        state.iter_mut().zip([a, b, c, d, e, f, g, h, a, b, c, d, 0, 0, bytes, FLAGS])
    {
        *own = W::splat(word);
    }
    round(&mut state, &mut message);
    round(&mut state, &mut message);
    round(&mut state, &mut message);
    round(&mut state, &mut message);
    round(&mut state, &mut message);
    round(&mut state, &mut message);
    round(&mut state, &mut message);
    state
}

/// This function is always inlined, and has no closures that compute, so that all of it is compiled
/// with its caller's instruction set.
#[inline(always)]
pub fn combine<W: Word>(layout: &RecordLayout, batches: &mut [Batch]) {
    let skipped = layout.parent_bits as usize / 32 % 4;
    let shift = layout.parent_bits % 32;
    for Batch { left, right, made } in batches {
        for lane in (0..LANES).step_by(W::LANES) {
            let mut input = [W::splat(0); INPUT_WORDS + 1];
            for (own, word) in input.iter_mut().zip(&*left) {
                *own = W::load(&word[lane..]);
            }
            for (place, word) in right.iter().enumerate() {
                let mask = if place == 0 { !layout.y_mask } else { u32::MAX };
                let bits = W::load(&word[lane..]).and(W::splat(mask));
                let place = skipped + place;
                input[place] = input[place].xor(bits.shift_right(shift));
                input[place + 1] = input[place + 1].xor(bits.shift_left(32 - shift));
            }
            let mut message = [W::splat(0); 16];
            for (own, word) in message.iter_mut().zip(&input[..INPUT_WORDS]) {
                *own = word.swap_bytes();
            }
            let state = compress(message, layout.input_bytes);
            for (place, word) in made.iter_mut().enumerate() {
                let hash = state[place].xor(state[place + 8]).swap_bytes();
                let kept = input[place].and(W::splat(layout.from_input[place]));
                hash.and(W::splat(layout.from_hash[place])).xor(kept).store(&mut word[lane..]);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use rigboot_proofs::pos::functions::{self, TableEntry};

    use super::*;
    use crate::plot::Kernel;

    fn record(k: K, table: usize, entry: TableEntry) -> [u32; MAX_WIDTH] {
        let bits =
            |value: u128, count: u32| (0..count).rev().map(move |bit| (value >> bit) as u32 & 1);
        let all =
            bits(entry.y.into(), k.y_bits()).chain(bits(entry.metadata, k.metadata_bits(table)));
        let mut words = [0; _];
        all.enumerate().for_each(|(place, bit)| words[place / 32] |= bit << (31 - place % 32));
        words
    }

    #[test]
    fn each_kernel_agrees_with_the_verifier_at_every_k_and_table() {
        let mut random = fastrand::Rng::with_seed(1);
        for (k, table) in (15..=25).flat_map(|k| (2..=7).map(move |table| (k, table))) {
            let k = K::try_from(k).unwrap();
            let mut batch = [Batch::default()];
            let wanted: [_; LANES] = std::array::from_fn(|lane| {
                let [Batch { left, right, .. }] = &mut batch;
                let [left, right] = [left, right].map(|side| {
                    let metadata = random.u128(..1 << k.metadata_bits(table - 1));
                    let entry = TableEntry { y: random.u32(..1 << k.y_bits()), metadata };
                    side.iter_mut()
                        .zip(record(k, table - 1, entry))
                        .for_each(|(own, word)| own[lane] = word);
                    entry
                });
                record(k, table, functions::combine(k, table, left, right))
            });
            for kernel in [Kernel::SCALAR, Kernel::fastest()] {
                let mut batch = batch;
                kernel.combine(&RecordLayout::new(k, table), &mut batch);
                let made = std::array::from_fn(|lane| batch[0].made.map(|word| word[lane]));
                assert_eq!(made, wanted, "K = {k}, table {table}, {kernel:?}");
            }
        }
    }
}
