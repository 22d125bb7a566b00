//! The job service keeps a controller running for each job that has been handed to it.
//!
//! Each controller is a process of its own, since it holds whole results in RAM and may be killed
//! for that. It resumes from the job's journal, so nothing is lost when the head restarts.

mod access;
mod client;
mod courier;
mod protocol;
mod requests;
mod socket;

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::fs;
use std::time::{Duration, Instant, SystemTime};

pub use access::{JobAccess, JobView};
use anyhow::{Context, Result, ensure};
pub use client::ServiceClient;
pub use courier::deliver_as_owner;
pub use protocol::Submitted;
use rigboot_formats::DataDir;
use rigboot_formats::command::output_of_async;
use rigboot_formats::text::printable;
use rigboot_spool::{JobDirectory, JobOwner, Spool};
use rigboot_team::ServiceDirectory;
use rigboot_team::accounts::is_ordinary_id;
use tokio::process::Command;
use tokio::task::JoinSet;

use crate::inputs::InputList;
use crate::output;
use crate::slurm::SlurmExecutor;
use crate::spec::Spec;

const PERIOD: Duration = Duration::from_millis(200);
const RETRY_TIME: Duration = Duration::from_secs(60);
const ACCOUNTS_PERIOD: Duration = Duration::from_secs(2);

pub(crate) async fn serve(data: &DataDir) -> Infallible {
    let spool = Spool::in_data_dir(data);
    let mut controllers = JoinSet::new();
    let mut running = BTreeSet::new();
    let mut marked_at = None;
    // A restart may have removed the cause.
    spool.jobs().iter().for_each(JobDirectory::clear_stall);
    tokio::spawn(socket::listen(data.clone()));
    let mut next_accounts_check = Instant::now();
    loop {
        if Instant::now() >= next_accounts_check {
            cancel_jobs_of_former_users(data, &spool);
            next_accounts_check = Instant::now() + ACCOUNTS_PERIOD;
        }
        let changed_at = spool.suspect_periods_time();
        if std::mem::replace(&mut marked_at, changed_at) != changed_at {
            let (data, jobs) = (data.clone(), spool.jobs());
            std::thread::spawn(move || {
                jobs.iter().for_each(|job| courier::mark_report(&data, job))
            });
        }
        while let Some(Ok(number)) = controllers.try_join_next() {
            running.remove(&number);
        }
        for job in spool.jobs().into_iter().filter(|job| is_due(job, SystemTime::now())) {
            if running.insert(job.number) {
                controllers.spawn(start_controller(data.clone(), job));
            }
        }
        tokio::time::sleep(PERIOD).await;
    }
}

fn cancel_jobs_of_former_users(data: &DataDir, spool: &Spool) {
    let retired = ServiceDirectory::of(data).accounts().unwrap_or_default().retired;
    let is_open =
        |job: &JobDirectory| !retired.is_empty() && job.is_requested() && !job.is_cancelled();
    for job in spool.jobs().into_iter().filter(is_open) {
        let owner = job.manifest().ok().and_then(|manifest| manifest.owner);
        if let Some(owner) = owner.filter(|owner| retired.contains(&owner.uid))
            && job.cancel().is_ok()
        {
            eprintln!(
                "job {} is cancelled, because {} is no longer listed",
                job.number, owner.name
            );
        }
    }
}

/// The head's user can write a manifest, and must not get to act as root or as a system account.
fn owner_of(job: &JobDirectory) -> Result<Option<JobOwner>> {
    let owner = job.manifest()?.owner;
    let is_ordinary = |owner: &JobOwner| is_ordinary_id(owner.uid) && owner.gid != 0;
    ensure!(owner.as_ref().is_none_or(is_ordinary), "its owner has the IDs of a system account");
    Ok(owner)
}

/// Prepares one of the hidden commands through which the service works on a job.
fn own_command(data: &DataDir, verb: &str, job: &JobDirectory) -> Command {
    // This name still leads to the running program after an upgrade has replaced its file.
    let mut command = Command::new("/proc/self/exe");
    command.process_group(0).arg0("rigboot").arg("--data").arg(data.root());
    command.args(["job", verb, &job.number.to_string()]).kill_on_drop(true);
    command
}

fn is_due(job: &JobDirectory, now: SystemTime) -> bool {
    let has_rested = |(_, since): (_, SystemTime)| {
        now.duration_since(since).map_or(true, |time| time > RETRY_TIME) || job.is_cancelled()
    };
    job.is_requested() && !job.has_controller() && job.stall().is_none_or(has_rested)
}

/// Returns the job's number when its controller has ended.
async fn start_controller(data: DataDir, job: JobDirectory) -> u32 {
    // The commands' files lie on the head's disk, where `/tmp` may be RAM.
    let scratch = job.path("work");
    let _ = fs::remove_dir_all(&scratch);
    let _ = fs::create_dir(&scratch);
    job.clear_stall();
    let mut command = own_command(&data, "control", &job);
    let outcome = output_of_async(command.env("TMPDIR", &scratch), b"", None).await;
    let _ = fs::remove_dir_all(&scratch);
    if let Err(error) = outcome {
        let said = error.tail();
        let cause = match said.trim().strip_prefix("rigboot: ") {
            Some(cause) => printable(cause, 2000),
            None => printable(&error.named("its controller").to_string(), 2000),
        };
        eprintln!("job {} is paused: {cause}", job.number);
        if job.put_stall(&cause).is_err() || job.is_cancelled() {
            tokio::time::sleep(RETRY_TIME).await;
        }
    }
    job.number
}

/// Is the controller of one job, until the job ends.
pub async fn control(data: &DataDir, number: u32) -> Result<()> {
    let spool = Spool::in_data_dir(data);
    let job = spool.job(number).with_context(|| format!("there is no job {number}"))?;
    let _lock = job.lock()?;
    let request = job.request()?;
    if !job.is_concluded() {
        let spec = Spec::from_text(&request.spec)?;
        let (task, owner) = (job.manifest()?.task, owner_of(&job)?);
        let input_bytes = InputList::of(&task).memory_bytes();
        let executor =
            SlurmExecutor::new(data, spec.resources.clone(), input_bytes).for_owner(owner.as_ref());
        executor.constrain_to(&task);
        let progress = output::complete(&spec, &job, request.secret, executor, |_| {}).await?;
        // In a container the folder is out of reach, and only a follower can deliver to it.
        if courier::deliver(data, &job, &request).await.is_err() {
            while job.has_follower() && job.has_undelivered_results() {
                tokio::time::sleep(PERIOD).await;
            }
        }
        job.put_progress(&progress)?;
    }
    output::clean_up(&job)?;
    job.close_request()?;
    let data = data.clone();
    Ok(tokio::task::spawn_blocking(move || courier::mark_report(&data, &job)).await?)
}
