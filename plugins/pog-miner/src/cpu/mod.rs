//! The CPU back end. It keeps one hash for each block, and computes a block again to open it.

pub mod kernel;
mod self_check;

use anyhow::{Context, Result, anyhow, ensure};
use kernel::Kernel;
use parking_lot::Mutex;
use rigboot_formats::{Hash, Hex};
use rigboot_proofs::messages::{Facts, Openings};
use rigboot_proofs::pog::task::{BLOCK_SIDE, Cell, K, ProductTask, Size, write_entries};
use rigboot_proofs::tree::{Key, Tree};
use self_check::SelfCheck;

use crate::block::{self, Block, Samples};
use crate::device::Device;

/// A thread holds this many panels of A, of 4 MiB each, and makes each panel of B once for them.
const ROW_PANELS: usize = 4;

pub struct Cpu {
    kernel: Kernel,
    commitment: Option<Commitment>,
}

struct Commitment {
    task: ProductTask,
    block_roots: Tree,
    self_check: SelfCheck,
}

/// Generates the first `count` lines of panel `index`.
pub fn panel(key: &Key, index: usize, count: usize) -> Vec<[i8; K]> {
    let mut lines = vec![[0; K]; count];
    fill_panel(&mut lines, key, index);
    lines
}

fn fill_panel(lines: &mut [[i8; K]], key: &Key, index: usize) {
    (index * BLOCK_SIDE..).zip(lines).for_each(|(number, line)| write_entries(key, number, line));
}

/// The panel that a thread generated last, kept in case the next block needs it too.
#[derive(Default)]
struct CachedPanel {
    index: Option<usize>,
    lines: Vec<[i8; K]>,
}

impl CachedPanel {
    fn get(&mut self, key: &Key, index: usize) -> &[[i8; K]] {
        if self.index.replace(index) != Some(index) {
            self.lines.resize(BLOCK_SIDE, [0; K]);
            fill_panel(&mut self.lines, key, index);
        }
        &self.lines
    }
}

impl Cpu {
    pub fn with_kernel(kernel: Kernel) -> Self {
        Self { kernel, commitment: None }
    }

    pub fn tested() -> Result<Self> {
        let task = ProductTask::new(&Hex::random()?, 0, Size::MIN);
        let mut rows = panel(&task.a_key, 0, 4);
        let mut columns = panel(&task.b_key, 0, 4);
        rows[0] = [-32; K];
        columns[0] = [-32; K];
        let block = kernel::multiply(&rows, &columns);
        let right = [1 << 24, task.cell(Cell { row: 3, column: 2 })];
        ensure!([block[0][0], block[3][2]] == right, "it fails its test at the start");
        Ok(Self::with_kernel(kernel::multiply))
    }

    /// Computes the listed blocks on all cores, and hands each to `take` with its tree.
    fn each_block(
        &self,
        task: &ProductTask,
        blocks: &[usize],
        take: impl FnMut(usize, &Block, Tree) + Send,
    ) -> Result<()> {
        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        let side = task.size.blocks_per_side();
        let take = Mutex::new(take);
        let kernel = self.kernel;
        let compute = |share: &[usize]| -> Result<()> {
            let mut row_panels: [CachedPanel; ROW_PANELS] = Default::default();
            let mut column_panel = CachedPanel::default();
            for &index in share {
                let rows = row_panels[index / side % ROW_PANELS].get(&task.a_key, index / side);
                let columns = column_panel.get(&task.b_key, index % side);
                let block = kernel(rows, columns);
                let tree = block::tree_of(&block, task)?;
                take.lock()(index, &block, tree);
            }
            Ok(())
        };
        let mut order = blocks.to_vec();
        order.sort_by_key(|index| (index / side / ROW_PANELS, index % side));
        std::thread::scope(|scope| {
            let shares = order.chunks(order.len().div_ceil(threads).max(1));
            let workers = Vec::from_iter(shares.map(|share| scope.spawn(|| compute(share))));
            workers
                .into_iter()
                .try_for_each(|worker| worker.join().map_err(|_| anyhow!("a thread panicked"))?)
        })
    }
}

impl Device for Cpu {
    fn facts(&self) -> Facts {
        let text = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let name = text
            .lines()
            .find_map(|line| Some(line.strip_prefix("model name")?.split_once(':')?.1.trim()));
        Facts {
            name: name.unwrap_or("CPU").into(),
            backend: format!("cpu {}", kernel::available()[0].0),
            ..Facts::default()
        }
    }

    fn commit(&mut self, task: &ProductTask) -> Result<Hash> {
        let side = task.size.blocks_per_side();
        let mut roots = vec![Hex([0; 32]); side * side];
        let mut self_check = SelfCheck::new(side * BLOCK_SIDE);
        self.each_block(task, &Vec::from_iter(0..side * side), |index, block, tree| {
            roots[index] = tree.root();
            self_check.add_block(index / side, index % side, block);
        })?;
        let block_roots = Tree::new(&task.node_key, roots).context("the product is empty")?;
        let root = block_roots.root();
        self.commitment = Some(Commitment { task: task.clone(), block_roots, self_check });
        Ok(root)
    }

    fn open(&mut self, cells: &[Cell]) -> Result<Openings> {
        let Commitment { task, block_roots, self_check } =
            self.commitment.take().context("there is no commitment to open")?;
        let mut samples = Samples::new(&task, cells);
        self.each_block(&task, &samples.blocks(), |index, block, tree| {
            samples.add(index, block, &tree, &block_roots.path(index))
        })?;
        Ok(Openings {
            samples: samples.finish(),
            bad_rows: self_check.bad_rows(&task),
            bad_columns: self_check.bad_columns(&task),
        })
    }
}
