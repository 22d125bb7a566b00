//! The small tasks that keep the configuration, the status cache and the stored state up to date.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Result;

use super::task::{Task, USUAL_PERIOD};
use crate::clock::Now;
use crate::config::summarise_faults;
use crate::state::boots::Boots;
use crate::state::faults::{FaultKind, HeadFaults};
use crate::state::groups::Groups;
use crate::state::live_config::LiveConfig;
use crate::state::removal::NodeRemoval;
use crate::state::volumes::Volumes;
use crate::status::cache::StatusCache;
use crate::store::{PRUNING_JOBS, Store};

const PRUNING_PERIOD: Duration = Duration::from_secs(3600);
pub const STRANGERS_EVENTS_PER_PRUNING: usize = 1000;
const STRANGERS_PERIOD: Duration = Duration::from_secs(2);
const VOLUMES_PERIOD: Duration = Duration::from_secs(5);

/// Applies a change of the configuration once the files have stayed the same for one tick.
pub struct ConfigReload {
    pub config: Arc<LiveConfig>,
    pub groups: Arc<Groups>,
    pub faults: Arc<HeadFaults>,
    pub seen_change: Option<u64>,
}

impl Task for ConfigReload {
    const PURPOSE: &str = "reload the configuration";

    async fn tick(&mut self, _: Now) -> Result<Duration> {
        self.groups.report_uses();
        if let Some(fingerprint) = self.seen_change {
            self.config.reload_if_settled(fingerprint);
        }
        self.seen_change = self.config.unread_change();
        self.faults
            .set(FaultKind::Configuration, summarise_faults(&self.config.tolerated_faults()));
        Ok(USUAL_PERIOD)
    }
}

/// Refreshes the status cache, so that changes of state reach the event log when nobody is looking.
pub struct StatusRefresh(pub Arc<StatusCache>);

impl Task for StatusRefresh {
    const PURPOSE: &str = "refresh the status of the nodes";

    async fn tick(&mut self, now: Now) -> Result<Duration> {
        self.0.refresh(now).await?;
        Ok(USUAL_PERIOD)
    }
}

/// Keeps the tables that grow with time within their limits.
pub struct DatabasePruning(pub Store);

impl Task for DatabasePruning {
    const PURPOSE: &str = "prune the database";

    async fn tick(&mut self, _: Now) -> Result<Duration> {
        // One job that fails must not keep the others from running.
        let mut result = Ok(PRUNING_PERIOD);
        for job in PRUNING_JOBS {
            result = self.0.run(job).await.and(result);
        }
        result
    }
}

/// Forgets the machines that only ever asked to boot, once there are too many.
pub struct StrangerPruning {
    pub boots: Arc<Boots>,
    pub removal: Arc<NodeRemoval>,
}

impl Task for StrangerPruning {
    const PURPOSE: &str = "forget unknown machines";

    async fn tick(&mut self, _: Now) -> Result<Duration> {
        if self.boots.strangers_events.load(Ordering::Relaxed) >= STRANGERS_EVENTS_PER_PRUNING {
            self.boots.strangers_events.store(0, Ordering::Relaxed);
            self.removal.forget_surplus_strangers().await?;
        }
        Ok(STRANGERS_PERIOD)
    }
}

/// Saves which volumes are mounted, and drops the traces of versions that have been collected.
pub struct VolumeUpkeep(pub Arc<Volumes>);

impl Task for VolumeUpkeep {
    const PURPOSE: &str = "save which volumes are mounted";

    async fn tick(&mut self, now: Now) -> Result<Duration> {
        let volumes = self.0.clone();
        tokio::task::spawn_blocking(move || volumes.tidy(now.instant)).await??;
        Ok(VOLUMES_PERIOD)
    }
}
