//! Runs a job to its end, and stages its output in the spool: the accepted results, their merge,
//! and the report.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
use std::path::Path;

use anyhow::{Context, Result, bail};
use rigboot_delivery::files;
use rigboot_formats::version::V1;
use rigboot_formats::{Hash, Name};
use rigboot_spool::JobDirectory;
use rigboot_spool::progress::{JobState, JobStatus, Progress};
use rigboot_spool::reserve::{NoRoom, require_room};
use rigboot_spool::runs::{Files, RunId, RunOutcome};
use serde::Serialize;
use walkdir::WalkDir;

use crate::controller::journal::{AcceptedResult, FailedSubtask, Journal};
use crate::controller::{Controller, JobFailure};
use crate::executor::Executor;
use crate::sandbox::{Purpose, Sandbox};
use crate::spec::{Merge, Spec};

#[derive(Serialize)]
struct JobReport<'a> {
    format: V1,
    #[serde(flatten)]
    status: &'a JobStatus,
    results: BTreeMap<u32, ReportedResult<'a>>,
    failures: BTreeMap<u32, &'a FailedSubtask>,
    /// Each subtask's value from each list of parameters.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    sweep: BTreeMap<u32, BTreeMap<&'a str, &'a str>>,
}

#[derive(Serialize)]
struct ReportedResult<'a> {
    node: &'a Name,
    /// All nodes by rank, if there were several.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    ranks: Vec<&'a Name>,
    checks: &'a [String],
    rejected: &'a [String],
    files: &'a Files,
}

/// Runs the job's controller and its merge, and returns the progress that ends the job. A job that
/// fails is a state and not an error. After an error, or if this future is dropped, the job can be
/// resumed.
pub async fn complete(
    spec: &Spec,
    job: &JobDirectory,
    secret: Hash,
    executor: impl Executor,
    on_progress: impl FnMut(&Progress),
) -> Result<Progress> {
    let staged = job.staged_results();
    // Without its report, nobody takes what an earlier controller has staged for complete.
    let _ = fs::remove_file(staged.join("report.json"));
    let _ = fs::remove_dir_all(&staged);
    let sandbox = executor.sandbox();
    let controller = Controller::new(spec, job, secret, executor)?;
    let failure_of = |error: anyhow::Error| error.downcast::<JobFailure>();
    let mut ending = controller
        .complete_all(on_progress)
        .await
        .map(Ok)
        .or_else(|error| failure_of(error).map(Err))?;
    controller.stop().await;
    let progress = Progress { cause: None, log: None, ..controller.progress() };
    let journal = controller.journal.into_inner();
    job.put_progress(&progress)?;
    stage(spec, job, &journal.accepted).context("cannot gather the results")?;
    if let (Ok(JobState::Done), Some(settings)) = (&ending, &spec.merge)
        && let Err(error) = merge(settings, job, &sandbox).await
    {
        ending = Err(failure_of(error)?);
    }
    let progress = match ending {
        Ok(state) => Progress { state, ..progress },
        Err(JobFailure { cause, log }) => {
            let log = Some(log).filter(|log| !log.is_empty());
            Progress { state: JobState::Failed, cause: Some(cause), log, ..progress }
        }
    };
    give_to_owner_of(job, &staged)?;
    report(spec, &JobStatus { progress: progress.clone(), ..job.status()? }, &journal, &staged)?;
    Ok(progress)
}

/// The service runs as root, and the head's user must be able to take its results away.
fn give_to_owner_of(job: &JobDirectory, staged: &Path) -> Result<()> {
    let owner = fs::metadata(job.path("."))?.uid();
    if owner != fs::metadata(staged)?.uid() {
        for entry in WalkDir::new(staged) {
            lchown(entry?.path(), Some(owner), None)?;
        }
    }
    Ok(())
}

/// Frees what a job that has ended no longer needs.
pub fn clean_up(job: &JobDirectory) -> Result<()> {
    if job.can_be_retried() {
        return job.close_runs();
    }
    job.remove_run_data();
    Ok(())
}

/// Does not sync the file. The report syncs the file system once, which is far quicker.
fn write(path: &Path, mut contents: impl Read) -> Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    io::copy(&mut contents, &mut File::create(path)?)?;
    Ok(())
}

fn stage(spec: &Spec, job: &JobDirectory, accepted: &BTreeMap<u32, AcceptedResult>) -> Result<()> {
    let mut kept_back = BTreeSet::from_iter(spec.expected().into_iter().map(|output| output.name));
    spec.delivered().iter().for_each(|output| _ = kept_back.remove(&output.name));
    let subtasks = job.staged_results().join("subtasks");
    let has_owner = job.manifest()?.owner.is_some();
    // The results matter more than a second copy of the logs, which `job logs` still shows.
    let has_room = || !has_owner || require_room(&subtasks, 0).is_ok();
    fs::create_dir_all(&subtasks)?;
    for (&subtask, result) in accepted {
        fs::create_dir(subtasks.join(subtask.to_string()))?;
        for (name, blob) in result.files.iter().filter(|(name, _)| !kept_back.contains(name)) {
            let path = subtasks.join(format!("{subtask}/{name}"));
            fs::create_dir_all(path.parent().unwrap_or(&subtasks))?;
            // A link takes no space, but the folder of a local job may be on a disk that has none.
            if fs::hard_link(job.file_path(blob.hash), &path).is_err() {
                write(&path, job.open_file(blob.hash)?)?;
            }
        }
        if let RunOutcome::Ended(result) = job.result(result.run)?
            && !result.exit.log.is_empty()
        {
            write(&subtasks.join(format!("{subtask}.log")), result.exit.log.as_bytes())?;
        }
        if has_room() {
            stage_logs(job, subtask, result.run, "")?;
        }
        let values = spec.swept_values(subtask);
        if !values.is_empty() {
            let text = serde_json::to_string(&values)? + "\n";
            write(&subtasks.join(format!("{subtask}.parameters.json")), text.as_bytes())?;
        }
    }
    let is_unfinished =
        |subtask: &u32| spec.subtasks.range().contains(subtask) && !accepted.contains_key(subtask);
    for subtask in job.subtasks_with_logs().into_iter().filter(is_unfinished) {
        if let Some(last) = job.logs_of(subtask).pop().filter(|_| has_room()) {
            stage_logs(job, subtask, last.run, ".unfinished")?;
        }
    }
    Ok(())
}

/// These logs replace the end of the output that a result holds.
fn stage_logs(job: &JobDirectory, subtask: u32, run: RunId, mark: &str) -> Result<()> {
    for name in job.logs_of(subtask).into_iter().filter(|name| name.run == run) {
        let rank = if name.rank == 0 { String::new() } else { format!(".rank-{}", name.rank) };
        let path = job.staged_results().join(format!("subtasks/{subtask}{mark}{rank}.log"));
        job.log(subtask, &name).copy_to(File::create(path)?)?;
    }
    Ok(())
}

/// The merge may be another user, whatever the umask is. The job's directory keeps others out.
fn open_to_all(folder: &Path) {
    for entry in WalkDir::new(folder).into_iter().flatten().filter(|entry| !entry.path_is_symlink())
    {
        let mode = if entry.file_type().is_dir() { 0o755 } else { 0o644 };
        let _ = fs::set_permissions(entry.path(), Permissions::from_mode(mode));
    }
}

async fn merge(merge: &Merge, job: &JobDirectory, sandbox: &Sandbox) -> Result<()> {
    let task = job.manifest()?.task;
    let staged = job.staged_results();
    let mut directory = sandbox.directory_with_inputs(job, &task)?;
    open_to_all(&staged.join("subtasks"));
    directory.attach(staged.join("subtasks"), "subtasks")?;
    let checks = merge.check.iter().map(|check| ("the check of the whole", check));
    for (what, command) in [("the merge", &merge.command)].into_iter().chain(checks) {
        let (exit, _) =
            sandbox.run(Purpose::Merge, &directory, &command.0, &task.environment, &task).await?;
        let missing = merge.outputs.iter().find(|name| directory.open(name.as_str()).is_err());
        if let Some(cause) = exit.failure.or(missing.map(|name| format!("it wrote no {name}"))) {
            bail!(JobFailure { cause: format!("{what}: {cause}"), log: exit.log });
        }
    }
    let copy = |name: &str| {
        let file = directory.open(name)?;
        let size = file.metadata()?.len();
        if task.user.is_some() && require_room(&staged, size).is_err() {
            bail!(JobFailure {
                cause: format!("the merge's {name}: {NoRoom}"),
                log: String::new()
            });
        }
        write(&staged.join(name), file.take(size))
    };
    merge.outputs.iter().try_for_each(|name| copy(name.as_str()))
}

/// Writes `report.json`. Once that file exists, everything else in the folder is on disk.
fn report(spec: &Spec, status: &JobStatus, journal: &Journal, out: &Path) -> Result<()> {
    let Journal { accepted, failed, .. } = journal;
    // The job may have had other subtasks before a retry.
    let failures = failed.range(spec.subtasks.range()).map(|(&subtask, how)| (subtask, how));
    let results = accepted.iter().map(|(&subtask, result)| {
        let AcceptedResult { node, peers, checks, rejected, files, .. } = result;
        let ranks = result.nodes().filter(|_| !peers.is_empty()).collect();
        (subtask, ReportedResult { node, ranks, checks, rejected, files })
    });
    let sweep = spec.subtasks.range().map(|subtask| (subtask, spec.swept_values(subtask)));
    let report = JobReport {
        format: V1,
        status,
        results: results.collect(),
        failures: failures.collect(),
        sweep: sweep.filter(|(_, values)| !values.is_empty()).collect(),
    };
    nix::unistd::syncfs(File::open(out)?)?;
    files::replace(out.join("report.json"), 0o644, serde_json::to_vec_pretty(&report)?)
}
