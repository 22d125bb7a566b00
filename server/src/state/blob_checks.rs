//! Remembers which blobs match their hashes, so that a storm of requests reads each file once.

use std::collections::HashMap;
use std::fs::{File, Metadata};
use std::io::Seek;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rigboot_delivery::store::Artifacts;
use rigboot_formats::{Blob, Hash};

/// A read may have failed only by chance, so a verdict against a file lasts no longer than this.
pub const DAMAGE_LIFE: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, PartialEq)]
pub enum FileDamage {
    Missing,
    Altered,
    Unreadable(String),
}

impl std::fmt::Display for FileDamage {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Missing => out.write_str("is missing"),
            Self::Altered => out.write_str("is damaged"),
            Self::Unreadable(cause) => write!(out, "cannot be read ({cause})"),
        }
    }
}

impl From<std::io::Error> for FileDamage {
    fn from(error: std::io::Error) -> Self {
        match error.kind() {
            std::io::ErrorKind::NotFound => Self::Missing,
            _ => Self::Unreadable(error.to_string()),
        }
    }
}

/// Reads `contents` to their end, and compares them with the blob's size and hash.
pub fn compare(contents: impl std::io::Read, blob: Blob) -> Result<(), FileDamage> {
    let mut hasher = blake3::Hasher::new();
    hasher.update_reader(contents)?;
    let found = Blob { hash: hasher.finalize().into(), size: hasher.count() };
    if found == blob { Ok(()) } else { Err(FileDamage::Altered) }
}

/// This changes whenever a file is written or replaced. A failing disk does not change it.
#[derive(Clone, Copy, PartialEq)]
pub struct FileStamp([i128; 4]);

impl From<Metadata> for FileStamp {
    fn from(own: Metadata) -> Self {
        Self([own.ino().into(), own.len().into(), own.ctime().into(), own.ctime_nsec().into()])
    }
}

struct Verdict {
    stamp: FileStamp,
    at: Instant,
    outcome: Result<(), FileDamage>,
}

#[derive(Default)]
struct Entry {
    verdict: Mutex<Option<Verdict>>,
    /// Whoever reads the file holds this lock. The last verdict holds for others meanwhile.
    reading: tokio::sync::Mutex<()>,
}

impl Entry {
    fn known(&self, stamp: FileStamp, max_age: Duration) -> Option<Result<(), FileDamage>> {
        let verdict = self.verdict.lock();
        let Verdict { at, outcome, .. } = verdict.as_ref().filter(|own| own.stamp == stamp)?;
        let life = if outcome.is_ok() { max_age } else { max_age.min(DAMAGE_LIFE) };
        (at.elapsed() < life).then(|| outcome.clone())
    }
}

pub struct BlobChecks {
    pub artifacts: Artifacts,
    entries: Mutex<HashMap<Hash, Arc<Entry>>>,
}

impl BlobChecks {
    pub fn new(artifacts: Artifacts) -> Self {
        Self { artifacts, entries: Mutex::default() }
    }

    /// Opens a blob that is whole. It reads the file first, unless it has done so within `max_age`
    /// and the file has not changed since.
    pub async fn open(&self, blob: Blob, max_age: Duration) -> Result<File, FileDamage> {
        self.open_and_count(blob, max_age).await.0
    }

    /// Does as [`Self::open`], and also returns the number of bytes that it had to read.
    pub async fn open_and_count(
        &self,
        blob: Blob,
        max_age: Duration,
    ) -> (Result<File, FileDamage>, u64) {
        let opened = File::open(self.artifacts.blob_path(blob.hash))
            .and_then(|file| Ok((FileStamp::from(file.metadata()?), file)));
        let (stamp, file) = match opened {
            Ok(opened) => opened,
            Err(error) => return (Err(error.into()), 0),
        };
        let entry = self.entries.lock().entry(blob.hash).or_default().clone();
        if let Some(outcome) = entry.known(stamp, max_age) {
            return (outcome.map(|()| file), 0);
        }
        // This runs as its own task, so that a large file is read once, whoever hangs up meanwhile.
        let read = tokio::spawn(async move {
            let _reading = entry.reading.lock().await;
            let (outcome, mut file) = match entry.known(stamp, max_age) {
                Some(outcome) => return Ok(outcome.map(|()| file)),
                None => tokio::task::spawn_blocking(move || (compare(&file, blob), file)).await?,
            };
            let verdict = Verdict { stamp, at: Instant::now(), outcome: outcome.clone() };
            *entry.verdict.lock() = Some(verdict);
            Ok(outcome.and_then(|()| Ok(file.rewind()?)).map(|()| file))
        });
        let failed = |error: tokio::task::JoinError| Err(std::io::Error::from(error).into());
        (read.await.and_then(|inner| inner).unwrap_or_else(failed), blob.size)
    }

    pub fn retain(&self, is_wanted: impl Fn(Hash) -> bool) {
        self.entries.lock().retain(|hash, _| is_wanted(*hash));
    }
}

#[cfg(test)]
mod tests {
    use rigboot_delivery::files;

    use super::*;

    #[tokio::test]
    async fn a_file_is_read_again_only_when_it_has_changed_or_its_verdict_is_too_old() {
        let data = tempfile::tempdir().unwrap();
        let checks = BlobChecks::new(Artifacts::in_data_dir(data.path()));
        let blob = Blob::of(b"kernel");
        let write = |text| files::replace(checks.artifacts.blob_path(blob.hash), 0o444, text);
        let open = async |max_age| {
            let (file, bytes_read) = checks.open_and_count(blob, max_age).await;
            (file.map(|file| std::io::read_to_string(file).unwrap()), bytes_read)
        };
        assert_eq!(open(Duration::MAX).await, (Err(FileDamage::Missing), 0));
        write("kernel").unwrap();
        for (max_age, bytes_read) in [(Duration::MAX, 6), (Duration::MAX, 0), (Duration::ZERO, 6)] {
            assert_eq!(open(max_age).await, (Ok("kernel".into()), bytes_read));
        }
        write("kernal").unwrap();
        for bytes_read in [6, 0] {
            assert_eq!(open(Duration::MAX).await, (Err(FileDamage::Altered), bytes_read));
        }
    }
}
