//! A rollout from its start to its end, ticked by hand.

use std::collections::BTreeMap;

use rigboot_api::paths::{self, fill};
use serde_json::{Value, json};

use super::head::{RunningNode, TestHead, mac, seconds_from_now};
use super::power::{OUTLETS, report_jobs};
use crate::control::task::Task;
use crate::state::links::LinkCommand;

const SETTLE_SECONDS: u64 = 40;
const TIMEOUT_SECONDS: u64 = 1200;

/// Four nodes run release 1, and release 2 is being rolled out with one canary and waves of two.
struct Fleet {
    head: TestHead,
    nodes: BTreeMap<u8, RunningNode>,
}

impl Fleet {
    async fn start(tolerate: u32) -> Self {
        Self::start_with("", tolerate).await
    }

    async fn start_with(settings: &str, tolerate: u32) -> Self {
        let head = TestHead::start(settings).await;
        let mut nodes = BTreeMap::new();
        for node in 1..=4 {
            nodes.insert(node, head.boot(node, true).await);
        }
        let release = head.create_release("second").await;
        let options = json!({"canaries": 1, "wave": 2, "tolerate": tolerate, "settle_seconds": SETTLE_SECONDS});
        head.api
            .post(paths::ROLLOUTS, json!({"release": release, "options": options}))
            .await
            .json();
        Self { head, nodes }
    }

    /// Here the four nodes run release 2, and the operator takes them back in waves of two.
    async fn rolling_back() -> Self {
        let head = TestHead::start("").await;
        let release = head.create_release("second").await;
        head.parts.releases.promote(Default::default(), release).await.unwrap();
        let mut nodes = BTreeMap::new();
        for node in 1..=4 {
            nodes.insert(node, head.boot(node, true).await);
        }
        head.api.post(paths::ROLLBACKS, json!({"wave": 2})).await.json();
        Self { head, nodes }
    }

    /// Ticks until the rollout must wait, and returns the nodes that it has told to reboot.
    async fn tick(&mut self, seconds_later: u64) -> Vec<u8> {
        for _ in 0..4 {
            let now = seconds_from_now(seconds_later);
            self.head.parts.status.refresh(now).await.unwrap();
            self.head.parts.rollout_task().tick(now).await.unwrap();
        }
        let mut told = Vec::new();
        for (&number, node) in &mut self.nodes {
            while let Ok(command) = node.commands.try_recv() {
                told.extend(matches!(command, LinkCommand::ShutDown(_)).then_some(number));
            }
        }
        told
    }

    /// Returns the release that the node boots.
    async fn reboot(&mut self, node: u8, passes: bool) -> u32 {
        self.nodes.remove(&node);
        let running = self.head.boot(node, passes).await;
        let release = running.boot.release().unwrap();
        self.nodes.insert(node, running);
        release
    }

    async fn pass_canary(&mut self) {
        assert_eq!(self.tick(0).await, [1]);
        assert_eq!(self.reboot(1, true).await, 2);
        assert!(self.tick(0).await.is_empty(), "the canary's workers are still being watched");
        assert_eq!(self.tick(SETTLE_SECONDS).await, [2, 3]);
    }

    async fn rollout(&self) -> Value {
        self.head.api.get(&fill(paths::ROLLOUT, &[&1])).await.json()
    }

    async fn assert_returned(&self, count: u32, cause: &str) {
        let rollout = self.rollout().await;
        assert_eq!(
            json!([rollout["state"], rollout["returned"], rollout["cause"]]),
            json!(["rolled_back", count, cause])
        );
    }

    fn is_being_cycled(&self, node: u8) -> bool {
        self.head.parts.power.is_queued_for_cycling(mac(node))
    }

    fn promoted(&self) -> u32 {
        self.head.parts.releases.catalog().current_for(&Default::default()).unwrap().0.number
    }
}

#[tokio::test]
async fn a_good_release_goes_to_a_canary_then_to_waves_and_is_promoted_last() {
    let mut fleet = Fleet::start(0).await;
    fleet.pass_canary().await;
    assert_eq!(fleet.reboot(4, true).await, 1, "the rollout has not reached this node");
    assert_eq!([fleet.reboot(2, true).await, fleet.reboot(3, true).await], [2, 2]);
    assert_eq!(fleet.tick(SETTLE_SECONDS).await, [4]);
    assert_eq!(fleet.promoted(), 1);
    fleet.reboot(4, true).await;
    fleet.tick(SETTLE_SECONDS).await;
    let rollout = fleet.rollout().await;
    assert_eq!(
        json!([rollout["state"], rollout["wave"], rollout["passed"]]),
        json!(["done", 3, 4])
    );
    assert_eq!(fleet.promoted(), 2);
}

#[tokio::test]
async fn a_canary_that_fails_is_rolled_back_whatever_is_tolerated_and_no_other_node_reboots() {
    let mut fleet = Fleet::start(5).await;
    assert_eq!(fleet.tick(0).await, [1]);
    fleet.reboot(1, false).await;
    assert_eq!(fleet.tick(0).await, [1]);
    assert_eq!(fleet.rollout().await["cause"], "rig-020000000001: cpu: wrong");
    assert_eq!(fleet.reboot(1, true).await, 1);
    assert!(fleet.tick(0).await.is_empty());
    assert_eq!(fleet.rollout().await["state"], "rolled_back");
    assert_eq!(fleet.promoted(), 1);
}

#[tokio::test]
async fn a_failure_in_a_wave_stops_the_rollout_unless_it_is_tolerated() {
    for (tolerate, state, rebooted) in [(0, "rolling_back", &[1, 2][..]), (1, "running", &[4])] {
        let mut fleet = Fleet::start(tolerate).await;
        fleet.pass_canary().await;
        fleet.reboot(2, false).await;
        fleet.reboot(3, true).await;
        assert_eq!(fleet.tick(SETTLE_SECONDS).await, rebooted);
        assert_eq!(fleet.rollout().await["state"], state);
    }
}

#[tokio::test]
async fn a_canary_that_never_returns_times_out_and_is_reported_as_lost() {
    let mut fleet = Fleet::start(0).await;
    assert_eq!(fleet.tick(0).await, [1]);
    fleet.nodes.remove(&1);
    fleet.tick(TIMEOUT_SECONDS / 2).await;
    assert_eq!(fleet.rollout().await["state"], "running");
    fleet.tick(TIMEOUT_SECONDS + 1).await;
    assert_eq!(
        fleet.rollout().await["cause"],
        "rig-020000000001: after 1200 s, it has not asked to boot"
    );
    fleet.tick(2 * TIMEOUT_SECONDS + 2).await;
    let rollout = fleet.rollout().await;
    assert_eq!([&rollout["state"], &rollout["nodes"][0]["step"]], ["rolled_back", "lost"]);
}

#[tokio::test]
async fn a_node_that_falls_silent_after_it_has_passed_stops_the_rollout() {
    let mut fleet = Fleet::start(0).await;
    fleet.pass_canary().await;
    fleet.nodes.remove(&1);
    fleet.head.parts.changed.mark(mac(1));
    fleet.tick(SETTLE_SECONDS).await;
    assert_eq!(
        fleet.rollout().await["cause"],
        "rig-020000000001: after it had passed, it fell silent"
    );
}

#[tokio::test]
async fn a_restarted_head_keeps_its_canary_on_the_new_release_and_waits_for_the_other_nodes() {
    let mut fleet = Fleet::start(0).await;
    assert_eq!(fleet.tick(0).await, [1]);
    let mut fleet = Fleet { head: fleet.head.restart().await, nodes: BTreeMap::new() };
    assert_eq!(fleet.reboot(1, true).await, 2);
    fleet.tick(SETTLE_SECONDS).await;
    let rollout = fleet.rollout().await;
    assert_eq!(json!([rollout["state"], rollout["passed"]]), json!(["running", 1]));
}

#[tokio::test]
async fn no_promotion_is_allowed_during_a_rollout_and_an_abort_lifts_the_pins() {
    let mut fleet = Fleet::start(0).await;
    assert_eq!(fleet.tick(0).await, [1]);
    let promote = fill(paths::GROUP_PROMOTE, &[&"default"]);
    let refusal = fleet.head.api.post(&promote, json!({"release": 2})).await;
    refusal.assert_refused(409, "is being rolled out");
    fleet.head.api.post(&fill(paths::ROLLOUT_ABORT, &[&1]), Value::Null).await.json();
    assert_eq!(fleet.reboot(1, true).await, 1);
}

#[tokio::test]
async fn the_operators_rollback_reboots_a_wave_at_a_time_and_waits_for_jobs() {
    let mut fleet = Fleet::rolling_back().await;
    assert_eq!(fleet.promoted(), 1);
    assert_eq!(fleet.tick(0).await, [1, 2]);
    assert_eq!([fleet.reboot(1, true).await, fleet.reboot(2, true).await], [1, 1]);
    report_jobs(&fleet.head, &[3]);
    assert!(fleet.tick(0).await.is_empty());
    report_jobs(&fleet.head, &[3]);
    assert_eq!(fleet.tick(0).await, [4]);
    assert_eq!(fleet.rollout().await["nodes"][0]["note"], "its Slurm jobs must end first");
    report_jobs(&fleet.head, &[]);
    assert_eq!(fleet.tick(0).await, [3]);
    assert_eq!([fleet.reboot(3, true).await, fleet.reboot(4, true).await], [1, 1]);
    fleet.tick(0).await;
    fleet.assert_returned(4, "the operator undid its promotion").await;
}

#[tokio::test]
async fn the_operators_rollback_spares_the_other_nodes_if_its_first_wave_is_lost() {
    let mut fleet = Fleet::rolling_back().await;
    assert_eq!(fleet.tick(0).await, [1, 2]);
    fleet.nodes.retain(|node, _| *node > 2);
    assert!(fleet.tick(TIMEOUT_SECONDS + 1).await.is_empty());
    fleet.assert_returned(0, "no node of the first wave returned").await;
}

#[tokio::test]
async fn the_operators_rollback_outlasts_a_restart_of_the_head_and_can_be_stopped() {
    let head = Fleet::rolling_back().await.head.restart().await;
    let mut fleet = Fleet { head, nodes: BTreeMap::new() };
    assert_eq!(fleet.rollout().await["state"], "rolling_back");
    for node in 1..=4 {
        let boot = fleet.head.latest_boot(node).await;
        let commands = fleet.head.parts.links.open(boot.mac, boot.number);
        fleet
            .nodes
            .insert(node, RunningNode { boot, client: fleet.head.client_at(node), commands });
    }
    assert_eq!(fleet.tick(0).await, [1, 2]);
    fleet.reboot(1, true).await;
    fleet.head.api.post(&fill(paths::ROLLOUT_ABORT, &[&1]), Value::Null).await.json();
    assert!(fleet.tick(0).await.is_empty());
    fleet.assert_returned(0, "the operator stopped it").await;
}

#[tokio::test]
async fn a_rollback_does_not_cycle_a_server_that_may_be_in_its_self_test() {
    let mut fleet = Fleet::start_with(OUTLETS, 0).await;
    assert_eq!(fleet.tick(0).await, [1]);
    fleet.reboot(1, false).await;
    assert_eq!(fleet.tick(0).await, [1]);
    fleet.nodes.remove(&1);
    fleet.tick(7 * 60).await;
    assert!(!fleet.is_being_cycled(1));
    fleet.tick(15 * 60 + 1).await;
    assert!(fleet.is_being_cycled(1));
}

#[tokio::test]
async fn a_rollback_does_not_cycle_a_working_node_behind_a_dead_switch() {
    for (switch_is_dead, is_cycled) in [(true, false), (false, true)] {
        let mut fleet = Fleet::start_with(OUTLETS, 0).await;
        assert_eq!(fleet.tick(0).await, [1]);
        fleet.reboot(1, true).await;
        fleet.head.api.post(&fill(paths::ROLLOUT_ABORT, &[&1]), Value::Null).await.json();
        fleet.nodes.retain(|node, _| *node != 1 && !switch_is_dead);
        (1..=4).for_each(|node| fleet.head.parts.changed.mark(mac(node)));
        fleet.tick(0).await;
        fleet.tick(15 * 60 + 1).await;
        assert_eq!(fleet.is_being_cycled(1), is_cycled);
    }
}
