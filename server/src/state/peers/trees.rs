//! Makes each blob's tree once, however many nodes ask for it.

use std::collections::HashMap;
use std::fs::File;
use std::io::BufReader;
use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;
use parking_lot::Mutex;
use rigboot_delivery::peers::HashTree;
use rigboot_formats::Hash;
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;

const MAX_TREES: usize = 200;

/// The hash that the file really has, and its tree.
type CachedTree = Arc<OnceCell<(Hash, Bytes)>>;

#[derive(Default)]
pub struct TreeCache(Mutex<HashMap<Hash, CachedTree>>);

impl TreeCache {
    /// Reads the file and does not map it, so that a failing disk gives an error and not a signal.
    pub async fn get(&self, hash: Hash, file: File) -> Result<Bytes> {
        let cell = {
            let mut cached = self.0.lock();
            if cached.len() >= MAX_TREES {
                cached.clear();
            }
            cached.entry(hash).or_default().clone()
        };
        let size = file.metadata()?.len();
        let make = async move || {
            let (root, tree) =
                spawn_blocking(move || HashTree::encode(BufReader::new(file), size)).await??;
            anyhow::Ok((root, tree.into()))
        };
        // This runs as its own task, so that a large blob's tree is made once, whoever hangs up meanwhile.
        let (root, tree) =
            tokio::spawn(async move { cell.get_or_try_init(make).await.cloned() }).await??;
        // A damaged blob's tree tells the node what is wrong, but must not outlast the repair.
        if root != hash {
            self.0.lock().remove(&hash);
        }
        Ok(tree)
    }
}

#[cfg(test)]
mod tests {
    use rigboot_formats::Blob;

    use super::*;

    #[tokio::test]
    async fn a_blob_mended_under_the_same_inode_gets_its_right_tree_which_is_then_kept() {
        let whole = vec![7; 3 * HashTree::PIECE_BYTES];
        let blob = Blob::of(&whole);
        let trees = TreeCache::default();
        let (_, right) = HashTree::encode(&whole[..], blob.size).unwrap();
        let file = tempfile::NamedTempFile::new().unwrap();
        let served_with = async |contents: &[u8]| {
            std::fs::write(&file, contents).unwrap();
            trees.get(blob.hash, file.reopen().unwrap()).await.unwrap()
        };
        assert_ne!(served_with(&whole[1..]).await, right);
        assert_ne!(served_with(&vec![8; whole.len()]).await, right);
        assert_eq!(served_with(&whole).await, right);
        assert_eq!(served_with(b"not read").await, right);
    }
}
