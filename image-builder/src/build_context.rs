//! What every build works with: the artifact store, the cache, a scratch directory and the log.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use rigboot_delivery::files;
use rigboot_delivery::store::Artifacts;
use rigboot_formats::Hash;
use rigboot_formats::text::printable;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub struct Workshop {
    pub artifacts: Artifacts,
    pub(crate) cache: PathBuf,
    programs: PathBuf,
    /// Ask the mirror again, whatever is cached.
    pub(crate) refresh: bool,
    started: Instant,
    _lock: File,
}

impl Workshop {
    /// `programs` is the directory that holds the init, the agent and the workers.
    pub fn open(data: &Path, programs: &Path, refresh: bool) -> Result<Self> {
        let cache = std::path::absolute(data)?.join("cache");
        // The trees in here hold setuid programs, which other users must not reach.
        fs::create_dir_all(data)
            .and_then(|()| DirBuilder::new().recursive(true).mode(0o700).create(&cache))
            .with_context(|| {
                format!("cannot create {}; run as root, or set --data", cache.display())
            })?;
        let lock = File::create(cache.join("lock"))
            .with_context(|| format!("cannot write to {}; run as root", cache.display()))?;
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            eprintln!("waiting for another build in {}", data.display());
        }
        lock.lock()?;
        let artifacts = Artifacts::in_data_dir(data);
        Ok(Self {
            artifacts,
            cache,
            programs: programs.into(),
            refresh,
            started: Instant::now(),
            _lock: lock,
        })
    }

    pub fn say(&self, message: impl std::fmt::Display) {
        eprintln!("[{:>3} s] {message}", self.started.elapsed().as_secs());
    }

    pub(crate) fn warn_of_firmware(&self, who: &str, absent: &BTreeSet<String>) {
        if !absent.is_empty() {
            self.say(format!(
                "warning: {who} may ask for firmware that is not there, which matters only to hardware that needs it: {}",
                some_of(absent)
            ));
        }
    }

    pub(crate) fn program(&self, name: &str) -> Result<PathBuf> {
        let path = self.programs.join(name);
        ensure!(
            name.starts_with("rigboot-") && !name.contains('/') && path.is_file(),
            "Rigboot has no program {name:?} in {}; install all of its programs side by side",
            self.programs.display()
        );
        Ok(path)
    }

    /// An empty directory, cleared also of what an interrupted build left.
    pub(crate) fn scratch(&self) -> Result<Scratch> {
        let path = self.cache.join("scratch");
        if path.exists() {
            fs::remove_dir_all(&path)
                .with_context(|| format!("cannot clear {}", path.display()))?;
        }
        fs::create_dir(&path)?;
        Ok(Scratch(path))
    }

    pub(crate) fn cache_key(inputs: &impl Serialize) -> Result<Hash> {
        Ok(Hash::of(&serde_json::to_vec(&(env!("BUILDER_FINGERPRINT"), inputs))?))
    }

    pub(crate) fn recall<T: DeserializeOwned>(&self, key: Hash) -> Option<T> {
        files::read_json(self.result_path(key)).ok().filter(|_| !self.refresh)
    }

    pub(crate) fn remember(&self, key: Hash, result: &impl Serialize) -> Result<()> {
        files::replace(self.result_path(key), 0o644, serde_json::to_vec(result)?)
    }

    fn result_path(&self, key: Hash) -> PathBuf {
        self.cache.join(format!("results/{key}.json"))
    }
}

/// A list that fits a message.
pub(crate) fn some_of(names: &BTreeSet<String>) -> String {
    const SHOWN: usize = 8;
    let shown =
        Vec::from_iter(names.iter().take(SHOWN).map(|name| printable(name, 100))).join(", ");
    match names.len().saturating_sub(SHOWN) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

pub(crate) struct Scratch(PathBuf);

impl Scratch {
    pub fn join(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // What stays is cleared by the next build.
        let _ = fs::remove_dir_all(&self.0);
    }
}
