//! Results that are suspect, because their node has since failed a proof as `wrong`.
//!
//! The head lists the periods in which each node may have computed wrongly. A running job redoes
//! what it got in those periods. A job that has ended leaves a list of its unconfirmed results, so
//! that a proof which fails later can still be held against it.

use std::collections::BTreeMap;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::Result;
use rigboot_delivery::files;
use rigboot_formats::Name;
use serde::{Deserialize, Serialize};

use crate::progress::JobStatus;
use crate::{JobDirectory, Spool};

pub(crate) const PERIODS_FILE: &str = "wrong-proofs.json";
const UNCONFIRMED_FILE: &str = "unconfirmed.json";
const SUBTASKS_NAMED: usize = 50;

/// The time around a `wrong` proof, from the pass before it to the pass after it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SuspectPeriod {
    pub from_ms: u64,
    /// This is `None` until the node passes again.
    pub until_ms: Option<u64>,
}

impl SuspectPeriod {
    pub fn contains(&self, time_ms: u64) -> bool {
        self.overlaps(time_ms, time_ms)
    }

    fn overlaps(&self, first_ms: u64, last_ms: u64) -> bool {
        self.from_ms <= last_ms && self.until_ms.is_none_or(|until_ms| first_ms < until_ms)
    }
}

pub type SuspectPeriods = BTreeMap<Name, Vec<SuspectPeriod>>;

/// For each node, the subtasks whose results rest on its word, with the time of each result.
pub type UnconfirmedResults = BTreeMap<Name, BTreeMap<u32, u64>>;

impl Spool {
    pub fn suspect_periods_time(&self) -> Option<SystemTime> {
        std::fs::metadata(self.suspect_periods_path()).and_then(|file| file.modified()).ok()
    }

    pub fn put_suspect_periods(&self, periods: &SuspectPeriods) -> Result<()> {
        files::replace(self.suspect_periods_path(), 0o644, serde_json::to_vec(periods)?)
    }
}

impl JobDirectory {
    /// A local job's spool has no head, and so no such periods.
    pub fn suspect_periods(&self) -> SuspectPeriods {
        files::read_json(self.path("..").join(PERIODS_FILE)).unwrap_or_default()
    }

    pub fn put_unconfirmed(&self, results: &UnconfirmedResults) -> Result<()> {
        files::replace(self.path(UNCONFIRMED_FILE), 0o644, serde_json::to_vec(results)?)
    }

    /// Returns each node's suspect subtasks in a job that has ended. Where the job has left no list,
    /// as under the first release, the node is named without subtasks.
    pub fn suspect_results(&self, status: &JobStatus) -> BTreeMap<Name, Vec<u32>> {
        let ended = self.progress_time().and_then(|at| at.duration_since(UNIX_EPOCH).ok());
        let ended_ms = ended.map_or(u64::MAX, |since| since.as_millis() as u64);
        let mut periods = self.suspect_periods();
        periods.retain(|node, periods| {
            status.progress.nodes.contains_key(node)
                && periods.iter().any(|period| period.overlaps(status.submitted_ms, ended_ms))
        });
        if periods.is_empty() {
            return BTreeMap::new();
        }
        let unconfirmed = files::read_json::<UnconfirmedResults>(self.path(UNCONFIRMED_FILE)).ok();
        let suspects = periods.into_iter().filter_map(|(node, periods)| {
            let Some(unconfirmed) = &unconfirmed else {
                let tally = status.progress.nodes.get(&node)?;
                return (tally.accepted > tally.checked).then_some((node, Vec::new()));
            };
            let is_suspect = |time_ms: u64| periods.iter().any(|period| period.contains(time_ms));
            let results = unconfirmed.get(&node)?.iter().filter(|(_, time)| is_suspect(**time));
            let subtasks = Vec::from_iter(results.map(|(subtask, _)| *subtask));
            (!subtasks.is_empty()).then_some((node, subtasks))
        });
        suspects.collect()
    }

    pub(crate) fn warn_of_suspect_results(&self, status: &mut JobStatus) {
        for (node, subtasks) in self.suspect_results(status) {
            let named = Vec::from_iter(subtasks.iter().take(SUBTASKS_NAMED).map(u32::to_string));
            let which = match subtasks.len() {
                0 => String::new(),
                1..=SUBTASKS_NAMED => format!(": subtasks {}", named.join(", ")),
                count => {
                    format!(": subtasks {} and {} more", named.join(", "), count - named.len())
                }
            };
            status.progress.warnings.push(format!(
                "{node} has since failed a proof as wrong, so its unchecked results are suspect{which}"
            ));
        }
    }
}
