//! `rigboot job submit`.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context as _, Result};
use rigboot_jobs::Submission;
use rigboot_jobs::executor::{Executor, LocalExecutor};
use rigboot_jobs::slurm::SlurmExecutor;
use rigboot_jobs::spec::Spec;
use rigboot_spool::Spool;
use tokio::signal::unix::{SignalKind, signal};

use super::conclude;
use super::text::{ProgressPrinter, describe};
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
    /// Return once it is submitted
    #[arg(long, conflicts_with = "local")]
    detach: bool,
    /// Submit it paused, for `./rigboot` to resume in a container of its own
    #[arg(long, hide = true, conflicts_with_all = ["local", "detach"])]
    prepare: bool,
}

pub async fn run(context: &Context, spool: Spool, options: SubmitOptions) -> Result<()> {
    let spec = Spec::load(&options.file)?;
    let out = options.out.clone().unwrap_or_else(|| format!("{}-results", spec.name).into());
    if options.local {
        let cores = std::thread::available_parallelism()?.get() / spec.resources.cpus.0 as usize;
        // A dispute between the copies of a subtask takes one more slot to settle.
        let least = spec.verify.redundant().map_or(1, |policy| policy.copies() + 1);
        let executor =
            LocalExecutor::with_slots(options.slots.map_or(cores.max(least), usize::from))?;
        let members = executor.members().unwrap_or_default();
        let submission = Submission::open(spec, &out, &Submission::spool_in(&out), members).await?;
        return run_controller(context, submission, executor, &out).await;
    }
    let executor = SlurmExecutor::new(spool.clone(), spec.resources.clone());
    let members = executor.members().unwrap_or_default();
    if !Submission::is_begun(&out) {
        executor.try_out(&spec).await?;
    }
    let submission = Submission::open(spec, &out, &spool, members).await?;
    if options.prepare {
        announce(&submission, &out);
        return Ok(());
    }
    if options.detach {
        detach(context, submission, &options.file, &out).await
    } else {
        run_controller(context, submission, executor, &out).await
    }
}

/// Leaves the job to a controller in a background process, and returns once that has taken over.
async fn detach(context: &Context, submission: Submission, file: &Path, out: &Path) -> Result<()> {
    let job = submission.job.clone();
    let log = File::create(out.join(".job/log"))?;
    // The submission holds the job's lock, which the background process needs.
    drop(submission);
    let mut command = Command::new(std::env::current_exe()?);
    command.arg("--data").arg(context.data.root());
    command.args(["job", "submit", "--out"]).arg(out).arg("--").arg(file);
    command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).process_group(0);
    let mut controller = command.spawn()?;
    while !job.has_controller() && controller.try_wait()?.is_none() {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    context.report(&job.status()?, describe)
}

fn announce(submission: &Submission, out: &Path) {
    let verb = if submission.is_resumed { "resumed" } else { "submitted" };
    eprintln!("job {} is {verb}; its results go to {}", submission.job.number, out.display());
}

/// Runs the job's controller in this process, until the job ends or a signal pauses it.
async fn run_controller(
    context: &Context,
    submission: Submission,
    executor: impl Executor,
    out: &Path,
) -> Result<()> {
    let number = submission.job.number;
    announce(&submission, out);
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut printer = ProgressPrinter::new();
    let outcome = tokio::select! {
        outcome = submission.run(executor, move |progress| printer.print(progress)) => outcome,
        _ = terminate.recv() => Err(anyhow::anyhow!("it was told to stop")),
        _ = interrupt.recv() => Err(anyhow::anyhow!("it was interrupted")),
    };
    conclude(
        context,
        &outcome
            .with_context(|| format!("job {number} is paused, and the same command resumes it"))?,
    )
}
