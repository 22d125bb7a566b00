//! The functions that make each table's entries, one at a time. All bit strings are big-endian.

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

use super::K;
use crate::Seed;

pub const TABLES: usize = 7;
/// A y has this many bits more than an x.
pub const EXTRA_BITS: u32 = 6;
/// The y values of a bucket form a grid.
pub const ROWS: u32 = 119;
pub const COLUMNS: u32 = 127;
pub const BUCKET_SPAN: u32 = ROWS * COLUMNS;
/// A left entry has one target in each of this many rows, from its own on.
pub const TARGETS: u32 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TableEntry {
    pub y: u32,
    pub metadata: u128,
}

/// `count` is from 1 to 120. Bits past the end read as zero.
pub(super) fn read_bits(bytes: &[u8], first: u32, count: u32) -> u128 {
    let rest = bytes.get(first as usize / 8..).unwrap_or_default();
    let window = rest.first_chunk().copied().unwrap_or_else(|| {
        let mut padded = [0; 16];
        padded[..rest.len()].copy_from_slice(rest);
        padded
    });
    u128::from_be_bytes(window) << (first % 8) >> (128 - count)
}

/// The target bits must still be zero. `count` is from 1 to 120.
pub(super) fn write_bits(bytes: &mut [u8], first: u32, count: u32, value: u128) {
    let rest = &mut bytes[first as usize / 8..];
    let bits = value << (128 - count) >> (first % 8);
    match rest.first_chunk_mut() {
        Some(window) => *window = (u128::from_be_bytes(*window) | bits).to_be_bytes(),
        None => rest.iter_mut().zip(bits.to_be_bytes()).for_each(|(byte, bits)| *byte |= bits),
    }
}

/// ChaCha8's keystream, which has K bits for each x.
pub struct Keystream(ChaCha8Rng);

impl Keystream {
    pub fn new(seed: &Seed) -> Self {
        Self(ChaCha8Rng::from_seed(seed.0))
    }

    /// Reads the keystream from the 32-bit word `word` on.
    pub fn read(&mut self, word: u32, bytes: &mut [u8]) {
        self.0.set_word_pos(word.into());
        self.0.fill_bytes(bytes);
    }

    /// Returns table 1's entry for `x`, which must be below 2^K.
    pub fn entry(&mut self, k: K, x: u32) -> TableEntry {
        let first = k.get() * x;
        let mut bytes = [0; 8];
        self.read(first / 32, &mut bytes);
        let field = read_bits(&bytes, first % 32, k.get()) as u32;
        TableEntry { y: field << EXTRA_BITS | x >> (k.get() - EXTRA_BITS), metadata: x.into() }
    }
}

/// Returns the column of a left entry's target in the row that is `step` below the entry's own.
/// `parity` is that of the left bucket's number.
pub const fn target_column(column: u32, step: u32, parity: u32) -> u32 {
    (column + (2 * step + parity).pow(2)) % COLUMNS
}

pub fn matches(left_y: u32, right_y: u32) -> bool {
    let place = |y: u32| (y / BUCKET_SPAN, y % BUCKET_SPAN / COLUMNS, y % COLUMNS);
    let (bucket, row, column) = place(left_y);
    let (right_bucket, right_row, right_column) = place(right_y);
    let step = (right_row + ROWS - row) % ROWS;
    right_bucket == bucket + 1
        && step < TARGETS
        && right_column == target_column(column, step, bucket % 2)
}

/// Tables 2 and 3 carry both parents' metadata on. Later ones take theirs from the hash.
pub fn joins_metadata(table: usize) -> bool {
    table <= 3
}

/// Makes an entry of `table`, from 2 to 7, out of a pair from the table before.
pub fn combine(k: K, table: usize, left: TableEntry, right: TableEntry) -> TableEntry {
    let y_bits = k.y_bits();
    let parent_bits = k.metadata_bits(table - 1);
    let mut input = [0; 48];
    write_bits(&mut input, 0, y_bits, left.y.into());
    write_bits(&mut input, y_bits, parent_bits, left.metadata);
    write_bits(&mut input, y_bits + parent_bits, parent_bits, right.metadata);
    let hash = blake3::hash(&input[..(y_bits + 2 * parent_bits).div_ceil(8) as usize]);
    let metadata = match k.metadata_bits(table) {
        0 => 0,
        _ if joins_metadata(table) => left.metadata << parent_bits | right.metadata,
        bits => read_bits(hash.as_bytes(), y_bits, bits),
    };
    TableEntry { y: read_bits(hash.as_bytes(), 0, y_bits) as u32, metadata }
}
