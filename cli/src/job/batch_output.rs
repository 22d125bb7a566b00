//! `rigboot job output`.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, ensure};
use rigboot_jobs::service::JobAccess;
use rigboot_jobs::slurm::batch_output::{may_still_write, save_in};
use rigboot_spool::Spool;

use crate::context::Context;

const PERIOD: Duration = Duration::from_secs(3);

pub async fn save(
    context: &Context,
    spool: &Spool,
    jobs: &JobAccess,
    job: u32,
    follow: bool,
) -> Result<()> {
    let folder = std::env::current_dir()?;
    let save = || match jobs {
        JobAccess::Direct(spool) => save_in(spool, job, &folder),
        JobAccess::Service(client) => client.save_output(job, &folder),
    };
    let mut paths = BTreeSet::new();
    // While Slurm is down, the job goes on.
    while follow && may_still_write(spool, job).await.unwrap_or(true) {
        paths.extend(jobs.patiently(|_| save()).await?);
        tokio::time::sleep(PERIOD).await;
    }
    paths.extend(save()?);
    ensure!(
        !paths.is_empty(),
        "the head holds no output of Slurm's job {job}; the job has not begun, or its output is where its submitter asked for it"
    );
    let names = paths.iter().filter_map(|path| path.strip_prefix(&folder).ok());
    context
        .report(&Vec::from_iter(names.map(|name| name.to_string_lossy())), |names| names.join("\n"))
}
