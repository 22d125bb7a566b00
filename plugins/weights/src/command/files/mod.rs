//! The files that `receive` writes. A half-written version never has the checkpoint's name, and no
//! file is written that has a name elsewhere, as the target of a link has.

mod draft;
mod index_switch;
mod replaced;
mod reused;

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

pub use replaced::ReplacedFiles;
pub use reused::ReusedFiles;

use crate::checkpoint::{Checkpoint, INDEX_NAME, entry_of, is_json};
use crate::receiver::{ReceiveBuffers, Receiver};
use crate::tensor::Tensor;

const LOCK_RETRY: Duration = Duration::from_millis(10);

pub trait CheckpointFiles {
    /// Prepares to receive these tensors, which are sorted by name.
    fn open(&mut self, tensors: Vec<Tensor>) -> Result<ReceiveBuffers>;

    /// Accepts the version that is on offer, gives it the checkpoint's name, and calls `announce`.
    fn receive(
        &self,
        receiver: &mut Receiver,
        version: u64,
        announce: &dyn Fn() -> Result<()>,
    ) -> Result<()>;
}

/// The name of a checkpoint: that of its one file, or of its index.
#[derive(Clone)]
pub struct CheckpointName {
    pub path: PathBuf,
}

impl CheckpointName {
    /// Refuses a faulty checkpoint before the job begins. No file is changed yet.
    pub fn new(path: &Path) -> Result<Self> {
        let index = Self { path: path.join(INDEX_NAME) };
        let name = if index.partial().exists() { index } else { Self { path: entry_of(path) } };
        ensure!(
            name.read()?.is_some() || !name.is_index(),
            "{} is missing; only a single file can be made",
            name.path.display()
        );
        Ok(name)
    }

    fn is_index(&self) -> bool {
        is_json(&self.path)
    }

    /// The checkpoint has this name while it is written in place.
    fn partial(&self) -> PathBuf {
        self.path.with_added_extension("partial")
    }

    fn existing(&self) -> Option<PathBuf> {
        [self.path.clone(), self.partial()].into_iter().find(|path| path.exists())
    }

    /// Opens the checkpoint that is there, which may be a half-written one.
    pub fn read(&self) -> Result<Option<Checkpoint>> {
        self.existing().map(|path| Checkpoint::open(&path, self.is_index(), false)).transpose()
    }
}

fn open_to_read(path: &Path) -> Result<File> {
    File::open(path).with_context(|| format!("cannot open {}", path.display()))
}

/// Returns false if another process has a lock on the file.
fn try_lock(file: &File, path: &Path) -> Result<bool> {
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => Ok(false),
        locked => locked.map(|()| true).with_context(|| format!("cannot lock {}", path.display())),
    }
}
