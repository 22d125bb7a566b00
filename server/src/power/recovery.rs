//! Brings back nodes that have not returned: it wakes them, and then cycles their outlets.

use std::collections::{HashMap, HashSet};
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use rigboot_formats::Mac;
use tokio::net::TcpStream;

use super::Switch;
use super::queue::Asker;
use crate::api::types::NodeState;
use crate::config::Recovery;
use crate::overview::Entry;
use crate::store::boots;
use crate::{Head, unix_ms};

const TICK: Duration = Duration::from_secs(1);
const STEPS: [Switch; 4] = [Switch::Wake, Switch::Cycle, Switch::Cycle, Switch::Cycle];
const PROBE_TIME: Duration = Duration::from_secs(5);

pub(super) fn is_missing(entry: &Entry) -> bool {
    !entry.online && !matches!(entry.state, NodeState::Off | NodeState::Unseen | NodeState::Booting)
}

/// One node's way through the steps.
#[derive(Clone, Copy)]
struct Case {
    steps_taken: usize,
    since_ms: u64,
}

#[derive(Debug, PartialEq)]
enum Step {
    Switch(Switch),
    GiveUp,
}

impl Case {
    /// The wait doubles with each cycling.
    fn next(&mut self, patience_ms: u64, now_ms: u64) -> Option<Step> {
        let wait_ms = patience_ms << self.steps_taken.saturating_sub(1);
        if self.steps_taken > STEPS.len() || now_ms < self.since_ms + wait_ms {
            return None;
        }
        let step = STEPS.get(self.steps_taken).map_or(Step::GiveUp, |&switch| Step::Switch(switch));
        *self = Self { steps_taken: self.steps_taken + 1, since_ms: now_ms };
        Some(step)
    }
}

pub async fn recover(head: Arc<Head>) {
    let (mut cases, mut returned) = (HashMap::<Mac, Case>::new(), HashSet::new());
    loop {
        tokio::time::sleep(TICK).await;
        let (config, now_ms) = (head.config(), unix_ms());
        for entry in head.overview.entries() {
            let mac = entry.mac;
            if entry.online {
                cases.remove(&mac);
                returned.insert(mac);
                continue;
            }
            // A stuck node repeats its cause, which the head notes only once, so its silence is none.
            let has_spoken = entry.updated_ms > Some(head.started_ms);
            let is_talking = has_spoken
                && matches!(
                    entry.state,
                    NodeState::Failed | NodeState::Refused | NodeState::Rebooting
                );
            let applies = match config.power.recover {
                Recovery::Never => false,
                Recovery::AfterStart => !returned.contains(&mac),
                Recovery::Always => true,
            };
            let case = cases.entry(mac).or_insert(Case { steps_taken: 0, since_ms: now_ms });
            if !applies || !is_missing(&entry) || is_talking || head.power.queue().holds(mac) {
                case.since_ms = now_ms;
            } else if let Some(step) =
                case.next(u64::from(config.power.recover_seconds.0) * 1000, now_ms)
            {
                tokio::spawn(head.clone().take_step(mac, step));
            }
        }
    }
}

impl Head {
    async fn take_step(self: Arc<Self>, mac: Mac, step: Step) {
        // A machine that only ever asked to boot may be anyone's.
        if !self
            .store
            .run(move |database| boots::has_registered(database, mac))
            .await
            .unwrap_or(false)
        {
            return;
        }
        match step {
            Step::Switch(Switch::Cycle) if self.has_outlet(mac) => {
                self.cycle_unless_alive(mac).await
            }
            Step::Switch(_) => self.queue_switch(mac, Switch::Wake, Asker::Recovery),
            Step::GiveUp => self.tell_of_power(
                mac,
                "recover",
                Err("it has not returned, and the head gives up".into()),
            ),
        }
    }

    /// A kernel that answers may be at work, whatever has become of its agent.
    async fn cycle_unless_alive(&self, mac: Mac) {
        let alive = match self.roster.traits(mac).address {
            Some(address) => (tokio::time::timeout(PROBE_TIME, TcpStream::connect((address, 22)))
                .await)
                .is_ok_and(|outcome| {
                    outcome.err().is_none_or(|error| error.kind() == ErrorKind::ConnectionRefused)
                }),
            None => false,
        };
        if alive {
            self.tell_of_power(
                mac,
                "recover",
                Ok("its outlet is left alone, since it answers on the network"),
            );
        } else {
            self.queue_switch(mac, Switch::Cycle, Asker::Recovery);
        }
    }

    /// For a node that a rollout has lost, whatever `power.recover` says. One that is `stranded` on
    /// the bad release is cycled even if its kernel answers.
    pub fn rescue(self: &Arc<Self>, mac: Mac, stranded: bool) {
        if stranded && self.has_outlet(mac) {
            self.queue_switch(mac, Switch::Cycle, Asker::Rollout);
        } else {
            tokio::spawn(self.clone().take_step(mac, Step::Switch(Switch::Cycle)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_is_woken_then_cycled_ever_more_rarely_and_then_left() {
        let mut case = Case { steps_taken: 0, since_ms: 0 };
        let steps = Vec::from_iter((0..1000).filter_map(|now| Some((now, case.next(10, now)?))));
        let cycle = |at| (at, Step::Switch(Switch::Cycle));
        assert_eq!(
            steps,
            [
                (10, Step::Switch(Switch::Wake)),
                cycle(20),
                cycle(40),
                cycle(80),
                (160, Step::GiveUp)
            ]
        );
    }
}
