//! The configuration in force, which follows the files on disk for as long as they are valid.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use parking_lot::{Mutex, RwLock};
use rigboot_formats::{Mac, Name};
use tokio::task::block_in_place;
use tracing::{info, warn};

use crate::config::{Config, ConfigSource};

pub struct LiveConfig {
    source: ConfigSource,
    current: RwLock<Arc<Config>>,
    fault: Mutex<Option<String>>,
    /// This is the fingerprint of the files when they were last read. A reload holds the lock.
    last_read: Mutex<u64>,
}

impl LiveConfig {
    pub fn load(source: ConfigSource) -> Result<Self> {
        let last_read = source.fingerprint().into();
        let (config, fault) = source.load_at_start()?;
        Ok(Self { source, current: Arc::new(config).into(), fault: fault.into(), last_read })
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
            Some(self.source.fingerprint()).filter(|now| *now != *self.last_read.lock())
        })
    }

    /// Reloads the files if they still have this `fingerprint`. An editor may empty a file before
    /// it writes it, so callers let a moment pass after [`Self::unread_change`].
    pub fn reload_if_settled(&self, fingerprint: u64) {
        block_in_place(|| {
            let mut last_read = self.last_read.lock();
            if fingerprint != *last_read && fingerprint == self.source.fingerprint() {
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

    fn reload(&self) {
        match self.source.reload(&self.get()) {
            Ok(config) => {
                let config = Arc::new(config);
                *self.current.write() = config.clone();
                *self.fault.lock() = None;
                info!("configuration applied");
                config.warnings.iter().for_each(|warning| warn!("{warning}"));
            }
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
