//! The product on a GPU, a pair of panels at a time. Only hashes and sums outlast their panels.

use anyhow::Result;
use rigboot_formats::Hash;
use rigboot_proofs::messages::Openings;
use rigboot_proofs::pog::task::{BLOCK_SIDE, Cell, K, ProductTask, TILE_SIDE, TILES_PER_BLOCK};
use rigboot_proofs::tree::Key;

use super::accelerator::{Accelerator, Address, Arithmetic, KernelArguments, KernelStep};
use super::tree::{DeviceTree, pairs};
use crate::block::{self, Block, Samples};

const BLOCK: u32 = BLOCK_SIDE as u32;
const TILE: u32 = TILE_SIDE as u32;
const DEPTH: u32 = K as u32;
/// This must match `kernels/layout.h`.
const GROUP: u32 = 128;

/// A span is the first line of a panel, and the panel's number of lines.
type Span = (u32, u32);

/// Room for two panels and their product.
pub struct Panels {
    pub a: Address,
    pub b: Address,
    cells: Address,
    lines: u32,
    arithmetic: Arithmetic,
}

fn generate(device: &mut dyn Accelerator, key: Key, a: Address, (m, lines): Span) -> Result<()> {
    device.launch(
        KernelStep::Generate,
        KernelArguments { key, a, m, count: lines * (DEPTH / 64), ..KernelArguments::default() },
    )
}

/// Adds the `m` vectors at `a`, each `n` long, to the one at `b`.
fn accumulate(device: &mut dyn Accelerator, a: Address, m: u32, n: u32, b: Address) -> Result<()> {
    device.launch(
        KernelStep::Accumulate,
        KernelArguments { a, b, m, n, count: n, ..KernelArguments::default() },
    )
}

impl Panels {
    /// Frees everything else on the device first.
    pub fn allocate(
        device: &mut dyn Accelerator,
        lines: u32,
        arithmetic: Arithmetic,
    ) -> Result<Self> {
        device.free_all()?;
        let mut per_line = |bytes: u32| device.allocate(u64::from(lines) * u64::from(bytes));
        Ok(Self {
            a: per_line(DEPTH)?,
            b: per_line(DEPTH)?,
            cells: per_line(4 * lines)?,
            lines,
            arithmetic,
        })
    }

    pub fn fill(
        &self,
        device: &mut dyn Accelerator,
        task: &ProductTask,
        rows: Span,
        columns: Span,
    ) -> Result<()> {
        generate(device, task.a_key, self.a, rows)?;
        generate(device, task.b_key, self.b, columns)
    }

    pub fn multiply(&self, device: &mut dyn Accelerator, m: u32, n: u32) -> Result<()> {
        device.multiply(
            self.arithmetic,
            KernelArguments {
                a: self.a,
                b: self.b,
                c: self.cells,
                m,
                n,
                ..KernelArguments::default()
            },
        )
    }

    /// Returns the product of the first 256 lines of each panel.
    pub fn first_block(&self, device: &mut dyn Accelerator) -> Result<Block> {
        self.multiply(device, BLOCK, BLOCK)?;
        Ok(device.read_vector::<i32>(self.cells, BLOCK_SIDE * BLOCK_SIDE)?.as_chunks().0.to_vec())
    }

    pub fn block(
        &self,
        device: &mut dyn Accelerator,
        task: &ProductTask,
        index: usize,
    ) -> Result<Block> {
        let side = task.size.blocks_per_side();
        let [rows, columns] =
            [index / side, index % side].map(|panel| (panel as u32 * BLOCK, BLOCK));
        self.fill(device, task, rows, columns)?;
        self.first_block(device)
    }

    fn spans(&self, task: &ProductTask) -> impl Iterator<Item = Span> + use<> {
        let side = task.size.get();
        let lines = self.lines;
        (0..side).step_by(lines as usize).map(move |first| (first, lines.min(side - first)))
    }
}

/// Freivalds' check, for the rows or for the columns.
struct FreivaldsSums {
    /// There is one weight for each line of the other direction.
    weights: Address,
    sums: Address,
    /// One pair of panels leaves its share of the sums here, tile by tile.
    parts: Address,
}

impl FreivaldsSums {
    fn allocate(device: &mut dyn Accelerator, side: u32, lines: u32) -> Result<Self> {
        Ok(Self {
            weights: device.upload(&block::random_weights(side as usize))?,
            sums: device.upload(&vec![0_u64; side as usize])?,
            parts: device.allocate(8 * u64::from(lines / TILE * lines))?,
        })
    }
}

pub struct Product {
    task: ProductTask,
    panels: Panels,
    block_roots: DeviceTree,
    rows: FreivaldsSums,
    columns: FreivaldsSums,
}

impl Product {
    pub fn commit(
        device: &mut dyn Accelerator,
        task: &ProductTask,
        arithmetic: Arithmetic,
    ) -> Result<(Self, Hash)> {
        let side = task.size.get();
        let lines = device.description().panel_lines.min(side);
        let product = Self {
            task: task.clone(),
            panels: Panels::allocate(device, lines, arithmetic)?,
            block_roots: DeviceTree::allocate(device, (side / BLOCK).pow(2))?,
            rows: FreivaldsSums::allocate(device, side, lines)?,
            columns: FreivaldsSums::allocate(device, side, lines)?,
        };
        let leaf_bytes = 32 * u64::from(lines / TILE).pow(2);
        let hashes = [device.allocate(leaf_bytes)?, device.allocate(leaf_bytes / 2)?];
        let panels = &product.panels;
        for rows in panels.spans(task) {
            generate(device, task.a_key, panels.a, rows)?;
            for columns in panels.spans(task) {
                generate(device, task.b_key, panels.b, columns)?;
                panels.multiply(device, rows.1, columns.1)?;
                product.digest(device, rows, columns, hashes)?;
            }
        }
        let root = product.block_roots.build(device, task.node_key)?;
        Ok((product, root))
    }

    /// Turns the current panels' cells into their blocks' roots, and adds the cells to the sums.
    fn digest(
        &self,
        device: &mut dyn Accelerator,
        (top, m): Span,
        (left, n): Span,
        [mut from, mut to]: [Address; 2],
    ) -> Result<()> {
        let Self { task, rows, columns, .. } = self;
        let mut nodes = (m / TILE) * (n / TILE);
        let at = |start: Address, line: u32| start + 8 * u64::from(line);
        let tiles = KernelArguments {
            leaf_key: task.leaf_key,
            a: self.panels.cells,
            b: from,
            c: at(rows.weights, left),
            d: at(columns.weights, top),
            e: rows.parts,
            f: columns.parts,
            count: nodes,
            m,
            n,
            ..KernelArguments::default()
        };
        device.launch(KernelStep::HashTiles, tiles)?;
        accumulate(device, rows.parts, n / TILE, m, at(rows.sums, top))?;
        accumulate(device, columns.parts, m / TILE, n, at(columns.sums, left))?;

        for _ in 1..TILES_PER_BLOCK.ilog2() {
            device.launch(KernelStep::HashPairs, pairs(task.node_key, from, nodes, to))?;
            std::mem::swap(&mut from, &mut to);
            nodes /= 2;
        }
        let across = task.size.get() / BLOCK;
        let first = self.block_roots.leaves() + 32 * u64::from(top / BLOCK * across + left / BLOCK);
        device.launch(
            KernelStep::HashPairs,
            KernelArguments { m: n / BLOCK, n: across, ..pairs(task.node_key, from, nodes, first) },
        )
    }

    pub fn open(&self, device: &mut dyn Accelerator, cells: &[Cell]) -> Result<Openings> {
        let task = &self.task;
        let mut samples = Samples::new(&self.task, cells);
        for index in samples.blocks() {
            let block = self.panels.block(device, task, index)?;
            samples.add(
                index,
                &block,
                &block::tree_of(&block, task)?,
                &self.block_roots.path(device, index as u64)?,
            );
        }
        Ok(Openings {
            samples: samples.finish(),
            bad_rows: self.mismatches(device, &self.rows, task.a_key, task.b_key)?,
            bad_columns: self.mismatches(device, &self.columns, task.b_key, task.a_key)?,
        })
    }

    /// Returns the lines whose sums differ from own · (other · weights).
    fn mismatches(
        &self,
        device: &mut dyn Accelerator,
        direction: &FreivaldsSums,
        own: Key,
        other: Key,
    ) -> Result<Vec<u32>> {
        let a = self.panels.a;
        let spare = self.panels.cells;
        let side = self.task.size.get() as usize;
        let folded = device.upload(&vec![0_u64; K])?;
        let expected = device.allocate(8 * side as u64)?;
        for span @ (first, lines) in self.panels.spans(&self.task) {
            generate(device, other, a, span)?;
            let b = direction.weights + 8 * u64::from(first);
            device.launch(
                KernelStep::Fold,
                KernelArguments {
                    a,
                    b,
                    c: spare,
                    count: lines / GROUP * (DEPTH / 4),
                    ..KernelArguments::default()
                },
            )?;
            accumulate(device, spare, lines / GROUP, DEPTH, folded)?;
        }
        for span @ (first, count) in self.panels.spans(&self.task) {
            generate(device, own, a, span)?;
            device.launch(
                KernelStep::Project,
                KernelArguments {
                    a,
                    b: folded,
                    c: expected + 8 * u64::from(first),
                    count,
                    ..KernelArguments::default()
                },
            )?;
        }
        Ok(block::mismatches(
            &device.read_vector(direction.sums, side)?,
            device.read_vector(expected, side)?,
        ))
    }
}
