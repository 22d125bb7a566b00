//! Slurm: its settings, its daemons on the head, and the executor that submits job arrays.

pub mod batch_output;
mod default_memory;
mod executor;
mod fair_share;
mod queue;
mod renaming;
mod settings;
mod squeue;
mod supervisor;

use std::ffi::OsStr;
use std::path::Path;

use anyhow::{Result, anyhow};
pub use executor::SlurmExecutor;
use rigboot_formats::command::{CommandFailure, output_of_async};
use rigboot_spool::cluster::queue::gpus_in;
pub use settings::shared_settings;
pub use supervisor::supervise;
use tokio::process::Command;

/// Every drain reason that Rigboot sets starts with this. An operator's own drains are left alone.
pub const REASON_MARK: &str = "rigboot: ";
/// The Slurm feature that marks a node as Rigboot's starts with this. The rest of the feature is a
/// hash of the node's hardware.
pub const FEATURE_MARK: &str = "rigboot-";
/// The Slurm feature of a node that sends the output of batch jobs to the head.
pub const FORWARDS_OUTPUT: &str = "forwards_output";
/// The Slurm feature of a node that runs jobs with an image or volumes. The runner of an older
/// release would ignore those keys.
pub const MOUNTS_VOLUMES: &str = "mounts_volumes";
/// The Slurm feature of a node that runs jobs with live logs, folders as outputs or several nodes.
pub const RUNS_ML_JOBS: &str = "runs_ml_jobs";
/// The Slurm feature of a node whose image has the accounts of the listed users.
pub const KNOWS_USERS: &str = "knows_users";

/// Prepares one of Slurm's programs. The caller's environment is cleared, since it may hold
/// defaults.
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

/// Runs one of Slurm's client programs, and names the package if it is missing.
async fn run_client(command: &mut Command, input: &str) -> Result<String> {
    output_of_async(command, input.as_bytes(), None).await.map_err(|error| match &error.cause {
        CommandFailure::CannotRun(cause) => {
            anyhow!("cannot run {}; install slurm-client: {cause}", error.program)
        }
        _ => error.into(),
    })
}

pub async fn scontrol(settings: &Path, words: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<()> {
    run_client(tool("scontrol", settings).args(words), "").await.map(drop)
}

/// Returns the number that `sbatch` printed for a job. A task of a job array has another of its own.
pub async fn submitted_as(settings: &Path, job: u32) -> Result<u32> {
    let mut squeue = tool("squeue", settings);
    squeue.args(["--noheader", "--format=%F", &format!("--jobs={job}")]);
    Ok(run_client(&mut squeue, "").await?.lines().next().unwrap_or_default().trim().parse()?)
}

/// A node as Slurm sees it.
#[derive(Debug)]
pub struct SlurmNode {
    pub name: String,
    pub address: String,
    /// The node's states, such as `idle` and `drain`.
    states: Vec<String>,
    gpus: usize,
    cpus: u32,
    pub memory_mb: u32,
    /// Slurm lists a node once for each of its partitions.
    partition: String,
    pub feature: Option<String>,
    features: Vec<String>,
    pub reason: String,
}

impl SlurmNode {
    fn parse(line: &str) -> Option<Self> {
        let [name, address, states, gres, features, cpus, memory_mb, partition, reason] =
            Vec::from_iter(line.splitn(9, '|').map(str::trim))[..]
        else {
            return None;
        };
        Some(Self {
            name: name.into(),
            address: address.into(),
            states: states.split('+').map(str::to_lowercase).collect(),
            gpus: gpus_in(gres) as usize,
            feature: features
                .split(',')
                .find(|feature| feature.starts_with(FEATURE_MARK))
                .map(String::from),
            features: features.split(',').map(String::from).collect(),
            cpus: cpus.parse().ok()?,
            memory_mb: memory_mb.parse().ok()?,
            partition: partition.into(),
            reason: reason.into(),
        })
    }

    pub fn is(&self, state: &str) -> bool {
        self.states.iter().any(|known| known == state)
    }

    pub fn is_busy(&self) -> bool {
        ["allocated", "mixed", "completing"].iter().any(|state| self.is(state))
    }

    fn has(&self, feature: &str) -> bool {
        self.features.iter().any(|own| own == feature)
    }

    /// Returns whether Rigboot may resume the node. That includes a drain for "Duplicate jobid":
    /// after a power cut slurmctld gives its last few job numbers out again, and blames the node.
    fn is_ours_to_lift(&self) -> bool {
        self.reason.starts_with(REASON_MARK) || self.reason.starts_with("Duplicate jobid")
    }

    /// Lists all nodes, or just the node named `only`.
    pub async fn list(settings: &Path, only: Option<&str>) -> Result<Vec<Self>> {
        let mut sinfo = tool("sinfo", settings);
        sinfo.args([
            "--Node",
            "--all",
            "--noheader",
            "--Format=NodeList:|,NodeAddr:|,StateComplete:|,Gres:|,Features:|,CPUs:|,Memory:|,Partition:|,Reason:",
        ]);
        sinfo.args(only.map(|name| format!("--nodes={name}")));
        Ok(run_client(&mut sinfo, "").await?.lines().filter_map(Self::parse).collect())
    }
}
