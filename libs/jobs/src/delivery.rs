//! Moves a job's finished results from the spool to the submitter's folder.

use std::fs::{self, File, OpenOptions};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::Result;
use rigboot_spool::JobDirectory;
use walkdir::WalkDir;

use crate::submitter::{REPORT, Step, Submitter};
use crate::suspect_marks::SuspectMarks;

fn send(path: &Path, step: impl FnOnce(u64) -> Step, to: &mut impl Submitter) -> Result<()> {
    let mut file = OpenOptions::new().read(true).custom_flags(nix::libc::O_NOFOLLOW).open(path)?;
    to.take_with(step(file.metadata()?.len()), &mut file)
}

/// Delivers the results if they are waiting. The service and a `submit` may both try.
pub fn deliver(job: &JobDirectory, to: &mut impl Submitter) -> Result<()> {
    let turn = File::open(job.path("."))?;
    turn.lock()?;
    if !job.has_undelivered_results() {
        return Ok(());
    }
    let staged = job.staged_results();
    let subtasks = fs::read_dir(staged.join("subtasks")).into_iter().flatten().flatten();
    to.take(Step::Prune(subtasks.flat_map(|entry| entry.file_name().into_string()).collect()))?;
    for entry in WalkDir::new(&staged) {
        let entry = entry?;
        let name = entry.path().strip_prefix(&staged)?.to_owned();
        match entry.file_type() {
            kind if kind.is_dir() => to.take(Step::Folder(name))?,
            kind if kind.is_file() && name != Path::new(REPORT) => {
                send(entry.path(), |size| Step::File { name, size }, to)?;
            }
            _ => {}
        }
    }
    send(&staged.join(REPORT), |size| Step::Report { size }, to)?;
    fs::remove_file(staged.join(REPORT))?;
    Ok(fs::remove_dir_all(staged)?)
}

/// Also marks the results of a job that has ended, if they have become suspect since.
pub fn deliver_and_mark(job: &JobDirectory, to: &mut impl Submitter) -> Result<()> {
    deliver(job, to)?;
    match job.is_concluded() {
        true => to.take(Step::Mark(SuspectMarks::of(job)?)),
        false => Ok(()),
    }
}
