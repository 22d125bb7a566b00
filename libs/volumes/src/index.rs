//! The hashes with which each piece of a volume can be verified alone.
//!
//! The index is a tree that is itself cut into pieces. One index piece holds the hashes of 1,024
//! pieces of the level below, and the top level is a single piece. A node fetches and caches index
//! pieces like any others, so its memory does not grow with the size of a volume.
//!
//! Pieces are numbered through the SquashFS first, and then through the levels from the bottom up.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::FileExt;

use rigboot_formats::{Blob, Hash};

pub const PIECE_BYTES: usize = 32 << 10;
const HASH_BYTES: usize = 32;
const HASHES_PER_PIECE: u32 = (PIECE_BYTES / HASH_BYTES) as u32;

pub type Piece = u32;

/// Where a piece's hash is found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parent {
    /// The version's record has the hash.
    Root,
    Index {
        piece: Piece,
        slot: usize,
    },
}

/// Where a piece lies in the head's files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub in_index: bool,
    pub offset: u64,
    pub length: usize,
    pub parent: Parent,
}

/// The shape of a volume's pieces, which follows from the size of its SquashFS.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub size: u64,
}

fn pieces_in(bytes: u64) -> u32 {
    u32::try_from(bytes.div_ceil(PIECE_BYTES as u64)).unwrap_or(u32::MAX).max(1)
}

impl Layout {
    /// The number of pieces in the SquashFS itself.
    pub fn data_pieces(self) -> u32 {
        pieces_in(self.size)
    }

    /// Returns `None` if the volume has no such piece.
    pub fn place(self, piece: Piece) -> Option<Place> {
        let (mut first, mut level_bytes, mut level_offset) = (0, self.size, 0);
        loop {
            let count = pieces_in(level_bytes);
            let next = count.checked_add(first)?;
            if piece < next {
                let within = piece - first;
                let start = u64::from(within) * PIECE_BYTES as u64;
                let parent = match count {
                    1 => Parent::Root,
                    _ => Parent::Index {
                        piece: next.checked_add(within / HASHES_PER_PIECE)?,
                        slot: (within % HASHES_PER_PIECE) as usize,
                    },
                };
                let length = (level_bytes - start).min(PIECE_BYTES as u64) as usize;
                return Some(Place {
                    in_index: first > 0,
                    offset: level_offset + start,
                    length,
                    parent,
                });
            }
            if count == 1 {
                return None;
            }
            level_offset += if first > 0 { level_bytes } else { 0 };
            (first, level_bytes) = (next, u64::from(count) * HASH_BYTES as u64);
        }
    }
}

/// Returns the hash in one slot of a verified index piece.
pub fn hash_in(index_piece: &[u8], slot: usize) -> Option<Hash> {
    index_piece.as_chunks::<HASH_BYTES>().0.get(slot).copied().map(rigboot_formats::Hex)
}

/// Says whether `index` is the whole index that leads up to `root`.
pub fn is_whole(index: &File, layout: Layout, root: Hash) -> io::Result<bool> {
    let read = |place: Place| {
        let mut piece = vec![0; place.length];
        index.read_exact_at(&mut piece, place.offset).map(|()| piece)
    };
    let places = || (layout.data_pieces()..).map_while(|piece| layout.place(piece));
    if index.metadata()?.len() != places().map(|place| place.length as u64).sum::<u64>() {
        return Ok(false);
    }
    for place in places() {
        let expected = match place.parent {
            Parent::Root => Some(root),
            Parent::Index { piece, slot } => {
                layout.place(piece).map(read).transpose()?.and_then(|own| hash_in(&own, slot))
            }
        };
        if expected != Some(Hash::of(&read(place)?)) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Reads `squashfs` once, and writes its index into the empty file `index`, which must be readable
/// too. Returns the SquashFS's own hash and the root of the index.
pub fn write(squashfs: &File, index: &File) -> io::Result<(Blob, Hash)> {
    let layout = Layout { size: squashfs.metadata()?.len() };
    let mut input = BufReader::with_capacity(1 << 20, squashfs);
    let mut output = BufWriter::new(index);
    let mut whole = blake3::Hasher::new();
    let mut buffer = vec![0; PIECE_BYTES];
    for place in (0..).map_while(|piece| layout.place(piece)) {
        let piece = &mut buffer[..place.length];
        if place.in_index {
            output.flush()?;
            index.read_exact_at(piece, place.offset)?;
        } else {
            input.read_exact(piece)?;
            whole.update(piece);
        }
        let hash = Hash::of(piece);
        if place.parent == Parent::Root {
            return Ok((Blob { hash: whole.finalize().into(), size: layout.size }, hash));
        }
        output.write_all(&hash.0)?;
    }
    Err(io::ErrorKind::FileTooLarge.into())
}

#[cfg(test)]
mod tests {
    use std::io::Seek;

    use super::*;

    #[test]
    fn every_piece_hashes_to_its_slot_in_its_parent_up_to_the_root() {
        let mut random = fastrand::Rng::with_seed(1);
        for size in [1, PIECE_BYTES, PIECE_BYTES + 1, 1024 * PIECE_BYTES, 1025 * PIECE_BYTES + 7] {
            let mut contents = vec![0; size];
            contents.chunks_mut(PIECE_BYTES).for_each(|piece| piece[0] = random.u8(..));
            let [mut squashfs, index] = [(); 2].map(|()| tempfile::tempfile().unwrap());
            squashfs.write_all(&contents).unwrap();
            squashfs.rewind().unwrap();
            let (blob, root) = write(&squashfs, &index).unwrap();
            assert_eq!(blob, Blob::of(&contents));

            let layout = Layout { size: blob.size };
            let read = |piece| {
                let place = layout.place(piece).unwrap();
                let mut bytes = vec![0; place.length];
                let file = if place.in_index { &index } else { &squashfs };
                file.read_exact_at(&mut bytes, place.offset).unwrap();
                bytes
            };
            let mut total = 0;
            for (piece, place) in (0..).map_while(|piece| Some((piece, layout.place(piece)?))) {
                let expected = match place.parent {
                    Parent::Root => root,
                    Parent::Index { piece, slot } => hash_in(&read(piece), slot).unwrap(),
                };
                assert_eq!(Hash::of(&read(piece)), expected, "piece {piece} of {size} bytes");
                total += place.length as u64;
            }
            assert_eq!(total, blob.size + index.metadata().unwrap().len());
        }
    }

    #[test]
    fn any_piece_of_any_size_is_absent_or_has_a_short_way_to_the_root() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..10_000 {
            let layout = Layout { size: random.u64(..) >> random.u32(..64) };
            let mut next = Some(random.u32(..) >> random.u32(..32));
            let way = std::iter::from_fn(|| {
                let place = layout.place(next?)?;
                next = match place.parent {
                    Parent::Root => None,
                    Parent::Index { piece, .. } => Some(piece),
                };
                Some(place)
            });
            assert!(
                way.take(10).inspect(|place| assert!(place.length <= PIECE_BYTES)).count() <= 5
            );
        }
    }
}
