//! `rigboot job`.

use std::fs::File;
use std::io::IsTerminal;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail, ensure};
use clap::Subcommand;
use rigboot_formats::text::printable;
use rigboot_jobs::Submission;
use rigboot_jobs::executor::{Executor, Local};
use rigboot_jobs::slurm::Arrays;
use rigboot_jobs::spec::Spec;
use rigboot_spool::progress::{JobState, JobStatus, Progress};
use rigboot_spool::{Job, Spool};
use tokio::signal::unix::{SignalKind, signal};

use crate::context::Context;
use crate::output::{ago, list, or_dash, table};

const LOG_LINES_SHOWN: usize = 30;

#[derive(Subcommand)]
pub enum Command {
    /// Run a job and check its results; if it was interrupted, go on with it
    Submit(Options),
    /// Show all jobs, or one
    Status {
        number: Option<u32>,
        /// Wait for its end; exit 1 unless it is done
        #[arg(short, long, requires = "number")]
        follow: bool,
    },
    /// Stop a job; its accepted results are delivered
    Cancel { number: u32 },
    /// Show which nodes take jobs, and their reputations
    Nodes,
}

#[derive(clap::Args)]
pub struct Options {
    #[arg(value_name = "JOB.toml")]
    file: PathBuf,
    /// Where the results land [default: NAME-results]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Run it as processes on this machine, with no Slurm and no head
    #[arg(long)]
    local: bool,
    /// How many of those at once, each playing a node [default: one for each core]
    #[arg(long, value_name = "N", requires = "local", value_parser = clap::value_parser!(u16).range(1..=1024))]
    slots: Option<u16>,
    /// Return once it is submitted
    #[arg(long, conflicts_with = "local")]
    detach: bool,
    /// Submit it paused, for `./rigboot` to resume in a container of its own
    #[arg(long, hide = true, conflicts_with_all = ["local", "detach"])]
    prepare: bool,
}

pub async fn run(context: &Context, command: Command) -> Result<()> {
    let spool = Spool::in_data_dir(&context.data);
    let find = |number| {
        spool
            .job(number)
            .with_context(|| format!("there is no job {number}; see `rigboot job status`"))
    };
    match command {
        Command::Submit(options) => submit(context, spool, options).await,
        Command::Status { number: None, .. } => {
            let all = Vec::from_iter(spool.jobs().iter().flat_map(Job::status));
            context.report(&all, |all| {
                table(
                    ["JOB", "NAME", "STATE", "ACCEPTED", "SUBMITTED", "CAUGHT"],
                    all.iter().map(row),
                )
            })
        }
        Command::Status { number: Some(number), follow: false } => {
            context.report(&find(number)?.status()?, describe)
        }
        Command::Status { number: Some(number), follow: true } => {
            conclude(context, &follow(&find(number)?).await?)
        }
        Command::Cancel { number } => {
            let job = find(number)?;
            job.cancel()?;
            if !job.has_referee() && !job.is_delivered() {
                eprintln!("it was paused; submit it once more to get its accepted results");
            }
            context.report(&follow(&job).await?, describe)
        }
        Command::Nodes => nodes(context, &spool),
    }
}

async fn submit(context: &Context, spool: Spool, options: Options) -> Result<()> {
    let spec = Spec::load(&options.file)?;
    let out = options.out.clone().unwrap_or_else(|| format!("{}-results", spec.name).into());
    if options.local {
        let cores = std::thread::available_parallelism()?.get() / spec.resources.cpus.0 as usize;
        // Enough to settle a dispute.
        let least = spec.verify.redundant().map_or(1, |policy| policy.copies() + 1);
        let executor = Local::with_slots(options.slots.map_or(cores.max(least), usize::from))?;
        let members = executor.members().unwrap_or_default();
        let submission = Submission::open(spec, &out, &Submission::spool_in(&out), members).await?;
        return referee(context, submission, executor, &out).await;
    }
    let executor = Arrays::new(spool.clone(), spec.resources.clone());
    let members = executor.members().unwrap_or_default();
    if !Submission::is_begun(&out) {
        executor.try_out(&spec).await?;
    }
    let submission = Submission::open(spec, &out, &spool, members).await?;
    if options.prepare {
        announce(&submission, &out);
        return Ok(());
    }
    if !options.detach {
        return referee(context, submission, executor, &out).await;
    }
    let (job, log) = (submission.job.clone(), File::create(out.join(".job/log"))?);
    drop(submission);
    let mut own = std::process::Command::new(std::env::current_exe()?);
    own.arg("--data").arg(&context.data).args(["job", "submit", "--out"]).args([
        &out,
        Path::new("--"),
        &options.file,
    ]);
    let mut own =
        own.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).process_group(0).spawn()?;
    while !job.has_referee() && own.try_wait()?.is_none() {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    context.report(&job.status()?, describe)
}

fn announce(submission: &Submission, out: &Path) {
    let verb = if submission.is_resumed { "resumed" } else { "submitted" };
    eprintln!("job {} is {verb}; its results go to {}", submission.job.number, out.display());
}

async fn referee(
    context: &Context,
    submission: Submission,
    executor: impl Executor,
    out: &Path,
) -> Result<()> {
    let number = submission.job.number;
    announce(&submission, out);
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let outcome = tokio::select! {
        outcome = submission.run(executor, teller()) => outcome,
        _ = terminate.recv() => Err(anyhow::anyhow!("it was told to stop")),
        _ = interrupt.recv() => Err(anyhow::anyhow!("it was interrupted")),
    };
    conclude(
        context,
        &outcome
            .with_context(|| format!("job {number} is paused, and the same command resumes it"))?,
    )
}

fn conclude(context: &Context, status: &JobStatus) -> Result<()> {
    context.report(status, describe)?;
    match (status.progress.state, &status.progress.cause) {
        (JobState::Done, _) => Ok(()),
        (JobState::Failed, Some(cause)) => {
            bail!("job {} failed: {}", status.number, printable(cause, 2000))
        }
        (state, _) => bail!("job {} is {}", status.number, state.name()),
    }
}

/// Tells of each catch and each hindrance at once, and of mere progress now and then.
fn teller() -> impl FnMut(&Progress) {
    let period = Duration::from_secs(if std::io::stderr().is_terminal() { 2 } else { 30 });
    let (mut told, mut last_count) = (Vec::new(), (0, Instant::now()));
    move |progress| {
        let news = remarks(progress);
        news.iter()
            .filter(|remark| !told.contains(*remark))
            .for_each(|remark| eprintln!("{remark}"));
        told = news;
        if progress.accepted != last_count.0 && last_count.1.elapsed() > period {
            eprintln!("{} of {} accepted", progress.accepted, progress.subtasks);
            last_count = (progress.accepted, Instant::now());
        }
    }
}

async fn follow(job: &Job) -> Result<JobStatus> {
    let mut tell = teller();
    loop {
        let status = job.status()?;
        if status.progress.state != JobState::Running {
            return Ok(status);
        }
        tell(&status.progress);
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}

fn remarks(progress: &Progress) -> Vec<String> {
    let caught = progress
        .nodes
        .iter()
        .filter_map(|(node, tally)| Some(format!("CAUGHT {node}: {}", tally.caught.as_ref()?)));
    let warnings = progress.warnings.iter().map(|warning| format!("warning: {warning}"));
    caught
        .chain(warnings)
        .chain(progress.cause.clone())
        .map(|remark| printable(&remark, 2000))
        .collect()
}

fn row(JobStatus { number, name, submitted_ms, progress }: &JobStatus) -> [String; 6] {
    let caught =
        progress.nodes.iter().filter(|(_, tally)| tally.caught.is_some()).map(|(node, _)| node);
    let accepted = format!("{} of {}", progress.accepted, progress.subtasks);
    [
        number.to_string(),
        name.to_string(),
        progress.state.name(),
        accepted,
        ago(*submitted_ms),
        list(caught),
    ]
}

fn describe(JobStatus { number, name, progress, .. }: &JobStatus) -> String {
    let Progress { accepted, subtasks, runs, work_seconds, extra_seconds, .. } = progress;
    let checked: u32 = progress.nodes.values().map(|tally| tally.checked).sum();
    let mut lines = vec![
        format!("job {number}, {name}: {}", progress.state.name()),
        format!(
            "{accepted} of {subtasks} subtasks accepted, {checked} of them checked beyond their form"
        ),
        format!(
            "{runs} runs; {work_seconds:.1} s of CPU for the results, and {extra_seconds:.1} s more"
        ),
    ];
    lines.extend(remarks(progress));
    let log = Vec::from_iter(progress.log.iter().flat_map(|log| log.lines()));
    let tail = &log[log.len().saturating_sub(LOG_LINES_SHOWN)..];
    lines.extend(tail.iter().map(|line| format!("| {}", printable(line, 300))));
    lines.join("\n  ")
}

fn nodes(context: &Context, spool: &Spool) -> Result<()> {
    let roll = spool.roll().ok().context("no release has the plugin slurm; see docs/jobs.md")?;
    let report = spool.slurm_report().filter(|report| report.is_fresh(rigboot_spool::unix_ms()));
    ensure!(report.is_some() || context.json, Arrays::NOT_RUNNING);
    let rows = roll.members.iter().map(|member| {
        let state = match report.as_ref().and_then(|report| report.nodes.get(member.name.as_str()))
        {
            None => "not joined",
            Some(node) if node.drained && node.busy => "draining",
            Some(node) if node.drained => "drained",
            Some(node) if node.busy => "busy",
            Some(_) => "idle",
        };
        let trusted = if member.trusted { "yes" } else { "no" };
        let (reputation, checks) =
            (format!("{:.2}", member.reputation), member.checks_passed.to_string());
        [
            member.name.to_string(),
            state.into(),
            trusted.into(),
            reputation,
            checks,
            or_dash(member.hold.as_ref()),
        ]
    });
    context.report(&roll.members, |_| {
        table(["NODE", "SLURM", "TRUSTED", "REPUTATION", "CHECKS", "WHY NO JOBS"], rows)
    })
}
