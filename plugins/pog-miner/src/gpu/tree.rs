//! A Merkle tree that stays on the device.

use anyhow::Result;
use rigboot_formats::{Hash, Hex};
use rigboot_proofs::tree::Key;

use super::accelerator::{Accelerator, Address, KernelArguments, KernelStep};

/// The tree is each level's address and size, with the leaves first.
pub struct DeviceTree(Vec<(Address, u32)>);

/// Returns the arguments that hash `nodes` nodes at `a` into their parents, side by side at `b`.
pub fn pairs(key: Key, a: Address, nodes: u32, b: Address) -> KernelArguments {
    KernelArguments {
        key,
        a,
        b,
        c: nodes.into(),
        count: nodes.div_ceil(2),
        m: u32::MAX,
        ..KernelArguments::default()
    }
}

fn node(device: &mut dyn Accelerator, level: Address, index: u64) -> Result<Hash> {
    let mut hash = Hex([0; 32]);
    device.read(level + 32 * index, &mut hash.0)?;
    Ok(hash)
}

impl DeviceTree {
    pub fn allocate(device: &mut dyn Accelerator, leaves: u32) -> Result<Self> {
        let sizes = Vec::from_iter(std::iter::successors(Some(leaves), |&size| {
            (size > 1).then(|| size.div_ceil(2))
        }));
        let start = device.allocate(sizes.iter().map(|&size| 32 * u64::from(size)).sum())?;
        let place = |next: &mut Address, size| {
            Some((std::mem::replace(next, *next + 32 * u64::from(size)), size))
        };
        Ok(Self(sizes.into_iter().scan(start, place).collect()))
    }

    pub fn leaves(&self) -> Address {
        self.0[0].0
    }

    /// Returns the root.
    pub fn build(&self, device: &mut dyn Accelerator, key: Key) -> Result<Hash> {
        for [(below, size), (above, _)] in self.0.array_windows() {
            device.launch(KernelStep::HashPairs, pairs(key, *below, *size, *above))?;
        }
        node(device, self.0[self.0.len() - 1].0, 0)
    }

    pub fn path(&self, device: &mut dyn Accelerator, leaf: u64) -> Result<Vec<Hash>> {
        let siblings = self
            .0
            .iter()
            .enumerate()
            .map(|(height, &(level, size))| (level, (leaf >> height) ^ 1, size));
        siblings
            .filter(|&(_, sibling, size)| sibling < size.into())
            .map(|(level, sibling, _)| node(device, level, sibling))
            .collect()
    }
}
