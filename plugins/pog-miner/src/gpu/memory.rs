//! The memory proof on a GPU. It keeps one epoch's tree, and walks an epoch again to open it.

use anyhow::{Context, Result};
use rigboot_formats::{Hash, megabytes};
use rigboot_proofs::Seed;
use rigboot_proofs::pog::vram::{CELL_BYTES, MemoryTask};
use rigboot_proofs::tree::Key;

use super::accelerator::{Accelerator, Address, KernelArguments, KernelStep};
use super::tree::DeviceTree;

/// Drivers limit one allocation, and the time of one launch. Slabs of 128 MiB suit them all.
const MAX_SLAB_LOG: u32 = 21;
/// Even the smallest memory has several slabs, so that it runs the same code as the largest.
const MIN_SLABS: u64 = 8;

pub struct FilledMemory {
    task: MemoryTask,
    /// The list of the slabs' addresses lies here.
    slabs: Address,
    slab_log: u32,
    tree: DeviceTree,
    epoch_keys: Vec<Key>,
}

impl FilledMemory {
    pub fn fill(device: &mut dyn Accelerator, task: &MemoryTask) -> Result<Self> {
        device.free_all()?;
        let no_room =
            || format!("cannot allocate the {} to prove", megabytes(task.cells() * CELL_BYTES));
        let tree = DeviceTree::allocate(device, task.walks_per_epoch().try_into()?)
            .with_context(no_room)?;
        let slab_log = (task.cells() / MIN_SLABS).ilog2().min(MAX_SLAB_LOG);
        let mut slabs = Vec::new();
        for first in (0..task.cells()).step_by(1 << slab_log) {
            let count = (task.cells() - first).min(1 << slab_log);
            let a = device.allocate(count * CELL_BYTES).with_context(no_room)?;
            device.launch(
                KernelStep::FillCells,
                KernelArguments {
                    key: task.fill_key,
                    a,
                    b: first,
                    count: count as u32,
                    ..KernelArguments::default()
                },
            )?;
            slabs.push(a);
        }
        let slabs = device.upload(&slabs)?;
        device.finish()?;
        Ok(Self { task: task.clone(), slabs, slab_log, tree, epoch_keys: Vec::new() })
    }

    fn epoch(&self, device: &mut dyn Accelerator, key: Key) -> Result<Hash> {
        let Self { task, tree, .. } = self;
        let walks = KernelArguments {
            key,
            leaf_key: task.leaf_key,
            a: self.slabs,
            b: tree.leaves(),
            c: task.cells(),
            m: self.slab_log,
            count: task.walks_per_epoch().try_into()?,
            ..KernelArguments::default()
        };
        device.launch(KernelStep::Walk, walks)?;
        tree.build(device, task.node_key)
    }

    pub fn walk(&mut self, device: &mut dyn Accelerator, nonce: &Seed) -> Result<Vec<Hash>> {
        let mut key = self.task.first_epoch_key(nonce);
        let mut roots = Vec::new();
        self.epoch_keys.clear();
        for _ in 0..self.task.epochs.get() {
            let root = self.epoch(device, key)?;
            self.epoch_keys.push(key);
            roots.push(root);
            key = MemoryTask::next_epoch_key(&key, root);
        }
        Ok(roots)
    }

    pub fn open(
        &self,
        device: &mut dyn Accelerator,
        samples: &[(usize, u64)],
    ) -> Result<Vec<Vec<Hash>>> {
        let mut paths = vec![Vec::new(); samples.len()];
        let mut loaded_epoch = None;
        let mut order = Vec::from_iter(samples.iter().zip(&mut paths));
        order.sort();
        for (&(epoch, walk), path) in order {
            if loaded_epoch.replace(epoch) != Some(epoch) {
                self.epoch(
                    device,
                    *self.epoch_keys.get(epoch).context("that epoch was never walked")?,
                )?;
            }
            *path = self.tree.path(device, walk)?;
        }
        Ok(paths)
    }
}
