//! Adds files to a job, under their hashes.

use std::fs::File;
use std::io::{Read, Write};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rigboot_formats::{Blob, Hash};
use tempfile::{NamedTempFile, TempPath};
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::JobDirectory;
use crate::reserve::require_room;

const STALL_TIME: Duration = Duration::from_secs(120);
const CHUNK_BYTES: u64 = 1 << 17;
/// For more files, one sync of the whole file system is quicker.
const MAX_SINGLE_SYNCS: usize = 16;

/// Files that the job has once [`Self::keep`] returns. Dropping this value removes them.
pub struct NewFiles {
    job: JobDirectory,
    drafts: Vec<(Hash, TempPath)>,
    spares_reserve: bool,
}

struct Draft {
    file: NamedTempFile,
    hasher: blake3::Hasher,
    size: u64,
    spares_reserve: bool,
}

impl Draft {
    fn is_whole(&self) -> bool {
        self.hasher.count() >= self.size
    }

    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        ensure!(!bytes.is_empty(), "the file is cut short");
        // Other uploads may be filling the disk meanwhile, so each chunk asks anew.
        if self.spares_reserve {
            require_room(self.file.path(), self.size - self.hasher.count())?;
        }
        self.hasher.update(bytes);
        Ok(self.file.write_all(bytes)?)
    }
}

impl NewFiles {
    pub fn of(job: &JobDirectory) -> Self {
        Self { job: job.clone(), drafts: Vec::new(), spares_reserve: false }
    }

    /// With `true`, a file that would cut into the disk's reserve is refused.
    pub fn sparing_reserve(self, spares_reserve: bool) -> Self {
        Self { spares_reserve, ..self }
    }

    fn begin(&self, size: u64) -> Result<(Draft, Vec<u8>)> {
        let draft = Draft {
            file: self.job.draft_in("files")?,
            hasher: Default::default(),
            size,
            spares_reserve: self.spares_reserve,
        };
        Ok((draft, vec![0; size.min(CHUNK_BYTES) as usize]))
    }

    fn finish(&mut self, Draft { file, hasher, size, .. }: Draft) -> Blob {
        let hash = hasher.finalize().into();
        self.drafts.push((hash, file.into_temp_path()));
        Blob { hash, size }
    }

    /// Takes exactly `size` bytes from `source`.
    pub fn copy(&mut self, source: impl Read, size: u64) -> Result<Blob> {
        let (mut draft, mut chunk) = self.begin(size)?;
        let mut source = source.take(size);
        while !draft.is_whole() {
            let count = source.read(&mut chunk)?;
            draft.append(&chunk[..count])?;
        }
        Ok(self.finish(draft))
    }

    /// Like [`Self::copy`], and fails if the source stalls.
    pub async fn receive(&mut self, source: impl AsyncRead + Unpin, size: u64) -> Result<Blob> {
        let (mut draft, mut chunk) = self.begin(size)?;
        let mut source = source.take(size);
        while !draft.is_whole() {
            let read = tokio::time::timeout(STALL_TIME, source.read(&mut chunk));
            let count = read.await.context("it stalled")??;
            draft.append(&chunk[..count])?;
        }
        Ok(self.finish(draft))
    }

    /// A file gets its name only when it is on disk, so a power cut leaves no damaged one.
    pub fn keep(self) -> Result<()> {
        if self.drafts.len() > MAX_SINGLE_SYNCS {
            nix::unistd::syncfs(File::open(self.job.path("files"))?)?;
        } else {
            self.drafts.iter().try_for_each(|(_, path)| File::open(path)?.sync_all())?;
        }
        for (hash, path) in self.drafts {
            path.persist(self.job.file_path(hash))?;
        }
        Ok(())
    }
}
