//! One sender's part of the schedule, packed into batches that each fill a slot of staging memory.

use std::collections::HashSet;

use anyhow::{Result, ensure};

use super::batch::{Batch, pack};
use super::{Links, Model, Piece, assign};

pub struct SendPlan {
    /// The batches for each receiver.
    pub batches: Vec<Vec<Batch>>,
    /// The pieces with shared blocks, each once however many receivers get it.
    pub shared_pieces: Vec<Piece>,
    /// The blocks of those pieces, in ascending order.
    pub shared_blocks: Vec<u32>,
    /// The size of the largest batch, with its tag.
    pub slot_bytes: u64,
}

impl SendPlan {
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
        assign(model, links, receivers, |piece| {
            if piece.from.rank != sender {
                return;
            }
            let shared = piece.scaling.and_then(|scaling| scaling.shared);
            if shared.is_some_and(|first| seen.insert((first, piece.to.area))) {
                shared_pieces.push(*piece);
            }
            pack(piece, batch_bytes, &mut batches[piece.to.rank as usize]);
        });
        let mut shared_blocks =
            Vec::from_iter(shared_pieces.iter().filter_map(Piece::shared_blocks).flatten());
        shared_blocks.sort_unstable();
        shared_blocks.dedup();
        let slot_bytes =
            batches.iter().flatten().map(Batch::sealed_bytes).max().unwrap_or(1) as u64;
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
