//! The blob cache: the directory of the blobs that a node can pass on to other nodes.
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

use super::HashTree;
use crate::client::with_short_socket_path;
use crate::files;

/// The relay's socket, on which the fetcher says that a file has grown.
const GROWTH_SOCKET: &str = "bell";
/// This file holds the ID of the newest relay.
const CLAIM: &str = "relay";

#[derive(Clone)]
pub struct BlobCache(PathBuf);

/// A blob that is still being written to the cache.
pub(super) struct PartialBlob {
    pub file: File,
    tree_path: PathBuf,
    growth_socket: Option<UnixDatagram>,
}

impl BlobCache {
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

    pub(super) fn begin(&self, hash: Hash) -> io::Result<PartialBlob> {
        self.remove(hash);
        let mut options = OpenOptions::new();
        options.read(true).write(true).create_new(true).mode(0o444);
        let growth_socket = || -> io::Result<UnixDatagram> {
            let socket = UnixDatagram::unbound()?;
            socket.set_nonblocking(true)?;
            with_short_socket_path(&self.0.join(GROWTH_SOCKET), |path| socket.connect(path))?;
            Ok(socket)
        };
        Ok(PartialBlob {
            file: options.open(self.blob_path(hash))?,
            tree_path: self.tree_path(hash),
            growth_socket: growth_socket().ok(),
        })
    }

    /// The size that the blob will have, once its tree is here.
    pub(super) fn size_of(&self, hash: Hash) -> Option<u64> {
        let mut start = [0; 8];
        File::open(self.tree_path(hash)).ok()?.read_exact_at(&mut start, 0).ok()?;
        HashTree::blob_size(&start)
    }

    pub(super) fn whole_blobs(&self) -> Vec<Blob> {
        let whole = |entry: fs::DirEntry| {
            let hash = entry.file_name().to_str()?.parse().ok()?;
            let size = entry.metadata().ok()?.len();
            (self.size_of(hash)? == size).then_some(Blob { hash, size })
        };
        fs::read_dir(&self.0).into_iter().flatten().flatten().filter_map(whole).collect()
    }

    /// Removes a blob. A process that has the blob open can still read it.
    pub(super) fn remove(&self, hash: Hash) {
        let _ = fs::remove_file(self.blob_path(hash));
        let _ = fs::remove_file(self.tree_path(hash));
    }

    /// Frees the RAM of all blobs that are kept only for other nodes.
    pub fn clear(&self) {
        let unpinned = self.whole_blobs().into_iter().filter(|blob| !self.is_pinned(blob.hash));
        unpinned.for_each(|blob| self.remove(blob.hash));
    }

    /// Takes over from any earlier relay, and returns the socket for growth notifications.
    pub(super) fn claim(&self, relay: u64) -> Result<UnixDatagram> {
        files::replace(self.0.join(CLAIM), 0o444, relay.to_string())?;
        let path = self.0.join(GROWTH_SOCKET);
        let _ = fs::remove_file(&path);
        with_short_socket_path(&path, |path| UnixDatagram::bind(path))
            .with_context(|| format!("cannot listen on {}", path.display()))
    }

    pub(super) fn is_claimed_by_other_than(&self, relay: u64) -> bool {
        files::read_json(self.0.join(CLAIM)).is_ok_and(|newest: u64| newest != relay)
    }
}

impl PartialBlob {
    pub fn put_tree(&self, encoded: &[u8]) -> io::Result<()> {
        files::replace(&self.tree_path, 0o444, encoded).map_err(io::Error::other)
    }

    /// Tells the relay that the blob has grown. If the socket is full, the relay has been told
    /// already.
    pub fn notify_growth(&self) {
        let _ = self.growth_socket.as_ref().map(|growth_socket| growth_socket.send(&[0]));
    }
}
