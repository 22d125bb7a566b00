//! The executor that makes a Slurm job array of each batch.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rigboot_containers::cuda;
use rigboot_formats::{DataDir, Name, host_list};
use rigboot_spool::cluster::{ClusterMember, Occupancy, SlurmReport};
use rigboot_spool::runs::{RunId, TaskSpec};
use rigboot_spool::{JobDirectory, JobOwner, Spool};
use tokio::process::Command;

use super::{KNOWS_USERS, MOUNTS_VOLUMES, RUNS_ML_JOBS, SlurmNode, run_client, tool};
use crate::executor::{Executor, NodeFilter};
use crate::sandbox::{KEY_VARIABLE, LOAD_ENVIRONMENT, RunAs, SYSTEM_PATH, Sandbox};
use crate::spec::Resources;

/// Extra time for fetching inputs, and for uploading while the head is down. The runner enforces
/// the command's own limit.
const SPARE_MINUTES: u32 = 30;

pub struct SlurmExecutor {
    sandbox: Sandbox,
    spool: Spool,
    resources: Resources,
    /// A run's files lie in its node's RAM, and count towards its memory.
    inputs_mb: u32,
    /// The Slurm features that a node needs for the job.
    features: RefCell<Vec<String>>,
}

/// Returns what the task has that an older plugin would ignore or refuse.
fn novelty_of(task: &TaskSpec) -> Option<&'static str> {
    let mut names = task.inputs.keys().chain(task.outputs.keys());
    let novelties = [
        (task.user.is_some(), "a listed user's job"),
        (task.nodes.is_some(), "a job with resources.nodes"),
        (!task.output_sets.is_empty(), "a job with a folder or a pattern as an output"),
        (!task.packs.is_empty(), "a job with over 1,000 inputs"),
        (names.any(|name| !name.is_plain()), "a job with these file names"),
    ];
    novelties.into_iter().find_map(|(holds, what)| holds.then_some(what))
}

fn features_for(task: &TaskSpec) -> Vec<String> {
    let features = [
        task.versions().next().map(|_| MOUNTS_VOLUMES),
        novelty_of(task).map(|_| RUNS_ML_JOBS),
        task.user.as_ref().map(|_| KNOWS_USERS),
    ];
    features
        .into_iter()
        .flatten()
        .map(String::from)
        .chain(task.cuda.filter(|_| task.gpus > 0).map(cuda::feature_for))
        .collect()
}

/// Fails if no node has what the task needs.
fn require_features(task: &TaskSpec, report: &SlurmReport) -> Result<()> {
    let any_has = |wanted: &[String]| report.nodes.values().any(|node| has_all(node, wanted));
    ensure!(
        task.versions().next().is_none() || any_has(&[MOUNTS_VOLUMES.into()]),
        "no node in Slurm can mount volumes; build the image and the plugin slurm again, and roll them out"
    );
    if let Some(what) = novelty_of(task).filter(|_| !report.nodes.is_empty()) {
        ensure!(
            any_has(&features_for(&TaskSpec { cuda: None, ..task.clone() })),
            "no node in Slurm can run {what}; build the image and the plugin slurm again, and roll them out"
        );
    }
    match task.cuda.filter(|_| task.gpus > 0 && !any_has(&features_for(task))) {
        Some(needed) => bail!("the job cannot run: {}", cuda::shortfall(needed, "no node has it")),
        None => Ok(()),
    }
}

fn has_all(node: &Occupancy, features: &[String]) -> bool {
    features.iter().all(|feature| node.features.contains(feature))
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
            sandbox: Sandbox::on_head(data),
            features: RefCell::default(),
            spool: Spool::in_data_dir(data),
            resources,
            inputs_mb: u32::try_from(input_bytes >> 20).unwrap_or(u32::MAX),
        }
    }

    /// Has Slurm run the subtasks as the job's owner, and the head its checks and its merge too.
    pub(crate) fn for_owner(mut self, owner: Option<&JobOwner>) -> Self {
        if let Some(&JobOwner { uid, gid, .. }) = owner {
            self.sandbox.user = RunAs { uid, gid };
        }
        self
    }

    fn memory_mb(&self, report: &SlurmReport) -> Option<u32> {
        let per_cpu = report.nodes.values().map(|node| node.memory_mb / node.cpus.max(1)).min();
        let share_mb = per_cpu.map(|per_cpu| per_cpu.saturating_mul(self.resources.cpus.0));
        let named = self.resources.memory_mb.map(|megabytes| megabytes.0);
        named.or_else(|| memory_for_inputs(self.inputs_mb, share_mb?))
    }

    /// Keeps the runs to the nodes that have what the task needs.
    pub(crate) fn constrain_to(&self, task: &TaskSpec) {
        self.features.replace(features_for(task));
    }

    /// Fails if Slurm is not there, or the inputs do not fit.
    pub fn check_resources(&self) -> Result<()> {
        self.spool.fresh_slurm_report().context(Self::NOT_RUNNING)?;
        ensure!(
            self.resources.memory_mb.is_none_or(|megabytes| megabytes.0 > self.inputs_mb),
            "the inputs take {} MB of a node's memory; raise resources.memory_mb",
            self.inputs_mb
        );
        Ok(())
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
            && has_all(node, &self.features.borrow())
    }

    fn tool(&self, program: &str) -> Command {
        tool(program, &self.spool.slurm_settings())
    }

    fn sbatch(&self) -> Command {
        let Resources { cpus, gpus, minutes, partition, .. } = &self.resources;
        let memory_mb = self.spool.slurm_report().and_then(|report| self.memory_mb(&report));
        let mut sbatch = self.tool("sbatch");
        if nix::unistd::geteuid().is_root() {
            sbatch.uid(self.sandbox.user.uid).gid(self.sandbox.user.gid);
        }
        // A requeued run would wait for two minutes, whereas the controller requests a new one at
        // once.
        sbatch.args(["--no-requeue", "--chdir=/", "--output=/dev/null"]);
        sbatch.args([
            format!("--nodes={}", self.resources.node_count()),
            format!("--ntasks={}", self.resources.node_count()),
            format!("--cpus-per-task={}", cpus.0),
            format!("--time={}", minutes.0 + SPARE_MINUTES),
        ]);
        sbatch.args((gpus.0 > 0).then(|| format!("--gres=gpu:{}", gpus.0)));
        sbatch.args(memory_mb.map(|megabytes| format!("--mem={megabytes}M")));
        sbatch.args(partition.iter().map(|partition| format!("--partition={partition}")));
        let features = self.features.borrow().join("&");
        sbatch.args((!features.is_empty()).then(|| format!("--constraint={features}")));
        sbatch
    }

    /// Returns the job's queued runs, each with the ID of its Slurm job array. The comment tells
    /// them from the runs of an earlier job with the same number, and the UID from another user's
    /// job that has the same name and comment.
    async fn queue(&self, job: &JobDirectory) -> Result<Vec<(RunId, String)>> {
        let id = format!("{} {}", self.sandbox.user.uid, job.manifest()?.id);
        let mut squeue = self.tool("squeue");
        squeue.args([
            "--all",
            "--array",
            "--noheader",
            "--format=%U %k-%K %F",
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
        self.sandbox.clone()
    }

    fn admit(&self, task: &TaskSpec) -> Result<()> {
        self.constrain_to(task);
        self.spool.slurm_report().map_or(Ok(()), |report| require_features(task, &report))
    }

    async fn try_out(&self) -> Result<()> {
        let Err(refusal) = run_client(self.sbatch().arg("--test-only"), "#!/bin/sh\n").await else {
            return Ok(());
        };
        // Nodes that are only drained for now will do. So will nodes that have not answered Slurm
        // yet, for which it gives the same words as for resources that no node has.
        let said = refusal.to_string();
        let is_away = |node: &SlurmNode| {
            ["not_responding", "down", "drain"].iter().any(|state| node.is(state))
        };
        let may_pass = said.contains("not available (down, drained")
            || (said.contains("node configuration is not available")
                && SlurmNode::list(&self.spool.slurm_settings(), None).await?.iter().any(is_away));
        if may_pass { Ok(()) } else { Err(refusal.context("Slurm refuses the job's resources")) }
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
        // The key is in no command line, and Slurm shows a script only to its user.
        let (setup, verb) = match manifest.task.node_count() {
            1 => (LOAD_ENVIRONMENT, "run"),
            _ => ("", "lead"),
        };
        let script = format!(
            "#!/bin/sh\nexport PATH={SYSTEM_PATH}\n{setup}\n\
             {KEY_VARIABLE}={} exec /usr/bin/rigboot-job {verb} {} \"{batch}-$SLURM_ARRAY_TASK_ID\"\n",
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
    fn a_job_with_volumes_needs_a_node_that_mounts_them_and_with_gpus_a_driver_too() {
        let image = Some(format!("torch@{}", "0".repeat(64)).parse().unwrap());
        let task = TaskSpec { image, cuda: "13.0".parse().ok(), ..TaskSpec::default() };
        for (gpus, nodes, refusal) in [
            (0, ["", "mounts_volumes"], ""),
            (0, ["", "cuda13"], "no node in Slurm can mount volumes"),
            (1, ["cuda13", "mounts_volumes,cuda12"], "driver 580 or newer, and no node has it"),
            (1, ["", "mounts_volumes,cuda12,cuda13"], ""),
        ] {
            let node = |features: &str| {
                let features = Vec::from_iter(features.split(',').map(String::from));
                (features.concat(), Occupancy { features, ..Occupancy::default() })
            };
            let (format, nodes) = (Default::default(), nodes.map(node).into());
            let report = SlurmReport { format, written_ms: 0, roll_ms: 0, nodes };
            let said = require_features(&TaskSpec { gpus, ..task.clone() }, &report).err();
            let said = said.map(|error| error.to_string()).unwrap_or_default();
            assert!(said.contains(refusal) && said.is_empty() == refusal.is_empty(), "{said}");
        }
    }

    #[test]
    fn only_what_an_older_plugin_cannot_run_needs_a_newer_one() {
        let output = |name: &str| [(name.parse().unwrap(), 1)].into();
        let plain = TaskSpec { outputs: output("a/b-1.txt"), ..TaskSpec::default() };
        let node = |feature: &str| {
            (feature.into(), Occupancy { features: vec![feature.into()], ..Occupancy::default() })
        };
        let report = |feature| SlurmReport {
            format: Default::default(),
            written_ms: 0,
            roll_ms: 0,
            nodes: [node(feature)].into(),
        };
        let set = rigboot_spool::runs::OutputSet { pattern: "*".parse().unwrap(), max_bytes: 1 };
        for (task, wanted) in [
            (plain.clone(), ""),
            (TaskSpec { nodes: Some(1), ..plain.clone() }, "runs_ml_jobs"),
            (TaskSpec { output_sets: vec![set], ..plain.clone() }, "runs_ml_jobs"),
            (TaskSpec { outputs: output("a (1)"), ..plain.clone() }, "runs_ml_jobs"),
            (TaskSpec { user: Some("ml1".into()), ..plain.clone() }, "runs_ml_jobs&knows_users"),
        ] {
            assert_eq!(features_for(&task).join("&"), wanted);
            assert_eq!(require_features(&task, &report("old")).is_ok(), wanted.is_empty());
            assert_eq!(require_features(&task, &report(RUNS_ML_JOBS)).is_ok(), task.user.is_none());
        }
    }

    #[test]
    fn large_inputs_get_memory_beyond_the_default() {
        assert_eq!(
            [0, 700, 2000].map(|inputs| memory_for_inputs(inputs, 1400)),
            [None, None, Some(2700)]
        );
    }
}
