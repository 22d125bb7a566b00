//! `rigboot job list`, and the cancelling of plain Slurm jobs.

use anyhow::Result;
use rigboot_api::{JobListing, ListedJob, MAX_ENDED_JOBS, paths};
use rigboot_formats::text::printable;
use rigboot_formats::unix_ms;

use crate::context::Context;
use crate::output::{ago, or_dash, table};

const USUAL_ENDED_JOBS: usize = 10;

#[derive(clap::Args)]
pub struct ListOptions {
    /// Only the jobs of this user
    #[arg(short, long, value_name = "NAME")]
    user: Option<String>,
    /// Only the plain Slurm job or job array of this number
    #[arg(long, value_name = "NUMBER")]
    slurm: Option<u32>,
    /// How many of the last ended jobs to list, up to 10000 [default: 10, or all with --slurm]
    #[arg(long, value_name = "COUNT")]
    ended: Option<usize>,
}

/// Writes a time as Slurm does: `[DAYS-]HH:MM:SS`.
fn elapsed(seconds: u64) -> String {
    let clock = format!("{:02}:{:02}:{:02}", seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
    match seconds / 86_400 {
        0 => clock,
        days => format!("{days}-{clock}"),
    }
}

fn row(job: &ListedJob) -> [String; 10] {
    let until_ms = job.ended_ms.unwrap_or_else(unix_ms);
    [
        job.kind.name().into(),
        job.task.map_or(job.number.to_string(), |task| format!("{}_{task}", job.number)),
        printable(&job.name, 30),
        job.owner.clone(),
        job.state.clone(),
        or_dash(Some(printable(&job.nodes, 40)).filter(|nodes| !nodes.is_empty())),
        or_dash(Some(job.gpus).filter(|gpus| *gpus > 0)),
        ago(job.submitted_ms),
        or_dash(job.started_ms.map(|start_ms| elapsed(until_ms.saturating_sub(start_ms) / 1000))),
        job.detail.clone(),
    ]
}

pub async fn run(context: &Context, options: ListOptions) -> Result<()> {
    let ListOptions { user, slurm, ended } = options;
    let ended = ended.unwrap_or(if slurm.is_some() { MAX_ENDED_JOBS } else { USUAL_ENDED_JOBS });
    let mut path = format!("{}?ended={ended}", paths::QUEUE);
    path.extend(slurm.map(|number| format!("&slurm_job={number}")));
    if let Some(user) = user {
        path += "&user=";
        path.extend(user.bytes().map(|byte| format!("%{byte:02X}")));
    }
    let listing: JobListing = context.head().await?.get(&path).await?;
    listing.warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
    context.report(&listing.jobs, |jobs| {
        let titles = [
            "KIND",
            "JOB",
            "NAME",
            "OWNER",
            "STATE",
            "NODES",
            "GPUS",
            "SUBMITTED",
            "TIME",
            "DETAIL",
        ];
        table(titles, jobs.iter().map(row))
    })
}

pub async fn cancel(context: &Context, number: u32) -> Result<()> {
    let path = paths::fill(paths::SLURM_JOB_CANCEL, &[&number]);
    let job: Option<ListedJob> = context.head().await?.post(&path, &()).await?;
    context.report(&job, |job| match job {
        Some(job) => format!("Slurm is told to cancel job {number}, {} of {}", job.name, job.owner),
        None => format!("Slurm is told to cancel job {number}"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_of_over_a_day_has_its_days() {
        assert_eq!([59, 86_399, 180_061].map(elapsed), ["00:00:59", "23:59:59", "2-02:01:01"]);
    }
}
