//! Takes a job from its job file to its output folder.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rigboot_delivery::files;
use rigboot_delivery::store::hash_file;
use rigboot_formats::version::V1;
use rigboot_formats::{Hash, Hex};
use rigboot_spool::cluster::ClusterMember;
use rigboot_spool::progress::{JobState, JobStatus, Progress};
use rigboot_spool::runs::{InputFile, TaskSpec};
use rigboot_spool::service::JobRequest;
use rigboot_spool::{JobDirectory, JobManifest, Spool, unix_ms};
use serde::{Deserialize, Serialize};

use crate::controller::journal::Journal;
use crate::controller::node_pool_for;
use crate::executor::{Executor, NodeClass, NodeSelector};
use crate::revision::{StoppedJob, definition_of};
use crate::spec::Spec;
use crate::suspect_marks::SuspectMarks;
use crate::volumes::JobVolumes;
use crate::{delivery, output};

const FOLLOW_PERIOD: Duration = Duration::from_millis(200);

/// This file lies in the output folder, and leads a second `submit` back to the same job.
#[derive(Serialize, Deserialize)]
struct ResumeFile {
    format: V1,
    number: u32,
    id: Hex<16>,
    /// The hash of the job file's text.
    fingerprint: Hash,
    /// The hash of the keys that a retry must leave alone. The first release did not store it.
    definition: Option<Hash>,
    secret: Hash,
}

pub struct Submission {
    spec: Spec,
    out: PathBuf,
    pub job: JobDirectory,
    pub is_resumed: bool,
    secret: Hash,
    /// This is `None` if the job needs no controller of ours: the service has it, or it has ended.
    lock: Option<File>,
    /// Garbage collection may have read the spool before the job was in it, and never reads the
    /// spool of a local job.
    _volumes: JobVolumes,
}

fn resume_file_path(out: &Path) -> PathBuf {
    out.join(".job/bookmark.json")
}

/// Returns the owner and the other facts of the resume file in `out`, if it is this job's.
pub(crate) fn bookmark_of(job: &JobDirectory, out: &Path) -> Result<fs::Metadata> {
    let file = File::open(resume_file_path(out))?;
    let ResumeFile { id, .. } = serde_json::from_reader(&file)?;
    ensure!(id == job.manifest()?.id, "the folder is another job's");
    Ok(file.metadata()?)
}

fn require_enough_nodes(spec: &Spec, members: Vec<ClusterMember>) -> Result<()> {
    let pool = node_pool_for(spec, members);
    let count = |class| {
        let selector = NodeSelector { class, avoid: BTreeSet::new() };
        pool.members
            .borrow()
            .values()
            .filter(|member| member.sound && pool.admits(&selector, member))
            .count()
    };
    let workers = count(NodeClass::Workers);
    let copies = spec.verify.redundant().map_or(1, |policy| policy.copies());
    let trust = if spec.verify.trusted.is_some() { " trusted" } else { "" };
    let gpus = if pool.gpus > 0 { format!(" with {} GPUs", pool.gpus) } else { String::new() };
    ensure!(
        workers >= copies,
        "the job needs {copies}{trust} node{}{gpus}, and the fleet has {workers} with its resources; see `rigboot job nodes`",
        if copies == 1 { "" } else { "s" }
    );
    ensure!(
        !spec.verify.has_audits() || pool.submitter_can_compute() || count(NodeClass::Trusted) > 0,
        "the job's checks need a trusted node{gpus}, and there is none; set trusted = true in the [[node]] entry of one, or check with [verify.redundant]"
    );
    ensure!(
        !spec.verify.needs_a_trusted_checker() || count(NodeClass::Trusted) > 0,
        r#"the job is checked on a trusted node{gpus}, and there is none; set trusted = true in a [[node]] entry, or use on = "submitter""#
    );
    Ok(())
}

fn task_of(spec: &Spec) -> Result<TaskSpec> {
    let input = |path: &Path| {
        let executable = fs::metadata(path)?.permissions().mode() & 0o100 != 0;
        anyhow::Ok(InputFile { blob: hash_file(path)?, executable })
    };
    let inputs = spec.input_paths.iter().map(|(name, path)| Ok((name.clone(), input(path)?)));
    Ok(TaskSpec {
        command: spec.command.0.clone(),
        environment: spec.environment(),
        inputs: inputs.collect::<Result<BTreeMap<_, _>>>()?,
        outputs: spec
            .expected()
            .into_iter()
            .map(|output| (output.name, output.max_bytes))
            .collect(),
        seconds: 60 * u64::from(spec.resources.minutes.0),
        cpus: spec.resources.cpus.0,
        gpus: spec.resources.gpus.0,
        memory_mb: spec.resources.memory_mb.map(|megabytes| megabytes.0),
        ..TaskSpec::default()
    })
}

fn remedy_for(out: &Path) -> String {
    format!("remove {}, or choose another folder with --out", out.display())
}

async fn copy_inputs(spec: &Spec, task: &TaskSpec, job: &JobDirectory) -> Result<()> {
    for (path, input) in spec.input_paths.values().zip(task.inputs.values()) {
        if job.open_file(input.blob.hash).is_err() {
            ensure!(job.copy_in(path).await? == input.blob, "{} is changing", path.display());
        }
    }
    Ok(())
}

impl ResumeFile {
    fn write(&self, out: &Path) -> Result<()> {
        files::replace(resume_file_path(out), 0o600, serde_json::to_vec(self)?)
    }
}

impl Submission {
    /// Returns the spool of a local job, which lies in its output folder.
    pub fn spool_in(out: &Path) -> Spool {
        Spool::at(out.join(".job"))
    }

    /// Returns whether [`Self::open`] would resume or retry an earlier job.
    pub fn is_begun(out: &Path) -> bool {
        resume_file_path(out).exists()
    }

    pub async fn open(
        spec: Spec,
        out: &Path,
        spool: &Spool,
        executor: &impl Executor,
    ) -> Result<Self> {
        let out = std::path::absolute(out)?;
        if Self::is_begun(&out) {
            return Self::reopen(spec, out, spool, executor).await;
        }
        let volumes = JobVolumes::resolve(&spec, executor.sandbox().store(), &TaskSpec::default())?;
        let task = volumes.put_into(task_of(&spec)?);
        let fingerprint = Hash::of(spec.text.as_bytes());
        let definition = Some(definition_of(&spec)?);
        let mut others = fs::read_dir(&out).into_iter().flatten().flatten();
        ensure!(
            others.all(|entry| entry.file_name() == ".job"),
            "the folder is not empty; {}",
            remedy_for(&out)
        );
        executor.admit(&task)?;
        require_enough_nodes(&spec, executor.members().unwrap_or_default())?;
        executor.try_out().await?;
        fs::create_dir_all(&out).with_context(|| format!("cannot create {}", out.display()))?;

        let job = spool.create_job()?;
        let lock = job.lock()?;
        copy_inputs(&spec, &task, &job).await?;
        let id = Hex::random()?;
        let secret = Hex::random()?;
        job.put_progress(&Progress { subtasks: spec.subtasks.count(), ..Progress::default() })?;
        job.put_manifest(&JobManifest {
            format: V1,
            id,
            key: Hex::random()?,
            name: spec.name.clone(),
            submitted_ms: unix_ms(),
            task,
            owner: None,
        })?;
        ResumeFile { format: V1, number: job.number, id, fingerprint, definition, secret }
            .write(&out)?;
        Ok(Self { spec, out, job, is_resumed: false, secret, lock: Some(lock), _volumes: volumes })
    }

    /// Takes up the job that `out` belongs to: to follow it, resume it, retry it or fetch its results.
    async fn reopen(
        spec: Spec,
        out: PathBuf,
        spool: &Spool,
        executor: &impl Executor,
    ) -> Result<Self> {
        let earlier: ResumeFile = files::read_json(resume_file_path(&out))?;
        let ResumeFile { number, id, secret, .. } = earlier;
        let remedy = remedy_for(&out);
        let found = spool.job(number).map(|job| job.manifest().map(|manifest| (job, manifest)));
        let (job, manifest) = (found.transpose()?.filter(|(_, manifest)| manifest.id == id))
            .with_context(|| format!("the folder is another job's; {remedy}"))?;
        let task = task_of(&spec)?;
        let fingerprint = Hash::of(spec.text.as_bytes());
        let has_changed = earlier.fingerprint != fingerprint || manifest.task.inputs != task.inputs;
        let follower = |spec, out, job| {
            let _volumes = JobVolumes::default();
            Self { lock: None, spec, out, job, is_resumed: true, secret, _volumes }
        };
        if job.is_under_way() {
            ensure!(
                !has_changed,
                "job {number} is under way, and its files have changed; undo that, or {remedy}"
            );
            return Ok(follower(spec, out, job));
        }
        let lock = job.lock()?;
        if job.is_concluded() {
            let was_waiting = job.has_undelivered_results();
            delivery::deliver(&job, &out)?;
            SuspectMarks::of(&job)?.put_into(&out)?;
            match job.status()?.progress.state {
                _ if job.can_be_retried() => {}
                _ if was_waiting => {
                    return Ok(follower(spec, out, job));
                }
                JobState::Failed => bail!(
                    "job {number} has failed, and its files are no longer kept for a retry; {remedy}"
                ),
                state => bail!("job {number} is {} already; {remedy}", state.name()),
            }
        }
        let accepted = Journal::open(&job.path("journal"))?.accepted.len();
        // A job that has failed may have been mended by a new version of its image.
        let takes_new_versions = job.can_be_retried() && (accepted == 0 || spec.keep_results);
        let kept = if takes_new_versions { &TaskSpec::default() } else { &manifest.task };
        let volumes = JobVolumes::resolve(&spec, executor.sandbox().store(), kept)?;
        let task = volumes.put_into(task);
        if has_changed || !task.versions().eq(manifest.task.versions()) {
            executor.admit(&task)?;
            let stopped =
                StoppedJob { definition: earlier.definition, task: &manifest.task, accepted };
            let held = stopped.require_results_to_hold(&spec, &task);
            held.map_err(|error| anyhow!("{error}; to start afresh, {remedy}"))?;
            copy_inputs(&spec, &task, &job).await?;
        }
        // Runs of another command or with other inputs must not pass for runs of this one.
        let work_of =
            |task: &TaskSpec| TaskSpec { cpus: 0, gpus: 0, memory_mb: None, ..task.clone() };
        if work_of(&task) != work_of(&manifest.task) {
            job.close_runs()?;
        }
        job.put_manifest(&JobManifest { name: spec.name.clone(), task, ..manifest })?;
        ResumeFile { fingerprint, definition: Some(definition_of(&spec)?), ..earlier }
            .write(&out)?;
        if job.can_be_retried() {
            // A report says that the folder is complete.
            let _ = fs::remove_file(out.join("report.json"));
            job.retry()?;
        }
        Ok(Self { lock: Some(lock), spec, out, job, is_resumed: true, secret, _volumes: volumes })
    }

    /// Runs the job to its end in this process. A job that fails is a status and not an error. After
    /// an error, or if this future is dropped, the job can be resumed.
    pub async fn run(
        self,
        executor: impl Executor,
        on_progress: impl FnMut(&Progress),
    ) -> Result<JobStatus> {
        let Self { spec, out, job, .. } = &self;
        if self.lock.is_some() {
            let progress = output::complete(spec, job, self.secret, executor, on_progress).await?;
            delivery::deliver(job, out)?;
            job.put_progress(&progress)?;
            output::clean_up(job)?;
        }
        SuspectMarks::of(job)?.put_into(out)?;
        job.status()
    }

    /// Leaves the job to the job service.
    pub fn hand_over(&mut self) -> Result<()> {
        if let Some(_lock) = self.lock.take() {
            let (spec, out) = (self.spec.text.clone(), self.out.clone());
            self.job.put_request(&JobRequest { format: V1, spec, secret: self.secret, out })?;
        }
        self.job.clear_stall();
        Ok(())
    }

    /// Leaves the job to the job service, waits for its end, and delivers its results. Returns
    /// early if the job stalls. The job goes on if this future is dropped.
    pub async fn follow(mut self, mut on_progress: impl FnMut(&Progress)) -> Result<JobStatus> {
        let _follower = self.job.follow()?;
        self.hand_over()?;
        let Self { job, out, .. } = &self;
        loop {
            let is_over = !job.is_under_way();
            delivery::deliver(job, out)?;
            if is_over {
                SuspectMarks::of(job)?.put_into(out)?;
                return job.status();
            }
            tokio::time::sleep(FOLLOW_PERIOD).await;
            let progress = job.status()?.progress;
            if progress.state == JobState::Running {
                on_progress(&progress);
            }
        }
    }
}
