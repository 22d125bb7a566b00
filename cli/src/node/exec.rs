//! `rigboot node exec`.

use std::collections::HashMap;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use futures_util::{StreamExt, stream};
use rigboot_api::paths;
use rigboot_formats::Name;
use rigboot_formats::text::printable;
use serde::Serialize;
use tokio::io::{AsyncRead, AsyncReadExt};

use super::selection::Selection;
use super::ssh;
use crate::context::Context;
use crate::output::as_host_list;

const MAX_OUTPUT_BYTES: u64 = 256 << 10;
/// ssh exits with this status when the fault is its own, and not the remote command's.
const SSH_FAILED: i32 = 255;

#[derive(clap::Args)]
pub struct ExecOptions {
    #[command(flatten)]
    nodes: Selection,
    /// The private key to use [default: as ssh chooses]
    #[arg(short, long, value_name = "FILE")]
    identity: Option<PathBuf>,
    /// How many nodes at once
    #[arg(long, default_value_t = 64, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=256))]
    parallel: u16,
    /// How long the command may take on each node
    #[arg(long, default_value_t = 60, value_name = "SECONDS")]
    timeout: u32,
    /// For the node's shell, as with ssh
    #[arg(last = true, required = true)]
    command: Vec<String>,
}

#[derive(Default, PartialEq, Eq, Hash, Serialize)]
struct RemoteOutput {
    /// There is no status if the command did not run to its end.
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

/// The nodes on which the command gave one and the same output.
#[derive(Serialize)]
struct OutputGroup {
    nodes: Vec<Name>,
    #[serde(flatten)]
    output: RemoteOutput,
}

async fn read_limited(mut stream: impl AsyncRead + Unpin) -> std::io::Result<String> {
    let mut bytes = Vec::new();
    (&mut stream).take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes).await?;
    let rest = match tokio::io::copy(&mut stream, &mut tokio::io::sink()).await? {
        0 => String::new(),
        more => format!("\n[and {more} bytes more]"),
    };
    Ok(String::from_utf8_lossy(&bytes).into_owned() + &rest)
}

async fn run_on(context: &Context, options: &ExecOptions, node: &Name) -> Result<RemoteOutput> {
    let detail = context.api().get(&paths::fill(paths::NODE, &[node])).await?;
    let ssh = ssh::prepare(
        context,
        &detail,
        options.identity.as_deref(),
        &["-T", "-o", "BatchMode=yes"],
    )?;
    let mut ssh = tokio::process::Command::from(ssh);
    ssh.args(&options.command).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = ssh.kill_on_drop(true).spawn().context(ssh::NOT_INSTALLED)?;
    let (stdout, stderr) = child.stdout.take().zip(child.stderr.take()).context("no pipe")?;
    let all = async { tokio::try_join!(read_limited(stdout), read_limited(stderr), child.wait()) };
    let (stdout, stderr, status) =
        (tokio::time::timeout(Duration::from_secs(options.timeout.into()), all).await.ok())
            .with_context(|| {
                format!("it took over {} s, and may still be running", options.timeout)
            })??;
    let status = status.code().filter(|&code| code != SSH_FAILED);
    // ssh's error messages name the node, which would keep equal errors from being grouped.
    let stderr = if status.is_none() { stderr.replace(node.as_str(), "NODE") } else { stderr };
    Ok(RemoteOutput { status, stdout, stderr })
}

fn describe(OutputGroup { nodes, output }: &OutputGroup) -> String {
    let ending = match output.status {
        Some(0) => String::new(),
        Some(status) => format!(", exit status {status}"),
        None => ", FAILED".into(),
    };
    // The output is indented, so that no node's output can pass for another node's heading.
    let lines = output.stdout.lines().chain(output.stderr.lines());
    let indented = |line: &str| {
        format!(
            "\n  {}",
            Vec::from_iter(line.split('\t').map(|part| printable(part, usize::MAX))).join("\t")
        )
    };
    format!(
        "{} ({}{ending}){}",
        as_host_list(nodes),
        nodes.len(),
        lines.map(indented).collect::<String>()
    )
}

pub async fn run(context: &Context, options: ExecOptions) -> Result<()> {
    let names = options.nodes.names(&context.head().await?).await?;
    let total = names.len();
    let attempt = async |node: Name| {
        let output = run_on(context, &options, &node).await.unwrap_or_else(|error| RemoteOutput {
            stderr: format!("{error:#}"),
            ..RemoteOutput::default()
        });
        (output, node)
    };
    let mut outputs =
        std::pin::pin!(stream::iter(names).map(attempt).buffer_unordered(options.parallel.into()));
    let mut by_output: HashMap<RemoteOutput, Vec<Name>> = HashMap::new();
    while let Some((output, node)) = outputs.next().await {
        by_output.entry(output).or_default().push(node);
    }
    let mut groups =
        Vec::from_iter(by_output.into_iter().map(|(output, nodes)| OutputGroup { nodes, output }));
    groups.iter_mut().for_each(|group| group.nodes.sort());
    // The smallest groups come last, so that unusual output stays on the screen.
    groups.sort_by(|a, b| (b.nodes.len(), &a.nodes).cmp(&(a.nodes.len(), &b.nodes)));
    context.report(&groups, |groups| Vec::from_iter(groups.iter().map(describe)).join("\n"))?;
    let failed: usize = groups
        .iter()
        .filter(|group| group.output.status != Some(0))
        .map(|group| group.nodes.len())
        .sum();
    ensure!(failed == 0, "it failed on {failed} of {total} nodes");
    Ok(())
}
