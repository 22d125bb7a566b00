//! Orders that wait for Slurm jobs, and the recovery of missing nodes, ticked by hand.

use rigboot_api::paths::{self, fill};
use rigboot_formats::Name;
use rigboot_spool::cluster::{Occupancy, SlurmReport};
use serde_json::{Value, json};

use super::head::{RunningNode, TestHead, mac, seconds_from_now};
use crate::clock::unix_ms;
use crate::control::power::RecoveryStep::{self, Cycle, HoldBack, Wake};
use crate::control::power::orders::PowerOrderTask;
use crate::control::power::recovery::PowerRecovery;
use crate::control::task::Task;
use crate::model::boot::{Shutdown, ShutdownOrder};
use crate::state::links::LinkCommand;
use crate::store::boots;

/// Nodes 1 and 2 have outlets. No test here ticks the task that would run the hook.
pub const OUTLETS: &str = "[power]\nhook = 'pdu'
    [[node]]\nmac = '02:00:00:00:00:01'\noutlet = 'a'
    [[node]]\nmac = '02:00:00:00:00:02'\noutlet = 'b'\n";

/// Reports for Slurm, which has acted on every drain so far, that just these nodes are `busy`.
pub fn report_jobs(head: &TestHead, busy: &[u8]) {
    let drains = head.parts.drains.list(unix_ms());
    let node = |number: u8| {
        let drained = drains.reasons.contains_key(&mac(number));
        let occupancy = Occupancy { busy: busy.contains(&number), drained, ..Default::default() };
        (Name::for_unnamed_node(mac(number)).to_string(), occupancy)
    };
    let report = SlurmReport {
        format: Default::default(),
        written_ms: unix_ms(),
        roll_ms: drains.newest_ms.map_or(0, |newest_ms| newest_ms + 1),
        nodes: (1..=4).map(node).collect(),
    };
    head.parts.spool.put_slurm_report(&report).unwrap();
    head.parts.drains.set_report(Some(report));
}

async fn order(head: &TestHead, path: &str) -> Value {
    head.api.post(&fill(path, &[&mac(1)]), Value::Null).await.json()["waits_for"].clone()
}

/// Ticks, and returns what the first waiting order then waits for.
async fn tick(head: &TestHead, seconds_later: u64) -> Value {
    let mut task = PowerOrderTask(head.parts.power_orders.clone());
    task.tick(seconds_from_now(seconds_later)).await.unwrap();
    head.api.get(paths::POWER_ORDERS).await.json()[0]["waits_for"].clone()
}

fn told(node: &mut RunningNode) -> Option<Shutdown> {
    std::iter::from_fn(|| node.commands.try_recv().ok()).find_map(|command| match command {
        LinkCommand::ShutDown(how) => Some(how),
        _ => None,
    })
}

fn drain_reason(head: &TestHead) -> Option<&'static str> {
    head.parts.drains.list(unix_ms()).reasons.get(&mac(1)).copied()
}

async fn start_with_a_job() -> (TestHead, RunningNode) {
    let head = TestHead::start(OUTLETS).await;
    let node = head.boot(1, true).await;
    report_jobs(&head, &[1]);
    (head, node)
}

const JOBS: &str = "its Slurm jobs to end";
const QUEUE: &str = "its turn in its subnet's queue";

#[tokio::test]
async fn every_order_waits_for_the_nodes_jobs_and_keeps_it_drained_until_it_has_booted_again() {
    for (path, shutdown, then_waits_for) in [
        (paths::NODE_REBOOT, Some(Shutdown::Reboot), None),
        (paths::NODE_POWEROFF, Some(Shutdown::PowerOff), None),
        (paths::NODE_CYCLE, None, Some(QUEUE)),
    ] {
        let (head, mut node) = start_with_a_job().await;
        assert_eq!(order(&head, path).await, JOBS);
        report_jobs(&head, &[1]);
        assert_eq!((tick(&head, 0).await, told(&mut node)), (json!(JOBS), None));
        report_jobs(&head, &[]);
        assert_eq!((tick(&head, 0).await, told(&mut node)), (json!(then_waits_for), shutdown));
        tick(&head, 0).await;
        assert!(drain_reason(&head).unwrap().starts_with("the operator has ordered"));
        if shutdown.is_some() {
            drop(node);
            let mut node = head.boot(1, true).await;
            tick(&head, 0).await;
            assert_eq!((drain_reason(&head), told(&mut node)), (None, None));
        }
    }
}

#[tokio::test]
async fn an_idle_node_reboots_only_once_slurm_can_start_no_job_on_it() {
    let (head, mut node) = start_with_a_job().await;
    report_jobs(&head, &[]);
    assert_eq!(order(&head, paths::NODE_REBOOT).await, "Slurm to confirm that it is idle");
    report_jobs(&head, &[1]);
    assert_eq!((tick(&head, 0).await, told(&mut node)), (json!(JOBS), None));
}

#[tokio::test]
async fn an_order_waits_for_as_long_as_slurm_is_silent_about_a_busy_node() {
    let (head, mut node) = start_with_a_job().await;
    // The boot and the report may otherwise share a millisecond.
    let earlier = "UPDATE boots SET started_ms = started_ms - 1";
    head.parts.store.run(|database| Ok(database.execute(earlier, [])?)).await.unwrap();
    order(&head, paths::NODE_REBOOT).await;
    assert_eq!(tick(&head, 86_400).await, "Slurm to answer, which last saw jobs on it");
    assert_eq!(told(&mut node), None);
}

#[tokio::test]
async fn now_skips_the_wait_and_replaces_a_waiting_order() {
    let (head, mut node) = start_with_a_job().await;
    order(&head, paths::NODE_POWEROFF).await;
    assert_eq!(order(&head, &format!("{}?now=true", paths::NODE_REBOOT)).await, Value::Null);
    assert_eq!(told(&mut node), Some(Shutdown::Reboot));
    assert_eq!(tick(&head.restart().await, 0).await, Value::Null);
}

#[tokio::test]
async fn an_order_that_is_called_off_lifts_its_drain_and_is_gone_for_good() {
    let (head, mut node) = start_with_a_job().await;
    for path in [paths::NODE_REBOOT.into(), format!("{}?now=true", paths::NODE_CYCLE)] {
        order(&head, &path).await;
        order(&head, paths::NODE_CANCEL).await;
        assert_eq!(drain_reason(&head), None);
        report_jobs(&head, &[]);
        assert_eq!((tick(&head, 0).await, told(&mut node)), (Value::Null, None));
    }
    let again = head.api.post(&fill(paths::NODE_CANCEL, &[&mac(1)]), Value::Null).await;
    again.assert_refused(409, "no order is waiting");
    assert_eq!(tick(&head.restart().await, 0).await, Value::Null);
}

#[tokio::test]
async fn a_restarted_head_drains_the_node_at_once_and_goes_on_waiting() {
    let (head, mut node) = start_with_a_job().await;
    order(&head, paths::NODE_REBOOT).await;
    let head = head.restart().await;
    assert_eq!(drain_reason(&head), Some("the operator has ordered a reboot"));
    assert_eq!(tick(&head, 0).await, JOBS);
    report_jobs(&head, &[]);
    assert_eq!(tick(&head, 0).await, "its agent to reconnect");
    node.commands = head.parts.links.open(mac(1), node.boot.number);
    assert_eq!((tick(&head, 0).await, told(&mut node)), (Value::Null, Some(Shutdown::Reboot)));
}

#[tokio::test]
async fn a_node_that_has_rebooted_meanwhile_is_not_rebooted_again_but_is_still_powered_off() {
    for (path, shutdown) in
        [(paths::NODE_REBOOT, None), (paths::NODE_POWEROFF, Some(Shutdown::PowerOff))]
    {
        let (head, node) = start_with_a_job().await;
        order(&head, path).await;
        drop(node);
        let mut node = head.boot(1, true).await;
        report_jobs(&head, &[]);
        assert_eq!((tick(&head, 0).await, told(&mut node)), (Value::Null, shutdown));
    }
}

/// Returns the minutes in which recovery takes its steps for node 1, after a restart of the head.
/// Node 2 is online throughout if `neighbour_returns`.
async fn recovery_steps(head: TestHead, neighbour_returns: bool) -> Vec<(u64, RecoveryStep)> {
    let neighbour = head.boot(2, true).await.boot.number;
    let head = head.restart().await;
    let _link = neighbour_returns.then(|| head.parts.links.open(mac(2), neighbour));
    let parts = &head.parts;
    let mut task = PowerRecovery::new(parts.power.clone(), parts.status.clone(), parts.head_start);
    let mut steps = Vec::new();
    for minute in 0..=60 {
        parts.status.refresh(seconds_from_now(minute * 60)).await.unwrap();
        let due = task.due_steps(parts.head_start.at_ms() + minute * 60_000).await.unwrap();
        steps.extend(due.into_iter().filter(|due| due.0 == mac(1)).map(|due| (minute, due.1)));
    }
    steps
}

async fn with_a_node_that_is_gone(settings: &str) -> TestHead {
    let head = TestHead::start(settings).await;
    head.boot(1, true).await;
    head
}

#[tokio::test]
async fn by_default_recovery_leaves_a_server_fifteen_minutes_for_its_self_test() {
    let head = with_a_node_that_is_gone(OUTLETS).await;
    assert_eq!(recovery_steps(head, true).await, [(3, Wake), (18, Cycle), (48, Cycle)]);
}

#[tokio::test]
async fn recovery_leaves_a_server_twice_as_long_as_its_reboot_took() {
    let head = with_a_node_that_is_gone(OUTLETS).await;
    let first = head.latest_boot(1).await.number;
    let second = head.boot(1, true).await.boot;
    let order = ShutdownOrder { how: Shutdown::Reboot, at_ms: second.started_ms - 20 * 60_000 };
    let store =
        head.parts.store.run(move |database| boots::set_shutdown(database, first, Some(order)));
    store.await.unwrap();
    assert_eq!(recovery_steps(head, true).await, [(3, Wake), (43, Cycle)]);
}

#[tokio::test]
async fn a_group_of_quick_rigs_can_be_cycled_sooner() {
    let group = "[[group]]\nname = 'hall'\nmacs = ['02:*']\npost_seconds = 120";
    let head = with_a_node_that_is_gone(&format!("{OUTLETS}{group}")).await;
    assert_eq!(recovery_steps(head, true).await[..3], [(3, Wake), (6, Cycle), (12, Cycle)]);
}

#[tokio::test]
async fn recovery_cycles_nothing_in_a_silent_subnet_or_behind_a_silent_switch() {
    let two_switches = OUTLETS.replace("outlet = 'a'", "outlet = 'a'\nswitch = 'other'");
    for (settings, neighbour_returns) in [(OUTLETS, false), (&two_switches, true)] {
        let head = with_a_node_that_is_gone(settings).await;
        assert_eq!(recovery_steps(head, neighbour_returns).await, [(3, Wake), (18, HoldBack)]);
    }
}
