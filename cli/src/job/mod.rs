//! `rigboot job`.

mod batch_output;
mod list;
mod logs;
mod submit;
mod text;

use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use clap::Subcommand;
use rigboot_formats::text::printable;
use rigboot_jobs::service::{JobAccess, JobView};
use rigboot_jobs::slurm::SlurmExecutor;
use rigboot_spool::Spool;
use rigboot_spool::progress::{JobState, JobStatus};

use self::text::{ProgressPrinter, describe, row};
use crate::context::Context;
use crate::output::{or_dash, table};

#[derive(Subcommand)]
pub enum JobCommand {
    /// Run a job and check its results; if it has begun already, go on with it
    Submit(submit::SubmitOptions),
    /// List the jobs of all users, plain Slurm jobs too, with their owners and nodes
    List(list::ListOptions),
    /// Show all jobs, or one
    Status {
        /// The job's number [default: all jobs]
        number: Option<u32>,
        /// Wait for its end; exit 1 unless it is done
        #[arg(short, long, requires = "number")]
        follow: bool,
    },
    /// Show what a subtask prints, while it runs and afterwards
    Logs(logs::LogsOptions),
    /// Stop a job; its accepted results are delivered
    Cancel {
        /// The job's number
        number: u32,
        /// The number is that of a plain Slurm job, which may be anybody's; for admins
        #[arg(long)]
        slurm: bool,
    },
    /// Show which nodes take jobs, and their reputations
    Nodes,
    /// Save the output of a plain `sbatch` job in the current directory, if the head still holds it
    Output {
        /// The number that `sbatch` printed
        slurm_job: u32,
        /// Go on saving until the job ends
        #[arg(short, long)]
        follow: bool,
    },
    /// Is the controller of one job, for `rigboot slurm`
    #[command(hide = true)]
    Control { number: u32 },
    /// Puts a job's results into its folder as its owner, for `rigboot slurm`
    #[command(hide = true)]
    Deliver { number: u32 },
}

pub async fn run(context: &Context, command: JobCommand) -> Result<()> {
    let spool = Spool::in_data_dir(&context.data);
    let jobs = JobAccess::to(&spool);
    match command {
        JobCommand::Submit(options) => submit::run(context, spool, jobs, options).await,
        JobCommand::Status { number: None, .. } => {
            let all = jobs.all()?;
            context.report(&all, |all| {
                table(
                    ["JOB", "NAME", "STATE", "ACCEPTED", "SUBMITTED", "OWNER", "CAUGHT"],
                    all.iter().map(row),
                )
            })
        }
        JobCommand::Status { number: Some(number), follow: false } => {
            context.report(&jobs.view(number)?.status, describe)
        }
        JobCommand::Status { number: Some(number), follow: true } => {
            conclude(context, &follow(&jobs, number).await?)
        }
        JobCommand::Cancel { number, slurm: true } => list::cancel(context, number).await,
        JobCommand::Cancel { number, slurm: false } => {
            let job = jobs.cancel(number)?;
            if job.is_requested && !is_slurm_running(&spool) {
                eprintln!("its accepted results are delivered when `rigboot slurm` runs again");
                return context.report(&job.status, describe);
            }
            if !job.is_requested && !job.is_concluded {
                eprintln!("it was paused; submit it once more to get its accepted results");
            }
            context.report(&follow(&jobs, number).await?, describe)
        }
        JobCommand::List(options) => list::run(context, options).await,
        JobCommand::Logs(options) => logs::run(context, jobs, options).await,
        JobCommand::Nodes => nodes(context, &spool),
        JobCommand::Output { slurm_job, follow } => {
            batch_output::save(context, &spool, &jobs, slurm_job, follow).await
        }
        JobCommand::Control { number } => {
            rigboot_jobs::service::control(&context.data, number).await
        }
        JobCommand::Deliver { number } => {
            rigboot_jobs::service::deliver_as_owner(&context.data, number)
        }
    }
}

fn is_slurm_running(spool: &Spool) -> bool {
    spool.fresh_slurm_report().is_some()
}

/// Prints the status of a job that has stopped running, and fails unless the job is done.
fn conclude(context: &Context, status: &JobStatus) -> Result<()> {
    context.report(status, describe)?;
    match (status.progress.state, &status.progress.cause) {
        (JobState::Done, _) => Ok(()),
        (JobState::Failed, Some(cause)) => {
            bail!("job {} failed: {}", status.number, printable(cause, 2000))
        }
        (JobState::Paused, Some(cause)) => {
            bail!("job {} is paused: {}", status.number, printable(cause, 2000))
        }
        (state, _) => bail!("job {} is {}", status.number, state.name()),
    }
}

async fn follow(jobs: &JobAccess, number: u32) -> Result<JobStatus> {
    let mut printer = ProgressPrinter::new();
    loop {
        // The service resumes a job by itself, also after it was down.
        let JobView { status, is_under_way: goes_on, .. } =
            jobs.patiently(|jobs| jobs.view(number)).await?;
        if status.progress.state == JobState::Running {
            printer.print(&status.progress);
        } else if !goes_on {
            return Ok(status);
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}

fn nodes(context: &Context, spool: &Spool) -> Result<()> {
    let membership = spool
        .membership()
        .ok()
        .context("no release has the plugin slurm; see docs/guides/set-up-slurm.md")?;
    let report = spool.fresh_slurm_report();
    ensure!(report.is_some() || context.json, SlurmExecutor::NOT_RUNNING);
    let rows = membership.members.iter().map(|member| {
        let state = match report.as_ref().and_then(|report| report.nodes.get(member.name.as_str()))
        {
            None => "not joined",
            Some(node) if node.drained && node.busy => "draining",
            Some(node) if node.drained => "drained",
            Some(node) if node.busy => "busy",
            Some(_) => "idle",
        };
        let trusted = if member.trusted { "yes" } else { "no" };
        [
            member.name.to_string(),
            state.into(),
            trusted.into(),
            format!("{:.2}", member.reputation),
            member.checks_passed.to_string(),
            or_dash(member.hold.as_ref()),
        ]
    });
    context.report(&membership.members, |_| {
        table(["NODE", "SLURM", "TRUSTED", "REPUTATION", "CHECKS", "WHY NO JOBS"], rows)
    })
}
