//! Works out a node's state and its warnings, as a pure function of its facts and the time.

use rigboot_api::{NodeState, NodeSummary, Staleness, Worker};
use rigboot_formats::image::SETS_UP_INTERFACES;
use rigboot_formats::wire::{MachineState, Stage};

use super::facts::StatusFacts;
use super::gpus::{self, Medians};
use super::{identity, stall};
use crate::booter::decision::{decide, normal_link_mbit};
use crate::booter::{BootInputs, team};
use crate::clock::count_from;
use crate::model::boot::{Boot, Shutdown};
use crate::model::history::BootHistory;
use crate::model::plan::BootPlan;

pub(super) const OLD_WORKER: &str = "its pog-miner is too old to find bad memory or to watch, tune and close \
    GPUs; build the plugin again, and release it";

pub fn summarise(facts: &StatusFacts, medians: &Medians, now_ms: u64) -> NodeSummary {
    let StatusFacts { inputs, online, .. } = facts;
    let boot = facts.boot.as_ref();
    let stage = boot.and_then(|boot| boot.stage);
    let inventory = boot.and_then(|boot| boot.inventory.as_ref());
    let machine = boot.and_then(machine_of);
    let is_silent = |boot: &&Boot| {
        boot.problem.is_none() && !online && now_ms >= stalls_at_ms(inputs, boot, now_ms)
    };
    let group = inputs.group().name;
    let running_plan = boot.filter(|_| *online).and_then(|boot| boot.plan.as_ref());
    let mut node = NodeSummary {
        name: inputs.name(),
        mac: inputs.mac,
        booted_group: running_plan.map(|plan| plan.group.clone()).filter(|own| *own != group),
        group,
        state: NodeState::Unseen,
        address: boot.and_then(|boot| boot.address),
        online: *online,
        release: boot.and_then(Boot::release),
        stale: boot.filter(|_| *online).and_then(|boot| staleness(inputs, boot)),
        stage,
        problem: boot.and_then(|boot| boot.problem.clone()),
        stalled: boot
            .filter(is_silent)
            .and_then(|boot| stall::likely_cause(stage, boot.milestone))
            .map(String::from),
        warnings: Vec::new(),
        drain: boot.and_then(|boot| boot.proof.health.drain()),
        known: inputs.is_known(),
        identity: inputs.flags.identity,
        updated_ms: boot.map(|boot| boot.updated_ms),
        cpu: inventory.map(|inventory| inventory.cpu.clone()),
        memory_bytes: inventory.map(|inventory| inventory.memory_bytes),
        nic_mbps: inventory.and_then(|inventory| inventory.nic_mbps),
        watchdog: machine.and_then(|own| own.watchdog.clone()),
        wake_on_lan: machine.map(|own| own.wake_on_lan),
        gpus: boot.map(|boot| gpus::describe(&inputs.site, boot, medians)).unwrap_or_default(),
        workers: boot.iter().flat_map(|boot| &boot.units).cloned().map(Worker::from).collect(),
        proof_requested: boot.is_some_and(|boot| boot.proof.request.is_some()),
        burn_in_requested: boot.is_some_and(|boot| boot.proof.is_burn_in_requested()),
        proof_put_off: boot.and_then(|boot| Some(boot.proof.put_off.clone()?.1)),
    };
    if let Some(boot) = boot {
        node.warnings = warnings(&node, boot);
        node.warnings.extend(network_warnings(inputs, boot));
        if overdue_at_ms(inputs, boot, now_ms).is_some_and(|at_ms| at_ms <= now_ms) {
            node.warnings.push(
                "its last pass is old, and no proof has run since; see `rigboot node prove`".into(),
            );
        }
        let wrong_result = facts.wrong_result.iter();
        node.warnings
            .extend(wrong_result.map(|what| format!("it returned a wrong result: {what}")));
        node.warnings.extend(facts.problems.clone());
        node.warnings.extend(running_plan.and_then(|plan| unheeded_storage(inputs, plan)));
        node.warnings.extend(facts.volume_wait.clone());
        node.warnings.extend(identity::warning(inputs));
        node.state = state(&node, boot, now_ms);
    }
    node
}

fn machine_of(boot: &Boot) -> Option<&MachineState> {
    boot.inventory.as_ref()?.machine.as_ref()
}

fn network_warnings(inputs: &BootInputs, boot: &Boot) -> Vec<String> {
    let (config, catalog) = (&inputs.site.config, &inputs.site.catalog);
    let mut all = Vec::new();
    let speed = boot.inventory.as_ref().and_then(|inventory| inventory.nic_mbps);
    if let Some(mbps) = speed.filter(|mbps| *mbps < normal_link_mbit(inputs)) {
        all.push(format!("its link runs at {mbps} Mbit/s"));
    }
    if let Some((own, fixed)) =
        boot.address.zip(config.nodes.get(inputs.mac).and_then(|node| node.address))
        && own != fixed
        && config.network_of(own).is_some_and(|network| !network.proxy)
    {
        all.push(format!("it booted with {own}, and not with its fixed address {fixed}"));
    }
    if let Some(plan) =
        boot.plan.as_ref().filter(|plan| plan.vlan.is_some() || !plan.interfaces.is_empty())
        && let Some(release) = catalog.releases.get(&plan.release)
        && !release.contents.image.has_feature(SETS_UP_INTERFACES)
    {
        all.push("its image is too old for `vlan` and `interfaces`; build the image again".into());
    }
    all
}

fn unheeded_storage(inputs: &BootInputs, plan: &BootPlan) -> Option<String> {
    let is_due = team::storage(inputs, Some(&plan.group)) != Default::default();
    (is_due && !team::is_followed_by(inputs, Some(plan.release)))
        .then(|| "its image is too old for users, shares and disks; build the image again".into())
}

/// Returns the next time at which the summary may change although no fact does.
pub fn next_change_ms(facts: &StatusFacts, now_ms: u64) -> Option<u64> {
    let boot = facts.boot.as_ref()?;
    let order_expires_ms = boot.shutdown.map(|order| order.expires_ms());
    let times = order_expires_ms.into_iter().chain([stalls_at_ms(&facts.inputs, boot, now_ms)]);
    times
        .chain(overdue_at_ms(&facts.inputs, boot, now_ms))
        .filter(|&time_ms| time_ms > now_ms)
        .min()
}

/// Returns when the boot's pass becomes too old to rely on.
fn overdue_at_ms(inputs: &BootInputs, boot: &Boot, now_ms: u64) -> Option<u64> {
    let settings = &inputs.site.config.proof;
    let passed_ms = boot.proof.concluded_ms.filter(|_| boot.proof.passed == Some(true))?;
    Some(
        count_from(passed_ms, now_ms)
            + settings.interval_ms?
            + settings.random_delay_ms
            + settings.overdue_ms,
    )
}

fn stalls_at_ms(inputs: &BootInputs, boot: &Boot, now_ms: u64) -> u64 {
    count_from(boot.updated_ms, now_ms) + u64::from(inputs.site.config.health.stall_seconds) * 1000
}

fn staleness(inputs: &BootInputs, boot: &Boot) -> Option<Staleness> {
    let wanted = decide(inputs, &BootHistory::default()).ok()?.plan;
    boot.plan.as_ref()?.staleness(&wanted).or(boot.unapplied.as_ref().map(|_| Staleness::Apply))
}

fn state(node: &NodeSummary, boot: &Boot, now_ms: u64) -> NodeState {
    match (boot.shutdown, node.stage, &node.problem) {
        (Some(order), ..) if order.how == Shutdown::PowerOff && !node.online => NodeState::Off,
        (Some(order), ..) if order.how == Shutdown::Reboot && order.is_in_force(now_ms) => {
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
    let mut all = Vec::from_iter(node.drain.iter().map(|why| format!("drained: {why}")));
    all.extend(boot.proof.health.warnings());
    if boot.proof.worker_is_old {
        all.push(OLD_WORKER.into());
    }
    let in_use = || node.gpus.iter().filter(|gpu| gpu.is_in_use());
    let driverless = Vec::from_iter(in_use().filter(|gpu| gpu.without_driver));
    if !driverless.is_empty() {
        let cause = driverless.iter().find_map(|gpu| Some(format!(": {}", gpu.cause.as_ref()?)));
        all.push(format!(
            "{} of {} GPUs without a driver{}",
            driverless.len(),
            node.gpus.len(),
            cause.unwrap_or_default()
        ));
    }
    all.extend(
        in_use().filter_map(|gpu| Some(format!("{}: {}", gpu.address, gpu.warning.as_ref()?))),
    );
    all.extend(
        node.workers.iter().filter(|worker| worker.crash_looping).map(Worker::describe_loop),
    );
    // A fallback needs no warning once the node's group has been rolled back too.
    if let Some(failed) = boot.plan.as_ref().and_then(|plan| plan.failed_release)
        && node.stale == Some(Staleness::Reboot)
    {
        all.push(format!("it fell back, since release {failed} did not boot"));
    }
    all.extend(
        machine_of(boot).filter(|_| node.online).into_iter().flat_map(|own| own.warnings.clone()),
    );
    all
}
