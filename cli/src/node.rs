//! `rigboot node`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Subcommand;
use rigboot_formats::wire::{Event, Outcome, Stage};
use rigboot_formats::{Mac, Name, megabytes};
use rigboot_server::api::types::{Gpu, NodeDetail, NodeSummary, ProofAttempt};

use crate::context::Context;
use crate::output::{ago, columns, or_dash, table};
use crate::ssh;

pub const NODES: &str = "/api/v1/nodes";

#[derive(Subcommand)]
pub enum Command {
    /// Show how far each node has come
    List,
    /// Show a node's boot, its proofs, and what it would boot next
    Show {
        /// Its name or MAC
        #[arg(value_parser = node_name)]
        node: Name,
    },
    /// Log in as root through the head, which vouches for the host key
    Ssh {
        /// The private key to use [default: as ssh chooses]
        #[arg(short, long, value_name = "FILE")]
        identity: Option<PathBuf>,
        /// Its name or MAC
        #[arg(value_parser = node_name)]
        node: Name,
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<String>,
    },
    /// What `node ssh` has ssh run to reach the node
    #[command(hide = true)]
    Tunnel { node: Name },
}

fn node_name(text: &str) -> Result<Name> {
    text.parse().or_else(|error| text.parse::<Mac>().map(Name::for_unnamed_node).map_err(|_| error))
}

pub async fn run(context: &Context, command: Command) -> Result<()> {
    match command {
        Command::List => context
            .report(&context.head().await?.get::<Vec<NodeSummary>>(NODES).await?, |nodes| {
                describe_all(nodes)
            }),
        Command::Show { node } => context.report(&detail(context, &node).await?, describe),
        Command::Ssh { identity, node, command } => {
            ssh::log_in(context, &detail(context, &node).await?, identity, &command)
        }
        Command::Tunnel { node } => ssh::tunnel(context, &node).await,
    }
}

async fn detail(context: &Context, node: &Name) -> Result<NodeDetail> {
    context.head().await?.get(&format!("{NODES}/{node}")).await
}

fn state(node: &NodeSummary) -> &'static str {
    match (node.stage, &node.problem, node.online) {
        (_, Some(_), _) => "FAILED",
        (None, _, _) => "unseen",
        (Some(Stage::Proved), _, true) => "up",
        (Some(Stage::Ready), _, true) => "proving",
        (Some(Stage::Ready | Stage::Proved), _, false) => "OFFLINE",
        _ => "booting",
    }
}

pub fn describe_all(nodes: &[NodeSummary]) -> String {
    let row = |node: &NodeSummary| {
        let idle = node.gpus.iter().filter(|gpu| gpu.without_driver).count();
        let warning =
            (idle > 0).then(|| format!("{idle} of {} GPUs without a driver", node.gpus.len()));
        [
            node.name.to_string(),
            node.mac.to_string(),
            or_dash(node.address),
            node.group.to_string(),
            or_dash(node.release),
            state(node).into(),
            or_dash(node.stage),
            or_dash(node.updated_ms.map(ago)),
            node.problem.clone().or(warning).unwrap_or_default(),
        ]
    };
    table(
        ["NODE", "MAC", "ADDRESS", "GROUP", "RELEASE", "STATE", "STAGE", "LAST NEWS", "PROBLEM"],
        nodes.iter().map(row),
    )
}

/// The word that stands before an event's detail.
pub fn label(event: &Event) -> String {
    match event.outcome {
        Outcome::Reached => event.stage.to_string(),
        Outcome::Note => String::new(),
        Outcome::Failed => "FAILED".into(),
    }
}

fn describe_gpu(gpu: &Gpu) -> [String; 2] {
    let driver = match &gpu.driver {
        Some(driver) => format!("driver {driver}"),
        None if gpu.without_driver => "NO DRIVER took it".into(),
        None => "no driver yet".into(),
    };
    ["GPU".into(), format!("{} {} at {}: {driver}; not proved", gpu.vendor, gpu.id, gpu.address)]
}

fn describe_proof(proof: &ProofAttempt) -> [String; 4] {
    let expectation = proof
        .deadline_seconds
        .map_or("no expectation set".into(), |limit| format!("{limit:.1} s allowed"));
    let rate = proof
        .operations_per_second
        .zip(proof.seconds)
        .map(|(rate, took)| format!("{:.2} Gop/s in {took:.2} s, {expectation}", rate / 1e9));
    [
        format!("{} (no GPU credit)", proof.device),
        proof.verdict.to_string(),
        format!("N = {}", proof.size),
        proof.cause.clone().or(rate).unwrap_or_default(),
    ]
}

fn describe(node: &NodeDetail) -> String {
    let summary = &node.summary;
    let facts = [
        ("state", Some(format!("{}, last stage {}", state(summary), or_dash(summary.stage)))),
        ("problem", summary.problem.clone()),
        ("address", summary.address.map(|address| address.to_string())),
        ("group", Some(summary.group.to_string())),
        (
            "release",
            summary.release.zip(node.root).map(|(release, root)| format!("{release}, {root} root")),
        ),
        ("CPU", node.cpu.clone()),
        ("RAM", node.memory_bytes.map(megabytes)),
    ];
    let facts = facts.into_iter().filter_map(|(name, value)| Some([name.to_owned(), value?]));
    let started = node.events.first().map_or(0, |event| event.at_ms);
    let events = node.events.iter().map(|timed| {
        [
            format!("{:>6.1} s", timed.at_ms.saturating_sub(started) as f64 / 1000.0),
            label(&timed.event),
            timed.event.detail.clone(),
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
    let sections = [
        (
            format!("{} ({})", summary.name, summary.mac),
            columns("  ", facts.chain(summary.gpus.iter().map(describe_gpu))),
        ),
        (format!("This boot, begun {}", ago(started)), columns("  ", events)),
        ("Proofs".into(), columns("  ", node.proofs.iter().map(describe_proof))),
        ("Next boot".into(), columns("  ", node.next_boot.iter().map(|line| [line.clone()]))),
        ("Other boots".into(), columns("  ", others)),
    ];
    let filled = sections.iter().filter(|(_, body)| !body.is_empty());
    Vec::from_iter(filled.map(|(title, body)| format!("{title}\n{body}"))).join("\n\n")
}
