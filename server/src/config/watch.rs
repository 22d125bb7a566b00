//! Notices changes to the configuration directory.
//!
//! The kernel reports nearly all of them. It misses those made from another machine over NFS, or
//! behind a link, so the directory is also scanned, as often as a small share of one core allows.

use std::collections::HashSet;
use std::fs::{self, Metadata};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};
use rigboot_formats::DataDir;

use super::files::tree::{self, Entry, EntryKind};
use super::proof::TABLE_FILE;
use super::{ConfigSource, HostAddresses, RATES_FILE, environment, loaders};

/// The pause between scans is this many times as long as a scan.
const PAUSE_FACTOR: u32 = 200;
const MAX_PAUSE: Duration = Duration::from_secs(120);

/// All that a load may read.
pub(super) struct Listing {
    pub entries: Vec<Entry>,
    fault: Option<String>,
}

impl Listing {
    pub fn of(data: &DataDir) -> Self {
        let config = data.config();
        let folders = environment::DIRECTORIES.map(|(name, _)| config.join(name));
        let mut paths = Vec::new();
        for folder in folders {
            let files = environment::files_in(&folder).unwrap_or_default();
            paths.extend([folder].into_iter().chain(files));
        }
        paths.push(config.join(loaders::DIRECTORY));
        let loaders = fs::read_dir(config.join(loaders::DIRECTORY)).into_iter().flatten().flatten();
        paths.extend(loaders.map(|entry| entry.path()));
        paths.extend([RATES_FILE, TABLE_FILE].map(|name| config.join(name)));
        paths.extend([data.settings_file(), data.authorized_keys()]);
        let entry = |path: PathBuf| {
            let kind = match path.metadata() {
                Ok(file) if file.is_file() => EntryKind::File(file),
                Ok(folder) if folder.is_dir() => EntryKind::Folder(folder),
                _ => path.symlink_metadata().map(|_| EntryKind::Special).ok()?,
            };
            Some(Entry { path, kind })
        };
        let mut entries = Vec::from_iter(paths.into_iter().filter_map(entry));
        let fault = tree::list(&config).map(|files| entries.extend(files)).err();
        Self { entries, fault: fault.map(|error| format!("{error:#}")) }
    }

    /// Returns a number that changes when any file does.
    fn digest(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        let version = |file: &Metadata| (file.ino(), file.len(), file.ctime(), file.ctime_nsec());
        for Entry { path, kind } in &self.entries {
            path.hash(&mut hasher);
            match kind {
                EntryKind::File(file) => version(file).hash(&mut hasher),
                // The folders' modes decide which files are private.
                EntryKind::Folder(folder) => folder.mode().hash(&mut hasher),
                EntryKind::Link(target) => target.hash(&mut hasher),
                EntryKind::Special | EntryKind::Faulty(_) => {}
            }
        }
        self.fault.hash(&mut hasher);
        hasher.finish()
    }

    pub fn fingerprint(&self) -> u64 {
        with_addresses(self.digest())
    }
}

/// A change of this machine's addresses calls for a reload too.
fn with_addresses(digest: u64) -> u64 {
    let mut hasher = DefaultHasher::new();
    (digest, HostAddresses::read().ok()).hash(&mut hasher);
    hasher.finish()
}

pub struct Watcher {
    data: DataDir,
    inotify: Result<Inotify, Errno>,
    watches: HashSet<WatchDescriptor>,
    has_warned: bool,
    digest: u64,
    next_scan: Option<Instant>,
}

impl Watcher {
    pub fn new(source: &ConfigSource) -> Self {
        Self {
            data: source.data.clone(),
            inotify: Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC),
            watches: HashSet::new(),
            has_warned: false,
            digest: 0,
            next_scan: None,
        }
    }

    /// Returns a number that changes when any file does, or any of this machine's addresses.
    pub fn fingerprint(&mut self, now: Instant) -> u64 {
        let reports =
            self.inotify.iter().flat_map(|own| std::iter::from_fn(|| own.read_events().ok()));
        if reports.count() > 0 || self.next_scan.is_none_or(|next| now >= next) {
            self.scan(now);
        }
        with_addresses(self.digest)
    }

    fn scan(&mut self, now: Instant) {
        let began = Instant::now();
        let listing = Listing::of(&self.data);
        self.digest = listing.digest();
        let folders = listing.entries.into_iter();
        let folders = folders.filter(|entry| matches!(entry.kind, EntryKind::Folder(_)));
        // The directory may be replaced, and the main file may be a link or a mount.
        let fixed = [self.data.root().into(), self.data.config(), self.data.settings_file()];
        let known = std::mem::take(&mut self.watches);
        fixed.into_iter().chain(folders.map(|entry| entry.path)).for_each(|path| self.watch(path));
        // A new folder may have changed between its listing and its watch.
        let pause = (began.elapsed() * PAUSE_FACTOR).min(MAX_PAUSE);
        self.next_scan = self.watches.is_subset(&known).then_some(now + pause);
    }

    fn watch(&mut self, path: PathBuf) {
        let changes = AddWatchFlags::IN_ALL_EVENTS
            - (AddWatchFlags::IN_ACCESS | AddWatchFlags::IN_OPEN | AddWatchFlags::IN_CLOSE_NOWRITE);
        let inotify = self.inotify.as_ref().map_err(|error| *error);
        match inotify.and_then(|inotify| inotify.add_watch(&path, changes)) {
            Ok(watch) => drop(self.watches.insert(watch)),
            Err(Errno::ENOSPC | Errno::EMFILE) if !self.has_warned => {
                self.has_warned = true;
                tracing::warn!(
                    "a change to {} may take minutes to be noticed; raise the sysctls fs.inotify.max_user_watches and fs.inotify.max_user_instances",
                    path.display()
                );
            }
            Err(_) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use rigboot_delivery::files;

    use super::*;
    use crate::config::Overrides;

    #[test]
    fn a_reported_change_is_seen_at_once_and_any_other_at_the_next_scan() {
        let (data, elsewhere) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let config = data.path().join("config");
        let write = |path: &str| files::replace(config.join(path), 0o644, "").unwrap();
        write("env/a.env");
        let linked = elsewhere.path().join("b.env");
        fs::write(&linked, "").unwrap();
        std::os::unix::fs::symlink(&linked, config.join("env/b.env")).unwrap();

        let mut watcher = Watcher::new(&ConfigSource::new(data.path(), Overrides::default()));
        let now = Instant::now();
        let mut settled = |at| {
            watcher.fingerprint(at);
            watcher.fingerprint(at)
        };
        let mut seen = HashSet::from([settled(now)]);
        for path in ["rigboot.toml", "env/a.env", "files/nodes/a/etc/x", "files/nodes/a/etc/y"] {
            write(path);
            assert!(seen.insert(settled(now)), "{path}");
        }
        fs::write(&linked, "A=1").unwrap();
        assert!(!seen.insert(settled(now)), "an idle directory is not scanned");
        assert!(seen.insert(settled(now + MAX_PAUSE)));
        fs::rename(&config, data.path().join("old")).unwrap();
        assert!(seen.insert(settled(now)));
        write("env/a.env");
        assert!(seen.insert(settled(now)));
    }
}
