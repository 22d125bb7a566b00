//! Writes each version to new files, which take the checkpoint's name once they are whole and synced.

use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};

use super::draft::{Draft, is_unshared, unshare};
use super::{CheckpointFiles, CheckpointName, LOCK_RETRY, index_switch, open_to_read, try_lock};
use crate::checkpoint::{Checkpoint, MappedCheckpoint, write_blank};
use crate::receiver::{Progress, ReceiveBuffers, Receiver};
use crate::tensor::Tensor;

pub struct ReplacedFiles {
    name: CheckpointName,
    /// How long a reader's lock may hold a version up.
    timeout: Duration,
    tensors: Vec<Tensor>,
}

/// What is held from when a version is stored until it has been published.
#[derive(Default)]
struct Switch {
    lock: Option<File>,
    temporary_index: Option<Draft>,
}

impl ReplacedFiles {
    pub fn new(name: CheckpointName, timeout: Duration) -> Self {
        Self { name, timeout, tensors: Vec::new() }
    }

    /// Makes a draft for each file of the checkpoint, with that file's header.
    fn make_drafts(&self) -> Result<(Vec<Draft>, MappedCheckpoint)> {
        let path = &self.name.path;
        let Some(old) = self.name.read()? else {
            ensure!(!self.name.is_index(), "{} was removed", path.display());
            let draft = Draft::create(path, path)?;
            write_blank(&draft.file, &self.tensors).context(draft.path.display().to_string())?;
            let mapped = Checkpoint::open(&draft.path, false, true)?.into_mapped()?;
            return Ok((vec![draft], mapped));
        };
        ensure!(
            old.tensors == self.tensors,
            "{} was replaced by a checkpoint with other tensors; start the job again",
            path.display()
        );
        let draft = |file| Draft::create(if self.name.is_index() { file } else { path }, file);
        let drafts = old.paths().map(draft).collect::<Result<Vec<_>>>()?;
        let mapped = old.blank_copy(drafts.iter().map(|draft| &draft.file)).map_err(|error| {
            anyhow!("{error:#}; make room for a second version, or give --in-place")
        })?;
        Ok((drafts, mapped))
    }

    /// Does all that can be done before the version is published, so that a fault here leaves every
    /// receiver with the last version.
    fn prepare_switch(&self, progress: Progress) -> Result<Switch> {
        let Some(old) = self.name.existing() else { return Ok(Switch::default()) };
        if self.name.is_index() && !is_unshared(&old) {
            // A reader has its lock on the file that the link leads to, and not on our copy of it.
            let _turn = self.lock(&old, progress)?;
            unshare(&old)?;
        }
        // Other ranks may have links to the same file, and would wait for each other's locks.
        let lock = is_unshared(&old).then(|| self.lock(&old, progress)).transpose()?;
        let index = self.name.is_index().then(|| index_switch::prepare(&self.name.path, &old));
        Ok(Switch { lock, temporary_index: index.transpose()? })
    }

    fn lock(&self, path: &Path, progress: Progress) -> Result<File> {
        let file = open_to_read(path)?;
        let started = Instant::now();
        while !try_lock(&file, path)? {
            let timeout = self.timeout;
            ensure!(
                started.elapsed() < timeout,
                "a reader has kept {} locked for {timeout:?}",
                path.display()
            );
            progress()?;
            std::thread::sleep(LOCK_RETRY);
        }
        Ok(file)
    }

    fn publish(&self, drafts: &mut [Draft], switch: &mut Switch) -> Result<()> {
        let path = &self.name.path;
        match &mut switch.temporary_index {
            Some(temporary) => {
                index_switch::begin(path, temporary, drafts)?;
                index_switch::finish(path)?;
            }
            None => drafts.iter_mut().try_for_each(|draft| draft.replace(path))?,
        }
        let _ = fs::remove_file(self.name.partial());
        let written = drafts.iter().chain(&switch.temporary_index).map(|draft| &draft.file);
        Ok(written.chain(&switch.lock).try_for_each(File::unlock)?)
    }
}

impl CheckpointFiles for ReplacedFiles {
    fn open(&mut self, tensors: Vec<Tensor>) -> Result<ReceiveBuffers> {
        if self.name.is_index() {
            index_switch::finish(&self.name.path)?;
        }
        self.tensors = tensors.clone();
        Ok(ReceiveBuffers { tensors, buffers: Vec::new() })
    }

    fn receive(
        &self,
        receiver: &mut Receiver,
        _version: u64,
        announce: &dyn Fn() -> Result<()>,
    ) -> Result<()> {
        let (mut drafts, mapped) = self.make_drafts()?;
        let mut switch = Switch::default();
        let accepted = receiver.accept_into(&mapped.buffer, |progress| {
            mapped
                .sync(progress)
                .with_context(|| format!("cannot sync {}", self.name.path.display()))?;
            switch = self.prepare_switch(progress)?;
            drafts.iter().try_for_each(Draft::check_name)
        });
        if accepted.is_err() && switch.temporary_index.is_some() {
            let _ = index_switch::finish(&self.name.path);
        }
        accepted?;
        self.publish(&mut drafts, &mut switch)?;
        // Closing the old file frees its blocks. That takes long, and so comes last.
        announce()
    }
}
