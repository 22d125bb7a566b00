//! Packs the pieces from one sender to one receiver into batches. Both ends pack them alike.

use super::Piece;
use crate::area::{Area, Runs};
use crate::seal::TAG_BYTES;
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
    /// Returns the size of the values and their tag.
    pub fn sealed_bytes(&self) -> usize {
        self.bytes as usize + TAG_BYTES
    }

    /// Yields where the batch's bytes go, in the order in which they are staged.
    pub fn extents(&self) -> impl Iterator<Item = Extent> {
        self.pieces.iter().flat_map(Piece::runs).flat_map(|(tensor, dtype, runs)| {
            let bytes = runs.length * dtype.bytes();
            runs.map(move |start| Extent { tensor, offset: start * dtype.bytes(), bytes })
        })
    }
}

pub fn total_bytes(batches: &[Batch]) -> u64 {
    batches.iter().map(|batch| batch.bytes).sum()
}

/// Adds a piece to the last of `batches`, or to new ones. A batch's values are at most
/// `batch_bytes`, unless a single FP8 block is larger.
pub fn pack(piece: &Piece, batch_bytes: u64, batches: &mut Vec<Batch>) {
    let fits = |bytes, extents| bytes <= batch_bytes && extents <= MAX_EXTENTS;
    piece.split(
        |piece| fits(piece.bytes(), piece.extent_count()),
        |piece| {
            let bytes = piece.bytes();
            let extents = piece.extent_count();
            let has_room = |last: &mut Batch| fits(last.bytes + bytes, last.extent_count + extents);
            let mut batch = batches.pop_if(has_room).unwrap_or_default();
            batch.pieces.reserve_exact(batch.pieces.is_empty().into());
            batch.pieces.push(piece);
            batch.bytes += bytes;
            batch.extent_count += extents;
            batches.push(batch);
        },
    );
}
