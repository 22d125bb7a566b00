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

use crate::process::Workplace;
use crate::referee::Failure;
use crate::referee::ledger::Accepted;
use crate::spec::{Merge, Spec};

#[derive(Serialize)]
struct Report<'a> {
    format: V1,
    #[serde(flatten)]
    status: &'a JobStatus,
    results: BTreeMap<u32, Checked<'a>>,
}

#[derive(Serialize)]
struct Checked<'a> {
    node: &'a Name,
    checks: &'a [String],
    rejected: &'a [String],
    files: &'a Files,
}

/// The caller syncs the file system once, which is far quicker than each of many files.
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
    accepted: &BTreeMap<u32, Accepted>,
    out: &Path,
) -> Result<()> {
    let outputs = spec.delivered();
    for (subtask, result) in accepted {
        for (name, blob) in
            outputs.iter().filter_map(|output| result.files.get_key_value(&output.name))
        {
            write(&out.join(format!("subtasks/{subtask}/{name}")), job.open_file(blob.hash)?)?;
        }
        if let RunOutcome::Ended(returned) = job.result(result.run)?
            && !returned.exit.log.is_empty()
        {
            write(&out.join(format!("subtasks/{subtask}.log")), returned.exit.log.as_bytes())?;
        }
    }
    Ok(())
}

pub async fn merge(merge: &Merge, job: &JobDirectory, out: &Path) -> Result<()> {
    let (task, place) = (job.manifest()?.task, Workplace::new_in(&std::env::temp_dir())?);
    place.fill(job, ".", task.inputs.iter().map(|(name, input)| (name, *input)))?;
    std::os::unix::fs::symlink(out.join("subtasks"), place.path("subtasks"))?;
    let checks = merge.check.iter().map(|check| ("the check of the whole", check));
    for (what, command) in [("the merge", &merge.command)].into_iter().chain(checks) {
        let (exit, _) = place.run(&command.0, &task.environment, task.seconds).await?;
        let missing = merge.outputs.iter().find(|name| !place.path(name.as_str()).is_file());
        if let Some(cause) = exit.failure.or(missing.map(|name| format!("it wrote no {name}"))) {
            bail!(Failure { cause: format!("{what}: {cause}"), log: exit.log });
        }
    }
    let copy = |name: &str| write(&out.join(name), File::open(place.path(name))?);
    merge.outputs.iter().try_for_each(|name| copy(name.as_str()))
}

/// In a container, or under sudo, the folder would be root's, and its user could not remove it.
pub fn hand_over(out: &Path) -> Result<()> {
    let parent = std::fs::metadata(out.parent().unwrap_or(out))?;
    if nix::unistd::geteuid().is_root() && parent.uid() != 0 {
        for entry in walkdir::WalkDir::new(out).contents_first(true) {
            lchown(entry?.path(), Some(parent.uid()), Some(parent.gid()))?;
        }
    }
    Ok(())
}

/// Once it is there, all else in the folder is on disk.
pub fn report(status: &JobStatus, accepted: &BTreeMap<u32, Accepted>, out: &Path) -> Result<()> {
    let results =
        accepted.iter().map(|(&subtask, Accepted { node, checks, rejected, files, .. })| {
            (subtask, Checked { node, checks, rejected, files })
        });
    let report = Report { format: V1, status, results: results.collect() };
    nix::unistd::syncfs(File::open(out)?)?;
    files::replace(out.join("report.json"), 0o644, serde_json::to_vec_pretty(&report)?)
}
