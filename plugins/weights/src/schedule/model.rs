//! Matches each shard that receivers hold to the parts of the senders' tensors that fill it.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result, ensure};

use super::table::{HeldTensor, Holder, TensorTable};
use crate::area::{Area, Point, axis, padded};
use crate::copies::Copies;
use crate::layout::{fused_shape, length_of};
use crate::rank::Side;
use crate::tensor::{Dtype, Tensor};

/// Shared blocks are limited, because their peaks pass through the coordinator in every version.
const MAX_SHARED_BLOCKS: u64 = 1 << 24;

pub(super) struct Source {
    pub whole: Tensor,
    /// The axis along which the tensor is cut. For a replicated tensor it is the first, with no
    /// cut.
    axis: usize,
    cuts: Vec<u64>,
    holders: Vec<Holder>,
}

impl Source {
    fn new(entry: &HeldTensor, whole: Tensor) -> Result<Self> {
        let (axis, cuts) = match entry.placement.shard {
            Some(dimension) => (axis(&whole.shape, dimension), entry.cuts(Side::Sender)?),
            None => (0, vec![0, padded(&whole.shape)[0]]),
        };
        Ok(Self { whole, axis, cuts, holders: entry.holders.clone() })
    }

    fn shards(&self) -> usize {
        self.cuts.len() - 1
    }

    /// How many senders have each shard.
    pub fn copies(&self) -> usize {
        self.holders.len() / self.shards()
    }

    pub fn holders_of(&self, shard: usize) -> impl Iterator<Item = &Holder> {
        self.holders[shard..].iter().step_by(self.shards())
    }

    pub fn area_of(&self, shard: usize) -> Area {
        let whole = Area::whole(padded(&self.whole.shape));
        whole.clipped(self.axis, self.cuts[shard], self.cuts[shard + 1])
    }

    /// Yields each shard that holds some of `area`, with the part that it holds.
    pub fn overlaps(&self, area: Area) -> impl Iterator<Item = (usize, Area)> {
        let first = self.cuts[1..].partition_point(|&end| end <= area.start[self.axis]);
        (first..self.shards())
            .take_while(move |&shard| self.cuts[shard] < area.end(self.axis))
            .map(move |at| (at, area.clipped(self.axis, self.cuts[at], self.cuts[at + 1])))
            .filter(|(_, overlap)| overlap.elements() > 0)
    }
}

/// An area of a whole source, and where it goes in a target.
pub(super) struct SourcePart {
    pub source: usize,
    pub area: Area,
    pub to: Point,
}

/// A shard, of which each holder gets the same.
pub(super) struct Target {
    pub dtype: Dtype,
    pub shape: Point,
    pub parts: Vec<SourcePart>,
    pub holders: Vec<Holder>,
    pub block: Option<Point>,
    /// If blocks lie across pieces, the job-wide number of the first block.
    pub shared: Option<u32>,
}

#[derive(Default)]
pub struct Model {
    pub(super) sources: Vec<Source>,
    pub(super) targets: Vec<Target>,
    /// FP8 blocks whose scale the senders must agree on at each step.
    pub shared_blocks: u64,
}

impl Model {
    /// Refuses layouts that disagree.
    pub fn new(senders: &TensorTable, receivers: &TensorTable) -> Result<Self> {
        let mut model = Self::default();
        for (entry, whole) in senders.entries.values().zip(senders.catalogue()?) {
            model.sources.push(Source::new(entry, whole)?);
        }
        let numbers = HashMap::from_iter(senders.entries.keys().zip(0..));
        for (name, entry) in &receivers.entries {
            model.add_targets(entry, &numbers).with_context(|| format!("tensor {name:?}"))?;
        }
        receivers.check_rules(Side::Receiver)?;
        ensure!(!model.targets.is_empty(), "the receivers have no tensors");
        Ok(model)
    }

    /// Returns what several senders hold, among the tensors that receivers take.
    pub fn copies(&self) -> Vec<Copies> {
        let parts = self.targets.iter().flat_map(|target| &target.parts);
        let taken = BTreeSet::from_iter(parts.map(|part| part.source));
        let sources = taken.into_iter().map(|source| &self.sources[source]);
        let mut copies = Vec::new();
        for source in sources.filter(|source| source.copies() > 1) {
            copies.extend((0..source.shards()).map(|shard| Copies {
                name: source.whole.name.clone(),
                is_shard: source.shards() > 1,
                holders: source.holders_of(shard).map(|held| (held.rank, held.index)).collect(),
            }));
        }
        copies
    }

    /// Returns the sources of a tensor, after checking that their types and shapes fit it.
    fn sources_of(
        &self,
        entry: &HeldTensor,
        cuts: &[u64],
        numbers: &HashMap<&String, usize>,
    ) -> Result<Vec<usize>> {
        let HeldTensor { tensor, placement, holders } = entry;
        let mut sources = Vec::new();
        let mut parts = Vec::new();
        for name in placement.sources(&tensor.name) {
            let missing = || match placement.fuse.is_empty() {
                true => "no sender has it".into(),
                false => format!("no sender has its part {name:?}"),
            };
            let source = *numbers.get(name).with_context(missing)?;
            let part = self.sources[source].whole.clone();
            let from = part.dtype;
            let to = tensor.dtype;
            ensure!(from.converts_to(to), "senders have {from}, which does not convert to {to}");
            ensure!(
                holders[0].scales.is_some() == (from != to && to == Dtype::F8E4M3),
                "some of its parts are FP8 already, and some are not"
            );
            sources.push(source);
            parts.push(part);
        }
        let sent = fused_shape(&parts, placement.fuse_dim)?;
        let held = entry.whole(cuts)?.shape;
        ensure!(
            sent == held,
            "the senders' shards make up {sent:?}, and the receivers' {held:?}; \
             check `shard` in both layouts"
        );
        Ok(sources)
    }

    fn add_targets(&mut self, entry: &HeldTensor, numbers: &HashMap<&String, usize>) -> Result<()> {
        let HeldTensor { tensor, placement, holders } = entry;
        let cuts = entry.cuts(Side::Receiver)?;
        let sources = self.sources_of(entry, &cuts, numbers)?;
        let shards = cuts.len() - 1;
        let joint = (sources.len() > 1).then_some(placement.fuse_dim);
        for shard in 0..shards {
            let mut parts = Vec::new();
            let mut to = Point::default();
            for &source in &sources {
                let shape = &self.sources[source].whole.shape;
                let mut area = Area::whole(padded(shape));
                if let Some(dimension) = placement.shard {
                    // Each rank has its share of q, then of k, then of v, and not a share of all
                    // three joined.
                    let length = length_of(shape, dimension)?;
                    let cut = |at| match joint == Some(dimension) {
                        true => placement.cut(length, at, shards),
                        false => cuts[at],
                    };
                    area = area.clipped(axis(shape, dimension), cut(shard), cut(shard + 1));
                }
                parts.push(SourcePart { source, area, to });
                if let Some(axis) = joint.map(|dimension| axis(shape, dimension)) {
                    to[axis] += area.size[axis];
                }
            }
            let mut shape = parts[0].area.size;
            if let Some(dimension) = joint {
                let axis = axis(&tensor.shape, dimension);
                let holder = holders[shard];
                shape[axis] = to[axis];
                ensure!(
                    placement.shard != joint || holder.length == to[axis],
                    "receiver {} has a length of {}, and its shares of the parts come to {}; \
                     give the proportions as `sizes`",
                    holder.rank,
                    holder.length,
                    to[axis]
                );
            }
            let block = holders[0].scales.map(|_| padded(&placement.block()));
            let holders = holders[shard..].iter().step_by(shards).copied().collect();
            let shared = block.map(|block| self.share_blocks(&parts, shape, &block)).transpose()?;
            let dtype = tensor.dtype;
            let shared = shared.flatten();
            self.targets.push(Target { dtype, shape, parts, holders, block, shared });
        }
        Ok(())
    }

    fn share_blocks(
        &mut self,
        parts: &[SourcePart],
        shape: Point,
        block: &Point,
    ) -> Result<Option<u32>> {
        let is_aligned = |part: &SourcePart| {
            self.sources[part.source].overlaps(part.area).all(|(_, overlap)| {
                let start = overlap.moved(&part.area.start, &part.to).start;
                start.iter().zip(block).all(|(start, edge)| start % edge == 0)
            })
        };
        if parts.iter().all(is_aligned) {
            return Ok(None);
        }
        let first = self.shared_blocks as u32;
        self.shared_blocks += Area::whole(shape).blocks_touched(block).elements();
        ensure!(
            self.shared_blocks <= MAX_SHARED_BLOCKS,
            "with it, over 2^24 FP8 blocks are in tensors whose blocks lie across senders; \
             shard the senders at multiples of the block"
        );
        Ok(Some(first))
    }
}
