//! Starts a run that has several nodes. Slurm runs this on one of them, which then has rank 0.

use anyhow::{Context, Result};
use rigboot_formats::command::output_of_async;
use rigboot_formats::host_list;
use rigboot_jobs::rendezvous::{Place, ReservedPort};
use rigboot_jobs::sandbox::LOAD_ENVIRONMENT;
use rigboot_spool::runs::RunId;
use tokio::process::Command;

use crate::SETTINGS;

fn slurm_variable(name: &str) -> Result<String> {
    std::env::var(name).with_context(|| format!("Slurm has not set {name}"))
}

pub fn own_name() -> Result<String> {
    slurm_variable("SLURMD_NODENAME")
}

/// Returns this node's place among the nodes of its Slurm job.
pub fn own_place(first: &str, port: u16) -> Result<Place> {
    let hosts = host_list::expand(&slurm_variable("SLURM_JOB_NODELIST")?)?;
    Place::among(hosts, first, &own_name()?, port)
}

pub async fn lead(job: u32, run: RunId) -> Result<()> {
    let port = ReservedPort::new()?;
    let mut srun = Command::new("srun");
    // A runner whose command fails tells the head, and the head tells the other runners. Slurm
    // ends them only if a runner itself fails.
    srun.args(["--ntasks-per-node=1", "--kill-on-bad-exit=1", "--wait=0", "--input=none"]);
    srun.arg(format!("--cpus-per-task={}", slurm_variable("SLURM_CPUS_PER_TASK")?));
    let script = format!("{LOAD_ENVIRONMENT}; exec /usr/bin/rigboot-job run \"$@\"");
    srun.args([
        "--cpu-bind=none",
        "/bin/sh",
        "-c",
        &script,
        "sh",
        &job.to_string(),
        &run.to_string(),
    ]);
    srun.args(["--first", &own_name()?, "--port", &port.number.to_string()]);
    let ended = output_of_async(srun.env("SLURM_CONF", SETTINGS), b"", None).await;
    ended.map(drop).with_context(|| format!("job {job}, run {run}"))
}
