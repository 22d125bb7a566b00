//! The task that brings back missing nodes: it wakes them, and then cycles their outlets.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use rigboot_api::NodeState;
use rigboot_formats::Mac;

use super::RecoveryStep::{Cycle, GiveUp, Wake};
use super::{Power, RecoveryStep};
use crate::clock::Now;
use crate::config::Recovery;
use crate::control::task::{Task, USUAL_PERIOD};
use crate::model::start::HeadStart;
use crate::status::cache::StatusCache;
use crate::status::cached_node::CachedNode;

const STEPS: [RecoveryStep; 5] = [Wake, Cycle, Cycle, Cycle, GiveUp];

pub(super) fn is_missing(node: &CachedNode) -> bool {
    !node.online && !matches!(node.state, NodeState::Off | NodeState::Unseen | NodeState::Booting)
}

/// How far the recovery of one node has come.
struct RecoveryProgress {
    steps_taken: usize,
    since_ms: u64,
}

impl RecoveryProgress {
    /// Returns the step that is due, if one is. The wait doubles each time the outlet is cycled.
    fn next_step(&mut self, first_wait_ms: u64, now_ms: u64) -> Option<RecoveryStep> {
        let step = *STEPS.get(self.steps_taken)?;
        if now_ms < self.since_ms + (first_wait_ms << self.steps_taken.saturating_sub(1)) {
            return None;
        }
        *self = Self { steps_taken: self.steps_taken + 1, since_ms: now_ms };
        Some(step)
    }
}

pub struct PowerRecovery {
    power: Arc<Power>,
    status: Arc<StatusCache>,
    head_start: HeadStart,
    progress: HashMap<Mac, RecoveryProgress>,
    /// These nodes have been online since the head started.
    returned: HashSet<Mac>,
}

impl PowerRecovery {
    pub fn new(power: Arc<Power>, status: Arc<StatusCache>, head_start: HeadStart) -> Self {
        Self { power, status, head_start, progress: HashMap::new(), returned: HashSet::new() }
    }

    fn needs_recovery(&self, node: &CachedNode, setting: Recovery) -> bool {
        let applies = match setting {
            Recovery::Never => false,
            Recovery::AfterStart => !self.returned.contains(&node.mac),
            Recovery::Always => true,
        };
        // A stuck node repeats its error, which the head records only once. It only looks silent.
        let is_talking = node.updated_ms > Some(self.head_start.at_ms)
            && matches!(node.state, NodeState::Failed | NodeState::Refused | NodeState::Rebooting);
        applies && is_missing(node) && !is_talking && !self.power.queue.lock().holds(node.mac)
    }
}

impl Task for PowerRecovery {
    const PURPOSE: &str = "recover missing nodes";

    async fn tick(&mut self, Now { unix_ms: now_ms, .. }: Now) -> Result<Duration> {
        let config = self.power.config.get();
        let first_wait_ms = u64::from(config.power.recover_seconds.0) * 1000;
        for node in self.status.all() {
            if node.online {
                self.progress.remove(&node.mac);
                self.returned.insert(node.mac);
                continue;
            }
            let needs_recovery = self.needs_recovery(&node, config.power.recover);
            let fresh = RecoveryProgress { steps_taken: 0, since_ms: now_ms };
            let progress = self.progress.entry(node.mac).or_insert(fresh);
            if !needs_recovery {
                progress.since_ms = now_ms;
            } else if let Some(step) = progress.next_step(first_wait_ms, now_ms) {
                tokio::spawn(self.power.clone().recover(node.mac, step));
            }
        }
        Ok(USUAL_PERIOD)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_is_woken_then_cycled_ever_more_rarely_and_then_given_up() {
        let mut progress = RecoveryProgress { steps_taken: 0, since_ms: 0 };
        let steps = (0..1000).filter_map(|now| Some((now, progress.next_step(10, now)?)));
        assert_eq!(
            Vec::from_iter(steps),
            [(10, Wake), (20, Cycle), (40, Cycle), (80, Cycle), (160, GiveUp)]
        );
    }
}
