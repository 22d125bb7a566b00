//! A rollout and its members, as the database stores them.

use std::collections::{BTreeMap, BTreeSet};

use rigboot_api::{MemberStep, RolloutOptions, RolloutState};
use rigboot_formats::Name;
use serde::{Deserialize, Serialize};

use super::boot::{Boot, BootNumber};

#[derive(Clone, Serialize, Deserialize)]
pub struct RolloutRecord {
    pub release: u32,
    pub group: Name,
    pub options: RolloutOptions,
    pub state: RolloutState,
    pub cause: Option<String>,
    pub started_ms: u64,
    pub ended_ms: Option<u64>,
    /// The operator has undone the release's promotion, so this began as a rollback.
    #[serde(default)]
    pub by_operator: bool,
}

/// A node that a rollout has reached.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct RolloutMember {
    pub wave: u32,
    pub canary: bool,
    pub step: MemberStep,
    /// This says what the node waits for, or why it failed.
    pub note: Option<String>,
    /// The timeout of the current step counts from this time.
    pub since_ms: u64,
    /// The node was in this boot when its wave began.
    pub after_boot: BootNumber,
    pub baseline: Baseline,
    pub models: BTreeSet<String>,
    /// The node has had its second proof or, during a rollback, has had its power switched.
    pub helped: bool,
}

impl RolloutMember {
    /// Returns a member that runs the release already, and that a rollback has yet to reach.
    pub fn to_take_back(wave: u32, now_ms: u64) -> Self {
        Self {
            wave,
            canary: false,
            step: MemberStep::Passed,
            note: None,
            since_ms: now_ms,
            after_boot: 0,
            baseline: Baseline::default(),
            models: BTreeSet::new(),
            helped: false,
        }
    }
}

/// What a node did well before a rollout, and so must do well afterwards.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Baseline {
    pub passed: bool,
    /// These devices passed, at these rates.
    pub devices: BTreeMap<String, Option<f64>>,
    /// These units were crash-looping already, so the new release is not to blame for them.
    pub looping: BTreeSet<String>,
    /// The agent reported a problem already, such as a file server that is away.
    #[serde(default)]
    pub had_problems: bool,
}

impl Baseline {
    pub fn of(boot: &Boot) -> Self {
        let good = boot.proof.in_use().filter(|result| result.failure().is_none());
        let looping = boot.units.iter().filter(|unit| unit.crash_looping);
        Self {
            passed: boot.proof.passed == Some(true),
            devices: good
                .filter_map(|result| Some((result.device.clone(), result.speed.as_ref()?.rate())))
                .collect(),
            looping: looping.map(|unit| unit.name.clone()).collect(),
            had_problems: false,
        }
    }

    /// Where no node is healthy, a release that fixes nothing must not pass just because there is
    /// nothing to compare it with.
    pub fn demanding_a_pass(self) -> Self {
        Self { passed: self.passed || self.devices.is_empty(), ..self }
    }
}
