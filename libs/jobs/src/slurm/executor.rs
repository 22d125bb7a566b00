//! The executor that makes a Slurm job array of each batch.

use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rigboot_formats::{DataDir, Name, host_list};
use rigboot_spool::cluster::{ClusterMember, Occupancy, SlurmReport};
use rigboot_spool::runs::RunId;
use rigboot_spool::{JobDirectory, Spool};
use tokio::process::Command;

use super::{run_client, tool};
use crate::executor::{Executor, NodeFilter};
use crate::sandbox::{KEY_VARIABLE, NOBODY, SYSTEM_PATH, Sandbox};
use crate::spec::{Resources, Spec};
use crate::submission::require_enough_nodes;

/// Extra time for fetching inputs, and for uploading while the head is down. The runner enforces
/// the command's own limit.
const SPARE_MINUTES: u32 = 30;

pub struct SlurmExecutor {
    data: DataDir,
    spool: Spool,
    resources: Resources,
    /// A run's files lie in its node's RAM, and count towards its memory.
    inputs_mb: u32,
}

/// Returns the memory to ask for if the job names none, or `None` for Slurm's default. `share_mb`
/// is about that default. Large inputs must leave half of it for the command.
fn memory_for_inputs(inputs_mb: u32, share_mb: u32) -> Option<u32> {
    (inputs_mb > share_mb / 2).then(|| inputs_mb.saturating_add(share_mb / 2))
}

fn name_of(job: &JobDirectory) -> String {
    format!("rigboot-{}", job.number)
}

impl SlurmExecutor {
    pub const NOT_RUNNING: &str = "Slurm is not running; start it with `docker compose --profile slurm up` or `rigboot slurm`, or submit with --local";

    pub fn new(data: &DataDir, resources: Resources, input_bytes: u64) -> Self {
        Self {
            data: data.clone(),
            spool: Spool::in_data_dir(data),
            resources,
            inputs_mb: u32::try_from(input_bytes >> 20).unwrap_or(u32::MAX),
        }
    }

    fn memory_mb(&self, report: &SlurmReport) -> Option<u32> {
        let per_cpu = report.nodes.values().map(|node| node.memory_mb / node.cpus.max(1)).min();
        let share_mb = per_cpu.map(|per_cpu| per_cpu.saturating_mul(self.resources.cpus.0));
        let named = self.resources.memory_mb.map(|megabytes| megabytes.0);
        named.or_else(|| memory_for_inputs(self.inputs_mb, share_mb?))
    }

    /// Fails if Slurm is not there, or could never run such a job.
    pub async fn try_out(&self, spec: &Spec) -> Result<()> {
        self.spool.fresh_slurm_report().context(Self::NOT_RUNNING)?;
        ensure!(
            self.resources.memory_mb.is_none_or(|megabytes| megabytes.0 > self.inputs_mb),
            "the inputs take {} MB of a node's memory; raise resources.memory_mb",
            self.inputs_mb
        );
        // This check comes first, because Slurm's own refusal would explain less.
        require_enough_nodes(spec, self.members().unwrap_or_default())?;
        let refusal = run_client(self.sbatch().arg("--test-only"), "#!/bin/sh\n").await.err();
        // Nodes that are only drained for now will do.
        let is_final =
            |error: &anyhow::Error| !error.to_string().contains("not available (down, drained");
        refusal.filter(is_final).map_or(Ok(()), Err).context("Slurm refuses the job's resources")
    }

    fn fits(&self, node: &Occupancy, memory_mb: Option<u32>) -> bool {
        let Resources { cpus, partition, .. } = &self.resources;
        let is_wanted = |name: &String| match partition {
            Some(wanted) => name.trim_end_matches('*') == wanted.as_str(),
            None => name.ends_with('*'),
        };
        node.cpus >= cpus.0
            && node.memory_mb >= memory_mb.unwrap_or(0)
            && node.partitions.iter().any(is_wanted)
    }

    fn tool(&self, program: &str) -> Command {
        tool(program, &self.spool.slurm_settings())
    }

    fn sbatch(&self) -> Command {
        let Resources { cpus, gpus, minutes, partition, .. } = &self.resources;
        let memory_mb = self.spool.slurm_report().and_then(|report| self.memory_mb(&report));
        let mut sbatch = self.tool("sbatch");
        if nix::unistd::geteuid().is_root() {
            sbatch.uid(NOBODY).gid(NOBODY);
        }
        // A requeued run would wait for two minutes, whereas the controller requests a new one at
        // once.
        sbatch.args(["--nodes=1", "--no-requeue", "--chdir=/", "--output=/dev/null"]);
        sbatch.args([
            format!("--cpus-per-task={}", cpus.0),
            format!("--time={}", minutes.0 + SPARE_MINUTES),
        ]);
        sbatch.args((gpus.0 > 0).then(|| format!("--gres=gpu:{}", gpus.0)));
        sbatch.args(memory_mb.map(|megabytes| format!("--mem={megabytes}M")));
        sbatch.args(partition.iter().map(|partition| format!("--partition={partition}")));
        sbatch
    }

    /// Returns the job's queued runs, each with the ID of its Slurm job array. The comment tells
    /// them from the runs of an earlier job with the same number.
    async fn queue(&self, job: &JobDirectory) -> Result<Vec<(RunId, String)>> {
        let id = job.manifest()?.id.to_string();
        let mut squeue = self.tool("squeue");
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
        Ok(run_client(&mut squeue, "").await?.lines().filter_map(run).collect())
    }

    async fn cancel(&self, job: &JobDirectory, options: &[&str], batch: Option<u32>) -> Result<()> {
        let runs = self
            .queue(job)
            .await?
            .into_iter()
            .filter(|(run, _)| batch.is_none_or(|batch| batch == run.batch));
        let arrays = BTreeSet::from_iter(runs.map(|(_, array)| array));
        if !arrays.is_empty() {
            run_client(self.tool("scancel").arg("--quiet").args(options).args(arrays), "").await?;
        }
        Ok(())
    }
}

impl Executor for SlurmExecutor {
    const PERIOD: Duration = Duration::from_secs(2);

    fn sandbox(&self) -> Sandbox {
        Sandbox { shared: Vec::new(), hidden: vec![self.data.root().into()] }
    }

    fn members(&self) -> Option<Vec<ClusterMember>> {
        let mut members = self.spool.membership().ok()?.members;
        let report = self.spool.slurm_report()?;
        let memory_mb = self.memory_mb(&report);
        members.retain_mut(|member| {
            let node =
                report.nodes.get(member.name.as_str()).filter(|node| self.fits(node, memory_mb));
            node.inspect(|node| member.sound &= !node.set_aside).is_some()
        });
        Some(members).filter(|members| !members.is_empty())
    }

    async fn start(
        &self,
        job: &JobDirectory,
        batch: u32,
        runs: u32,
        nodes: &NodeFilter,
    ) -> Result<()> {
        let manifest = job.manifest()?;
        let mut sbatch = self.sbatch();
        sbatch.args([
            format!("--array=0-{}", runs - 1),
            format!("--comment={}:{batch}", manifest.id),
        ]);
        let (option, names) = match nodes {
            NodeFilter::Only(names) => ("--nodelist", names),
            NodeFilter::AllBut(names) => ("--exclude", names),
        };
        if !names.is_empty() {
            sbatch.args([option, &host_list::fold(names.iter().map(Name::as_str))]);
        }
        // The script holds nothing of the user's. The runner gets the command from the head.
        let script = format!(
            "#!/bin/sh\nexport PATH={SYSTEM_PATH}\n\
             [ ! -r /etc/profile.d/rigboot.sh ] || . /etc/profile.d/rigboot.sh\n\
             {KEY_VARIABLE}={} exec /usr/bin/rigboot-job run {} \"{batch}-$SLURM_ARRAY_TASK_ID\"\n",
            manifest.key, job.number
        );
        run_client(sbatch.args(["--job-name", &name_of(job)]), &script).await.map(drop)
    }

    async fn alive(&self, job: &JobDirectory) -> Result<HashSet<RunId>> {
        Ok(self.queue(job).await?.into_iter().map(|(run, _)| run).collect())
    }

    async fn withdraw(&self, job: &JobDirectory, batch: u32) -> Result<()> {
        self.cancel(job, &["--state=PENDING"], Some(batch)).await
    }

    /// If cancelling fails, the head refuses the remaining runs their assignments, and they end at
    /// once.
    async fn stop(&self, job: &JobDirectory) {
        let _ = self.cancel(job, &[], None).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_inputs_get_memory_beyond_the_default() {
        assert_eq!(
            [0, 700, 2000].map(|inputs| memory_for_inputs(inputs, 1400)),
            [None, None, Some(2700)]
        );
    }
}
