//! Sums a node up: its state, and all that is amiss.

use rigboot_formats::Mac;
use rigboot_formats::wire::Stage;

use crate::Head;
use crate::api::gpus::{self, Medians};
use crate::api::types::{NodeState, NodeSummary, Staleness, Worker};
use crate::fleet::{self, History};
use crate::power::Shutdown;
use crate::store::boots::Boot;

/// A bad cable brings a gigabit link down to 100 Mbit/s, and nothing else shows it.
const USUAL_MBPS: u32 = 1000;

fn state(node: &NodeSummary, boot: &Boot, now_ms: u64) -> NodeState {
    match (boot.ending, node.stage, &node.problem) {
        (Some(ending), ..) if ending.how == Shutdown::PowerOff && !node.online => NodeState::Off,
        (Some(ending), ..) if ending.how == Shutdown::Reboot && ending.is_due(now_ms) => {
            NodeState::Rebooting
        }
        (_, Some(Stage::Ready | Stage::Proved), _) if !node.online => NodeState::Offline,
        (_, None, Some(_)) => NodeState::Refused,
        (_, _, Some(_)) => NodeState::Failed,
        _ if node.stalled.is_some() => NodeState::Stalled,
        (_, Some(Stage::Ready), _) => NodeState::Proving,
        (_, Some(Stage::Proved), _) if node.warnings.is_empty() => NodeState::Up,
        (_, Some(Stage::Proved), _) => NodeState::Degraded,
        _ => NodeState::Booting,
    }
}

fn warnings(node: &NodeSummary, boot: &Boot) -> Vec<String> {
    let in_use = || node.gpus.iter().filter(|gpu| !gpu.disabled);
    let idle = Vec::from_iter(in_use().filter(|gpu| gpu.without_driver));
    let cause =
        idle.iter().find_map(|gpu| Some(format!(": {}", gpu.cause.as_ref()?))).unwrap_or_default();
    let mut all =
        Vec::from_iter((!idle.is_empty()).then(|| {
            format!("{} of {} GPUs without a driver{cause}", idle.len(), node.gpus.len())
        }));
    all.extend(
        in_use().filter_map(|gpu| Some(format!("{}: {}", gpu.address, gpu.warning.as_ref()?))),
    );
    all.extend(
        node.workers.iter().filter(|worker| worker.crash_looping).map(Worker::describe_loop),
    );
    // It is no news once the fleet has gone back too.
    let failed_release = boot
        .plan
        .as_ref()
        .and_then(|plan| plan.failed_release)
        .filter(|_| node.stale == Some(Staleness::Reboot));
    all.extend(
        failed_release.map(|failed| format!("it fell back, since release {failed} did not boot")),
    );
    let slow = node.nic_mbps.filter(|mbps| *mbps < USUAL_MBPS);
    all.extend(slow.map(|mbps| format!("its link runs at {mbps} Mbit/s")));
    all
}

/// When the passing of time alone could change the summary.
pub fn next_change_ms(head: &Head, boot: &Boot, now_ms: u64) -> Option<u64> {
    let times = [Some(stall_ms(head, boot)), boot.ending.map(|ending| ending.lapses_ms())];
    times.into_iter().flatten().filter(|&time_ms| time_ms > now_ms).min()
}

fn stall_ms(head: &Head, boot: &Boot) -> u64 {
    boot.updated_ms + u64::from(head.config().health.stall_seconds) * 1000
}

fn staleness(head: &Head, boot: &Boot) -> Option<Staleness> {
    let wanted = head.decide(boot.mac, &History::default()).ok()?.plan;
    boot.plan.as_ref()?.staleness(&wanted).or(boot.unapplied.as_ref().map(|_| Staleness::Apply))
}

pub fn summarise(
    head: &Head,
    mac: Mac,
    boot: Option<&Boot>,
    medians: &Medians,
    now_ms: u64,
) -> NodeSummary {
    let (stage, online) = (boot.and_then(|boot| boot.stage), head.links.connected(mac).is_some());
    let inventory = boot.and_then(|boot| boot.inventory.as_ref());
    let silent = |boot: &&Boot| boot.problem.is_none() && !online && now_ms >= stall_ms(head, boot);
    let mut node = NodeSummary {
        name: head.config().nodes.name_of(mac),
        mac,
        group: head.group_of(mac),
        state: NodeState::Unseen,
        address: boot.and_then(|boot| boot.address),
        online,
        release: boot.and_then(|boot| Some(boot.plan.as_ref()?.release)),
        stale: boot.filter(|_| online).and_then(|boot| staleness(head, boot)),
        stage,
        problem: boot.and_then(|boot| boot.problem.clone()),
        stalled: boot
            .filter(silent)
            .and_then(|boot| fleet::likely_cause(stage, boot.milestone))
            .map(String::from),
        warnings: Vec::new(),
        known: head.is_known(mac),
        updated_ms: boot.map(|boot| boot.updated_ms),
        cpu: inventory.map(|inventory| inventory.cpu.clone()),
        memory_bytes: inventory.map(|inventory| inventory.memory_bytes),
        nic_mbps: inventory.and_then(|inventory| inventory.nic_mbps),
        gpus: boot.map(|boot| gpus::describe(head, boot, medians)).unwrap_or_default(),
        workers: boot.iter().flat_map(|boot| &boot.units).cloned().map(Worker::from).collect(),
        proof_requested: boot.is_some_and(|boot| boot.proof.request.is_some()),
        proof_put_off: boot.and_then(|boot| Some(boot.proof.put_off.clone()?.1)),
    };
    if let Some(boot) = boot {
        node.warnings = warnings(&node, boot);
        let charge = head.jobs.charge_against(mac);
        node.warnings.extend(charge.map(|charge| format!("it returned a wrong result: {charge}")));
        node.state = state(&node, boot, now_ms);
    }
    node
}
