//! A block is 256 by 256 cells of the product. It is the unit that the host hashes and opens.

use anyhow::{Context, Result};
use rigboot_formats::{Hash, Hex};
use rigboot_proofs::messages::{Opening, Tile};
use rigboot_proofs::pog::task::{BLOCK_SIDE, Cell, ProductTask, TILE_SIDE, TILES_PER_BLOCK};
use rigboot_proofs::tree::Tree;

pub type Block = Vec<[i32; BLOCK_SIDE]>;

fn tile(block: &Block, place: usize) -> Tile {
    let tiles_per_side = BLOCK_SIDE / TILE_SIDE;
    let rows = &block[place / tiles_per_side * TILE_SIDE..];
    let left = place % tiles_per_side * TILE_SIDE;
    let mut tile = Hex([0; _]);
    for (bytes, row) in tile.0.chunks_mut(4 * TILE_SIDE).zip(rows) {
        bytes.copy_from_slice(bytemuck::cast_slice(&row[left..][..TILE_SIDE]));
    }
    tile
}

pub fn tree_of(block: &Block, task: &ProductTask) -> Result<Tree> {
    let leaves = (0..TILES_PER_BLOCK).map(|place| task.leaf(&tile(block, place)));
    Tree::new(&task.node_key, leaves.collect()).context("a block has no tiles")
}

/// The samples of one round, filled in block by block.
pub struct Samples<'a> {
    task: &'a ProductTask,
    cells: &'a [Cell],
    openings: Vec<Option<Opening>>,
}

impl<'a> Samples<'a> {
    pub fn new(task: &'a ProductTask, cells: &'a [Cell]) -> Self {
        Self { task, cells, openings: vec![None; cells.len()] }
    }

    /// Lists the blocks that hold samples, in order and each once.
    pub fn blocks(&self) -> Vec<usize> {
        let all = self.cells.iter().map(|cell| cell.block(self.task.size));
        std::collections::BTreeSet::from_iter(all).into_iter().collect()
    }

    /// `path` leads from the block's root to the product's.
    pub fn add(&mut self, index: usize, block: &Block, tree: &Tree, path: &[Hash]) {
        for (cell, opening) in self.cells.iter().zip(&mut self.openings) {
            if cell.block(self.task.size) == index {
                let place = cell.tile_in_block();
                *opening = Some(Opening {
                    tile: tile(block, place),
                    path: [&tree.path(place), path].concat(),
                });
            }
        }
    }

    pub fn finish(self) -> Vec<Opening> {
        self.openings.into_iter().flatten().collect()
    }
}

/// Draws the weights for Freivalds' check. They are odd, because an odd weight cannot cancel an
/// error modulo 2^64.
pub fn random_weights(count: usize) -> Vec<u64> {
    (0..count).map(|_| fastrand::u64(..) | 1).collect()
}

/// Returns the first few places at which the sums differ from the expected ones.
pub fn mismatches(sums: &[u64], expected: impl IntoIterator<Item = u64>) -> Vec<u32> {
    let wrong =
        (0..).zip(sums.iter().zip(expected)).filter(|(_, (sum, expected))| **sum != *expected);
    wrong.map(|(index, _)| index).take(64).collect()
}
