//! One device's matrices, and how its product is committed to, sampled and checked.

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};
use rigboot_formats::Hash;
use serde::{Deserialize, Serialize};

use crate::Seed;
use crate::messages::{Opening, Openings, Tile};
use crate::tree::{self, Key, draws};

/// K is the inner dimension: A is N×K and B is K×N.
pub const K: usize = 16_384;
pub const BLOCK_SIDE: usize = 256;
pub const TILE_SIDE: usize = 16;
pub const TILES_PER_BLOCK: usize = (BLOCK_SIDE / TILE_SIDE).pow(2);
pub const SAMPLES: usize = 128;

/// N, the side of the product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "u32")]
pub struct Size(u32);

impl Size {
    pub const MIN: Self = Self(BLOCK_SIDE as u32);
    pub const MAX: Self = Self(1 << 20);

    /// Returns the largest valid size up to `side`, or else the smallest valid size.
    pub fn at_most(side: u32) -> Self {
        Self(side - side % Self::MIN.0).clamp(Self::MIN, Self::MAX)
    }

    pub fn get(self) -> u32 {
        self.0
    }

    pub fn blocks_per_side(self) -> usize {
        self.0 as usize / BLOCK_SIDE
    }

    /// Counts the multiplications and additions in the product.
    pub fn operations(self) -> f64 {
        2.0 * f64::from(self.0).powi(2) * K as f64
    }
}

impl TryFrom<u32> for Size {
    type Error = &'static str;

    fn try_from(side: u32) -> Result<Self, Self::Error> {
        let size = Self::at_most(side);
        if size.0 == side { Ok(size) } else { Err("N must be a multiple of 256 from 256 to 2^20") }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cell {
    pub row: usize,
    pub column: usize,
}

impl Cell {
    pub fn block(self, size: Size) -> usize {
        self.row / BLOCK_SIDE * size.blocks_per_side() + self.column / BLOCK_SIDE
    }

    pub fn tile_in_block(self) -> usize {
        let tile = |index| index % BLOCK_SIDE / TILE_SIDE;
        tile(self.row) * (BLOCK_SIDE / TILE_SIDE) + tile(self.column)
    }

    pub fn leaf(self, size: Size) -> u64 {
        self.block(size) as u64 * TILES_PER_BLOCK as u64 + self.tile_in_block() as u64
    }

    pub fn value_in(self, tile: &Tile) -> i32 {
        let position = self.row % TILE_SIDE * TILE_SIDE + self.column % TILE_SIDE;
        i32::from_le_bytes(tile.0.as_chunks().0[position])
    }
}

#[derive(Clone, Debug)]
pub struct ProductTask {
    pub size: Size,
    index: u32,
    pub a_key: Key,
    pub b_key: Key,
    pub leaf_key: Key,
    pub node_key: Key,
}

pub(super) fn derive_key(label: &str, random: &Seed, index: u32, size: u64) -> Key {
    let material = [&random.0[..], &index.to_le_bytes(), &size.to_le_bytes()].concat();
    blake3::derive_key(&format!("pog/1 {label}"), &material)
}

/// Returns row `index` of A or column `index` of B, according to the key. Entries lie in −32..=31.
pub fn entries(key: &Key, index: usize) -> [i8; K] {
    let mut line = [0; K];
    write_entries(key, index, &mut line);
    line
}

pub fn write_entries(key: &Key, index: usize, line: &mut [i8; K]) {
    let mut generator = ChaCha8Rng::from_seed(*key);
    generator.set_stream(index as u64);
    let bytes: &mut [u8] = bytemuck::cast_slice_mut(line);
    generator.fill_bytes(bytes);
    bytes.iter_mut().for_each(|byte| *byte = (*byte & 63).wrapping_sub(32));
}

impl ProductTask {
    /// `index` is the device's place in the challenge.
    pub fn new(seed: &Seed, index: u32, size: Size) -> Self {
        let [a_key, b_key, leaf_key, node_key] =
            ["A", "B", "leaf", "node"].map(|label| derive_key(label, seed, index, size.0.into()));
        Self { size, index, a_key, b_key, leaf_key, node_key }
    }

    /// Computes one cell of the product from the seed alone.
    pub fn cell(&self, cell: Cell) -> i32 {
        let row = entries(&self.a_key, cell.row);
        let column = entries(&self.b_key, cell.column);
        // Sixteen products fit in 16 bits. Wrapping only avoids the overflow checks, so that the
        // loop vectorises.
        let mut total = 0;
        for (row, column) in row.as_chunks::<1024>().0.iter().zip(column.as_chunks::<1024>().0) {
            let mut sums = [0_i16; 64];
            for (a, b) in row.as_chunks::<64>().0.iter().zip(column.as_chunks::<64>().0) {
                for ((sum, &a), &b) in sums.iter_mut().zip(a).zip(b) {
                    *sum = sum.wrapping_add(i16::from(a) * i16::from(b));
                }
            }
            total += sums.into_iter().fold(0_i32, |total, sum| total.wrapping_add(sum.into()));
        }
        total
    }

    pub fn leaf(&self, tile: &Tile) -> Hash {
        blake3::keyed_hash(&self.leaf_key, &tile.0).into()
    }

    pub fn samples(&self, pick: &Seed) -> [Cell; SAMPLES] {
        let side = u64::from(self.size.0);
        let mut number = draws(&derive_key("pick", pick, self.index, side));
        let mut draw = || (number() % side) as usize;
        std::array::from_fn(|_| Cell { row: draw(), column: draw() })
    }

    /// Checks the opening of one sample, and names the fault if there is one.
    pub fn check(&self, root: Hash, cell: Cell, opening: &Opening) -> Result<(), String> {
        let Cell { row, column } = cell;
        let leaves = (u64::from(self.size.0) / TILE_SIDE as u64).pow(2);
        let leaf = self.leaf(&opening.tile);
        if tree::root_from_path(&self.node_key, leaf, cell.leaf(self.size), leaves, &opening.path)
            != Some(root)
        {
            return Err(format!("cell ({row}, {column}) is not what the device committed to"));
        }
        match (cell.value_in(&opening.tile), self.cell(cell)) {
            (got, right) if got == right => Ok(()),
            (got, right) => Err(format!("cell ({row}, {column}) is {got}, and should be {right}")),
        }
    }

    /// Checks all samples, and the result of the device's self-check.
    pub fn check_all(&self, root: Hash, pick: &Seed, openings: &Openings) -> Result<(), String> {
        let Openings { samples, bad_rows, bad_columns } = openings;
        if !bad_rows.is_empty() || !bad_columns.is_empty() {
            let [rows, columns] = [bad_rows, bad_columns].map(|list| &list[..list.len().min(8)]);
            return Err(format!("its self-check failed at rows {rows:?}, columns {columns:?}"));
        }
        if samples.len() != SAMPLES {
            return Err(format!("it opened {} samples, not {SAMPLES}", samples.len()));
        }
        self.samples(pick)
            .into_iter()
            .zip(samples)
            .try_for_each(|(cell, opening)| self.check(root, cell, opening))
    }
}
