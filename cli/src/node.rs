//! `rigboot node`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Subcommand;
use rigboot_formats::wire::{Event, Outcome, Stage};
use rigboot_formats::{Mac, Name, megabytes};
use rigboot_server::api::types::{LogPage, NodeDetail, NodeSummary};

use crate::context::Context;
use crate::output::{ago, columns, or_dash, table};
use crate::{proof, ssh};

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
    /// Show what a node's loader, kernel and journal said
    Logs {
        /// Its name or MAC
        #[arg(value_parser = node_name)]
        node: Name,
        /// Keep printing new lines, also across reboots
        #[arg(short, long)]
        follow: bool,
        /// Go back this many boots
        #[arg(long, default_value_t = 0, value_name = "N", conflicts_with = "follow")]
        previous: usize,
    },
    /// Let machines boot on a network that takes known ones only
    Approve {
        /// Names or MACs
        #[arg(required = true, value_parser = node_name)]
        nodes: Vec<Name>,
    },
    /// Drop all that the head knows of machines: approval, identity, boots and logs
    Forget {
        /// Names or MACs
        #[arg(required = true, value_parser = node_name)]
        nodes: Vec<Name>,
    },
    #[command(flatten)]
    Proof(proof::Command),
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

pub fn node_name(text: &str) -> Result<Name> {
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
        Command::Proof(command) => proof::run(context, command).await,
        Command::Tunnel { node } => ssh::tunnel(context, &node).await,
        Command::Logs { node, follow, previous } => logs(context, &node, follow, previous).await,
        Command::Approve { nodes } => change_each(context, &nodes, "approve", "approved").await,
        Command::Forget { nodes } => change_each(context, &nodes, "forget", "forgot").await,
    }
}

async fn change_each(context: &Context, nodes: &[Name], action: &str, done: &str) -> Result<()> {
    let head = context.head().await?;
    for node in nodes {
        let mac: Mac = head.post(&format!("{NODES}/{node}/{action}"), &()).await?;
        eprintln!("{done} {mac}");
    }
    Ok(())
}

async fn logs(context: &Context, node: &Name, follow: bool, previous: usize) -> Result<()> {
    let (head, mut cursor) = (context.head().await?, String::new());
    loop {
        let page: LogPage =
            head.get(&format!("{NODES}/{node}/logs?previous={previous}&after={cursor}")).await?;
        if !page.lines.is_empty() || (context.json && !follow) {
            context.report(&page, |page| page.lines.join("\n"))?;
        }
        if !follow {
            return Ok(());
        }
        cursor = page.cursor;
        tokio::time::sleep(std::time::Duration::from_millis(500)).await;
    }
}

pub async fn detail(context: &Context, node: &Name) -> Result<NodeDetail> {
    context.head().await?.get(&format!("{NODES}/{node}")).await
}

fn state(node: &NodeSummary) -> &'static str {
    match (node.stage, &node.problem, node.online) {
        (None, Some(_), _) => "REFUSED",
        (_, Some(_), _) => "FAILED",
        _ if node.stalled.is_some() => "STALLED",
        (None, _, _) if node.updated_ms.is_some() => "booting",
        (None, _, _) => "unseen",
        (Some(Stage::Proved), _, true) => "up",
        (Some(Stage::Ready), _, true) => "proving",
        (Some(Stage::Ready | Stage::Proved), _, false) => "OFFLINE",
        _ => "booting",
    }
}

pub fn describe_all(nodes: &[NodeSummary]) -> String {
    let row = |node: &NodeSummary| {
        [
            node.name.to_string(),
            node.mac.to_string(),
            or_dash(node.address),
            node.group.to_string(),
            or_dash(node.release),
            state(node).into(),
            or_dash(node.stage),
            or_dash(node.updated_ms.map(ago)),
            Vec::from_iter(
                node.problem
                    .clone()
                    .or(node.stalled.clone())
                    .into_iter()
                    .chain(proof::warnings(node)),
            )
            .join("; "),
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

fn describe(node: &NodeDetail) -> String {
    let summary = &node.summary;
    let facts = [
        ("state", Some(format!("{}, last stage {}", state(summary), or_dash(summary.stage)))),
        ("problem", summary.problem.clone().or(summary.stalled.clone())),
        ("proof put off", summary.proof_put_off.clone()),
        ("address", summary.address.map(|address| address.to_string())),
        ("group", Some(summary.group.to_string())),
        (
            "release",
            summary.release.zip(node.root).map(|(release, root)| format!("{release}, {root} root")),
        ),
        ("CPU", node.cpu.clone()),
        ("RAM", node.memory_bytes.map(megabytes)),
        (
            "score",
            (!summary.gpus.is_empty())
                .then(|| format!("{:.3}, by the figures that it reports", node.score)),
        ),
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
        (format!("{} ({})", summary.name, summary.mac), columns("  ", facts)),
        ("GPUs".into(), proof::describe_gpus(summary)),
        (format!("This boot, begun {}", ago(started)), columns("  ", events)),
        ("Proofs".into(), proof::describe_attempts(&node.proofs)),
        ("Next boot".into(), columns("  ", node.next_boot.iter().map(|line| [line.clone()]))),
        ("Other boots".into(), columns("  ", others)),
    ];
    let filled = sections.iter().filter(|(_, body)| !body.is_empty());
    Vec::from_iter(filled.map(|(title, body)| format!("{title}\n{body}"))).join("\n\n")
}
