//! A job from its file to its output folder.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rigboot_delivery::files;
use rigboot_delivery::store::hash_file;
use rigboot_formats::version::V1;
use rigboot_formats::{Hash, Hex};
use rigboot_spool::cluster::ClusterMember;
use rigboot_spool::progress::{JobState, JobStatus, Progress};
use rigboot_spool::runs::{InputFile, TaskSpec};
use rigboot_spool::{JobDirectory, JobManifest, Spool, unix_ms};
use serde::{Deserialize, Serialize};

use crate::executor::{Circle, Executor, Placement};
use crate::output;
use crate::referee::{Failure, Referee, crew_for};
use crate::spec::Spec;

/// Lies in the output folder, and leads a second `submit` back to the job.
#[derive(Serialize, Deserialize)]
struct Bookmark {
    format: V1,
    number: u32,
    id: Hex<16>,
    /// Of the job file's text.
    fingerprint: Hash,
    secret: Hash,
}

pub struct Submission {
    spec: Spec,
    out: PathBuf,
    pub job: JobDirectory,
    pub is_resumed: bool,
    secret: Hash,
    _claim: File,
}

fn bookmark_path(out: &Path) -> PathBuf {
    out.join(".job/bookmark.json")
}

pub(crate) fn require_a_fit_fleet(spec: &Spec, members: Vec<ClusterMember>) -> Result<()> {
    let crew = crew_for(spec, members);
    let count = |circle| {
        let placement = Placement { circle, avoid: BTreeSet::new() };
        crew.members
            .borrow()
            .values()
            .filter(|own| own.sound && crew.admits(&placement, own))
            .count()
    };
    let (workers, copies) =
        (count(Circle::Workers), spec.verify.redundant().map_or(1, |own| own.copies()));
    let trust = if spec.verify.trusted.is_some() { " trusted" } else { "" };
    let gpus = if crew.gpus > 0 { format!(" with {} GPUs", crew.gpus) } else { String::new() };
    ensure!(
        workers >= copies,
        "the job needs {copies}{trust} node{}{gpus}, and the fleet has {workers} with its resources; see `rigboot job nodes`",
        if copies == 1 { "" } else { "s" }
    );
    ensure!(
        !spec.verify.needs_a_trusted_checker() || count(Circle::Trusted) > 0,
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
    })
}

impl Submission {
    /// The spool of a job that needs no head.
    pub fn spool_in(out: &Path) -> Spool {
        Spool::at(out.join(".job"))
    }

    /// Whether [`Self::open`] would go on with an earlier job.
    pub fn is_begun(out: &Path) -> bool {
        bookmark_path(out).exists()
    }

    pub async fn open(
        spec: Spec,
        out: &Path,
        spool: &Spool,
        members: Vec<ClusterMember>,
    ) -> Result<Self> {
        let (out, task) = (std::path::absolute(out)?, task_of(&spec)?);
        let fingerprint = Hash::of(spec.text.as_bytes());
        let remedy = || format!("remove {}, or choose another folder with --out", out.display());
        if Self::is_begun(&out) {
            let Bookmark { number, id, fingerprint: earlier, secret, .. } =
                files::read_json(bookmark_path(&out))?;
            let found = spool.job(number).map(|job| job.manifest().map(|manifest| (job, manifest)));
            let (job, manifest) = (found.transpose()?.filter(|(_, manifest)| manifest.id == id))
                .with_context(|| format!("the folder is another job's; {}", remedy()))?;
            let state = job.status()?.progress.state;
            ensure!(!job.is_delivered(), "job {number} is {} already; {}", state.name(), remedy());
            ensure!(
                earlier == fingerprint && manifest.task.inputs == task.inputs,
                "the job has changed since it was begun; undo that, or {}",
                remedy()
            );
            return Ok(Self { _claim: job.claim()?, spec, out, job, is_resumed: true, secret });
        }
        let mut others = fs::read_dir(&out).into_iter().flatten().flatten();
        ensure!(
            others.all(|entry| entry.file_name() == ".job"),
            "the folder is not empty; {}",
            remedy()
        );
        require_a_fit_fleet(&spec, members)?;
        fs::create_dir_all(&out).with_context(|| format!("cannot create {}", out.display()))?;

        let job = spool.create_job()?;
        let claim = job.claim()?;
        for (path, input) in spec.input_paths.values().zip(task.inputs.values()) {
            ensure!(job.copy_in(path).await? == input.blob, "{} is changing", path.display());
        }
        let (id, secret, name) = (Hex::random()?, Hex::random()?, spec.name.clone());
        job.put_progress(&Progress { subtasks: spec.subtasks.count(), ..Progress::default() })?;
        job.put_manifest(&JobManifest {
            format: V1,
            id,
            key: Hex::random()?,
            name,
            submitted_ms: unix_ms(),
            task,
        })?;
        let bookmark = Bookmark { format: V1, number: job.number, id, fingerprint, secret };
        files::replace(bookmark_path(&out), 0o600, serde_json::to_vec(&bookmark)?)?;
        Ok(Self { spec, out, job, is_resumed: false, secret, _claim: claim })
    }

    /// A job that fails is no error. After an error, or if this is dropped, it can be resumed.
    pub async fn run(
        self,
        executor: impl Executor,
        tell: impl FnMut(&Progress),
    ) -> Result<JobStatus> {
        let Self { spec, out, job, .. } = &self;
        let referee = Referee::new(spec, job, self.secret, executor)?;
        let failure_of = |error: anyhow::Error| error.downcast::<Failure>();
        let mut ending =
            referee.judge_all(tell).await.map(Ok).or_else(|error| failure_of(error).map(Err))?;
        referee.stop().await;
        let progress = Progress { cause: None, ..referee.progress() };
        let accepted = referee.ledger.into_inner().accepted;
        output::deliver(spec, job, &accepted, out)?;
        if let (Ok(JobState::Done), Some(merge)) = (&ending, &spec.merge)
            && let Err(error) = output::merge(merge, job, out).await
        {
            ending = Err(failure_of(error)?);
        }
        let progress = match ending {
            Ok(state) => Progress { state, ..progress },
            Err(Failure { cause, log }) => {
                let log = Some(log).filter(|log| !log.is_empty());
                Progress { state: JobState::Failed, cause: Some(cause), log, ..progress }
            }
        };
        let status = JobStatus { progress, ..job.status()? };
        output::report(&status, &accepted, out)?;
        job.put_progress(&status.progress)?;
        job.drop_bulk();
        // Some file systems have no owners.
        let _ = output::hand_over(out);
        Ok(status)
    }
}
