//! The configuration in force, which follows the files on disk for as long as they are valid.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use parking_lot::{Mutex, RwLock};
use rigboot_formats::{Mac, Name};
use tokio::task::block_in_place;
use tracing::{info, warn};

use crate::config::{Config, ConfigSource, Watcher, require_no_new_faults};
use crate::model::group_use::GroupUse;

pub struct LiveConfig {
    source: ConfigSource,
    watcher: Mutex<Watcher>,
    current: RwLock<Arc<Config>>,
    fault: Mutex<Option<String>>,
    /// This is the fingerprint of the files when they were last read. A reload holds the lock.
    last_read: Mutex<u64>,
    group_uses: Mutex<BTreeSet<GroupUse>>,
    /// Files that were refused may pass now that the groups' uses have changed.
    should_retry: AtomicBool,
    renaming: RwLock<()>,
}

impl LiveConfig {
    pub fn load(source: ConfigSource) -> Result<Self> {
        let mut watcher = Watcher::new(&source);
        let last_read = watcher.fingerprint(Instant::now()).into();
        let (config, fault) = source.load_at_start()?;
        let this = Self {
            source,
            watcher: watcher.into(),
            current: Arc::new(config).into(),
            fault: fault.into(),
            last_read,
            group_uses: Mutex::default(),
            should_retry: AtomicBool::default(),
            renaming: RwLock::default(),
        };
        this.prefer_last_good();
        Ok(this)
    }

    /// As the head starts, this refuses the faults that were added while it was stopped.
    pub fn prefer_last_good(&self) {
        let faults = self.tolerated_faults();
        if self.fault().is_none()
            && !faults.is_empty()
            && let Some(last) = self.source.last_good_beside(&self.get())
            && let Err(error) = require_no_new_faults(faults, self.faults_of(&last))
        {
            *self.current.write() = Arc::new(last);
            *self.fault.lock() = Some(error.to_string());
        }
    }

    /// Call this once the head has shown that it can serve with the configuration that it loaded.
    pub fn keep_as_last_good(&self) {
        self.keep(*self.last_read.lock());
    }

    fn keep(&self, fingerprint: u64) {
        if self.fault().is_none()
            && let Err(error) = self.source.keep_as_last_good(&self.get(), fingerprint)
        {
            warn!("cannot keep a copy of the configuration: {error:#}");
        }
    }

    pub fn get(&self) -> Arc<Config> {
        self.current.read().clone()
    }

    /// Says why the files on disk are not the configuration in force.
    pub fn fault(&self) -> Option<String> {
        self.fault.lock().clone()
    }

    /// Returns the faults that the configuration in force had already when the head took it.
    pub fn tolerated_faults(&self) -> Vec<String> {
        self.faults_of(&self.get())
    }

    fn faults_of(&self, config: &Config) -> Vec<String> {
        config.faults_with(&self.group_uses.lock())
    }

    pub fn set_group_uses(&self, uses: BTreeSet<GroupUse>) {
        let mut known = self.group_uses.lock();
        if *known != uses {
            *known = uses;
            self.should_retry.store(self.fault().is_some(), Ordering::Relaxed);
        }
    }

    /// Reads the files as a reload does, but lets them lack a group that is still in use.
    pub fn read_for_rename(&self) -> Result<Config> {
        let running = self.get();
        let config = block_in_place(|| self.source.reload(&running))?;
        require_no_new_faults(config.findings.faults.clone(), running.findings.faults.clone())?;
        Ok(config)
    }

    /// Puts `config` in force in one step with whatever `publish` changes.
    pub fn finish_rename(&self, config: Config, publish: impl FnOnce() -> BTreeSet<GroupUse>) {
        let _no_reload = self.last_read.lock();
        let _renaming = self.renaming.write();
        *self.group_uses.lock() = publish();
        self.accept(config);
        // The next reload keeps the files as the last good ones.
        self.should_retry.store(true, Ordering::Relaxed);
    }

    /// `read` sees the configuration, the releases and the secrets all under one name of a group.
    pub fn outside_a_rename<T>(&self, read: impl FnOnce() -> T) -> T {
        let _no_rename = self.renaming.read();
        read()
    }

    pub fn name_of(&self, mac: Mac) -> Name {
        self.get().nodes.name_of(mac)
    }

    pub fn require_group(&self, group: &Name) -> Result<()> {
        ensure!(self.get().nodes.has_group(group), "rigboot.toml has no [[group]] named {group}");
        Ok(())
    }

    /// Returns the fingerprint of the files if they have changed since they were last read.
    pub fn unread_change(&self) -> Option<u64> {
        block_in_place(|| {
            let last_read = *self.last_read.lock();
            let is_unread =
                |now: &u64| *now != last_read || self.should_retry.load(Ordering::Relaxed);
            Some(self.fingerprint()).filter(is_unread)
        })
    }

    fn fingerprint(&self) -> u64 {
        self.watcher.lock().fingerprint(Instant::now())
    }

    /// Reloads the files if they still have this `fingerprint`. An editor may empty a file before
    /// it writes it, so callers let a moment pass after [`Self::unread_change`].
    pub fn reload_if_settled(&self, fingerprint: u64) {
        block_in_place(|| {
            let mut last_read = self.last_read.lock();
            if fingerprint == self.fingerprint()
                && (self.should_retry.swap(false, Ordering::Relaxed) || fingerprint != *last_read)
            {
                *last_read = fingerprint;
                self.reload();
                self.keep(fingerprint);
            }
        })
    }

    /// Reloads the files if they have changed, and then stay the same for a `pause`.
    pub async fn catch_up(&self, pause: Duration) {
        if let Some(fingerprint) = self.unread_change() {
            tokio::time::sleep(pause).await;
            self.reload_if_settled(fingerprint);
        }
    }

    fn accept(&self, config: Config) {
        let config = Arc::new(config);
        *self.current.write() = config.clone();
        *self.fault.lock() = None;
        info!("configuration applied");
        config.findings.warnings.iter().for_each(|warning| warn!("{warning}"));
    }

    fn reload(&self) {
        let loaded = self.source.reload(&self.get()).and_then(|config| {
            require_no_new_faults(self.faults_of(&config), self.tolerated_faults()).map(|()| config)
        });
        match loaded {
            Ok(config) => self.accept(config),
            Err(error) => {
                *self.fault.lock() = Some(format!("{error:#}"));
                warn!("{error:#}; the last good configuration stays");
                if let Some(config) = self.source.follow_addresses(&self.get()) {
                    *self.current.write() = Arc::new(config);
                }
            }
        }
    }
}
