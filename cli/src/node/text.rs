//! The text of `rigboot node list` and `rigboot node show`.

use rigboot_api::{NodeDetail, NodeState, NodeSummary, Staleness, TimedEvent};
use rigboot_formats::megabytes;
use rigboot_formats::wire::StageOutcome;

use super::proof_text;
use crate::output::{ago, columns, or_dash, table};

/// A state that needs the operator's attention is written in capitals.
fn state(node: &NodeSummary) -> String {
    let name = node.state.name();
    if node.state.is_failure() || node.state == NodeState::Refused {
        name.to_uppercase()
    } else {
        name.into()
    }
}

fn group(node: &NodeSummary) -> String {
    match &node.booted_group {
        Some(booted) => format!("{booted}->{}", node.group),
        None => node.group.to_string(),
    }
}

pub fn describe_all(nodes: &[NodeSummary]) -> String {
    let row = |node: &NodeSummary| {
        [
            node.name.to_string(),
            node.mac.to_string(),
            or_dash(node.address),
            group(node),
            or_dash(node.release),
            or_dash(node.stale.map(Staleness::name)),
            state(node),
            or_dash(node.stage),
            or_dash(node.updated_ms.map(ago)),
            node.causes(),
        ]
    };
    table(
        [
            "NODE",
            "MAC",
            "ADDRESS",
            "GROUP",
            "RELEASE",
            "STALE",
            "STATE",
            "STAGE",
            "LAST NEWS",
            "PROBLEM",
        ],
        nodes.iter().map(row),
    )
}

/// Returns the word that stands before an event's detail.
pub fn label(event: &TimedEvent) -> String {
    match event.outcome {
        StageOutcome::Reached => event.stage.to_string(),
        StageOutcome::Note => String::new(),
        StageOutcome::Failed => "FAILED".into(),
    }
}

pub fn describe(node: &NodeDetail) -> String {
    let summary = &node.summary;
    let facts = [
        ("state", Some(format!("{}, last stage {}", state(summary), or_dash(summary.stage)))),
        ("problem", summary.problem.clone().or(summary.stalled.clone())),
        ("warning", Some(summary.warnings.join("; ")).filter(|all| !all.is_empty())),
        ("stale", summary.stale.map(|stale| format!("it needs `rigboot node {}`", stale.name()))),
        ("last apply", node.unapplied.clone()),
        ("burn-in", summary.burn_in_requested.then(|| "asked for, and not over yet".into())),
        ("proof put off", summary.proof_put_off.clone()),
        ("address", summary.address.map(|address| address.to_string())),
        ("group", Some(group(summary))),
        ("identity", Some(node.binding.clone())),
        (
            "release",
            summary.release.zip(node.root).map(|(release, root)| format!("{release}, {root} root")),
        ),
        ("CPU", summary.cpu.clone()),
        ("RAM", summary.memory_bytes.map(megabytes)),
        ("link", summary.nic_mbps.map(|mbps| format!("{mbps} Mbit/s"))),
        // A node reports these two together.
        (
            "watchdog",
            summary.wake_on_lan.map(|_| summary.watchdog.clone().unwrap_or("none".into())),
        ),
        (
            "Wake-on-LAN",
            summary.wake_on_lan.map(|is_armed| if is_armed { "armed" } else { "not armed" }.into()),
        ),
        ("switch", node.switch.clone()),
        ("relay port", node.relay_port.clone()),
        ("outlet", node.outlet.clone()),
        (
            "score",
            (!summary.gpus.is_empty())
                .then(|| format!("{:.3}, by the names of its cards", node.score)),
        ),
    ];
    let facts = facts.into_iter().filter_map(|(name, value)| Some([name.to_owned(), value?]));
    let started = node.events.first().map_or(0, |event| event.at_ms);
    let events = node.events.iter().map(|timed| {
        [
            format!("{:>6.1} s", timed.at_ms.saturating_sub(started) as f64 / 1000.0),
            label(timed),
            timed.detail.clone(),
        ]
    });
    let others = node.other_boots.iter().map(|boot| {
        [
            ago(boot.started_ms),
            format!("release {}", or_dash(boot.release)),
            or_dash(boot.stage),
            boot.problem.clone().unwrap_or_default(),
        ]
    });
    let workers = summary.workers.iter().map(|worker| {
        let remark = if worker.crash_looping { "CRASH-LOOPING" } else { "" };
        [
            worker.unit.clone(),
            worker.state.clone(),
            format!("{} restarts", worker.restarts),
            remark.into(),
        ]
    });
    let sections = [
        (format!("{} ({})", summary.name, summary.mac), columns("  ", facts)),
        ("GPUs".into(), proof_text::describe_gpus(summary)),
        ("Workers".into(), columns("  ", workers)),
        ("Volumes".into(), crate::volume::text::describe_on_node(&node.volumes)),
        (format!("This boot, begun {}", ago(started)), columns("  ", events)),
        ("Proofs".into(), proof_text::describe_attempts(&node.proofs)),
        ("Next boot".into(), columns("  ", node.next_boot.iter().map(|line| [line.clone()]))),
        ("Other boots".into(), columns("  ", others)),
    ];
    let filled = sections.iter().filter(|(_, body)| !body.is_empty());
    Vec::from_iter(filled.map(|(title, body)| format!("{title}\n{body}"))).join("\n\n")
}
