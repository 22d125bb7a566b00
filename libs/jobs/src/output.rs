//! Fills the output folder: the accepted results, their merge, and the report.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, lchown};
use std::path::Path;

use anyhow::{Context, Result, bail};
use rigboot_delivery::files;
use rigboot_formats::Name;
use rigboot_formats::version::V1;
use rigboot_spool::JobDirectory;
use rigboot_spool::progress::JobStatus;
use rigboot_spool::runs::{Files, RunOutcome};
use serde::Serialize;

use crate::controller::JobFailure;
use crate::controller::journal::{AcceptedResult, FailedSubtask, Journal};
use crate::process::WorkDirectory;
use crate::spec::{Merge, Spec};

#[derive(Serialize)]
struct JobReport<'a> {
    format: V1,
    #[serde(flatten)]
    status: &'a JobStatus,
    results: BTreeMap<u32, ReportedResult<'a>>,
    failures: BTreeMap<u32, &'a FailedSubtask>,
}

#[derive(Serialize)]
struct ReportedResult<'a> {
    node: &'a Name,
    checks: &'a [String],
    rejected: &'a [String],
    files: &'a Files,
}

/// Does not sync the file. The caller syncs the file system once, which is far quicker.
fn write(path: &Path, mut contents: impl Read) -> Result<()> {
    let mut write = || {
        std::fs::create_dir_all(path.parent().unwrap_or(path))?;
        io::copy(&mut contents, &mut File::create(path)?)
    };
    write().map(drop).with_context(|| format!("cannot write {}", path.display()))
}

pub fn deliver(
    spec: &Spec,
    job: &JobDirectory,
    accepted: &BTreeMap<u32, AcceptedResult>,
    out: &Path,
) -> Result<()> {
    let outputs = spec.delivered();
    // A result that was delivered before a retry may have been revoked since.
    for subtask in spec.subtasks.range() {
        let _ = std::fs::remove_file(out.join(format!("subtasks/{subtask}.log")));
        if !accepted.contains_key(&subtask) {
            let _ = std::fs::remove_dir_all(out.join(format!("subtasks/{subtask}")));
        }
    }
    for (subtask, result) in accepted {
        for (name, blob) in
            outputs.iter().filter_map(|output| result.files.get_key_value(&output.name))
        {
            write(&out.join(format!("subtasks/{subtask}/{name}")), job.open_file(blob.hash)?)?;
        }
        if let RunOutcome::Ended(result) = job.result(result.run)?
            && !result.exit.log.is_empty()
        {
            write(&out.join(format!("subtasks/{subtask}.log")), result.exit.log.as_bytes())?;
        }
    }
    Ok(())
}

pub async fn merge(merge: &Merge, job: &JobDirectory, out: &Path) -> Result<()> {
    let task = job.manifest()?.task;
    let directory = WorkDirectory::new_in(&std::env::temp_dir())?;
    directory.fill(job, ".", task.inputs.iter().map(|(name, input)| (name, *input)))?;
    std::os::unix::fs::symlink(out.join("subtasks"), directory.path("subtasks"))?;
    let checks = merge.check.iter().map(|check| ("the check of the whole", check));
    for (what, command) in [("the merge", &merge.command)].into_iter().chain(checks) {
        let (exit, _) = directory.run(&command.0, &task.environment, task.seconds).await?;
        let missing = merge.outputs.iter().find(|name| !directory.path(name.as_str()).is_file());
        if let Some(cause) = exit.failure.or(missing.map(|name| format!("it wrote no {name}"))) {
            bail!(JobFailure { cause: format!("{what}: {cause}"), log: exit.log });
        }
    }
    let copy = |name: &str| write(&out.join(name), File::open(directory.path(name))?);
    merge.outputs.iter().try_for_each(|name| copy(name.as_str()))
}

/// Gives the output folder to the owner of its parent. In a container or under sudo the folder
/// would otherwise belong to root, and the user could not remove it.
pub fn chown_to_user(out: &Path) -> Result<()> {
    let parent = std::fs::metadata(out.parent().unwrap_or(out))?;
    if nix::unistd::geteuid().is_root() && parent.uid() != 0 {
        for entry in walkdir::WalkDir::new(out).contents_first(true) {
            lchown(entry?.path(), Some(parent.uid()), Some(parent.gid()))?;
        }
    }
    Ok(())
}

/// Marks the results in `report.json` whose node has failed a proof as `wrong` since the job ended.
pub fn mark_suspect_results(job: &JobDirectory, out: &Path) -> Result<()> {
    let status = job.status()?;
    let suspects = job.suspect_results(&status);
    let path = out.join("report.json");
    if suspects.is_empty() || !path.exists() {
        return Ok(());
    }
    let mut report: serde_json::Map<_, _> = files::read_json(&path)?;
    report.insert("warnings".into(), status.progress.warnings.into());
    for (node, subtasks) in suspects {
        for subtask in subtasks {
            let result = report.get_mut("results").and_then(|all| all.get_mut(subtask.to_string()));
            if let Some(serde_json::Value::Object(result)) = result {
                let cause = format!("{node} has since failed a proof as wrong");
                result.insert("suspect".into(), cause.into());
            }
        }
    }
    files::replace(path, 0o644, serde_json::to_vec_pretty(&report)?)
}

/// Writes `report.json`. Once that file exists, everything else in the folder is on disk.
pub fn report(spec: &Spec, status: &JobStatus, journal: &Journal, out: &Path) -> Result<()> {
    let Journal { accepted, failed, .. } = journal;
    // The job may have had other subtasks before a retry.
    let failures = failed.range(spec.subtasks.range()).map(|(&subtask, how)| (subtask, how));
    let results =
        accepted.iter().map(|(&subtask, AcceptedResult { node, checks, rejected, files, .. })| {
            (subtask, ReportedResult { node, checks, rejected, files })
        });
    let report =
        JobReport { format: V1, status, results: results.collect(), failures: failures.collect() };
    nix::unistd::syncfs(File::open(out)?)?;
    files::replace(out.join("report.json"), 0o644, serde_json::to_vec_pretty(&report)?)
}
