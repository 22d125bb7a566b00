//! What a job's commands print, while they run and afterwards.
//!
//! Each node of each run has one file, `logs/SUBTASK/RUN.RANK.NODE`, with every byte at its offset.
//! So a piece may arrive twice, and a reader goes on from an offset. The middle of a long log is a
//! hole.

use std::fmt;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use nix::fcntl::{FallocateFlags, fallocate};
use rigboot_formats::{Name, serde_as_string};
use serde::Deserialize;

use crate::JobDirectory;
use crate::directory::names_in;
use crate::runs::RunId;

pub const MAX_LOG_CHUNK_BYTES: usize = 192 << 10;
const KEPT_START: u64 = 1 << 20;
const KEPT_END: u64 = 7 << 20;
const MAX_OFFSET: u64 = 1 << 40;

/// A node posts to a run's `log` route with this query, and with the bytes as the body. The head
/// answers 200 while the run is wanted, and 202 once it has a result or its job is cancelled.
#[derive(Deserialize)]
pub struct LogChunk {
    pub rank: u32,
    pub offset: u64,
}

/// Names the log of one node in one run.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LogName {
    pub run: RunId,
    pub rank: u32,
    pub node: Name,
}

impl fmt::Display for LogName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}.{}.{}", self.run, self.rank, self.node)
    }
}

impl FromStr for LogName {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut parts = text.splitn(3, '.');
        let mut next = || parts.next().context("a log is named RUN.RANK.NODE");
        Ok(Self { run: next()?.parse()?, rank: next()?.parse()?, node: next()?.parse()? })
    }
}

serde_as_string!(LogName);

pub struct RunLog(PathBuf);

/// Says that a part of a command's output is missing.
pub fn gap_note(bytes: u64) -> String {
    format!("\nrigboot: {bytes} bytes of output are left out here\n")
}

impl JobDirectory {
    pub fn log(&self, subtask: u32, name: &LogName) -> RunLog {
        RunLog(self.path(&format!("logs/{subtask}/{name}")))
    }

    pub fn subtasks_with_logs(&self) -> Vec<u32> {
        names_in(&self.path("logs"))
    }

    /// Returns the logs of a subtask, by run and then by rank.
    pub fn logs_of(&self, subtask: u32) -> Vec<LogName> {
        names_in(&self.path(&format!("logs/{subtask}")))
    }
}

impl RunLog {
    pub fn exists(&self) -> bool {
        self.0.exists()
    }

    /// Stores a piece, which may have arrived before. Returns the file, for a caller who syncs it.
    pub fn put(&self, offset: u64, bytes: &[u8]) -> Result<File> {
        ensure!(offset < MAX_OFFSET, "the log is too long");
        fs::create_dir_all(self.0.parent().unwrap_or(&self.0))?;
        let mut options = OpenOptions::new();
        options.create(true).write(true).mode(0o644).custom_flags(nix::libc::O_NOFOLLOW);
        let file = options.open(&self.0)?;
        let length = file.metadata()?.len();
        let end = offset + bytes.len() as u64;
        if end > length {
            if let Some(excess @ 1..) = end.checked_sub(KEPT_START + KEPT_END) {
                let punch =
                    FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
                // On a file system without holes, a log ends where it reaches its limit.
                if fallocate(&file, punch, KEPT_START as i64, excess as i64).is_err() {
                    return Ok(file);
                }
            }
            file.write_all_at(bytes, offset)?;
        }
        Ok(file)
    }

    /// Returns up to `most` bytes from `offset` on, and the offset after them. For the hole it
    /// returns a note.
    pub fn read(&self, offset: u64, most: u64) -> Result<(Vec<u8>, u64)> {
        let mut options = OpenOptions::new();
        let mut file = options.read(true).custom_flags(nix::libc::O_NOFOLLOW).open(&self.0)?;
        let hole_end =
            |file: &File| io::Result::Ok(file.metadata()?.len().saturating_sub(KEPT_END));
        let stops_at_hole = offset < KEPT_START && hole_end(&file)? > KEPT_START;
        let most = if stops_at_hole { most.min(KEPT_START - offset) } else { most };
        let mut bytes = Vec::new();
        io::Seek::seek(&mut file, io::SeekFrom::Start(offset))?;
        (&file).take(most).read_to_end(&mut bytes)?;
        // The hole may have grown during the read.
        let resumes = hole_end(&file)?;
        if (KEPT_START..resumes).contains(&offset) {
            return Ok((gap_note(resumes - offset).into(), resumes));
        }
        let end = offset + bytes.len() as u64;
        Ok((bytes, end))
    }

    pub fn copy_to(&self, mut out: impl Write) -> Result<()> {
        let mut offset = 0;
        loop {
            let (bytes, next) = self.read(offset, KEPT_START)?;
            if bytes.is_empty() {
                return Ok(());
            }
            out.write_all(&bytes)?;
            offset = next;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn a_long_log_keeps_its_start_and_its_end_and_a_piece_may_come_twice() {
        let directory = tempfile::tempdir().unwrap();
        let log = RunLog(directory.path().join("0/log"));
        for megabyte in (0..20_u8).chain([3, 19]) {
            log.put(u64::from(megabyte) << 20, &[b'a' + megabyte; 1 << 20]).unwrap();
        }
        assert!(fs::metadata(&log.0).unwrap().blocks() * 512 < 9 << 20);
        let mut copy = Vec::new();
        log.copy_to(&mut copy).unwrap();
        let note = gap_note(12 << 20);
        assert_eq!(copy.len(), (8 << 20) + note.len());
        assert_eq!(&copy[1 << 20..][..note.len()], note.as_bytes());
        copy.drain(1 << 20..(1 << 20) + note.len());
        copy.dedup();
        assert_eq!(copy, b"anopqrst");
        assert!(log.put(u64::MAX, b"x").is_err());
    }
}
