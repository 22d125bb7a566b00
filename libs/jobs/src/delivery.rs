//! Moves a job's finished results from the spool to the submitter's folder.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, lchown};
use std::path::Path;

use anyhow::{Context, Result};
use rigboot_delivery::files;
use rigboot_spool::JobDirectory;
use walkdir::WalkDir;

const REPORT: &str = "report.json";

/// Delivers the results if they are waiting. The service and a `submit` may both try.
pub fn deliver(job: &JobDirectory, out: &Path) -> Result<()> {
    let turn = File::open(job.path("."))?;
    turn.lock()?;
    if !job.has_undelivered_results() {
        return Ok(());
    }
    let staged = job.staged_results();
    remove_revoked(&staged, out);
    for entry in WalkDir::new(&staged) {
        let entry = entry?;
        let name = entry.path().strip_prefix(&staged)?;
        let path = out.join(name);
        let written = match entry.file_type() {
            kind if kind.is_dir() => fs::create_dir_all(&path),
            kind if kind.is_file() && name != REPORT => copy(entry.path(), &path),
            _ => Ok(()),
        };
        written.with_context(|| format!("cannot write {}", path.display()))?;
    }
    // Once the report exists, everything else in the folder is on disk. One sync of the file system
    // is far quicker than one for each file.
    nix::unistd::syncfs(File::open(out)?)?;
    files::replace(out.join(REPORT), 0o644, fs::read(staged.join(REPORT))?)?;
    // This may fail, because some file systems have no owners.
    let _ = chown_to_user(out);
    fs::remove_file(staged.join(REPORT))?;
    Ok(fs::remove_dir_all(staged)?)
}

/// Unlike `fs::copy`, this gives the new file its mode by the umask.
fn copy(from: &Path, to: &Path) -> io::Result<()> {
    io::copy(&mut File::open(from)?, &mut File::create(to)?).map(drop)
}

/// A result that was delivered before a retry may have been revoked since.
fn remove_revoked(staged: &Path, out: &Path) {
    for entry in fs::read_dir(out.join("subtasks")).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let is_ours = name.to_string_lossy().trim_end_matches(".log").parse::<u32>().is_ok();
        if is_ours && !staged.join("subtasks").join(name).exists() {
            let _ = fs::remove_file(entry.path()).or_else(|_| fs::remove_dir_all(entry.path()));
        }
    }
}

/// Gives the output folder to the owner of its parent. In a container or under sudo the folder
/// would otherwise belong to root, and the user could not remove it.
fn chown_to_user(out: &Path) -> Result<()> {
    let parent = fs::metadata(out.parent().unwrap_or(out))?;
    if nix::unistd::geteuid().is_root() && parent.uid() != 0 {
        for entry in WalkDir::new(out).contents_first(true) {
            lchown(entry?.path(), Some(parent.uid()), Some(parent.gid()))?;
        }
    }
    Ok(())
}
