//! Keeps a half-written version from ever having the checkpoint's name.
//!
//! With one buffer, the file or the index is `NAME.partial` while it is written. With two, they are
//! `NAME.0` and `NAME.1`, and `NAME` is a link. Either way each file keeps its inode. A single file
//! that has never been written is `NAME.new`, and binds no later job to its shapes.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::checkpoint::{self, Checkpoint, entry_of, is_json};
use crate::receiver::ReceiveBuffers;
use crate::tensor::Tensor;

pub struct CheckpointFiles {
    pub path: PathBuf,
    /// The two buffers, in the order in which they are written.
    pair: Option<[PathBuf; 2]>,
    /// The inode of each buffer when it was mapped. Writes go there, whichever file has its name by
    /// then.
    inodes: Vec<u64>,
}

fn rename(from: &Path, to: &Path) -> Result<()> {
    fs::rename(from, to).with_context(|| format!("cannot rename {}", from.display()))
}

impl CheckpointFiles {
    /// Refuses a faulty checkpoint before the job begins. No file is changed yet.
    pub fn new(path: &Path, is_double: bool) -> Result<Self> {
        let index = path.join(checkpoint::INDEX_NAME);
        let path =
            if index.with_added_extension("partial").exists() { index } else { entry_of(path) };
        let mut checkpoint_files = Self { path, pair: None, inodes: Vec::new() };
        let name = checkpoint_files.path.display();
        if is_double {
            ensure!(
                !is_json(&checkpoint_files.path),
                "{name}: double buffering takes one file, not an index"
            );
            let mut pair =
                ["0", "1"].map(|suffix| checkpoint_files.path.with_added_extension(suffix));
            // A file that is there already becomes the second buffer.
            let current = fs::canonicalize(&checkpoint_files.path).ok();
            if current.is_some() && current == fs::canonicalize(&pair[0]).ok() {
                pair.reverse();
            }
            checkpoint_files.pair = Some(pair);
        }
        match checkpoint_files.existing() {
            Some(path) => {
                Checkpoint::open(&path, is_json(&checkpoint_files.path), true)?;
            }
            None => {
                ensure!(
                    !is_json(&checkpoint_files.path),
                    "{name} is missing; only a single file can be made"
                )
            }
        }
        Ok(checkpoint_files)
    }

    fn partial(&self) -> PathBuf {
        self.path.with_added_extension("partial")
    }

    fn unwritten(&self) -> PathBuf {
        self.path.with_added_extension("new")
    }

    fn existing(&self) -> Option<PathBuf> {
        let partial = self.pair.is_none().then(|| self.partial());
        [self.path.clone()].into_iter().chain(partial).find(|path| path.exists())
    }

    /// Makes the files that are missing, with the tensors that `wanted` gives.
    pub fn open(&mut self, wanted: impl FnOnce() -> Result<Vec<Tensor>>) -> Result<ReceiveBuffers> {
        let open = |path: &Path| Checkpoint::open(path, is_json(&self.path), true);
        let existing = self.existing();
        let mut tensors = match &existing {
            Some(path) => open(path)?.tensors,
            None => wanted()?,
        };
        tensors.sort_by(|a, b| a.name.cmp(&b.name));
        let (spares, current) = match (&self.pair, existing) {
            (Some([first, second]), Some(_)) => {
                self.adopt(second)?;
                (vec![first.clone()], Some(second.clone()))
            }
            (Some(pair), None) => (pair.to_vec(), None),
            (None, Some(existing)) => (Vec::new(), Some(existing)),
            (None, None) => (vec![self.unwritten()], None),
        };
        for path in spares.iter().filter(|path| !open(path).is_ok_and(|old| old.tensors == tensors))
        {
            // The old file is removed and not truncated, because a reader may have it mapped.
            let _ = fs::remove_file(path);
            checkpoint::create(path, &tensors)?;
        }
        let mut buffers = Vec::new();
        let mut inodes = Vec::new();
        for path in spares.iter().chain(&current) {
            inodes.push(fs::metadata(path)?.ino());
            buffers.push(open(path)?.into_memory().context(path.display().to_string())?);
        }
        self.inodes = inodes;
        Ok(ReceiveBuffers { tensors, buffers })
    }

    /// Makes the checkpoint a link to `buffer`, with the same contents.
    fn adopt(&self, buffer: &Path) -> Result<()> {
        if fs::canonicalize(&self.path).ok() == fs::canonicalize(buffer).ok() {
            return Ok(());
        }
        let _ = fs::remove_file(buffer);
        fs::hard_link(fs::canonicalize(&self.path)?, buffer).with_context(|| {
            format!("cannot link {} to {}", buffer.display(), self.path.display())
        })?;
        self.point_at(buffer)
    }

    fn point_at(&self, buffer: &Path) -> Result<()> {
        let draft = self.path.with_added_extension("link");
        let _ = fs::remove_file(&draft);
        std::os::unix::fs::symlink(buffer.file_name().unwrap_or_default(), &draft)
            .with_context(|| format!("cannot make {}", draft.display()))?;
        rename(&draft, &self.path)
    }

    fn buffer_of(&self, version: u64) -> Option<&PathBuf> {
        self.pair.as_ref().map(|pair| &pair[(version - 1) as usize % 2])
    }

    /// Locks the version's buffer and takes its name away, unless a reader has it locked.
    pub fn withdraw(&self, version: u64) -> Result<Option<File>> {
        let path = self.buffer_of(version).cloned().or_else(|| self.existing());
        let path = path.unwrap_or_else(|| self.unwritten());
        let lock = File::open(&path).with_context(|| format!("cannot open {}", path.display()))?;
        ensure!(
            lock.metadata()?.ino() == self.inodes[(version - 1) as usize % self.inodes.len()],
            "{} was replaced by another file; start the job again",
            path.display()
        );
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            locked => locked.with_context(|| format!("cannot lock {}", path.display()))?,
        }
        if self.pair.is_none() {
            rename(&path, &self.partial())?;
        }
        Ok(Some(lock))
    }

    pub fn publish(&self, version: u64) -> Result<()> {
        match self.buffer_of(version) {
            Some(buffer) => self.point_at(buffer),
            None => rename(&self.partial(), &self.path),
        }
    }
}
