//! The task that brings back missing nodes: it wakes them, and then cycles their outlets.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use rigboot_api::NodeState;
use rigboot_formats::Mac;

use super::RecoveryStep::{Cycle, GiveUp, HoldBack, Wake};
use super::segments::HeardSegments;
use super::{Power, RecoveryStep};
use crate::clock::{Now, count_from};
use crate::config::Recovery;
use crate::control::task::{Task, USUAL_PERIOD};
use crate::model::start::HeadStart;
use crate::status::cache::StatusCache;
use crate::status::cached_node::CachedNode;

const STEPS: [RecoveryStep; 5] = [Wake, Cycle, Cycle, Cycle, GiveUp];

pub(super) fn is_missing(node: &CachedNode) -> bool {
    !node.online && !matches!(node.state, NodeState::Off | NodeState::Unseen | NodeState::Booting)
}

/// What decides when the outlet of a node may be cycled.
#[derive(Clone, Copy)]
struct CycleLimits {
    post_ms: u64,
    /// The node's network segment has been heard since this time.
    heard_since_ms: Option<u64>,
}

/// How far the recovery of one node has come.
struct RecoveryProgress {
    steps_taken: usize,
    since_ms: u64,
    is_held_back: bool,
}

impl RecoveryProgress {
    fn new(now_ms: u64) -> Self {
        Self { steps_taken: 0, since_ms: now_ms, is_held_back: false }
    }

    /// Returns the step that is due, if one is. The wait doubles each time the outlet is cycled.
    /// A node without an outlet has no `limits`, since waking it does no harm.
    fn next_step(
        &mut self,
        first_wait_ms: u64,
        limits: Option<CycleLimits>,
        now_ms: u64,
    ) -> Option<RecoveryStep> {
        let step = *STEPS.get(self.steps_taken)?;
        let limits = limits.filter(|_| step != Wake);
        let wait_ms = limits.map_or(first_wait_ms, |limits| limits.post_ms.max(first_wait_ms));
        // The power of a whole segment may have come back only when its first node was heard.
        let heard_since_ms = limits.and_then(|limits| limits.heard_since_ms);
        let since_ms =
            count_from(self.since_ms, now_ms).max(count_from(heard_since_ms.unwrap_or(0), now_ms));
        if now_ms < since_ms + (wait_ms << self.steps_taken.saturating_sub(1)) {
            return None;
        }
        if step == Cycle && limits.is_some() && heard_since_ms.is_none() {
            return (!std::mem::replace(&mut self.is_held_back, true)).then_some(HoldBack);
        }
        *self = Self { steps_taken: self.steps_taken + 1, ..Self::new(now_ms) };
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
    heard: HeardSegments,
}

impl PowerRecovery {
    pub fn new(power: Arc<Power>, status: Arc<StatusCache>, head_start: HeadStart) -> Self {
        Self {
            power,
            status,
            head_start,
            progress: HashMap::new(),
            returned: HashSet::new(),
            heard: HeardSegments::default(),
        }
    }

    fn needs_recovery(&self, node: &CachedNode, setting: Recovery) -> bool {
        let applies = match setting {
            Recovery::Never => false,
            Recovery::AfterStart => !self.returned.contains(&node.mac),
            Recovery::Always => true,
        };
        // A stuck node repeats its error, which the head records only once. It only looks silent.
        let is_talking = node.updated_ms > Some(self.head_start.at_ms())
            && matches!(node.state, NodeState::Failed | NodeState::Refused | NodeState::Rebooting);
        applies && is_missing(node) && !is_talking && !self.power.queue.lock().holds(node.mac)
    }

    /// Returns the steps that are due, and counts them as taken.
    pub async fn due_steps(&mut self, now_ms: u64) -> Result<Vec<(Mac, RecoveryStep)>> {
        let config = self.power.config.get();
        let first_wait_ms = u64::from(config.power.recover_seconds.0) * 1000;
        let nodes = self.status.all();
        if config.power.hook.is_some() {
            self.heard.update(self.power.online_segments(&nodes), now_ms);
        }
        let mut steps = Vec::new();
        for node in &nodes {
            let mac = node.mac;
            if node.online {
                self.progress.remove(&mac);
                self.returned.insert(mac);
                continue;
            }
            let needs_recovery = self.needs_recovery(node, config.power.recover);
            let progress = self.progress.entry(mac).or_insert(RecoveryProgress::new(now_ms));
            if !needs_recovery {
                progress.since_ms = now_ms;
                continue;
            }
            // The operator and rollouts start nodes too.
            let last_started_ms = count_from(self.power.last_started_ms(mac), now_ms);
            progress.since_ms = count_from(progress.since_ms, now_ms).max(last_started_ms);
            let mut limits = None;
            if (1..STEPS.len()).contains(&progress.steps_taken) && self.power.has_outlet(mac) {
                limits = Some(CycleLimits {
                    post_ms: self.power.post_wait_ms(node, &self.status, now_ms).await?,
                    heard_since_ms: self.heard.since_ms(&self.power.segment_of(&config, mac)),
                });
            }
            steps.extend(progress.next_step(first_wait_ms, limits, now_ms).map(|step| (mac, step)));
        }
        Ok(steps)
    }
}

impl Task for PowerRecovery {
    const PURPOSE: &str = "recover missing nodes";

    async fn tick(&mut self, now: Now) -> Result<Duration> {
        for (mac, step) in self.due_steps(now.unix_ms).await? {
            tokio::spawn(self.power.clone().recover(mac, step));
        }
        Ok(USUAL_PERIOD)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn steps(limits_at: impl Fn(u64) -> Option<CycleLimits>) -> Vec<(u64, RecoveryStep)> {
        let mut progress = RecoveryProgress::new(0);
        let step = |now| Some((now, progress.next_step(10, limits_at(now), now)?));
        (0..2000).filter_map(step).collect()
    }

    #[test]
    fn a_node_without_an_outlet_is_tried_ever_more_rarely_and_then_given_up() {
        assert_eq!(
            steps(|_| None),
            [(10, Wake), (20, Cycle), (40, Cycle), (80, Cycle), (160, GiveUp)]
        );
    }

    #[test]
    fn an_outlet_is_cycled_only_a_whole_post_after_each_start() {
        assert_eq!(
            steps(|_| Some(CycleLimits { post_ms: 50, heard_since_ms: Some(0) })),
            [(10, Wake), (60, Cycle), (160, Cycle), (360, Cycle), (760, GiveUp)]
        );
    }

    #[test]
    fn no_outlet_is_cycled_until_its_segment_has_been_heard_for_a_whole_post() {
        let limits =
            |now| Some(CycleLimits { post_ms: 50, heard_since_ms: (now >= 500).then_some(500) });
        assert_eq!(steps(limits)[..3], [(10, Wake), (60, HoldBack), (550, Cycle)]);
    }
}
