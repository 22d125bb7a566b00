//! The settings and folders that keep a job to its own files and within its memory.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, chown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};
use nix::unistd::User;
use rigboot_delivery::files;
use rigboot_spool::batch_output::NODE_DIRECTORY;
use rigboot_team::storage::{JOBS_SCRATCH, NodeStorage, SCRATCH_READY_FILE, USERS_SCRATCH};

use crate::SETTINGS;

/// Each job's `/tmp` and `/var/tmp` lie in here. It is a tmpfs, whose files count towards the
/// memory of the job that wrote them. Files in the compressed root would count towards nobody's.
const JOBS_TEMPORARY: &str = "/var/lib/slurm/tmp";
/// This is a tmpfs too, because a batch job owns its script in here, and can make it grow.
const SLURMD_SPOOL: &str = "/var/lib/slurm/slurmd";

pub fn mount_tmpfs(folder: &Path, options: &str) -> Result<()> {
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
    mount(Some("tmpfs"), folder, Some("tmpfs"), flags, Some(options))
        .with_context(|| format!("cannot mount {}", folder.display()))
}

/// Writes the files that the returned lines of `slurm.conf` rely on.
pub fn set_up() -> Result<String> {
    fs::create_dir_all(NODE_DIRECTORY)?;
    for folder in [JOBS_TEMPORARY, SLURMD_SPOOL].map(Path::new) {
        fs::create_dir_all(folder)?;
        if fs::metadata(folder)?.dev() == fs::metadata(folder.join(".."))?.dev() {
            mount_tmpfs(folder, "size=100%,mode=755")?;
        }
    }
    // With `Shared`, a running job sees storage that is mounted later or on demand.
    files::replace(
        "/etc/slurm/job_container.conf",
        0o644,
        format!(
            "AutoBasePath=true\nBasePath={JOBS_TEMPORARY} Dirs=/tmp,/var/tmp,/dev/shm Shared=true\n"
        ),
    )?;
    // Slurm gives these programs no arguments.
    for script in ["prolog", "epilog"] {
        let text = format!("#!/bin/sh\nexec /usr/bin/rigboot-job {script}\n");
        files::replace(format!("/etc/slurm/rigboot-{script}"), 0o755, text)?;
    }
    // A job inherits its submitter's variables, and there this one names a file of the head.
    let text = format!("#!/bin/sh\necho export SLURM_CONF={SETTINGS}\n");
    files::replace("/etc/slurm/rigboot-task-prolog", 0o755, text)?;
    Ok("ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
JobContainerType=job_container/tmpfs
Prolog=/etc/slurm/rigboot-prolog
Epilog=/etc/slurm/rigboot-epilog
TaskProlog=/etc/slurm/rigboot-task-prolog
"
    .into())
}

fn scratch_of(job: u32) -> PathBuf {
    Path::new(JOBS_SCRATCH).join(job.to_string())
}

/// Waits for the node's storage, and makes the job's and the user's folders on the scratch disk.
///
/// The head drains a node that lacks its storage, but Slurm may have sent a job just before that.
pub async fn prepare_storage(job: u32, uid: u32, gid: u32) {
    let storage = loop {
        match NodeStorage::if_ready() {
            Some(storage) => break storage,
            None => tokio::time::sleep(Duration::from_secs(1)).await,
        }
    };
    if storage.scratch.is_none() {
        return;
    }
    let user = User::from_uid(uid.into()).ok().flatten().map_or(uid.to_string(), |user| user.name);
    remove_scratch(job);
    for folder in [scratch_of(job), Path::new(USERS_SCRATCH).join(user)] {
        // The storage service reports a failed disk. A failed prolog would leave a drain behind.
        if DirBuilder::new().mode(0o700).create(&folder).is_ok() {
            let _ = chown(folder, Some(uid), Some(gid));
        }
    }
}

/// Another file system on `/scratch` may hold a folder of the same name, which is not the job's.
pub fn remove_scratch(job: u32) {
    if Path::new(SCRATCH_READY_FILE).exists() {
        let _ = fs::remove_dir_all(scratch_of(job));
    }
}
