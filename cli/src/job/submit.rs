//! `rigboot job submit`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, bail};
use rigboot_jobs::executor::{Executor, LocalExecutor};
use rigboot_jobs::sandbox::Sandbox;
use rigboot_jobs::service::{JobAccess, ServiceClient, Submitted};
use rigboot_jobs::slurm::SlurmExecutor;
use rigboot_jobs::spec::Spec;
use rigboot_jobs::{Inputs, Submission};
use rigboot_spool::Spool;
use rigboot_spool::progress::JobStatus;
use tokio::signal::unix::{SignalKind, signal};

use super::text::{ProgressPrinter, describe};
use super::{conclude, is_slurm_running};
use crate::context::Context;

#[derive(clap::Args)]
pub struct SubmitOptions {
    /// The job file
    #[arg(value_name = "JOB.toml")]
    file: PathBuf,
    /// Where the results land [default: NAME-results]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Run it as processes on this machine, with no Slurm and no head
    #[arg(long)]
    local: bool,
    /// How many local processes run at once; each one stands for a node [default: one for each core]
    #[arg(long, value_name = "N", requires = "local", value_parser = clap::value_parser!(u16).range(1..=1024))]
    slots: Option<u16>,
    /// Let the local processes read and write this folder, as nodes would use shared storage
    #[arg(long, value_name = "DIR", requires = "local")]
    share: Vec<PathBuf>,
    /// Return once it is submitted
    #[arg(long, conflicts_with = "local")]
    detach: bool,
    /// Submit it paused, for `./rigboot` to follow from a container of its own
    #[arg(long, hide = true, conflicts_with_all = ["local", "detach"])]
    prepare: bool,
}

pub async fn run(
    context: &Context,
    spool: Spool,
    jobs: JobAccess,
    options: SubmitOptions,
) -> Result<()> {
    let spec = Spec::load(&options.file)?;
    let out = options.out.clone().unwrap_or_else(|| format!("{}-results", spec.name).into());
    if options.local {
        let cpus = spec.resources.cpus.0 * spec.resources.node_count();
        let cores = std::thread::available_parallelism()?.get() / cpus as usize;
        // A dispute between the copies of a subtask takes one more slot to settle.
        let least = spec.verify.redundant().map_or(1, |policy| policy.copies() + 1);
        let whole_path = |folder: &PathBuf| {
            folder.canonicalize().with_context(|| format!("cannot share {}", folder.display()))
        };
        let shared = options.share.iter().map(whole_path).collect::<Result<_>>()?;
        let executor =
            LocalExecutor::with_slots(options.slots.map_or(cores.max(least), usize::from))?
                .in_sandbox(Sandbox { shared, ..Sandbox::on_head(&context.data) });
        let submission =
            Submission::open(spec, &out, &Submission::spool_in(&out), &executor).await?;
        return run_locally(context, submission, executor, &out).await;
    }
    if let JobAccess::Service(client) = &jobs {
        let Submitted { number, is_resumed } = client.submit(&spec, &out)?;
        announce(number, is_resumed, &out);
        return match options.detach || options.prepare {
            true => detach(context, &spool, &jobs, number).await,
            false => {
                until_stopped(context, number, follow_and_fetch(&jobs, client, number, &out)).await
            }
        };
    }
    let inputs = Inputs::read(&spec)?;
    let executor = SlurmExecutor::new(&context.data, spec.resources.clone(), inputs.memory_bytes());
    if !Submission::is_begun(&out) {
        executor.check_resources()?;
    }
    let mut submission = Submission::with_inputs(spec, inputs, &out, &spool, &executor).await?;
    let number = submission.job().number;
    announce(number, submission.is_resumed(), &out);
    if !is_slurm_running(&spool) {
        eprintln!("it goes on when `rigboot slurm` runs");
    }
    match options {
        SubmitOptions { prepare: true, .. } => Ok(()),
        SubmitOptions { detach: true, .. } => {
            submission.hand_over()?;
            detach(context, &spool, &jobs, number).await
        }
        _ => {
            let mut printer = ProgressPrinter::new();
            until_stopped(
                context,
                number,
                submission.follow(move |progress| printer.print(progress)),
            )
            .await
        }
    }
}

/// Returns once the job service has taken the job over.
async fn detach(context: &Context, spool: &Spool, jobs: &JobAccess, number: u32) -> Result<()> {
    loop {
        let job = jobs.view(number)?;
        if !job.is_under_way || job.has_controller || !is_slurm_running(spool) {
            return context.report(&job.status, describe);
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

/// The service has delivered the results by the job's end, unless the folder is out of its reach.
async fn follow_and_fetch(
    jobs: &JobAccess,
    client: &ServiceClient,
    number: u32,
    out: &Path,
) -> Result<JobStatus> {
    super::follow(jobs, number).await?;
    client
        .fetch(number, out)
        .with_context(|| format!("the same command fetches the results of job {number}"))?;
    Ok(jobs.view(number)?.status)
}

async fn until_stopped(
    context: &Context,
    number: u32,
    following: impl Future<Output = Result<JobStatus>>,
) -> Result<()> {
    tokio::select! {
        status = following => conclude(context, &status?),
        _ = stop_signal() => bail!("job {number} goes on; `rigboot job cancel {number}` stops it"),
    }
}

fn announce(number: u32, is_resumed: bool, out: &Path) {
    let verb = if is_resumed { "resumed" } else { "submitted" };
    eprintln!("job {number} is {verb}; its results go to {}", out.display());
}

/// Returns whether the process was started with hang-ups ignored, as by `nohup`.
fn ignores_hang_ups() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    mask.is_some_and(|mask| u64::from_str_radix(mask.trim(), 16).is_ok_and(|mask| mask & 1 == 1))
}

/// Waits for a signal that tells this process to end, and returns what has happened.
async fn stop_signal() -> Result<&'static str> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut hang_up = (!ignores_hang_ups()).then(|| signal(SignalKind::hangup())).transpose()?;
    Ok(tokio::select! {
        _ = terminate.recv() => "it was told to stop",
        _ = interrupt.recv() => "it was interrupted",
        Some(()) = async { hang_up.as_mut()?.recv().await } => "its terminal was closed",
    })
}

/// Runs the job's controller in this process, until the job ends or a signal pauses it.
async fn run_locally(
    context: &Context,
    submission: Submission,
    executor: impl Executor,
    out: &Path,
) -> Result<()> {
    let number = submission.job().number;
    announce(number, submission.is_resumed(), out);
    let mut printer = ProgressPrinter::new();
    let outcome = tokio::select! {
        biased;
        cause = stop_signal() => Err(anyhow!(cause?)),
        outcome = submission.run(executor, move |progress| printer.print(progress)) => outcome,
    };
    conclude(
        context,
        &outcome
            .with_context(|| format!("job {number} is paused, and the same command resumes it"))?,
    )
}
