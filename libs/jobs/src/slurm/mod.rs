//! Slurm: its settings, its daemons on the head, and the executor that submits job arrays.

mod executor;
mod supervisor;

use std::ffi::OsStr;
use std::net::Ipv4Addr;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
pub use executor::SlurmExecutor;
use rigboot_formats::text::printable;
pub use supervisor::supervise;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

/// Starts every reason that is ours. An operator's own drains are left alone.
pub const REASON_MARK: &str = "rigboot: ";
/// Starts the feature that marks a node as ours, and changes with its hardware.
pub const FEATURE_MARK: &str = "rigboot-";

const USUAL_MB_PER_CPU: u32 = 128;

/// What head and nodes must agree on. They differ in the rest, hence no check of the file's hash.
pub fn shared_settings(head_name: &str, head_address: Ipv4Addr) -> String {
    format!(
        "ClusterName=rigboot
SlurmctldHost={head_name}({head_address})
SlurmUser=slurm
DebugFlags=NO_CONF_HASH
MaxNodeCount=20000
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
GresTypes=gpu
MpiDefault=none
PropagateResourceLimits=NONE
SlurmdTimeout=120
"
    )
}

/// One of Slurm's programs, with none of the caller's own defaults for it.
pub fn tool(program: &str, settings: &Path) -> Command {
    let mut command = Command::new(program);
    let path = std::env::var("PATH").unwrap_or_default() + ":/usr/sbin";
    command
        .env_clear()
        .env("PATH", path)
        .env("SLURM_CONF", settings)
        .current_dir("/")
        .kill_on_drop(true);
    command
}

pub async fn output_of(command: &mut Command, input: &str) -> Result<String> {
    let program = command.as_std().get_program().to_string_lossy().into_owned();
    let started =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child =
        started.with_context(|| format!("cannot run {program}; install slurm-client"))?;
    if let Some(mut stdin) = child.stdin.take() {
        let _ = stdin.write_all(input.as_bytes()).await;
    }
    let output = child.wait_with_output().await?;
    let complaint =
        Vec::from_iter(String::from_utf8_lossy(&output.stderr).lines().map(String::from));
    ensure!(output.status.success(), "{program} failed: {}", printable(&complaint.join("; "), 400));
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

pub async fn scontrol(settings: &Path, words: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<()> {
    output_of(tool("scontrol", settings).args(words), "").await.map(drop)
}

/// A node as Slurm sees it.
#[derive(Debug)]
pub struct Node {
    pub name: String,
    /// Such as `idle` and `drain`.
    states: Vec<String>,
    gpus: usize,
    cpus: u32,
    memory_mb: u32,
    /// A node is listed once for each.
    partition: String,
    pub feature: Option<String>,
    pub reason: String,
}

impl Node {
    fn parse(line: &str) -> Option<Self> {
        let [name, states, gres, features, cpus, memory_mb, partition, reason] =
            Vec::from_iter(line.splitn(8, '|').map(str::trim))[..]
        else {
            return None;
        };
        let count =
            gres.strip_prefix("gpu:").and_then(|rest| rest.split(['(', ',']).next()?.parse().ok());
        Some(Self {
            name: name.into(),
            states: states.split('+').map(str::to_lowercase).collect(),
            gpus: count.unwrap_or(0),
            feature: features
                .split(',')
                .find(|own| own.starts_with(FEATURE_MARK))
                .map(String::from),
            cpus: cpus.parse().ok()?,
            memory_mb: memory_mb.parse().ok()?,
            partition: partition.into(),
            reason: reason.into(),
        })
    }

    pub fn is(&self, state: &str) -> bool {
        self.states.iter().any(|own| own == state)
    }

    pub fn is_busy(&self) -> bool {
        ["allocated", "mixed", "completing"].iter().any(|state| self.is(state))
    }

    /// With `only`, at most that one.
    pub async fn list(settings: &Path, only: Option<&str>) -> Result<Vec<Self>> {
        let mut sinfo = tool("sinfo", settings);
        sinfo.args([
            "--Node",
            "--all",
            "--noheader",
            "--Format=NodeList:|,StateComplete:|,Gres:|,Features:|,CPUs:|,Memory:|,Partition:|,Reason:",
        ]);
        sinfo.args(only.map(|name| format!("--nodes={name}")));
        Ok(output_of(&mut sinfo, "").await?.lines().filter_map(Self::parse).collect())
    }
}

#[deprecated(note = "SlurmExecutor")]
pub type Arrays = SlurmExecutor;
#[deprecated(note = "supervise")]
pub async fn keep(data: &Path) -> Result<()> {
    supervise(data).await
}
