//! The context of every build: the artifact store, the cache, a scratch directory and the log.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use rigboot_delivery::files;
use rigboot_delivery::store::Artifacts;
use rigboot_formats::text::printable;
use rigboot_formats::{DataDir, Hash};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::pending_build::{PendingBuild, Programs};

pub struct BuildContext {
    pub artifacts: Artifacts,
    /// The paths are absolute, because some tools run in another directory.
    pub(crate) data: DataDir,
    pub(crate) programs: Programs,
    /// Whether to ask the mirror again, whatever is cached.
    pub(crate) refresh: bool,
    started: Instant,
    _lock: File,
}

impl BuildContext {
    /// `lock` is the build lock, which the caller has taken.
    pub(crate) fn new(pending: PendingBuild, lock: File, refresh: bool) -> Result<Self> {
        let PendingBuild { artifacts, data, programs } = pending;
        artifacts.sweep();
        let (data, started) = (data.absolute()?, Instant::now());
        Ok(Self { artifacts, data, programs, refresh, started, _lock: lock })
    }

    pub fn say(&self, message: impl std::fmt::Display) {
        eprintln!("[{:>3} s] {message}", self.started.elapsed().as_secs());
    }

    pub(crate) fn warn_of_firmware(&self, who: &str, absent: &BTreeSet<String>) {
        if !absent.is_empty() {
            self.say(format!(
                "warning: {who} may ask for firmware that is not there, which matters only to hardware that needs it: {}",
                short_list(absent)
            ));
        }
    }

    /// Returns an empty directory, cleared also of what an interrupted build left.
    pub(crate) fn scratch(&self) -> Result<ScratchDir> {
        let path = self.data.cache().join("scratch");
        if path.exists() {
            fs::remove_dir_all(&path)
                .with_context(|| format!("cannot clear {}", path.display()))?;
        }
        fs::create_dir(&path)?;
        Ok(ScratchDir(path))
    }

    pub(crate) fn cache_key(inputs: &impl Serialize) -> Result<Hash> {
        Ok(Hash::of(&serde_json::to_vec(&(env!("BUILDER_FINGERPRINT"), inputs))?))
    }

    pub(crate) fn cached_result<T: DeserializeOwned>(&self, key: Hash) -> Option<T> {
        files::read_json(self.result_path(key)).ok().filter(|_| !self.refresh)
    }

    pub(crate) fn cache_result(&self, key: Hash, result: &impl Serialize) -> Result<()> {
        files::replace(self.result_path(key), 0o644, serde_json::to_vec(result)?)
    }

    fn result_path(&self, key: Hash) -> PathBuf {
        self.data.cache().join(format!("results/{key}.json"))
    }
}

/// Lists the first few names, so that the list fits into a message.
pub(crate) fn short_list(names: &BTreeSet<String>) -> String {
    const SHOWN: usize = 8;
    let shown =
        Vec::from_iter(names.iter().take(SHOWN).map(|name| printable(name, 100))).join(", ");
    match names.len().saturating_sub(SHOWN) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

pub(crate) struct ScratchDir(PathBuf);

impl ScratchDir {
    /// Returns a directory for small files, which needs no build lock.
    pub fn temporary() -> Result<Self> {
        Ok(Self(tempfile::tempdir()?.keep()))
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }
}

impl Drop for ScratchDir {
    fn drop(&mut self) {
        // The next build clears whatever cannot be removed now.
        let _ = fs::remove_dir_all(&self.0);
    }
}
