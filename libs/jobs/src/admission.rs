//! Takes a job into the spool, or takes up the job that an output folder belongs to.

use std::collections::{BTreeSet, HashSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rigboot_formats::version::V1;
use rigboot_formats::{Hash, Hex, unix_ms};
use rigboot_spool::cluster::ClusterMember;
use rigboot_spool::progress::{JobState, Progress};
use rigboot_spool::runs::{OutputSet, TaskSpec};
use rigboot_spool::service::JobRequest;
use rigboot_spool::{JobDirectory, JobManifest, JobOwner, NewFiles, Spool};
use serde::{Deserialize, Serialize};

use crate::controller::journal::Journal;
use crate::controller::node_pool_for;
use crate::delivery;
use crate::executor::{Executor, NodeClass, NodeSelector};
use crate::inputs::{InputList, Inputs};
use crate::revision::{StoppedJob, definition_of};
use crate::spec::{Output, Spec};
use crate::submitter::{Bookmark, Step, Submitter};
use crate::volumes::JobVolumes;

/// What a submitter has found in its own files.
#[derive(Serialize, Deserialize)]
pub struct Offer {
    /// The text of the job file.
    pub spec: String,
    pub inputs: InputList,
    pub out: PathBuf,
    pub bookmark: Option<Bookmark>,
}

impl Offer {
    pub fn new(spec: &Spec, inputs: &Inputs, out: &Path) -> Result<Self> {
        let out = std::path::absolute(out)?;
        let bookmark = Bookmark::read(&out)?;
        let mut others = fs::read_dir(&out).into_iter().flatten().flatten();
        ensure!(
            bookmark.is_some() || others.all(|entry| entry.file_name() == ".job"),
            "the folder is not empty; {}",
            remedy_for(&out)
        );
        Ok(Self { spec: spec.text.clone(), inputs: inputs.list.clone(), out, bookmark })
    }
}

pub struct Admission<'a, E, S> {
    pub spec: &'a Spec,
    pub offer: &'a Offer,
    pub owner: Option<JobOwner>,
    pub spool: &'a Spool,
    pub executor: &'a E,
    pub submitter: &'a mut S,
}

pub struct AdmittedJob {
    pub job: JobDirectory,
    pub is_resumed: bool,
    pub secret: Hash,
    /// This is `None` if the job needs no controller of ours: the service has it, or it has ended.
    pub lock: Option<File>,
    /// Garbage collection may have read the spool before the job was in it, and never reads the
    /// spool of a local job.
    _volumes: JobVolumes,
}

impl AdmittedJob {
    /// Leaves the job to the job service.
    pub fn hand_over(&mut self, spec: &Spec, out: &Path) -> Result<()> {
        if let Some(_lock) = self.lock.take() {
            let (spec, out) = (spec.text.clone(), out.into());
            self.job.put_request(&JobRequest { format: V1, spec, secret: self.secret, out })?;
        }
        self.job.clear_stall();
        Ok(())
    }
}

fn require_enough_nodes(spec: &Spec, members: Vec<ClusterMember>) -> Result<()> {
    let pool = node_pool_for(spec, members);
    let count = |class| {
        let selector = NodeSelector { class, avoid: BTreeSet::new() };
        pool.places(&selector, |member| member.sound)
    };
    let workers = count(NodeClass::Workers);
    let copies = spec.verify.redundant().map_or(1, |policy| policy.copies());
    let trust = if spec.verify.trusted.is_some() { " trusted" } else { "" };
    let gpus = if pool.gpus > 0 { format!(" with {} GPUs", pool.gpus) } else { String::new() };
    let nodes = spec.resources.node_count();
    ensure!(
        workers > 0 || nodes == 1,
        "each subtask needs {nodes}{trust} nodes{gpus}, and the fleet has fewer with its resources; see `rigboot job nodes`"
    );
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

fn remedy_for(out: &Path) -> String {
    format!("remove {}, or choose another folder with --out", out.display())
}

impl<E: Executor, S: Submitter> Admission<'_, E, S> {
    pub async fn admit(self) -> Result<AdmittedJob> {
        self.offer.inputs.check()?;
        match self.offer.bookmark.clone() {
            Some(bookmark) => self.reopen(bookmark),
            None => self.create().await,
        }
    }

    fn task(&self) -> TaskSpec {
        let Self { spec, offer, owner, .. } = self;
        let (sets, files): (Vec<_>, Vec<_>) =
            spec.expected().into_iter().partition(|output| output.pattern.is_some());
        let set =
            |Output { pattern, max_bytes, .. }| Some(OutputSet { pattern: pattern?, max_bytes });
        TaskSpec {
            command: spec.command.0.clone(),
            environment: spec.environment(),
            inputs: offer.inputs.files.clone(),
            packs: offer.inputs.packs.clone(),
            outputs: files.into_iter().map(|output| (output.name, output.max_bytes)).collect(),
            output_sets: sets.into_iter().filter_map(set).collect(),
            seconds: 60 * u64::from(spec.resources.minutes.0),
            cpus: spec.resources.cpus.0,
            gpus: spec.resources.gpus.0,
            memory_mb: spec.resources.memory_mb.map(|megabytes| megabytes.0),
            nodes: spec.resources.nodes.map(|nodes| nodes.0),
            user: owner.as_ref().map(|owner| owner.name.clone()),
            ..TaskSpec::default()
        }
    }

    fn copy_inputs(&mut self, task: &TaskSpec, job: &JobDirectory) -> Result<()> {
        let mut seen = HashSet::new();
        let missing = Vec::from_iter(
            task.input_blobs()
                .filter(|blob| seen.insert(blob.hash) && job.open_file(blob.hash).is_err()),
        );
        let mut stored = NewFiles::of(job).sparing_reserve(self.owner.is_some());
        for blob in missing {
            let name = task.inputs.iter().find(|(_, input)| input.blob == blob);
            let name = name.map_or("a folder of inputs", |(name, _)| name.as_str());
            let copy = stored.copy(self.submitter.input(blob)?, blob.size);
            ensure!(
                copy.with_context(|| format!("cannot copy {name}"))? == blob,
                "{name} is changing"
            );
        }
        stored.keep()
    }

    async fn create(mut self) -> Result<AdmittedJob> {
        let Self { spec, executor, .. } = self;
        let volumes = JobVolumes::resolve(spec, &executor.sandbox(), &TaskSpec::default())?;
        let task = volumes.put_into(self.task());
        executor.admit(&task)?;
        require_enough_nodes(spec, executor.members().unwrap_or_default())?;
        executor.try_out().await?;
        self.submitter.take(Step::Folder(PathBuf::new()))?;
        let job = self.spool.create_job()?;
        let lock = Some(job.lock()?);
        match self.fill(&job, task) {
            Ok(secret) => {
                Ok(AdmittedJob { job, is_resumed: false, secret, lock, _volumes: volumes })
            }
            Err(error) => {
                job.discard();
                Err(error)
            }
        }
    }

    /// Returns the job's secret.
    fn fill(&mut self, job: &JobDirectory, task: TaskSpec) -> Result<Hash> {
        let spec = self.spec;
        self.copy_inputs(&task, job)?;
        let (id, secret) = (Hex::random()?, Hex::random()?);
        job.put_progress(&Progress { subtasks: spec.subtasks.count(), ..Progress::default() })?;
        job.put_manifest(&JobManifest {
            format: V1,
            id,
            key: Hex::random()?,
            name: spec.name.clone(),
            submitted_ms: unix_ms(),
            task,
            owner: self.owner.clone(),
        })?;
        self.submitter.take(Step::Bookmark(Bookmark {
            format: V1,
            number: job.number,
            id,
            fingerprint: Hash::of(spec.text.as_bytes()),
            definition: Some(definition_of(spec)?),
            secret,
        }))?;
        Ok(secret)
    }

    /// Takes up an earlier job: to follow it, resume it, retry it or fetch its results.
    fn reopen(mut self, earlier: Bookmark) -> Result<AdmittedJob> {
        let Self { spec, executor, .. } = self;
        let Bookmark { number, id, secret, .. } = earlier;
        let remedy = remedy_for(&self.offer.out);
        let found =
            self.spool.job(number).map(|job| job.manifest().map(|manifest| (job, manifest)));
        let (job, mut manifest) = (found.transpose()?.filter(|(_, manifest)| manifest.id == id))
            .with_context(|| format!("the folder is another job's; {remedy}"))?;
        let uid_of = |owner: &Option<JobOwner>| owner.as_ref().map(|owner| owner.uid);
        ensure!(
            uid_of(&manifest.owner) == uid_of(&self.owner),
            "job {number} is another user's; choose another folder with --out"
        );
        let task = self.task();
        let fingerprint = Hash::of(spec.text.as_bytes());
        let has_changed = earlier.fingerprint != fingerprint
            || manifest.task.inputs != task.inputs
            || manifest.task.packs != task.packs;
        let resumed =
            |job, lock, _volumes| AdmittedJob { job, is_resumed: true, secret, lock, _volumes };
        if job.is_under_way() {
            ensure!(
                !has_changed,
                "job {number} is under way, and its files have changed; undo that, or {remedy}"
            );
            return Ok(resumed(job, None, JobVolumes::default()));
        }
        let lock = job.lock()?;
        if job.is_concluded() {
            let was_waiting = job.has_undelivered_results();
            delivery::deliver_and_mark(&job, self.submitter)?;
            match job.status()?.progress.state {
                _ if job.can_be_retried() => {}
                _ if was_waiting => return Ok(resumed(job, None, JobVolumes::default())),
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
        let volumes = JobVolumes::resolve(spec, &executor.sandbox(), kept)?;
        let task = volumes.put_into(task);
        if has_changed || !task.versions().eq(manifest.task.versions()) {
            executor.admit(&task)?;
            self.copy_inputs(&task, &job)?;
            let definition = earlier.definition;
            let stopped = StoppedJob { job: &job, definition, task: &manifest.task, accepted };
            let held = stopped.require_results_to_hold(spec, &task);
            held.map_err(|error| anyhow!("{error}; to start afresh, {remedy}"))?;
        }
        // Runs of another command or with other inputs must not pass for runs of this one.
        let work_of =
            |task: &TaskSpec| TaskSpec { cpus: 0, gpus: 0, memory_mb: None, ..task.clone() };
        if work_of(&task) != work_of(&manifest.task) {
            job.close_runs()?;
        }
        // The verdicts from before a user became an admin must not begin to count.
        if let Some((owner, now)) = manifest.owner.as_mut().zip(self.owner.clone()) {
            *owner = JobOwner { admin: owner.admin && now.admin, ..now };
        }
        job.put_manifest(&JobManifest { name: spec.name.clone(), task, ..manifest })?;
        let definition = Some(definition_of(spec)?);
        self.submitter.take(Step::Bookmark(Bookmark { fingerprint, definition, ..earlier }))?;
        if job.can_be_retried() {
            self.submitter.take(Step::RemoveReport)?;
            job.retry()?;
        }
        Ok(resumed(job, Some(lock), volumes))
    }
}
