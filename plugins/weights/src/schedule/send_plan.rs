//! One sender's part of the schedule, packed into batches that each fill a slot of staging memory.

use std::collections::HashSet;

use anyhow::{Result, ensure};

use super::{Links, Model, Piece, assign};
use crate::area::{Area, Runs};
use crate::tensor::Dtype;

/// Bounds the list of addresses that goes with a slot.
const MAX_EXTENTS: u64 = 1024;

/// Bytes that lie together in one of a receiver's tensors.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    pub tensor: u32,
    pub offset: u64,
    pub bytes: u64,
}

impl Piece {
    /// Yields the runs of the values and then those of the scales, each with their tensor and type.
    fn runs(&self) -> impl Iterator<Item = (u32, Dtype, Runs)> {
        let scales = self.scaling.map(|scaling| {
            let grid = Area::whole(self.to.shape).blocks_touched(&scaling.block).size;
            (scaling.tensor, Dtype::F32, self.to.area.blocks_begun(&scaling.block).runs(&grid))
        });
        [(self.to.tensor, self.to.dtype, self.to.area.runs(&self.to.shape))]
            .into_iter()
            .chain(scales)
    }

    fn extent_count(&self) -> u64 {
        self.runs().map(|(.., runs)| runs.remaining).sum()
    }

    /// Yields the job-wide numbers of the blocks that the piece touches, if senders must agree on
    /// their scales.
    pub fn shared_blocks(&self) -> Option<impl Iterator<Item = u32>> {
        let scaling = self.scaling?;
        let first = scaling.shared?;
        let grid = Area::whole(self.to.shape).blocks_touched(&scaling.block);
        let runs = self.to.area.blocks_touched(&scaling.block).runs(&grid.size);
        let length = runs.length;
        Some(runs.flat_map(move |start| start..start + length).map(move |at| first + at as u32))
    }
}

#[derive(Default)]
pub struct Batch {
    pub pieces: Vec<Piece>,
    pub bytes: u64,
    pub extent_count: u64,
}

impl Batch {
    /// Yields where the batch's bytes go, in the order in which they are staged.
    pub fn extents(&self) -> impl Iterator<Item = Extent> {
        self.pieces.iter().flat_map(Piece::runs).flat_map(|(tensor, dtype, runs)| {
            let bytes = runs.length * dtype.bytes();
            runs.map(move |start| Extent { tensor, offset: start * dtype.bytes(), bytes })
        })
    }
}

pub struct SendPlan {
    /// The batches for each receiver.
    pub batches: Vec<Vec<Batch>>,
    /// The pieces with shared blocks, each once however many receivers get it.
    pub shared_pieces: Vec<Piece>,
    /// The blocks of those pieces, in ascending order.
    pub shared_blocks: Vec<u32>,
    /// The size of the largest batch.
    pub slot_bytes: u64,
}

impl SendPlan {
    /// Batches are at most `batch_bytes`, unless a single FP8 block is larger.
    pub fn new(
        model: &Model,
        links: &Links,
        receivers: usize,
        sender: u32,
        batch_bytes: u64,
    ) -> Self {
        let mut batches = Vec::from_iter((0..receivers).map(|_| Vec::<Batch>::new()));
        let mut shared_pieces = Vec::new();
        let mut seen = HashSet::new();
        let fits = |bytes, extents| bytes <= batch_bytes && extents <= MAX_EXTENTS;
        assign(model, links, receivers, |piece| {
            if piece.from.rank != sender {
                return;
            }
            let shared = piece.scaling.and_then(|scaling| scaling.shared);
            if shared.is_some_and(|first| seen.insert((first, piece.to.area))) {
                shared_pieces.push(*piece);
            }
            let queue = &mut batches[piece.to.rank as usize];
            piece.split(
                |piece| fits(piece.bytes(), piece.extent_count()),
                |piece| {
                    let bytes = piece.bytes();
                    let extents = piece.extent_count();
                    let has_room =
                        |last: &mut Batch| fits(last.bytes + bytes, last.extent_count + extents);
                    let mut batch = queue.pop_if(has_room).unwrap_or_default();
                    batch.pieces.reserve_exact(batch.pieces.is_empty().into());
                    batch.pieces.push(piece);
                    batch.bytes += bytes;
                    batch.extent_count += extents;
                    queue.push(batch);
                },
            );
        });
        let mut shared_blocks =
            Vec::from_iter(shared_pieces.iter().filter_map(Piece::shared_blocks).flatten());
        shared_blocks.sort_unstable();
        shared_blocks.dedup();
        let slot_bytes = batches.iter().flatten().map(|batch| batch.bytes).max().unwrap_or(1);
        Self { batches, shared_pieces, shared_blocks, slot_bytes }
    }

    /// Returns how many slots fit into the staging memory, but no more than there are batches.
    pub fn slots(&self, staging_bytes: u64) -> Result<usize> {
        let slot = self.slot_bytes;
        ensure!(
            slot <= staging_bytes,
            "an FP8 block takes {slot} bytes; allow more staging memory"
        );
        let batches = self.batches.iter().map(Vec::len).sum::<usize>();
        let extents = self.batches.iter().flatten().map(|batch| batch.extent_count).max();
        let addresses = extents.unwrap_or(0) * size_of::<crate::fabric::Span>() as u64;
        Ok(((staging_bytes / (slot + addresses)) as usize).min(batches).max(1))
    }
}
