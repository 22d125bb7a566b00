//! Where one build of a volume keeps its files and reports its progress.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rigboot_formats::{DataDir, megabytes};
use rigboot_volumes::store::{Draft, VolumeStore};
use walkdir::WalkDir;

use super::service::{Client, Target};
use super::sweeper::Sweeper;
use super::{Readers, Request};

pub const REPORT_EVERY: Duration = Duration::from_secs(10);

pub struct Workplace {
    pub draft: Draft,
    pub sweeper: Sweeper,
    /// The data directory, with no link in its path.
    pub data: DataDir,
    /// Whether to fetch and build again, whatever is cached.
    pub refresh: bool,
    /// A user's files go to the volume service, and the draft holds only what is fetched.
    pub service: Option<(Client, Target)>,
    started: Instant,
}

impl Workplace {
    pub fn open(
        data: &DataDir,
        store: &VolumeStore,
        sweeper: Command,
        request: &Request,
    ) -> Result<Self> {
        let target = Target { name: request.name.clone(), readers: request.readers };
        let service = request.service.clone().map(|client| (client, target));
        let draft = store.draft().context(match service {
            Some(_) => "set XDG_CACHE_HOME to a folder of yours",
            None => "run this with sudo, or set --data",
        })?;
        let data = DataDir::new(data.root().canonicalize()?);
        Ok(Self {
            draft,
            sweeper: Sweeper::start(sweeper)?,
            data,
            refresh: request.refresh,
            service,
            started: Instant::now(),
        })
    }

    /// Whether the volume's owner alone will be able to read it.
    pub fn is_private(&self) -> bool {
        self.service.as_ref().is_some_and(|(_, target)| target.readers == Readers::Owner)
    }

    /// Returns a path that only this build uses, and that is gone when the build ends.
    pub fn scratch(&self, name: &str) -> PathBuf {
        self.draft.path().join(name)
    }

    pub fn say(&self, message: impl Display) {
        eprintln!("[{:>3} s] {message}", self.started.elapsed().as_secs());
    }

    /// Reports the size of `path` while `work` fills it, for programs that print no progress.
    pub fn while_filling<T>(&self, path: &Path, work: impl FnOnce() -> T) -> T {
        let (running, ended) = mpsc::channel::<()>();
        std::thread::scope(|threads| {
            threads.spawn(move || {
                while ended.recv_timeout(REPORT_EVERY) == Err(RecvTimeoutError::Timeout) {
                    let files = WalkDir::new(path).into_iter().flatten();
                    let sizes = files.filter_map(|file| Some(file.metadata().ok()?.len()));
                    self.say(format!("  {} on disk so far", megabytes(sizes.sum())));
                }
            });
            let _running = running;
            work()
        })
    }
}
