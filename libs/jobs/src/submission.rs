//! Takes a job from its job file to its output folder, for a submitter who may write to the spool.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use rigboot_spool::progress::{JobState, JobStatus, Progress};
use rigboot_spool::{JobDirectory, Spool};

use crate::admission::{Admission, AdmittedJob, Offer};
use crate::executor::Executor;
use crate::inputs::Inputs;
use crate::spec::Spec;
use crate::submitter::{Bookmark, OwnFiles};
use crate::{delivery, output};

const FOLLOW_PERIOD: Duration = Duration::from_millis(200);

pub struct Submission {
    spec: Spec,
    files: OwnFiles,
    admitted: AdmittedJob,
}

impl Submission {
    /// Returns the spool of a local job, which lies in its output folder.
    pub fn spool_in(out: &Path) -> Spool {
        Spool::at(out.join(".job"))
    }

    /// Returns whether [`Self::open`] would resume or retry an earlier job.
    pub fn is_begun(out: &Path) -> bool {
        Bookmark::path_in(out).exists()
    }

    pub async fn open(
        spec: Spec,
        out: &Path,
        spool: &Spool,
        executor: &impl Executor,
    ) -> Result<Self> {
        let inputs = Inputs::read(&spec)?;
        Self::with_inputs(spec, inputs, out, spool, executor).await
    }

    pub async fn with_inputs(
        spec: Spec,
        inputs: Inputs,
        out: &Path,
        spool: &Spool,
        executor: &impl Executor,
    ) -> Result<Self> {
        let offer = &Offer::new(&spec, &inputs, out)?;
        let mut files = OwnFiles { out: offer.out.clone(), inputs };
        let submitter = &mut files;
        let admission = Admission { spec: &spec, offer, owner: None, spool, executor, submitter };
        let admitted = admission.admit().await?;
        Ok(Self { spec, files, admitted })
    }

    pub fn job(&self) -> &JobDirectory {
        &self.admitted.job
    }

    pub fn is_resumed(&self) -> bool {
        self.admitted.is_resumed
    }

    /// Runs the job to its end in this process. A job that fails is a status and not an error. After
    /// an error, or if this future is dropped, the job can be resumed.
    pub async fn run(
        mut self,
        executor: impl Executor,
        on_progress: impl FnMut(&Progress),
    ) -> Result<JobStatus> {
        let AdmittedJob { job, secret, lock, .. } = &self.admitted;
        if lock.is_some() {
            let progress =
                output::complete(&self.spec, job, *secret, executor, on_progress).await?;
            delivery::deliver(job, &mut self.files)?;
            job.put_progress(&progress)?;
            output::clean_up(job)?;
        }
        delivery::deliver_and_mark(job, &mut self.files)?;
        job.status()
    }

    /// Leaves the job to the job service.
    pub fn hand_over(&mut self) -> Result<()> {
        self.admitted.hand_over(&self.spec, &self.files.out)
    }

    /// Leaves the job to the job service, waits for its end, and delivers its results. Returns
    /// early if the job stalls. The job goes on if this future is dropped.
    pub async fn follow(mut self, mut on_progress: impl FnMut(&Progress)) -> Result<JobStatus> {
        let _follower = self.job().follow()?;
        self.hand_over()?;
        let job = &self.admitted.job;
        while job.is_under_way() {
            delivery::deliver(job, &mut self.files)?;
            tokio::time::sleep(FOLLOW_PERIOD).await;
            let progress = job.status()?.progress;
            if progress.state == JobState::Running {
                on_progress(&progress);
            }
        }
        delivery::deliver_and_mark(job, &mut self.files)?;
        job.status()
    }
}
