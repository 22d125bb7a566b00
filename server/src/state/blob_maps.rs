//! Serves artifacts straight from the page cache, so a byte is copied once and no client holds
//! a buffer of its own.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;

use bytes::Bytes;
use parking_lot::Mutex;
use rigboot_formats::Hash;

const MAX_MAPPINGS: usize = 200;

/// A file is identified by its inode and size, which change when a damaged blob is replaced.
type FileIdentity = (u64, u64);

#[derive(Default)]
pub struct BlobMaps(Mutex<HashMap<Hash, (FileIdentity, Bytes)>>);

impl BlobMaps {
    pub fn clear(&self) {
        self.0.lock().clear();
    }

    pub fn map(&self, hash: Hash, file: &File) -> io::Result<Bytes> {
        let identity = file.metadata().map(|metadata| (metadata.ino(), metadata.len()))?;
        let mut mappings = self.0.lock();
        if let Some((_, bytes)) = mappings.get(&hash).filter(|(known, _)| *known == identity) {
            return Ok(bytes.clone());
        }
        // SAFETY: blobs are read-only, and are replaced but never rewritten. Should someone cut
        // one short all the same, only the kernel reads these bytes, and it fails that one write.
        let bytes = Bytes::from_owner(unsafe { memmap2::Mmap::map(file) }?);
        if mappings.len() >= MAX_MAPPINGS {
            mappings.clear();
        }
        mappings.insert(hash, (identity, bytes.clone()));
        Ok(bytes)
    }
}
