//! The executor that makes a Slurm job array of each batch.

use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use anyhow::{Context, Result};
use rigboot_formats::{Name, host_list};
use rigboot_spool::cluster::{ClusterMember, Occupancy};
use rigboot_spool::runs::RunId;
use rigboot_spool::{JobDirectory, Spool, unix_ms};
use tokio::process::Command;

use super::{USUAL_MB_PER_CPU, output_of, tool};
use crate::executor::{Executor, Nodes};
use crate::process::KEY_VARIABLE;
use crate::spec::{Resources, Spec};
use crate::submission::require_a_fit_fleet;

const NOBODY: u32 = 65534;
/// For fetching, and for handing in while the head is away. The runner itself times the command.
const SPARE_MINUTES: u32 = 30;

pub struct SlurmExecutor {
    spool: Spool,
    resources: Resources,
}

fn name_of(job: &JobDirectory) -> String {
    format!("rigboot-{}", job.number)
}

impl SlurmExecutor {
    pub const NOT_RUNNING: &str = "Slurm is not running; start it with `docker compose --profile slurm up` or `rigboot slurm`, or submit with --local";

    pub fn new(spool: Spool, resources: Resources) -> Self {
        Self { spool, resources }
    }

    /// Fails if Slurm is not there, or could never run such a job.
    pub async fn try_out(&self, spec: &Spec) -> Result<()> {
        self.spool
            .slurm_report()
            .filter(|report| report.is_fresh(unix_ms()))
            .context(Self::NOT_RUNNING)?;
        // Slurm's own refusal would say less.
        require_a_fit_fleet(spec, self.members().unwrap_or_default())?;
        let refusal = output_of(self.sbatch().arg("--test-only"), "#!/bin/sh\n").await.err();
        // Nodes that are only drained for now will do.
        let is_final =
            |error: &anyhow::Error| !error.to_string().contains("not available (down, drained");
        refusal.filter(is_final).map_or(Ok(()), Err).context("Slurm refuses the job's resources")
    }

    fn fits(&self, node: &Occupancy) -> bool {
        let Resources { cpus, memory_mb, partition, .. } = &self.resources;
        let is_wanted = |own: &String| match partition {
            Some(wanted) => own.trim_end_matches('*') == wanted.as_str(),
            None => own.ends_with('*'),
        };
        node.cpus >= cpus.0
            && node.memory_mb >= memory_mb.map_or(cpus.0 * USUAL_MB_PER_CPU, |wanted| wanted.0)
            && node.partitions.iter().any(is_wanted)
    }

    fn tool(&self, program: &str) -> Command {
        tool(program, &self.spool.slurm_settings())
    }

    fn sbatch(&self) -> Command {
        let Resources { cpus, gpus, memory_mb, minutes, partition } = &self.resources;
        let mut sbatch = self.tool("sbatch");
        if nix::unistd::geteuid().is_root() {
            sbatch.uid(NOBODY).gid(NOBODY);
        }
        // A requeued run would wait for two minutes, and the referee asks anew at once.
        sbatch.args(["--nodes=1", "--no-requeue", "--chdir=/", "--output=/dev/null"]);
        sbatch.args([
            format!("--cpus-per-task={}", cpus.0),
            format!("--time={}", minutes.0 + SPARE_MINUTES),
        ]);
        sbatch.args((gpus.0 > 0).then(|| format!("--gres=gpu:{}", gpus.0)));
        sbatch.args(memory_mb.map(|megabytes| format!("--mem={}M", megabytes.0)));
        sbatch.args(partition.iter().map(|partition| format!("--partition={partition}")));
        sbatch
    }

    /// Each with its array's ID in Slurm. The comment tells it from an earlier job of this number.
    async fn queue(&self, job: &JobDirectory) -> Result<Vec<(RunId, String)>> {
        let (mut squeue, id) = (self.tool("squeue"), job.manifest()?.id.to_string());
        squeue.args([
            "--all",
            "--array",
            "--noheader",
            "--format=%k-%K %F",
            "--name",
            &name_of(job),
        ]);
        let run = |line: &str| {
            let (run, array) = line.strip_prefix(&id)?.strip_prefix(':')?.split_once(' ')?;
            Some((run.parse().ok()?, array.trim().into()))
        };
        Ok(output_of(&mut squeue, "").await?.lines().filter_map(run).collect())
    }

    async fn cancel(&self, job: &JobDirectory, options: &[&str], batch: Option<u32>) -> Result<()> {
        let runs = self
            .queue(job)
            .await?
            .into_iter()
            .filter(|(run, _)| batch.is_none_or(|own| own == run.batch));
        let arrays = BTreeSet::from_iter(runs.map(|(_, array)| array));
        if !arrays.is_empty() {
            output_of(self.tool("scancel").arg("--quiet").args(options).args(arrays), "").await?;
        }
        Ok(())
    }
}

impl Executor for SlurmExecutor {
    const PERIOD: Duration = Duration::from_secs(2);

    fn members(&self) -> Option<Vec<ClusterMember>> {
        let (mut members, report) =
            (self.spool.membership().ok()?.members, self.spool.slurm_report()?);
        members.retain_mut(|member| {
            let node = report.nodes.get(member.name.as_str()).filter(|node| self.fits(node));
            node.inspect(|node| member.sound &= !node.set_aside).is_some()
        });
        Some(members).filter(|members| !members.is_empty())
    }

    async fn start(&self, job: &JobDirectory, batch: u32, runs: u32, nodes: &Nodes) -> Result<()> {
        let (mut sbatch, manifest) = (self.sbatch(), job.manifest()?);
        sbatch.args([
            format!("--array=0-{}", runs - 1),
            format!("--comment={}:{batch}", manifest.id),
        ]);
        let (option, names) = match nodes {
            Nodes::Only(names) => ("--nodelist", names),
            Nodes::AllBut(names) => ("--exclude", names),
        };
        if !names.is_empty() {
            sbatch.args([option, &host_list::fold(names.iter().map(Name::as_str))]);
        }
        // Nothing of the user's is in here: the runner gets the command from the head.
        let script = format!(
            "#!/bin/sh\n[ ! -r /etc/profile.d/rigboot.sh ] || . /etc/profile.d/rigboot.sh\n\
             {KEY_VARIABLE}={} exec /usr/bin/rigboot-job run {} \"{batch}-$SLURM_ARRAY_TASK_ID\"\n",
            manifest.key, job.number
        );
        output_of(sbatch.args(["--job-name", &name_of(job)]), &script).await.map(drop)
    }

    async fn alive(&self, job: &JobDirectory) -> Result<HashSet<RunId>> {
        Ok(self.queue(job).await?.into_iter().map(|(run, _)| run).collect())
    }

    async fn withdraw(&self, job: &JobDirectory, batch: u32) -> Result<()> {
        self.cancel(job, &["--state=PENDING"], Some(batch)).await
    }

    /// Should this fail, the runs that are left get no order, and end at once.
    async fn stop(&self, job: &JobDirectory) {
        let _ = self.cancel(job, &[], None).await;
    }
}
