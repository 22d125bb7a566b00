//! Writes every version to the same file or the same two files, which keep their inodes.
//!
//! In place, the file or the index is `NAME.partial` while it is written. With two buffers, they are
//! `NAME.0` and `NAME.1`, and `NAME` is a link. A single file that has never been written is
//! `NAME.new`, and binds no later job to its shapes.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::draft::{DRAFT_EXTENSION, Draft, hard_link, is_unshared, names, rename, unshare};
use super::{CheckpointFiles, CheckpointName, LOCK_RETRY, index_switch, open_to_read, try_lock};
use crate::checkpoint::{Checkpoint, MappedCheckpoint, write_blank};
use crate::receiver::{ReceiveBuffers, Receiver};
use crate::tensor::Tensor;

pub struct ReusedFiles {
    name: CheckpointName,
    /// The two buffers, in the order in which they are written.
    pair: Option<[PathBuf; 2]>,
    buffers: Vec<Buffer>,
}

struct Buffer {
    /// The file or the index as it was when it was mapped. Writes go there, whichever file has its
    /// name by then.
    entry: File,
    mapped: MappedCheckpoint,
}

fn leads_to(link: &Path, file: &Path) -> bool {
    fs::canonicalize(link).is_ok_and(|link| fs::canonicalize(file).is_ok_and(|file| file == link))
}

impl ReusedFiles {
    pub fn in_place(name: CheckpointName) -> Self {
        Self { name, pair: None, buffers: Vec::new() }
    }

    pub fn double(name: CheckpointName) -> Result<Self> {
        let path = &name.path;
        ensure!(
            !name.is_index(),
            "{}: double buffering takes one file, not an index",
            path.display()
        );
        let mut pair = ["0", "1"].map(|suffix| path.with_added_extension(suffix));
        // A file that is there already becomes the second buffer.
        if leads_to(path, &pair[0]) {
            pair.reverse();
        }
        Ok(Self { name, pair: Some(pair), buffers: Vec::new() })
    }

    fn blank(&self, target: &Path, tensors: &[Tensor]) -> Result<Draft> {
        let draft = Draft::create(target, &self.name.path)?;
        write_blank(&draft.file, tensors).context(draft.path.display().to_string())?;
        Ok(draft)
    }

    /// Returns the path of the one buffer, after making it if it is missing.
    fn prepare_in_place(&self, tensors: &[Tensor]) -> Result<PathBuf> {
        if self.name.is_index() {
            index_switch::finish(&self.name.path)?;
        }
        match self.name.existing().zip(self.name.read()?) {
            Some((entry, checkpoint)) => {
                checkpoint.paths().chain([&*entry]).try_for_each(unshare)?;
                Ok(entry)
            }
            None => {
                let mut draft = self.blank(&self.name.path, tensors)?;
                draft.keep().map(|()| draft.path.clone())
            }
        }
    }

    fn prepare_pair(&self, pair: &[PathBuf; 2], tensors: &[Tensor]) -> Result<()> {
        let is_there = self.name.path.exists();
        if is_there {
            self.adopt(&pair[1])?;
        }
        for spare in &pair[..if is_there { 1 } else { 2 }] {
            let fits = Checkpoint::open(spare, false, true).is_ok_and(|old| old.tensors == tensors);
            if !(fits && is_unshared(spare)) {
                self.blank(spare, tensors)?.replace(spare)?;
            }
        }
        Ok(())
    }

    /// Makes the checkpoint a link to `buffer`, with the same contents.
    fn adopt(&self, buffer: &Path) -> Result<()> {
        if leads_to(&self.name.path, buffer) {
            unshare(buffer)?;
        } else {
            unshare(&self.name.path)?;
            hard_link(&self.name.path, buffer)?;
        }
        self.point_at(buffer)
    }

    fn point_at(&self, buffer: &Path) -> Result<()> {
        let link = self.name.path.with_added_extension("link");
        let _ = fs::remove_file(&link);
        std::os::unix::fs::symlink(buffer.file_name().unwrap_or_default(), &link)
            .with_context(|| format!("cannot make {}", link.display()))?;
        rename(&link, &self.name.path)
    }

    /// Locks a buffer and takes its name away, unless a reader has it locked.
    fn withdraw(&self, turn: usize) -> Result<Option<File>> {
        let path = self.pair.as_ref().map(|pair| pair[turn].clone());
        let unwritten = || self.name.path.with_added_extension(DRAFT_EXTENSION);
        let path = path.or_else(|| self.name.existing()).unwrap_or_else(unwritten);
        let lock = open_to_read(&path)?;
        ensure!(
            names(&path, &self.buffers[turn].entry),
            "{} was replaced by another file; start the job again",
            path.display()
        );
        if !try_lock(&lock, &path)? {
            return Ok(None);
        }
        if self.pair.is_none() {
            rename(&path, &self.name.partial())?;
        }
        Ok(Some(lock))
    }
}

impl CheckpointFiles for ReusedFiles {
    fn open(&mut self, tensors: Vec<Tensor>) -> Result<ReceiveBuffers> {
        let paths = match &self.pair {
            Some(pair) => self.prepare_pair(pair, &tensors).map(|()| pair.to_vec())?,
            None => vec![self.prepare_in_place(&tensors)?],
        };
        for path in paths {
            let checkpoint = Checkpoint::open(&path, self.name.is_index(), true)?;
            let mapped = checkpoint.into_mapped().context(path.display().to_string())?;
            self.buffers.push(Buffer { entry: open_to_read(&path)?, mapped });
        }
        // A disk's file system does not notice what a card writes to a mapped file. Linux has refused
        // to pin such a mapping only since 6.5, so it is not left to the card to refuse.
        let mapped = self.buffers.iter().map(|buffer| &buffer.mapped);
        let buffers = match mapped.clone().all(MappedCheckpoint::is_in_ram) {
            true => mapped.map(|mapped| mapped.buffer.clone()).collect(),
            false => Vec::new(),
        };
        Ok(ReceiveBuffers { tensors, buffers })
    }

    fn receive(
        &self,
        receiver: &mut Receiver,
        version: u64,
        announce: &dyn Fn() -> Result<()>,
    ) -> Result<()> {
        let turn = (version - 1) as usize % self.buffers.len();
        let lock = loop {
            if let Some(lock) = self.withdraw(turn)? {
                break lock;
            }
            receiver.check()?;
            std::thread::sleep(LOCK_RETRY);
        };
        let mapped = &self.buffers[turn].mapped;
        receiver.accept_into(&mapped.buffer, |progress| {
            mapped
                .sync(progress)
                .with_context(|| format!("cannot sync {}", self.name.path.display()))
        })?;
        match &self.pair {
            Some(pair) => self.point_at(&pair[turn])?,
            None => rename(&self.name.partial(), &self.name.path)?,
        }
        drop(lock);
        announce()
    }
}
