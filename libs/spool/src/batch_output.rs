//! The output of plain `sbatch` jobs, on its way from a node's RAM to the submitter.
//!
//! | below `jobs/output/` | holds | written by |
//! |---|---|---|
//! | `token-hash` | the hash of the token that nodes present | the Slurm supervisor |
//! | `files/KEY.json`, `files/KEY.data` | a file's description, and its bytes at their offsets | the head |
//! | `pending/KEY` | a mark that the file has grown | the head |
//! | `files/KEY.saved`, `written/` | how much has been saved, and into which files | whoever saves it |

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, lchown};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use rigboot_delivery::files;
use rigboot_formats::clock::is_older;
use rigboot_formats::{Hash, Hex, Token};
use serde::{Deserialize, Serialize};

use crate::directory::names_in;

/// A node posts an [`OutputChunk`] on one line here, followed by the chunk's bytes.
pub const OUTPUT_PATH: &str = "/node/v1/slurm-output";
/// On a node, the output of job N lies in `N/` below this, under the path that the user asked for.
pub const NODE_DIRECTORY: &str = "/var/spool/rigboot-output";
pub const MAX_CHUNK_BYTES: usize = 192 << 10;
pub const MAX_FILE_BYTES: u64 = 1 << 30;
const CUT_NOTE: &str = "\nrigboot: the output is over 1 GiB, and the rest is dropped\n";
const MAX_PATH_BYTES: usize = 4096;
const KEPT_FOR: Duration = Duration::from_secs(30 * 24 * 3600);

/// Only Slurm's members have the munge key, and so only they can send output.
pub fn token_from(munge_key: &[u8]) -> Token {
    Hex(blake3::derive_key("rigboot 2027-01 batch output", munge_key))
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OutputFile {
    /// This is new whenever the file starts afresh: after a truncation, or in another run of the job.
    pub start: Hex<16>,
    pub job: u32,
    /// The number that `sbatch` printed. For a task of a job array it is not the task's own.
    pub submitted_as: u32,
    pub uid: u32,
    /// Where the submitter wants the file.
    pub path: PathBuf,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OutputChunk {
    pub file: OutputFile,
    pub offset: u64,
}

#[derive(Clone)]
pub struct OutputSpool(pub(crate) PathBuf);

/// A file of which the head has received something.
pub struct StoredOutput {
    pub file: OutputFile,
    first_offset: u64,
    stem: PathBuf,
}

impl OutputChunk {
    /// Splits the body of a request.
    pub fn parse(body: &[u8]) -> Result<(Self, &[u8])> {
        let end = body.iter().position(|&byte| byte == b'\n').context("the header has no end")?;
        let chunk: Self = serde_json::from_slice(&body[..end])?;
        let path = &chunk.file.path;
        ensure!(path.is_absolute() && path.as_os_str().len() <= MAX_PATH_BYTES, "the path is bad");
        Ok((chunk, &body[end + 1..]))
    }
}

impl OutputSpool {
    /// Makes the folders for the head's user, who owns the spool, and lets nodes send output.
    pub fn open_to(&self, token: Token) -> Result<()> {
        let head = fs::metadata(self.0.parent().unwrap_or(&self.0))?.uid();
        for folder in ["", "files", "pending", "written"].map(|name| self.0.join(name)) {
            DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
            lchown(&folder, Some(head), None)?;
        }
        files::replace(self.0.join("token-hash"), 0o644, Hash::of(&token.0).to_string())
    }

    pub fn accepts(&self, token: Token) -> bool {
        let wanted = fs::read_to_string(self.0.join("token-hash"));
        wanted.is_ok_and(|wanted| wanted == Hash::of(&token.0).to_string())
    }

    /// Stores a chunk, which may have arrived before. It is on disk on return, since the node then
    /// drops it.
    pub fn put(&self, chunk: &OutputChunk, bytes: &[u8]) -> Result<()> {
        let Some(room) = MAX_FILE_BYTES.checked_sub(chunk.offset) else { return Ok(()) };
        let key = Hash::of(&serde_json::to_vec(&chunk.file)?);
        let stem = self.0.join(format!("files/{key}"));
        let mut options = OpenOptions::new();
        let data =
            options.create(true).write(true).mode(0o600).open(stem.with_extension("data"))?;
        if !stem.with_extension("json").exists() {
            files::replace(stem.with_extension("json"), 0o600, serde_json::to_vec(chunk)?)?;
        }
        let kept = &bytes[..bytes.len().min(room as usize)];
        data.write_all_at(kept, chunk.offset)?;
        if kept.len() < bytes.len() {
            data.write_all_at(CUT_NOTE.as_bytes(), MAX_FILE_BYTES)?;
        }
        data.sync_data()?;
        File::create(self.0.join(format!("pending/{key}")))?;
        Ok(())
    }

    fn stored(&self, key: Hash) -> Option<StoredOutput> {
        let stem = self.0.join(format!("files/{key}"));
        let OutputChunk { file, offset } = files::read_json(stem.with_extension("json")).ok()?;
        Some(StoredOutput { file, first_offset: offset, stem })
    }

    /// Returns the files that have grown since the last call.
    pub fn take_grown(&self) -> Vec<StoredOutput> {
        let pending = self.0.join("pending");
        let take = |key: Hash| {
            fs::remove_file(pending.join(key.to_string())).ok()?;
            self.stored(key)
        };
        names_in(&pending).into_iter().filter_map(take).collect()
    }

    pub fn all(&self) -> Result<Vec<StoredOutput>> {
        let folder = self.0.join("files");
        let entries =
            fs::read_dir(&folder).with_context(|| format!("cannot read {}", folder.display()))?;
        let key_of =
            |entry: fs::DirEntry| entry.file_name().to_str()?.strip_suffix(".json")?.parse().ok();
        Ok(entries.flatten().filter_map(key_of).filter_map(|key| self.stored(key)).collect())
    }

    fn mark_of(&self, path: &Path) -> PathBuf {
        self.0.join(format!("written/{}", Hash::of(path.as_os_str().as_encoded_bytes())))
    }

    /// Returns whether the file at this path was made in order to hold a job's output.
    pub fn is_written_by_us(&self, path: &Path) -> bool {
        self.mark_of(path).exists()
    }

    pub fn note_written(&self, path: &Path) -> Result<()> {
        files::replace(self.mark_of(path), 0o600, "")
    }

    /// Removes what has not changed for a month.
    pub fn prune(&self, now: SystemTime) -> Result<()> {
        let is_old = |path: &Path| {
            let changed = fs::metadata(path).and_then(|file| file.modified());
            changed.is_ok_and(|changed| is_older(changed, KEPT_FOR, now))
        };
        for StoredOutput { stem, .. } in self.all()? {
            if is_old(&stem.with_extension("data")) {
                for part in ["json", "data", "saved"] {
                    let _ = fs::remove_file(stem.with_extension(part));
                }
            }
        }
        let marks = fs::read_dir(self.0.join("written"))?.flatten().map(|entry| entry.path());
        Ok(marks.filter(|mark| is_old(mark)).try_for_each(fs::remove_file)?)
    }
}

impl StoredOutput {
    /// Gives `save` the bytes that are not saved yet, as a file and a range in it. Their space in
    /// the spool is free afterwards.
    pub fn save_with(
        &self,
        save: impl FnOnce(&File, std::ops::Range<u64>) -> Result<()>,
    ) -> Result<()> {
        let mut options = OpenOptions::new();
        options.read(true).write(true).custom_flags(nix::libc::O_NOFOLLOW);
        let data = options.open(self.stem.with_extension("data"))?;
        data.lock()?;
        let record = self.stem.with_extension("saved");
        let saved: Option<u64> = record.exists().then(|| files::read_json(&record)).transpose()?;
        let end = data.metadata()?.len();
        if saved.is_none_or(|saved| saved < end) {
            save(&data, saved.unwrap_or(self.first_offset).min(end)..end)?;
            files::replace(record, 0o644, end.to_string())?;
            // Some file systems cannot do this, and keep the bytes until they are pruned.
            let _ = free_start(&data, end);
        }
        Ok(())
    }
}

/// Frees the whole pages among a file's first `length` bytes, and leaves its size as it is.
pub fn free_start(file: &File, length: u64) -> Result<()> {
    use nix::fcntl::{FallocateFlags, fallocate};
    let pages = i64::try_from(length / 4096 * 4096)?;
    let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
    if pages > 0 {
        fallocate(file, punch, 0, pages)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spool_and_chunk() -> (tempfile::TempDir, OutputSpool, OutputChunk) {
        let directory = tempfile::tempdir().unwrap();
        let spool = OutputSpool(directory.path().join("output"));
        spool.open_to(token_from(b"key")).unwrap();
        let file = OutputFile {
            start: Hex([1; 16]),
            job: 7,
            submitted_as: 7,
            uid: 1000,
            path: "/x".into(),
        };
        (directory, spool, OutputChunk { file, offset: 0 })
    }

    fn unsaved(spool: &OutputSpool) -> String {
        let mut text = String::new();
        for stored in spool.take_grown() {
            let read = |data: &File, range: std::ops::Range<u64>| {
                let mut bytes = vec![0; (range.end - range.start) as usize];
                data.read_exact_at(&mut bytes, range.start)?;
                text = String::from_utf8(bytes)?;
                Ok(())
            };
            stored.save_with(read).unwrap();
        }
        text
    }

    #[test]
    fn each_byte_is_saved_once_however_often_it_arrives() {
        let (_directory, spool, chunk) = spool_and_chunk();
        assert!(spool.accepts(token_from(b"key")) && !spool.accepts(token_from(b"other")));
        spool.put(&chunk, b"one").unwrap();
        assert_eq!(unsaved(&spool), "one");
        spool.put(&chunk, b"one two").unwrap();
        spool.put(&OutputChunk { offset: 7, ..chunk }, b" three").unwrap();
        assert_eq!(unsaved(&spool), " two three");
        spool.prune(SystemTime::now()).unwrap();
        assert_eq!(spool.all().unwrap().len(), 1);
        spool.prune(SystemTime::now() + 2 * KEPT_FOR).unwrap();
        assert_eq!(fs::read_dir(spool.0.join("files")).unwrap().count(), 0);
    }

    #[test]
    fn output_past_the_limit_is_dropped_with_a_note() {
        let (_directory, spool, chunk) = spool_and_chunk();
        for offset in [MAX_FILE_BYTES - 2, MAX_FILE_BYTES + 2, u64::MAX] {
            spool.put(&OutputChunk { offset, ..chunk.clone() }, b"abcd").unwrap();
        }
        assert_eq!(unsaved(&spool), format!("ab{CUT_NOTE}"));
    }

    #[test]
    fn no_cut_of_a_request_is_taken_for_another_request() {
        let (_directory, _, chunk) = spool_and_chunk();
        let header = serde_json::to_string(&chunk).unwrap() + "\n";
        let body = format!("{header}a\nb");
        for cut in 0..=body.len() {
            let parsed = OutputChunk::parse(&body.as_bytes()[..cut]).ok();
            let bytes = body.as_bytes().get(header.len()..cut);
            assert_eq!(parsed, bytes.map(|bytes| (chunk.clone(), bytes)));
        }
        assert!(OutputChunk::parse(body.replace("/x", "x").as_bytes()).is_err());
    }
}
