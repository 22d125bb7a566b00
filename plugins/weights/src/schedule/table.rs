//! All that the ranks of one side hold, by tensor.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::layout::{Inventory, TensorLayout, agree_beside, length_of};
use crate::rank::{Rank, Side};
use crate::tensor::{Dtype, Tensor};

/// Keeps every sum of bytes from overflow.
const MAX_BYTES: u64 = 1 << 56;

/// One rank's copy of a tensor, or of a shard.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(from = "Packed", into = "Packed")]
pub struct Holder {
    pub rank: u32,
    /// The tensor's index in that rank's inventory.
    pub index: u32,
    /// The index of the tensor's block scales, if it is quantised.
    pub scales: Option<u32>,
    /// The length along the sharded dimension.
    pub length: u64,
}

type Packed = (u32, u32, Option<u32>, u64);

impl From<Packed> for Holder {
    fn from((rank, index, scales, length): Packed) -> Self {
        Self { rank, index, scales, length }
    }
}

impl From<Holder> for Packed {
    fn from(Holder { rank, index, scales, length }: Holder) -> Self {
        (rank, index, scales, length)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HeldTensor {
    /// The tensor as its first holder has it.
    pub tensor: Tensor,
    pub placement: TensorLayout,
    /// The holders in the order of their ranks. Holder n has shard n, modulo the number of shards.
    pub holders: Vec<Holder>,
}

impl HeldTensor {
    /// Returns where each shard begins, and where the last one ends.
    pub fn cuts(&self, side: Side) -> Result<Vec<u64>> {
        let shards = self.placement.shards_among(self.holders.len())?;
        for (first, copy) in self.holders[..shards].iter().cycle().zip(&self.holders) {
            ensure!(
                first.length == copy.length,
                "{} and {} should hold the same shard, and have lengths of {} and {}",
                side.rank(first.rank),
                side.rank(copy.rank),
                first.length,
                copy.length
            );
        }
        let ends = self.holders[..shards].iter().scan(0, |end, holder| {
            *end += holder.length;
            Some(*end)
        });
        Ok([0].into_iter().chain(ends).collect())
    }

    /// Returns the tensor that the shards make up.
    pub fn whole(&self, cuts: &[u64]) -> Result<Tensor> {
        let mut whole = self.tensor.clone();
        if let Some((dimension, &length)) = self.placement.shard.zip(cuts.last()) {
            whole.shape[dimension] = length;
        }
        whole.check().map(|()| whole)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TensorTable {
    pub(super) entries: BTreeMap<String, HeldTensor>,
    idle_rules: BTreeSet<String>,
    ranks: u32,
    bytes: u64,
}

impl TensorTable {
    /// Senders must be added in the order of their ranks.
    pub fn add_sender(&mut self, inventory: Inventory) -> Result<()> {
        self.add(Side::Sender, inventory, &HashMap::new())
    }

    /// Receivers must be added in the order of their ranks.
    pub fn add_receiver(&mut self, inventory: Inventory, senders: &Self) -> Result<()> {
        let rank = Side::Receiver.rank(self.ranks);
        let tensors = || (0..).zip(&inventory.tensors);
        let by_name = HashMap::<_, _>::from_iter(tensors().map(|(at, (t, _))| (&t.name, (at, t))));
        let mut scales = HashMap::new();
        for (index, (tensor, placement)) in tensors() {
            let source = senders.entries.get(&placement.sources(&tensor.name)[0]);
            if tensor.dtype == Dtype::F8E4M3
                && source.is_some_and(|source| source.tensor.dtype.is_convertible())
            {
                placement.check()?;
                let wanted = tensor.scales(placement.block());
                let found = by_name.get(&wanted.name).filter(|(_, found)| **found == wanted);
                let missing = || {
                    format!(
                        "tensor {:?}: {rank} needs {:?}, {wanted}, for its scales",
                        tensor.name, wanted.name
                    )
                };
                scales.insert(index, found.with_context(missing)?.0);
            }
        }
        self.add(Side::Receiver, inventory, &scales)
    }

    fn add(&mut self, side: Side, inventory: Inventory, scales: &HashMap<u32, u32>) -> Result<()> {
        let rank = side.rank(self.ranks);
        match self.ranks {
            0 => self.idle_rules = inventory.idle_rules,
            _ => self.idle_rules.retain(|pattern| inventory.idle_rules.contains(pattern)),
        }
        self.ranks += 1;
        let companions = HashSet::<_>::from_iter(scales.values());
        for (index, (tensor, placement)) in (0..).zip(inventory.tensors) {
            tensor.check()?;
            self.bytes += tensor.bytes();
            ensure!(self.bytes <= MAX_BYTES, "the {side}s hold over 2^56 bytes");
            if !companions.contains(&index) {
                let scales = scales.get(&index).copied();
                let holder = Holder { rank: rank.number, index, scales, length: 0 };
                let added = self.add_holder(rank, &tensor, placement, holder);
                added.with_context(|| format!("tensor {:?}", tensor.name))?;
            }
        }
        Ok(())
    }

    fn add_holder(
        &mut self,
        rank: Rank,
        tensor: &Tensor,
        placement: TensorLayout,
        mut holder: Holder,
    ) -> Result<()> {
        placement.check()?;
        if let Some(dimension) = placement.shard {
            holder.length = length_of(&tensor.shape, dimension)?;
        }
        let Some(entry) = self.entries.get_mut(&tensor.name) else {
            let entry = HeldTensor { tensor: tensor.clone(), placement, holders: vec![holder] };
            self.entries.insert(tensor.name.clone(), entry);
            return Ok(());
        };
        let first = rank.side.rank(entry.holders[0].rank);
        let theirs = &entry.tensor;
        ensure!(
            entry.holders.last().is_none_or(|last| last.rank != rank.number),
            "{rank} has it twice"
        );
        ensure!(
            entry.placement == placement,
            "{first} and {rank} have different rules for it; give both the same layout"
        );
        ensure!(theirs.dtype == tensor.dtype, "{first} has it as {theirs}, and {rank} as {tensor}");
        ensure!(
            agree_beside(&theirs.shape, &tensor.shape, placement.shard),
            "{first} has it as {theirs}, and {rank} as {tensor}; shapes may differ only in the \
             dimension that the layout gives as `shard`"
        );
        entry.holders.push(holder);
        Ok(())
    }

    /// Refuses a rule that matches no tensor. A mistyped pattern would make shards pass for whole
    /// tensors.
    pub(super) fn check_rules(&self, side: Side) -> Result<()> {
        self.idle_rules.first().map_or(Ok(()), |pattern| {
            anyhow::bail!(
                "no tensor of the {side}s falls to the rule {pattern:?}; mend or remove it"
            )
        })
    }

    /// Returns the whole tensors that the senders hold between them.
    pub fn catalogue(&self) -> Result<Vec<Tensor>> {
        self.check_rules(Side::Sender)?;
        ensure!(!self.entries.is_empty(), "the senders have no tensors");
        let whole = |(name, entry): (&String, &HeldTensor)| {
            let whole = entry.cuts(Side::Sender).and_then(|cuts| entry.whole(&cuts));
            whole.with_context(|| format!("tensor {name:?}"))
        };
        self.entries.iter().map(whole).collect()
    }
}
