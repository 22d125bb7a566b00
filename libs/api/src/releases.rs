use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use rigboot_formats::{Hash, Name};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::words;

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewRelease {
    #[serde(default)]
    #[schema(value_type = String)]
    pub image: Name,
    /// `None` means all that are built.
    pub plugins: Option<Vec<PluginChoice>>,
    #[serde(default)]
    pub note: String,
    /// The plugins must fit the nodes that follow this group, and those of the groups that they name.
    #[serde(default)]
    #[schema(value_type = String)]
    pub group: Name,
    /// Go on although the plugins are too large for some nodes.
    #[serde(default)]
    pub force: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PluginChoice {
    #[schema(value_type = String)]
    pub name: Name,
    /// Empty means every group.
    #[serde(default)]
    #[schema(value_type = Vec<String>)]
    pub groups: Vec<Name>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ReleaseSummary {
    pub number: u32,
    #[schema(value_type = String)]
    pub id: Hash,
    pub created_ms: u64,
    pub note: String,
    #[schema(value_type = String)]
    pub image: Name,
    pub kernel_release: String,
    pub plugins: Vec<PluginChoice>,
    #[schema(value_type = Vec<String>)]
    pub current_for: Vec<Name>,
    #[schema(value_type = Vec<String>)]
    pub previous_for: Vec<Name>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Promotion {
    pub release: u32,
    /// Go on although the plugins are too large for some nodes.
    #[serde(default)]
    pub force: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct GroupRename {
    #[schema(value_type = String)]
    pub to: Name,
    /// Only check that nothing stands in the way.
    #[serde(default)]
    pub dry_run: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct RenamedGroup {
    #[schema(value_type = String)]
    pub name: Name,
    /// The old name had a release, a plugin or a secret.
    pub had_state: bool,
}

/// One difference between two releases. `from` is null for what is added, and `to` for what goes.
#[derive(Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Change {
    /// image, kernel, package or plugin.
    pub kind: String,
    /// A plugin's packages are named `PLUGIN/PACKAGE`.
    pub name: String,
    pub from: Option<String>,
    pub to: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Pruning {
    /// How many of the newest releases stay, used or not.
    pub keep: u32,
    #[serde(default)]
    pub dry_run: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Pruned {
    pub removed: Vec<u32>,
    #[schema(value_type = BTreeSet<String>)]
    pub blobs_in_use: BTreeSet<Hash>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewRollout {
    pub release: u32,
    #[serde(default)]
    #[schema(value_type = String)]
    pub group: Name,
    #[serde(default)]
    pub options: RolloutOptions,
    /// Go on although the plugins are too large for some nodes.
    #[serde(default)]
    pub force: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NewRollback {
    #[schema(value_type = String)]
    pub group: Name,
    /// How many nodes are on their way back at a time.
    pub wave: u32,
    /// How long a node has, from its order to reboot.
    pub timeout_seconds: u32,
}

impl Default for NewRollback {
    fn default() -> Self {
        let RolloutOptions { wave, timeout_seconds, .. } = RolloutOptions::default();
        Self { group: Name::default(), wave, timeout_seconds }
    }
}

impl NewRollback {
    pub fn options(&self) -> RolloutOptions {
        let Self { wave, timeout_seconds, .. } = *self;
        RolloutOptions { wave, timeout_seconds, settle_seconds: 0, ..RolloutOptions::default() }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RolloutOptions {
    /// The least number; more go if the GPU models need them.
    pub canaries: u32,
    /// Nodes in each further wave.
    pub wave: u32,
    /// How much slower than before a device may be.
    pub slower_percent: u32,
    /// How long workers are watched after the proof.
    pub settle_seconds: u32,
    /// How long a node has, from its order to reboot.
    pub timeout_seconds: u32,
    /// How many nodes beside the canaries may fail.
    pub tolerate: u32,
}

impl Default for RolloutOptions {
    fn default() -> Self {
        Self {
            canaries: 3,
            wave: 50,
            slower_percent: 15,
            settle_seconds: 60,
            timeout_seconds: 1200,
            tolerate: 0,
        }
    }
}

impl RolloutOptions {
    pub fn check(&self) -> Result<()> {
        ensure!(
            [self.canaries, self.wave].iter().all(|count| (1..=5000).contains(count)),
            "canaries and waves take 1 to 5000 nodes"
        );
        ensure!(self.slower_percent <= 100, "no device can be over 100% slower");
        ensure!(
            self.settle_seconds < self.timeout_seconds,
            "the timeout must be longer than the time to settle"
        );
        Ok(())
    }
}

words!(RolloutState {
    Running = "running",
    Done = "done",
    RollingBack = "rolling_back",
    RolledBack = "rolled_back",
});

words!(MemberStep {
    Trying = "trying",
    Passed = "passed",
    Failed = "failed",
    Returning = "returning",
    Returned = "returned",
    /// It did not come back on its earlier release.
    Lost = "lost",
});

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Rollout {
    pub number: u32,
    pub release: u32,
    #[schema(value_type = String)]
    pub group: Name,
    pub options: RolloutOptions,
    pub state: RolloutState,
    /// Why it turned back.
    pub cause: Option<String>,
    pub started_ms: u64,
    pub ended_ms: Option<u64>,
    /// The last that began.
    pub wave: u32,
    /// How many nodes it has told to reboot, and how many of those are at the step `passed`.
    pub reached: usize,
    pub passed: usize,
    /// How many nodes are back on their earlier release.
    pub returned: usize,
    /// Whether it began as the operator's rollback. `reached` and `wave` then count all that it has
    /// to do, and `passed` the nodes that it has yet to reboot.
    pub by_operator: bool,
    /// While it runs, the nodes that are up and have yet to go.
    pub waiting: usize,
    /// Those that are under way, or went wrong.
    pub nodes: Vec<RolloutNode>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct RolloutNode {
    #[schema(value_type = String)]
    pub name: Name,
    pub wave: u32,
    pub canary: bool,
    pub step: MemberStep,
    /// What it waits for, or why it failed.
    pub note: Option<String>,
}
