//! Lists Rigboot's jobs and plain Slurm jobs together.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use rigboot_api::{JobKind, JobListing, ListedJob};
use rigboot_formats::{Name, host_list};
use rigboot_spool::cluster::owners::OPERATOR;
use rigboot_spool::cluster::queue::{QueueReport, QueuedJob};
use rigboot_spool::progress::{JobState, JobStatus};
use rigboot_spool::{JobDirectory, Spool};

use super::job_history;
use crate::store::Store;
use crate::store::job_history::{self as stored, EndedJob};

/// The supervisor looks at even the longest queue more often than this.
const REPORT_LASTS_MS: u64 = 120_000;
/// Slurm ends a job with this made-up signal if it cannot open the job's input or output.
const CANNOT_OPEN_FILE: u32 = 53;

pub struct JobFilter {
    pub owner: Option<String>,
    /// Only the plain Slurm job of this number is wanted.
    pub slurm_job: Option<u32>,
    pub ended: usize,
}

/// Says what is amiss with the supervisor's report. A head that has never had Slurm lacks nothing.
pub(super) fn warnings_about(queue: Option<&QueueReport>, now_ms: u64) -> Vec<String> {
    let Some(queue) = queue else { return Vec::new() };
    let mut warnings = Vec::new();
    if now_ms.abs_diff(queue.asked_ms) > REPORT_LASTS_MS {
        let then =
            humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(queue.asked_ms));
        warnings
            .push(format!("Slurm has not answered since {then}; its jobs are shown as of then"));
    }
    if !queue.logs_ended_jobs {
        warnings.push("config/slurm.conf sets JobCompType, so ended jobs are not recorded".into());
    }
    warnings
}

fn of_queued(job: &QueuedJob) -> ListedJob {
    let QueuedJob { running_tasks, waiting_tasks, reason, .. } = job;
    let reason = if reason == "None" { "" } else { reason };
    let detail = match (running_tasks, waiting_tasks) {
        (0, 1) => reason.into(),
        (1, 0) => String::new(),
        (0, _) => format!("{reason} ({waiting_tasks} tasks)").trim().into(),
        _ => format!("tasks: {running_tasks} running, {waiting_tasks} waiting"),
    };
    ListedJob {
        kind: JobKind::Slurm,
        number: job.number,
        task: None,
        name: job.name.clone(),
        owner: job.owner.clone(),
        state: if *running_tasks > 0 { "running" } else { "waiting" }.into(),
        detail,
        nodes: job.nodes.clone(),
        gpus: job.gpus,
        submitted_ms: job.submitted_s * 1000,
        started_ms: job.started_s.map(|seconds| seconds * 1000),
        ended_ms: None,
    }
}

/// Returns `None` for a job that has only changed its size. The numbers are Slurm's `job_states`.
fn of_ended(job: EndedJob) -> Option<ListedJob> {
    let (signal, exit_code) = (job.status & 0x7f, job.status >> 8 & 0xff);
    let (state, detail) = match job.state? {
        0 => ("requeued", String::new()),
        3 => ("done", String::new()),
        4 => ("cancelled", String::new()),
        5 if signal == CANNOT_OPEN_FILE => {
            ("failed", "its node could not open its input or output file".into())
        }
        5 if signal != 0 => ("failed", format!("signal {signal}")),
        5 => ("failed", format!("exit code {exit_code}")),
        6 => ("failed", "its time limit was reached".into()),
        7 | 9 => ("failed", "its node failed".into()),
        8 => ("cancelled", "it was preempted".into()),
        10 => ("failed", "it missed its deadline".into()),
        11 => ("failed", "it ran out of memory".into()),
        other => ("failed", format!("Slurm's state {other}")),
    };
    Some(ListedJob {
        kind: JobKind::Slurm,
        number: job.submitted_as,
        task: job.task,
        name: job.name,
        owner: job.owner,
        state: state.into(),
        detail,
        gpus: job.gpus,
        submitted_ms: job.submitted_s * 1000,
        started_ms: (!job.nodes.is_empty()).then_some(job.started_s * 1000),
        ended_ms: Some(job.ended_s * 1000),
        nodes: job.nodes,
    })
}

/// Every user may see this, so it holds nothing of the job's output.
fn of_rigboots(job: &JobDirectory, runs: Option<&QueuedJob>) -> Option<ListedJob> {
    let JobStatus { number, name, owner, submitted_ms, progress, .. } = job.status().ok()?;
    let has_ended = progress.state.has_ended();
    let changed = job.progress_time().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    let runs = runs.filter(|_| !has_ended);
    let only_waits =
        progress.state == JobState::Running && runs.is_some_and(|runs| runs.running_tasks == 0);
    let nodes = match has_ended {
        true => host_list::fold(progress.nodes.keys().map(Name::as_str)),
        false => runs.map(|runs| runs.nodes.clone()).unwrap_or_default(),
    };
    Some(ListedJob {
        kind: JobKind::Rigboot,
        number,
        task: None,
        name: name.to_string(),
        owner: owner.unwrap_or(OPERATOR.into()),
        state: if only_waits { "waiting".into() } else { progress.state.name() },
        detail: format!("{} of {} accepted", progress.accepted, progress.subtasks),
        nodes,
        gpus: runs.map_or(0, |runs| runs.gpus),
        submitted_ms,
        started_ms: None,
        ended_ms: has_ended.then(|| changed.map_or(submitted_ms, |at| at.as_millis() as u64)),
    })
}

pub async fn list(
    store: &Store,
    spool: &Spool,
    filter: JobFilter,
    now_ms: u64,
) -> Result<JobListing> {
    let queue = spool.queue().report();
    job_history::collect(store, spool, now_ms).await?;
    let mut warnings = warnings_about(queue.as_ref(), now_ms);
    let queue = queue.unwrap_or_default();
    let JobFilter { owner, slurm_job, ended } = filter;
    let is_owner = |name: &String| owner.as_ref().is_none_or(|owner| owner == name);

    let (runs, plain): (Vec<_>, Vec<_>) = queue.jobs.iter().partition(|job| job.is_rigboots);
    let runs = HashMap::<_, _>::from_iter(runs.into_iter().map(|runs| (runs.number, runs)));
    let plain = plain.into_iter().filter(|job| slurm_job.is_none_or(|own| own == job.number));
    let mut jobs = Vec::from_iter(plain.map(of_queued));
    if slurm_job.is_none() {
        let own = spool.jobs();
        jobs.extend(own.iter().filter_map(|job| of_rigboots(job, runs.get(&job.number).copied())));
    }
    let wanted = owner.clone();
    let history =
        store.run(move |database| stored::last(database, wanted.as_deref(), slurm_job, ended));
    jobs.extend(history.await?.into_iter().filter_map(of_ended));
    jobs.retain(|job| is_owner(&job.owner));
    jobs.sort_by_key(|job| match job.ended_ms {
        None => (false, job.state != "running", Reverse(0), job.submitted_ms),
        Some(ended_ms) => (true, false, Reverse(ended_ms), 0),
    });
    jobs.truncate(jobs.partition_point(|job| job.ended_ms.is_none()) + ended);

    let left_out = queue.left_out.iter().filter(|(owner, _)| is_owner(owner));
    warnings.extend(left_out.map(|(owner, count)| {
        format!("{count} more jobs of {owner} are left out; `squeue` lists them")
    }));
    Ok(JobListing { jobs, warnings })
}
