//! The files of the spool, and who writes them.
//!
//! | below `jobs/` | written by |
//! |---|---|
//! | `roll.json`, `wrong-proofs.json`, `N/results/`, `N/logs/`, and results' files in `N/files/` | the head |
//! | `slurm.json`, `munge.socket`, and the settings of Slurm | the Slurm supervisor |
//! | `service.socket` | the job service, which listed users reach there |
//! | everything else in `N/` | the controller of job N |

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use backon::{BlockingRetryable, ConstantBuilder};
use rigboot_delivery::files;
use rigboot_formats::clock::is_older;
use rigboot_formats::version::V1;
use rigboot_formats::volume::VersionId;
use rigboot_formats::{DataDir, Hash, Hex, Name, Token};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::JobOwner;
use crate::batch_output::OutputSpool;
use crate::cluster::{Membership, SlurmReport};
use crate::progress::{JobState, JobStatus, Progress};
use crate::runs::{RunId, RunOutcome, RunRequest, TaskSpec};

const ENDED_JOBS_KEPT: usize = 200;
/// A failed job's inputs and results take up the head's disk for this long, in case it is retried.
const TIME_TO_RETRY: Duration = Duration::from_secs(30 * 24 * 3600);
/// A new job has no controller for a moment, and must not be taken for abandoned then.
const TIME_TO_LOCK: Duration = Duration::from_secs(120);
/// A process that checks whether a job has a controller holds the job's lock for a moment.
const WHILE_LOCKED: ConstantBuilder =
    ConstantBuilder::new().with_delay(Duration::from_millis(50)).with_max_times(20);

#[derive(Clone)]
pub struct Spool(PathBuf);

/// Everything about a job that never changes.
#[derive(Clone, Serialize, Deserialize)]
pub struct JobManifest {
    pub format: V1,
    /// Tells jobs of the same number apart. Numbers may come again, as on a restored head.
    pub id: Hex<16>,
    /// The token that a node presents in order to work on the job.
    pub key: Token,
    pub name: Name,
    pub submitted_ms: u64,
    pub task: TaskSpec,
    /// A job of root or of the head's user has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owner: Option<JobOwner>,
}

#[derive(Clone)]
pub struct JobDirectory {
    pub number: u32,
    directory: PathBuf,
}

fn write_json(path: PathBuf, value: &impl Serialize) -> Result<()> {
    files::replace(path, 0o644, serde_json::to_vec(value)?)
}

pub(crate) fn names_in<T: std::str::FromStr + Ord>(directory: &Path) -> Vec<T> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut names =
        Vec::from_iter(entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()));
    names.sort();
    names
}

impl Spool {
    pub fn at(directory: PathBuf) -> Self {
        Self(directory)
    }

    pub fn in_data_dir(data: impl Into<DataDir>) -> Self {
        Self(data.into().jobs())
    }

    pub fn slurm_settings(&self) -> PathBuf {
        self.0.join("slurm.conf")
    }

    pub fn munge_socket(&self) -> PathBuf {
        self.0.join("munge.socket")
    }

    pub fn service_socket(&self) -> PathBuf {
        self.0.join("service.socket")
    }

    /// Returns whether the caller must leave all changes to the job service.
    pub fn is_closed_to_caller(&self) -> bool {
        self.0.exists() && nix::unistd::access(&self.0, nix::unistd::AccessFlags::W_OK).is_err()
    }

    pub fn batch_output(&self) -> OutputSpool {
        OutputSpool(self.0.join("output"))
    }

    pub fn membership(&self) -> Result<Membership> {
        files::read_json(self.0.join("roll.json"))
    }

    pub fn put_membership(&self, membership: &Membership) -> Result<()> {
        write_json(self.0.join("roll.json"), membership)
    }

    pub(crate) fn suspect_periods_path(&self) -> PathBuf {
        self.0.join(crate::suspects::PERIODS_FILE)
    }

    pub fn slurm_report(&self) -> Option<SlurmReport> {
        files::read_json(self.0.join("slurm.json")).ok()
    }

    /// Returns `None` if `rigboot slurm` is not running.
    pub fn fresh_slurm_report(&self) -> Option<SlurmReport> {
        self.slurm_report().filter(|report| report.is_fresh(rigboot_formats::unix_ms()))
    }

    pub fn put_slurm_report(&self, report: &SlurmReport) -> Result<()> {
        write_json(self.0.join("slurm.json"), report)
    }

    fn numbered(&self, number: u32) -> JobDirectory {
        JobDirectory { number, directory: self.0.join(number.to_string()) }
    }

    /// Returns all jobs, oldest first.
    pub fn jobs(&self) -> Vec<JobDirectory> {
        names_in(&self.0).into_iter().map(|number| self.numbered(number)).collect()
    }

    pub fn job(&self, number: u32) -> Option<JobDirectory> {
        Some(self.numbered(number)).filter(|job| job.path("ticket.json").exists())
    }

    /// Returns the images and volumes of the jobs that may still run. A job that cannot be read is an
    /// error, since its volumes would otherwise be collected.
    pub fn volumes_in_use(&self) -> Result<BTreeSet<VersionId>> {
        if self.0.try_exists()? {
            fs::read_dir(&self.0).with_context(|| format!("cannot list {}", self.0.display()))?;
        }
        let mut versions = BTreeSet::new();
        let may_run =
            |job: &JobDirectory| !job.is_concluded() || job.can_be_retried() || job.is_requested();
        for job in self.jobs().into_iter().filter(may_run) {
            match job.manifest() {
                Ok(manifest) => versions.extend(manifest.task.versions().cloned()),
                Err(_) if job.path("ticket.json").try_exists().is_ok_and(|exists| !exists) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(versions)
    }

    /// Removes old jobs, and makes a directory for a new one. Others see it once it has its
    /// manifest.
    pub fn create_job(&self) -> Result<JobDirectory> {
        let ended = |job: &&JobDirectory| {
            job.status().is_ok_and(|status| status.progress.state.has_ended())
                && !job.has_undelivered_results()
                && !job.is_requested()
                && !job.can_be_retried()
        };
        let jobs = self.jobs();
        let old = jobs.iter().rev().filter(ended).skip(ENDED_JOBS_KEPT);
        let abandoned = jobs.iter().filter(|job| job.is_abandoned());
        for job in old.chain(abandoned) {
            let _ = fs::remove_dir_all(&job.directory);
        }
        let is_old = |at: SystemTime| is_older(at, TIME_TO_RETRY, SystemTime::now());
        for job in jobs.iter().filter(|job| job.progress_time().is_some_and(is_old)) {
            if job.can_be_retried() {
                let _ = job.cancel();
            }
        }
        loop {
            let job = self.numbered(self.jobs().last().map_or(1, |last| last.number + 1));
            let made = fs::create_dir_all(&self.0)
                .and_then(|()| DirBuilder::new().mode(0o700).create(&job.directory));
            match made {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => continue,
                made => made.with_context(|| format!("cannot write to {}", self.0.display()))?,
            }
            for part in JobDirectory::RUN_DATA {
                fs::create_dir(job.path(part))?;
            }
            if nix::unistd::geteuid().is_root() {
                // The head's user owns the spool, and must get into root's jobs.
                let head = Some(fs::metadata(&self.0)?.uid());
                (JobDirectory::RUN_DATA.iter().chain(&["."]))
                    .try_for_each(|part| chown(job.path(part), head, None))?;
            }
            return Ok(job);
        }
    }
}

impl JobDirectory {
    const RUN_DATA: [&str; 3] = ["batches", "files", "results"];

    pub fn path(&self, part: &str) -> PathBuf {
        self.directory.join(part)
    }

    pub fn manifest(&self) -> Result<JobManifest> {
        files::read_json(self.path("ticket.json"))
    }

    pub fn put_manifest(&self, manifest: &JobManifest) -> Result<()> {
        write_json(self.path("ticket.json"), manifest)
    }

    /// Makes the caller the job's controller for as long as it keeps the returned file open.
    pub fn lock(&self) -> Result<File> {
        let lock = File::create(self.path("lock"))?;
        let locked = (|| lock.try_lock()).retry(WHILE_LOCKED).call();
        ensure!(locked.is_ok(), "job {} is running already; see `rigboot job status`", self.number);
        Ok(lock)
    }

    /// Returns whether the job's submission broke off before it wrote the manifest.
    fn is_abandoned(&self) -> bool {
        let made = fs::metadata(&self.directory).and_then(|metadata| metadata.modified());
        self.path("ticket.json").try_exists().is_ok_and(|exists| !exists)
            && made.is_ok_and(|at| is_older(at, TIME_TO_LOCK, SystemTime::now()))
            && !self.has_controller()
    }

    pub fn has_controller(&self) -> bool {
        File::open(self.path("lock")).is_ok_and(|lock| lock.try_lock_shared().is_err())
    }

    pub fn put_progress(&self, progress: &Progress) -> Result<()> {
        write_json(self.path("progress.json"), progress)
    }

    pub fn progress_time(&self) -> Option<SystemTime> {
        fs::metadata(self.path("progress.json")).and_then(|file| file.modified()).ok()
    }

    pub fn status(&self) -> Result<JobStatus> {
        // The lock is checked first, so that a job which ends meanwhile is not taken for paused.
        let has_controller = self.has_controller();
        let mut progress: Progress = files::read_json(self.path("progress.json"))?;
        if !progress.state.has_ended() && !has_controller {
            progress.state =
                if self.is_cancelled() { JobState::Cancelled } else { JobState::Paused };
        }
        self.explain_wait(&mut progress);
        let JobManifest { name, submitted_ms, task, owner, .. } = self.manifest()?;
        let TaskSpec { image, volumes, .. } = task;
        let (number, owner) = (self.number, owner.map(|owner| owner.name));
        let mut status = JobStatus { number, name, owner, submitted_ms, image, volumes, progress };
        if status.progress.state.has_ended() {
            self.warn_of_suspect_results(&mut status);
        }
        Ok(status)
    }

    /// Has the job stop. A job that has failed gives up the files that it has kept for a retry.
    pub fn cancel(&self) -> Result<()> {
        if self.can_be_retried() {
            // The head may not be allowed to lock the job, but it can see a retry that has begun.
            ensure!(!self.has_controller(), "job {} is in use by `submit`; try again", self.number);
            files::replace(self.path("cancel"), 0o644, "")?;
            self.remove_run_data();
            return Ok(());
        }
        let state = self.status()?.progress.state;
        ensure!(!state.has_ended(), "job {} is {} already", self.number, state.name());
        files::replace(self.path("cancel"), 0o644, "")
    }

    /// Returns whether a controller has brought the job to its end. That has not happened for a job
    /// that was cancelled while it was paused.
    pub fn is_concluded(&self) -> bool {
        files::read_json::<Progress>(self.path("progress.json"))
            .is_ok_and(|progress| progress.state.has_ended())
    }

    pub fn is_cancelled(&self) -> bool {
        self.path("cancel").exists()
    }

    /// Returns whether the job has failed, and still has its inputs and its accepted results.
    pub fn can_be_retried(&self) -> bool {
        self.status().is_ok_and(|status| status.progress.state == JobState::Failed)
            && self.path("files").exists()
            && !self.is_cancelled()
    }

    /// Makes a failed job a paused one. Its next controller keeps the results in the journal, and
    /// gives every other subtask new runs. The caller must hold the job's lock.
    pub fn retry(&self) -> Result<()> {
        self.close_runs()?;
        let progress = self.status()?.progress;
        self.put_progress(&Progress {
            state: JobState::Running,
            cause: None,
            log: None,
            ..progress
        })
    }

    /// Forgets all run requests, so that no node gets one and no controller takes up its outcome.
    pub fn close_runs(&self) -> Result<()> {
        let mut batches = self.batches();
        // The last batch stays, empty, so that no run's name is given out twice.
        let Some(last) = batches.pop() else { return Ok(()) };
        for batch in batches {
            fs::remove_file(self.path(&format!("batches/{batch}")))?;
        }
        self.put_batch(last, &[])
    }

    /// Removes the batches, files and results. After that, no node can get a run or upload a
    /// result.
    pub fn remove_run_data(&self) {
        for part in Self::RUN_DATA {
            let _ = fs::remove_dir_all(self.path(part));
        }
    }

    pub fn batches(&self) -> Vec<u32> {
        names_in(&self.path("batches"))
    }

    pub fn batch(&self, number: u32) -> Result<Vec<RunRequest>> {
        files::read_json(self.path(&format!("batches/{number}")))
    }

    pub fn put_batch(&self, number: u32, requests: &[&RunRequest]) -> Result<()> {
        write_json(self.path(&format!("batches/{number}")), &requests)
    }

    /// Drafts are world-readable, because the head may run as root and the controller as another
    /// user. The mode of the job's directory keeps everyone else out.
    pub(crate) fn draft_in(&self, part: &str) -> std::io::Result<NamedTempFile> {
        tempfile::Builder::new()
            .permissions(Permissions::from_mode(0o644))
            .tempfile_in(self.path(part))
    }

    fn result_path(&self, run: RunId) -> PathBuf {
        self.path(&format!("results/{run}"))
    }

    pub fn ended_runs(&self) -> Vec<RunId> {
        names_in(&self.path("results"))
    }

    pub fn has_result(&self, run: RunId) -> bool {
        self.result_path(run).exists()
    }

    /// Returns when the run's outcome was stored, by the head's clock.
    pub fn result_time_ms(&self, run: RunId) -> u64 {
        let time = fs::metadata(self.result_path(run)).and_then(|file| file.modified()).ok();
        let since = time.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
        since.map_or_else(rigboot_formats::unix_ms, |since| since.as_millis() as u64)
    }

    pub fn result(&self, run: RunId) -> Result<RunOutcome> {
        files::read_json(self.result_path(run))
    }

    /// Stores a run's outcome, unless it has one. The outcome and its files are on disk on return.
    pub fn put_result(&self, run: RunId, outcome: &RunOutcome) -> Result<()> {
        self.sync_files()?;
        let mut draft = self.draft_in("results")?;
        draft.write_all(&serde_json::to_vec(outcome)?)?;
        draft.as_file().sync_all()?;
        match draft.persist_noclobber(self.result_path(run)) {
            Err(refusal) if refusal.error.kind() != ErrorKind::AlreadyExists => Err(refusal.into()),
            _ => Ok(File::open(self.path("results"))?.sync_all()?),
        }
    }

    pub fn file_path(&self, hash: Hash) -> PathBuf {
        self.path(&format!("files/{hash}"))
    }

    /// Opens a stored file. It follows no symbolic link, which could lead the head to its own keys.
    pub fn open_file(&self, hash: Hash) -> Result<File> {
        let mut options = OpenOptions::new();
        let file =
            options.read(true).custom_flags(nix::libc::O_NOFOLLOW).open(self.file_path(hash));
        file.with_context(|| format!("job {} has lost its file {}", self.number, hash.short()))
    }

    /// Puts the names of the stored files on disk.
    pub(crate) fn sync_files(&self) -> Result<()> {
        Ok(File::open(self.path("files"))?.sync_all()?)
    }

    /// Removes a job whose submission has failed.
    pub fn discard(self) {
        let _ = fs::remove_dir_all(self.directory);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_volumes_of_jobs_that_may_run_are_in_use_and_a_damaged_job_is_not_passed_over() {
        let directory = tempfile::tempdir().unwrap();
        let spool = Spool::at(directory.path().join("jobs"));
        assert_eq!(spool.volumes_in_use().unwrap(), [].into());
        let [image, model] =
            [b"a", b"b"].map(|text| VersionId { name: Name::default(), hash: Hash::of(text) });
        let [job, unfinished] = [(); 2].map(|()| spool.create_job().unwrap());
        let volumes = vec![model.clone()];
        job.put_manifest(&JobManifest {
            format: V1,
            id: Hex::random().unwrap(),
            key: Hex::random().unwrap(),
            name: Name::default(),
            submitted_ms: 0,
            task: TaskSpec { image: Some(image.clone()), volumes, ..TaskSpec::default() },
            owner: None,
        })
        .unwrap();
        assert_eq!(spool.volumes_in_use().unwrap(), [image, model].into());
        job.put_progress(&Progress { state: JobState::Done, ..Progress::default() }).unwrap();
        assert_eq!(spool.volumes_in_use().unwrap(), [].into());
        fs::write(unfinished.path("ticket.json"), "{").unwrap();
        assert!(spool.volumes_in_use().is_err());
    }

    #[test]
    fn what_a_broken_submission_left_goes_with_the_next() {
        let directory = tempfile::tempdir().unwrap();
        let spool = Spool::at(directory.path().into());
        let [left, copying, fresh] = [(); 3].map(|()| spool.create_job().unwrap());
        let _lock = copying.lock().unwrap();
        for job in [&left, &copying] {
            File::open(&job.directory).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
        }
        spool.create_job().unwrap();
        assert_eq!([left, copying, fresh].map(|job| job.directory.exists()), [false, true, true]);
    }
}
