//! The directory of what a node can pass on.
//!
//! | file | holds |
//! |---|---|
//! | `HASH` | the verified start of a blob, or all of it |
//! | `HASH.tree` | its verified tree |
//! | `HASH.pinned` | nothing; the node itself needs the blob, so it costs no RAM and never expires |

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;

use anyhow::{Context, Result};
use rigboot_formats::{Blob, Hash};

use super::Tree;
use crate::client::with_short_socket_path;
use crate::files;

/// The relay's socket, on which the fetch says that a file has grown.
const BELL: &str = "bell";
/// Names the newest relay.
const CLAIM: &str = "relay";

#[derive(Clone)]
pub struct Shelf(PathBuf);

/// A blob on its way onto the shelf.
pub(super) struct Slot {
    pub file: File,
    tree_path: PathBuf,
    bell: Option<UnixDatagram>,
}

impl Shelf {
    pub fn at(directory: impl Into<PathBuf>) -> Self {
        Self(directory.into())
    }

    pub fn blob_path(&self, hash: Hash) -> PathBuf {
        self.0.join(hash.to_string())
    }

    pub fn tree_path(&self, hash: Hash) -> PathBuf {
        self.blob_path(hash).with_extension("tree")
    }

    fn pin_path(&self, hash: Hash) -> PathBuf {
        self.blob_path(hash).with_extension("pinned")
    }

    pub fn pin(&self, hash: Hash) -> Result<()> {
        files::replace(self.pin_path(hash), 0o444, "")
    }

    pub(super) fn is_pinned(&self, hash: Hash) -> bool {
        self.pin_path(hash).exists()
    }

    pub(super) fn begin(&self, hash: Hash) -> io::Result<Slot> {
        self.remove(hash);
        let mut options = OpenOptions::new();
        options.read(true).write(true).create_new(true).mode(0o444);
        let bell = || -> io::Result<UnixDatagram> {
            let socket = UnixDatagram::unbound()?;
            socket.set_nonblocking(true)?;
            with_short_socket_path(&self.0.join(BELL), |path| socket.connect(path))?;
            Ok(socket)
        };
        Ok(Slot {
            file: options.open(self.blob_path(hash))?,
            tree_path: self.tree_path(hash),
            bell: bell().ok(),
        })
    }

    /// The size that the blob will have, once its tree is here.
    pub(super) fn size_of(&self, hash: Hash) -> Option<u64> {
        let mut start = [0; 8];
        File::open(self.tree_path(hash)).ok()?.read_exact_at(&mut start, 0).ok()?;
        Tree::blob_size(&start)
    }

    pub(super) fn whole_blobs(&self) -> Vec<Blob> {
        let whole = |entry: fs::DirEntry| {
            let hash = entry.file_name().to_str()?.parse().ok()?;
            let size = entry.metadata().ok()?.len();
            (self.size_of(hash)? == size).then_some(Blob { hash, size })
        };
        fs::read_dir(&self.0).into_iter().flatten().flatten().filter_map(whole).collect()
    }

    /// Whoever has the blob open can still read it.
    pub(super) fn remove(&self, hash: Hash) {
        let _ = fs::remove_file(self.blob_path(hash));
        let _ = fs::remove_file(self.tree_path(hash));
    }

    /// Gives back the RAM of all that is here only for others.
    pub fn clear(&self) {
        let spare = self.whole_blobs().into_iter().filter(|blob| !self.is_pinned(blob.hash));
        spare.for_each(|blob| self.remove(blob.hash));
    }

    /// Takes over from any earlier relay, and returns the bell.
    pub(super) fn claim(&self, relay: u64) -> Result<UnixDatagram> {
        files::replace(self.0.join(CLAIM), 0o444, relay.to_string())?;
        let path = self.0.join(BELL);
        let _ = fs::remove_file(&path);
        with_short_socket_path(&path, |path| UnixDatagram::bind(path))
            .with_context(|| format!("cannot listen on {}", path.display()))
    }

    pub(super) fn is_claimed_by_other_than(&self, relay: u64) -> bool {
        files::read_json(self.0.join(CLAIM)).is_ok_and(|newest: u64| newest != relay)
    }
}

impl Slot {
    pub fn put_tree(&self, encoded: &[u8]) -> io::Result<()> {
        files::replace(&self.tree_path, 0o444, encoded).map_err(io::Error::other)
    }

    /// If the socket is full, the relay has been told already.
    pub fn ring(&self) {
        let _ = self.bell.as_ref().map(|bell| bell.send(&[0]));
    }
}
