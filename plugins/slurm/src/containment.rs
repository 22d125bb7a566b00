//! Slurm's settings that keep a job to its own files and within its memory.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};
use rigboot_delivery::files;
use rigboot_spool::batch_output::NODE_DIRECTORY;

/// Each job's `/tmp` and `/var/tmp` lie in here. It is a tmpfs, whose files count towards the
/// memory of the job that wrote them. Files in the compressed root would count towards nobody's.
const JOBS_TEMPORARY: &str = "/var/lib/slurm/tmp";

/// Writes the files that the returned lines of `slurm.conf` rely on.
pub fn set_up() -> Result<String> {
    fs::create_dir_all(JOBS_TEMPORARY)?;
    fs::create_dir_all(NODE_DIRECTORY)?;
    let device = |path: &Path| fs::metadata(path).map(|found| found.dev());
    if device(JOBS_TEMPORARY.as_ref())? == device(&Path::new(JOBS_TEMPORARY).join(".."))? {
        let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
        mount(Some("tmpfs"), JOBS_TEMPORARY, Some("tmpfs"), flags, Some("size=100%,mode=755"))
            .with_context(|| format!("cannot mount {JOBS_TEMPORARY}"))?;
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
    Ok("ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
JobContainerType=job_container/tmpfs
Prolog=/etc/slurm/rigboot-prolog
Epilog=/etc/slurm/rigboot-epilog
"
    .into())
}
