//! The CPU back end. It keeps one hash for each block, and computes a block again to open it.

pub mod kernel;
mod self_check;

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};
use kernel::{Block, Panel};
use rigboot_formats::{Hash, Hex};
use rigboot_proofs::pog::CPU_DEVICE;
use rigboot_proofs::pog::messages::{Opening, Openings, Tile};
use rigboot_proofs::pog::task::{BLOCK_SIDE, Cell, K, TILE_SIDE, TILES_PER_BLOCK, Task, entries};
use rigboot_proofs::tree::{Key, Tree};
use self_check::SelfCheck;

use crate::Device;

/// Multiplies 256 rows by 256 columns.
pub type Kernel = fn(&Panel, &Panel) -> Block;

pub struct Cpu {
    kernel: Kernel,
    commitment: Option<Commitment>,
}

struct Commitment {
    task: Task,
    block_roots: Tree,
    self_check: SelfCheck,
}

impl Default for Cpu {
    fn default() -> Self {
        Self::with_kernel(kernel::multiply)
    }
}

impl Cpu {
    pub fn with_kernel(kernel: Kernel) -> Self {
        Self { kernel, commitment: None }
    }

    /// Computes the listed blocks on all cores, and hands each to `take` with its tree.
    fn each_block(
        &self,
        task: &Task,
        blocks: &[usize],
        take: impl FnMut(usize, &Block, Tree) + Send,
    ) {
        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        let (side, take) = (task.size.blocks_per_side(), Mutex::new(take));
        let compute = |share: &[usize]| {
            let (mut rows, mut columns) = (vec![[0; K]; BLOCK_SIDE], vec![[0; K]; BLOCK_SIDE]);
            for same_rows in share.chunk_by(|a, b| a / side == b / side) {
                fill_panel(&mut rows, &task.a_key, same_rows[0] / side);
                for &index in same_rows {
                    fill_panel(&mut columns, &task.b_key, index % side);
                    let block = (self.kernel)(&rows, &columns);
                    let leaves = (0..TILES_PER_BLOCK).map(|place| task.leaf(&tile(&block, place)));
                    if let Some(tree) = Tree::new(&task.node_key, leaves.collect()) {
                        take.lock().unwrap_or_else(PoisonError::into_inner)(index, &block, tree);
                    }
                }
            }
        };
        std::thread::scope(|scope| {
            for share in blocks.chunks(blocks.len().div_ceil(threads).max(1)) {
                scope.spawn(|| compute(share));
            }
        });
    }
}

fn fill_panel(panel: &mut Panel, key: &Key, panel_index: usize) {
    for (index, line) in (panel_index * BLOCK_SIDE..).zip(panel) {
        line.iter_mut().zip(entries(key, index)).for_each(|(wide, entry)| *wide = entry.into());
    }
}

fn tile(block: &Block, place: usize) -> Tile {
    let tiles_per_side = BLOCK_SIDE / TILE_SIDE;
    let rows = &block[place / tiles_per_side * TILE_SIDE..][..TILE_SIDE];
    let cells = rows.iter().flat_map(|row| &row[place % tiles_per_side * TILE_SIDE..][..TILE_SIDE]);
    let mut tile = Hex([0; _]);
    tile.0
        .as_chunks_mut()
        .0
        .iter_mut()
        .zip(cells)
        .for_each(|(bytes, cell)| *bytes = cell.to_le_bytes());
    tile
}

impl Device for Cpu {
    fn id(&self) -> &str {
        CPU_DEVICE
    }

    fn commit(&mut self, task: &Task) -> Result<Hash> {
        let side = task.size.blocks_per_side();
        let mut roots = vec![Hex([0; 32]); side * side];
        let mut self_check = SelfCheck::new(side * BLOCK_SIDE);
        self.each_block(task, &Vec::from_iter(0..side * side), |index, block, tree| {
            roots[index] = tree.root();
            self_check.add_block(index / side, index % side, block);
        });
        let block_roots = Tree::new(&task.node_key, roots).context("the product is empty")?;
        let root = block_roots.root();
        self.commitment = Some(Commitment { task: task.clone(), block_roots, self_check });
        Ok(root)
    }

    fn open(&mut self, cells: &[Cell]) -> Result<Openings> {
        let Commitment { task, block_roots, self_check } =
            self.commitment.take().context("there is no commitment to open")?;
        let blocks: BTreeSet<usize> = cells.iter().map(|cell| cell.block(task.size)).collect();
        let mut samples = vec![None; cells.len()];
        self.each_block(&task, &Vec::from_iter(blocks), |index, block, tree| {
            for (cell, sample) in cells.iter().zip(&mut samples) {
                if cell.block(task.size) == index {
                    let place = cell.tile_in_block();
                    let path = [tree.path(place), block_roots.path(index)].concat();
                    *sample = Some(Opening { tile: tile(block, place), path });
                }
            }
        });
        Ok(Openings {
            samples: samples.into_iter().flatten().collect(),
            bad_rows: self_check.bad_rows(&task),
            bad_columns: self_check.bad_columns(&task),
        })
    }
}
