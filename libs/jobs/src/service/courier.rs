//! Writes into a submitter's folder while no `submit` follows the job, with the submitter's rights.

use std::ffi::CString;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::unistd::{Gid, Uid, initgroups, setfsgid, setfsuid, setgid, setuid};
use rigboot_formats::DataDir;
use rigboot_formats::command::output_of_async;
use rigboot_spool::service::JobRequest;
use rigboot_spool::{JobDirectory, Spool};
use rigboot_team::ServiceDirectory;

use super::{ServiceClient, own_command, owner_of};
use crate::delivery;
use crate::submitter::{Bookmark, OwnFiles, Step, Submitter};
use crate::suspect_marks::SuspectMarks;

/// The folder may lie on a server that is away.
const DELIVERY_TIME: Duration = Duration::from_secs(3600);

pub(super) async fn deliver(
    data: &DataDir,
    job: &JobDirectory,
    request: &JobRequest,
) -> Result<()> {
    if owner_of(job)?.is_none() {
        return as_folders_user(job, request, |files| delivery::deliver(job, files));
    }
    output_of_async(own_command(data, "deliver", job).env_clear(), b"", Some(DELIVERY_TIME))
        .await?;
    Ok(())
}

/// If the folder is gone or out of reach, only the job's status has the marks.
pub(super) fn mark_report(data: &DataDir, job: &JobDirectory) {
    if !job.is_requested()
        && let Ok(request) = job.closed_request()
        && let Ok(marks) = SuspectMarks::of(job)
        && !marks.is_empty()
        && let Ok(owner) = owner_of(job)
    {
        if owner.is_none() {
            let _ = as_folders_user(job, &request, |files| files.take(Step::Mark(marks)));
            return;
        }
        let mut command = own_command(data, "deliver", job).into_std();
        command.env_clear().stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        // One user's folder must not hold up the marks of others.
        if let Ok(mut child) = command.spawn() {
            std::thread::spawn(move || child.wait());
        }
    }
}

/// Becomes the job's owner for good, and then fetches the results as the owner's `submit` would.
pub fn deliver_as_owner(data: &DataDir, number: u32) -> Result<()> {
    let spool = Spool::in_data_dir(data);
    let job = spool.job(number).with_context(|| format!("there is no job {number}"))?;
    let out = job.request().or_else(|_| job.closed_request())?.out;
    let owner = owner_of(&job)?.context("the job has no owner")?;
    let accounts = ServiceDirectory::of(data).accounts()?;
    let account = accounts.by_uid(owner.uid).context("the job's owner is no longer listed")?;
    initgroups(&CString::new(account.name.as_str())?, account.gid.into())?;
    setgid(account.gid.into())?;
    setuid(account.uid.into())?;
    ServiceClient::of(&spool).fetch(number, &out)
}

/// Does `work` for a job without an owner, with the file permissions of the output folder's user.
/// The head's own user can write a request, and must not get root to write where it cannot.
fn as_folders_user(
    job: &JobDirectory,
    request: &JobRequest,
    work: impl FnOnce(&mut OwnFiles) -> Result<()> + Send,
) -> Result<()> {
    let file = File::open(Bookmark::path_in(&request.out))?;
    let Bookmark { id, .. } = serde_json::from_reader(&file)?;
    ensure!(id == job.manifest()?.id, "the folder is another job's");
    let bookmark = file.metadata()?;
    let work = || {
        // These two calls affect only the thread that makes them.
        setfsgid(Gid::from_raw(bookmark.gid()));
        setfsuid(Uid::from_raw(bookmark.uid()));
        work(&mut OwnFiles::folder(&request.out))
    };
    std::thread::scope(|scope| scope.spawn(work).join()).ok().context("its thread broke off")?
}
