//! Gives each piece to a sender.

use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;

use serde::{Deserialize, Serialize};

use super::model::{Model, SourcePart, Target};
use super::table::Holder;
use crate::area::{Area, ONES, Point};
use crate::tensor::Dtype;

/// Where there is a choice of sender, no piece is over this fraction of a sender's fair share.
const PIECES_PER_SHARE: u64 = 128;
const LEAST_PIECE_BYTES: u64 = 4096;

/// The link of each rank. The ranks on one NIC share it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Links(pub Vec<usize>);

impl Links {
    /// Numbers the different names in the order in which they come.
    pub fn named<T: Hash + Eq>(names: impl IntoIterator<Item = T>) -> Self {
        let mut numbers = HashMap::new();
        let number = |name| {
            let next = numbers.len();
            *numbers.entry(name).or_insert(next)
        };
        Self(names.into_iter().map(number).collect())
    }

    /// Sums the bytes of each rank into the load of each link.
    pub fn loads(&self, ranks: &[u64]) -> Vec<u64> {
        let mut loads = vec![0; self.0.iter().max().map_or(0, |last| last + 1)];
        self.0.iter().zip(ranks).for_each(|(&link, bytes)| loads[link] += bytes);
        loads
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Scaling {
    pub block: Point,
    /// The receiver's tensor of scales.
    pub tensor: u32,
    /// If blocks lie across pieces, the job-wide number of the tensor's first block.
    pub shared: Option<u32>,
}

/// One rank's tensor, and an area of it.
#[derive(Clone, Copy, Debug)]
pub struct TensorArea {
    pub rank: u32,
    pub tensor: u32,
    pub dtype: Dtype,
    pub shape: Point,
    pub area: Area,
}

/// An area that one sender writes to one receiver, with the scales of the blocks that begin in it.
#[derive(Clone, Copy, Debug)]
pub struct Piece {
    pub from: TensorArea,
    pub to: TensorArea,
    pub scaling: Option<Scaling>,
}

impl Piece {
    pub fn bytes(&self) -> u64 {
        let scales = self.scaling.map_or(0, |s| self.to.area.blocks_begun(&s.block).elements());
        self.to.area.elements() * self.to.dtype.bytes() + scales * Dtype::F32.bytes()
    }

    /// Cuts the piece, between blocks only, into pieces that `fits` accepts or that cannot be cut.
    pub fn split(&self, fits: impl Fn(&Self) -> bool, mut part: impl FnMut(Self)) {
        let narrowed = |area: Area| Self {
            from: TensorArea {
                area: area.moved(&self.to.area.start, &self.from.area.start),
                ..self.from
            },
            to: TensorArea { area, ..self.to },
            scaling: self.scaling,
        };
        let grain = self.scaling.map_or(ONES, |scaling| scaling.block);
        self.to
            .area
            .split(&grain, &|area| fits(&narrowed(*area)), &mut |area| part(narrowed(area)));
    }
}

/// The bytes of one version, by rank.
pub struct Loads {
    pub senders: Vec<u64>,
    pub receivers: Vec<u64>,
}

/// Calls `visit` with every piece. A piece that several senders have goes to the one with the least
/// loaded link, after all pieces with less choice.
pub fn assign(
    model: &Model,
    links: &Links,
    receivers: usize,
    mut visit: impl FnMut(&Piece),
) -> Loads {
    let mut loads = Loads { senders: vec![0; links.0.len()], receivers: vec![0; receivers] };
    let mut link_loads = links.loads(&loads.senders);
    let bytes = |target: &Target| {
        Area::whole(target.shape).elements() * target.dtype.bytes() * target.holders.len() as u64
    };
    let share = model.targets.iter().map(bytes).sum::<u64>() / links.0.len() as u64;
    let largest = (share / PIECES_PER_SHARE).max(LEAST_PIECE_BYTES);
    for copies in BTreeSet::from_iter(model.sources.iter().map(|source| source.copies())) {
        for target in &model.targets {
            for part in &target.parts {
                let source = &model.sources[part.source];
                if source.copies() != copies {
                    continue;
                }
                for_each_piece(model, target, part, |shard, piece| {
                    let fits = |piece: &Piece| copies == 1 || piece.bytes() <= largest;
                    piece.split(fits, |mut piece| {
                        let load = |holder: &&Holder| {
                            let rank = holder.rank as usize;
                            (link_loads[links.0[rank]], loads.senders[rank])
                        };
                        let Some(sender) = source.holders_of(shard).min_by_key(load) else {
                            return;
                        };
                        piece.from.rank = sender.rank;
                        piece.from.tensor = sender.index;
                        let bytes = piece.bytes();
                        link_loads[links.0[sender.rank as usize]] += bytes;
                        loads.senders[sender.rank as usize] += bytes;
                        loads.receivers[piece.to.rank as usize] += bytes;
                        visit(&piece);
                    });
                });
            }
        }
    }
    loads
}

/// Calls `visit` with each piece and the source's shard that holds it. Its sender is not yet
/// chosen.
fn for_each_piece(
    model: &Model,
    target: &Target,
    part: &SourcePart,
    mut visit: impl FnMut(usize, Piece),
) {
    let source = &model.sources[part.source];
    for (shard, overlap) in source.overlaps(part.area) {
        let held = source.area_of(shard);
        let area = overlap.moved(&held.start, &Point::default());
        let from =
            TensorArea { rank: 0, tensor: 0, dtype: source.whole.dtype, shape: held.size, area };
        let area = overlap.moved(&part.area.start, &part.to);
        for &Holder { rank, index, scales, .. } in &target.holders {
            let to =
                TensorArea { rank, tensor: index, dtype: target.dtype, shape: target.shape, area };
            let scaling = target.block.zip(scales);
            let scaling =
                scaling.map(|(block, tensor)| Scaling { block, tensor, shared: target.shared });
            visit(shard, Piece { from, to, scaling });
        }
    }
}
