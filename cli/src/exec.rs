//! `rigboot node exec`.

use std::collections::HashMap;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use futures_util::{StreamExt, stream};
use rigboot_formats::Name;
use rigboot_formats::text::printable;
use serde::Serialize;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::context::Context;
use crate::node::NODES;
use crate::selection::{Selection, folded};
use crate::ssh;

const MAX_OUTPUT_BYTES: u64 = 256 << 10;
/// What ssh exits with when the fault is its own.
const SSH_FAILED: i32 = 255;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    nodes: Selection,
    /// The private key to use [default: as ssh chooses]
    #[arg(short, long, value_name = "FILE")]
    identity: Option<PathBuf>,
    /// How many nodes at once
    #[arg(long, default_value_t = 64, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    parallel: u16,
    /// How long each may take
    #[arg(long, default_value_t = 60, value_name = "SECONDS")]
    timeout: u32,
    /// For the node's shell, as with ssh
    #[arg(last = true, required = true)]
    command: Vec<String>,
}

#[derive(Default, PartialEq, Eq, Hash, Serialize)]
struct Outcome {
    /// Null if the command did not run to its end.
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

#[derive(Serialize)]
struct Fold {
    nodes: Vec<Name>,
    #[serde(flatten)]
    outcome: Outcome,
}

async fn read_some(mut stream: impl AsyncRead + Unpin) -> std::io::Result<String> {
    let mut bytes = Vec::new();
    (&mut stream).take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes).await?;
    let rest = match tokio::io::copy(&mut stream, &mut tokio::io::sink()).await? {
        0 => String::new(),
        more => format!("\n[and {more} bytes more]"),
    };
    Ok(String::from_utf8_lossy(&bytes).into_owned() + &rest)
}

async fn run_on(context: &Context, options: &Options, node: &Name) -> Result<Outcome> {
    let detail = context.api().get(&format!("{NODES}/{node}")).await?;
    let ssh = ssh::prepare(
        context,
        &detail,
        options.identity.as_deref(),
        &["-T", "-o", "BatchMode=yes"],
    )?;
    let mut ssh = tokio::process::Command::from(ssh);
    ssh.args(&options.command).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = ssh.kill_on_drop(true).spawn().context(ssh::MISSING)?;
    let (stdout, stderr) = child.stdout.take().zip(child.stderr.take()).context("no pipe")?;
    let all = async { tokio::try_join!(read_some(stdout), read_some(stderr), child.wait()) };
    let (stdout, stderr, status) =
        (tokio::time::timeout(Duration::from_secs(options.timeout.into()), all).await.ok())
            .with_context(|| {
                format!("it took over {} s, and may still be running", options.timeout)
            })??;
    let status = status.code().filter(|&code| code != SSH_FAILED);
    // ssh's complaints name the node, and would never fold.
    let stderr = if status.is_none() { stderr.replace(node.as_str(), "NODE") } else { stderr };
    Ok(Outcome { status, stdout, stderr })
}

fn describe(Fold { nodes, outcome }: &Fold) -> String {
    let ending = match outcome.status {
        Some(0) => String::new(),
        Some(status) => format!(", exit status {status}"),
        None => ", FAILED".into(),
    };
    // Indented, so that no node's output can pass for another's heading.
    let lines = outcome.stdout.lines().chain(outcome.stderr.lines());
    let indented = |line: &str| {
        format!(
            "\n  {}",
            Vec::from_iter(line.split('\t').map(|part| printable(part, usize::MAX))).join("\t")
        )
    };
    format!(
        "{} ({}{ending}){}",
        folded(nodes),
        nodes.len(),
        lines.map(indented).collect::<String>()
    )
}

pub async fn run(context: &Context, options: Options) -> Result<()> {
    let names = options.nodes.names(&context.head().await?).await?;
    let total = names.len();
    let attempt = async |node: Name| {
        let outcome = run_on(context, &options, &node).await;
        (
            outcome.unwrap_or_else(|error| Outcome {
                stderr: format!("{error:#}"),
                ..Outcome::default()
            }),
            node,
        )
    };
    let mut outcomes =
        std::pin::pin!(stream::iter(names).map(attempt).buffer_unordered(options.parallel.into()));
    let mut by_outcome: HashMap<Outcome, Vec<Name>> = HashMap::new();
    while let Some((outcome, node)) = outcomes.next().await {
        by_outcome.entry(outcome).or_default().push(node);
    }
    let mut folds =
        Vec::from_iter(by_outcome.into_iter().map(|(outcome, nodes)| Fold { nodes, outcome }));
    folds.iter_mut().for_each(|fold| fold.nodes.sort());
    // The odd ones come last, where they stay in sight.
    folds.sort_by(|a, b| (b.nodes.len(), &a.nodes).cmp(&(a.nodes.len(), &b.nodes)));
    context.report(&folds, |folds| Vec::from_iter(folds.iter().map(describe)).join("\n"))?;
    let failed: usize = folds
        .iter()
        .filter(|fold| fold.outcome.status != Some(0))
        .map(|fold| fold.nodes.len())
        .sum();
    ensure!(failed == 0, "it failed on {failed} of {total} nodes");
    Ok(())
}
