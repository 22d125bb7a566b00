//! A blob's BLAKE3 tree, with which each piece can be verified alone.
//!
//! Its root is the blob's own hash, so the signed release vouches for the tree, whoever sent it.
//! It is written as Bao's outboard: the blob's size, then the pairs of hashes in pre-order.

use bao_tree::io::outboard::PreOrderMemOutboard;
use bao_tree::iter::BaoChunk;
use bao_tree::{BaoTree, BlockSize, ChunkRanges};
use blake3::hazmat::{self, ChainingValue, HasherExt, Mode};
use rigboot_formats::{Blob, Hash};

use crate::download::DownloadError;

/// Each node that a blob passes delays it by one piece, and smaller pieces make a larger tree.
const PIECE: BlockSize = BlockSize::from_chunk_log(5);
const SIZE_BYTES: usize = 8;

pub struct HashTree {
    pieces: Vec<ChainingValue>,
}

impl HashTree {
    pub const PIECE_BYTES: usize = PIECE.bytes();

    /// Returns the hash of the contents, and their tree.
    pub fn encode(contents: impl std::io::Read, size: u64) -> std::io::Result<(Hash, Vec<u8>)> {
        let tree = BaoTree::new(size, PIECE);
        let data = vec![0; tree.outboard_size() as usize];
        let mut outboard = PreOrderMemOutboard { tree, data, ..Default::default() };
        let root = bao_tree::io::sync::outboard(contents, tree, &mut outboard)?;
        Ok((root.into(), outboard.into_inner_with_prefix()))
    }

    pub(super) fn encoded_bytes(blob: Blob) -> usize {
        SIZE_BYTES + BaoTree::new(blob.size, PIECE).outboard_size() as usize
    }

    pub(super) fn blob_size(encoded: &[u8]) -> Option<u64> {
        encoded.first_chunk().copied().map(u64::from_le_bytes)
    }

    /// Checks the whole tree at once, so that no node passes on a tree that is wrong further down.
    pub(super) fn verify(blob: Blob, encoded: &[u8]) -> Result<Self, DownloadError> {
        match Self::blob_size(encoded) {
            Some(received) if received < blob.size => {
                Err(DownloadError::CutShort { received, expected: blob.size })
            }
            size => (size == Some(blob.size) && encoded.len() == Self::encoded_bytes(blob))
                .then(|| Self::walk(blob, encoded[SIZE_BYTES..].as_chunks().0))
                .flatten()
                .ok_or(DownloadError::Altered(blob.hash)),
        }
    }

    fn walk(blob: Blob, mut hashes: &[ChainingValue]) -> Option<Self> {
        let mut expected = vec![blob.hash.0];
        let mut pieces = Vec::new();
        let shape = BaoTree::new(blob.size, PIECE);
        let all = ChunkRanges::all();
        for item in shape.ranges_pre_order_chunks_iter_ref(&all, 0) {
            let hash = expected.pop()?;
            let BaoChunk::Parent { is_root, .. } = item else {
                pieces.push(hash);
                continue;
            };
            let ([left, right], rest) = hashes.split_first_chunk()?;
            let merged = if is_root {
                hazmat::merge_subtrees_root(left, right, Mode::Hash).into()
            } else {
                hazmat::merge_subtrees_non_root(left, right, Mode::Hash)
            };
            (merged == hash).then_some(())?;
            expected.extend([*right, *left]);
            hashes = rest;
        }
        Some(Self { pieces })
    }

    /// Whether the piece has the right hash. `piece` must not be empty, and `offset` must be the
    /// start of a piece.
    pub(super) fn verifies(&self, offset: u64, piece: &[u8]) -> bool {
        let hash = if self.pieces.len() == 1 {
            blake3::hash(piece).into()
        } else {
            blake3::Hasher::new().set_input_offset(offset).update(piece).finalize_non_root()
        };
        self.pieces.get(offset as usize / Self::PIECE_BYTES) == Some(&hash)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PIECE: usize = HashTree::PIECE_BYTES;

    #[test]
    fn any_changed_bit_in_the_tree_or_in_a_piece_is_caught() {
        let mut random = fastrand::Rng::with_seed(1);
        for size in [1, PIECE, PIECE + 1, 2 * PIECE, 3 * PIECE - 1, 5 * PIECE + 7, 13 * PIECE] {
            let contents = Vec::from_iter((0..size).map(|_| random.u8(..)));
            let blob = Blob::of(&contents);
            let (root, encoded) = HashTree::encode(&contents[..], blob.size).unwrap();
            assert_eq!(root, blob.hash);
            let tree = HashTree::verify(blob, &encoded).unwrap();
            for (index, piece) in contents.chunks(PIECE).enumerate() {
                let offset = (index * PIECE) as u64;
                assert!(tree.verifies(offset, piece), "piece {index} of {size} bytes");
                assert!(!tree.verifies(offset + PIECE as u64, piece));
                let mut wrong = piece.to_vec();
                wrong[random.usize(..piece.len())] ^= 1;
                assert!(!tree.verifies(offset, &wrong));
            }
            for place in 0..encoded.len() {
                let mut wrong = encoded.clone();
                wrong[place] ^= 1 << random.u8(..8);
                assert!(HashTree::verify(blob, &wrong).is_err(), "byte {place} for {size} bytes");
                assert!(HashTree::verify(blob, &encoded[..place]).is_err());
            }
        }
    }
}
