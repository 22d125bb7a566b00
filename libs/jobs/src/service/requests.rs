//! What the job service does for a listed user, and what it refuses.

use std::io::{Read, Seek, SeekFrom};

use anyhow::{Context, Result, ensure};
use rigboot_formats::{Blob, DataDir};
use rigboot_spool::{JobDirectory, JobOwner, Spool};
use rigboot_team::ServiceDirectory;
use rigboot_team::accounts::Account;
use rigboot_team::audit::Outcome;

use super::access::{JobView, cancel, find};
use super::protocol::{Connection, OutputPart, Reply, Request, Submitted};
use crate::admission::{Admission, Offer};
use crate::delivery;
use crate::slurm::SlurmExecutor;
use crate::slurm::batch_output::harmless_name;
use crate::spec::Spec;
use crate::submitter::{Step, Submitter};

/// Each job has a controller, which is a process on the head.
const MAX_JOBS_PER_USER: usize = 100;

impl Submitter for Connection {
    fn take_with(&mut self, step: Step, body: &mut dyn Read) -> Result<()> {
        let size = step.body_size();
        self.send(&Reply::<()>::Take(step))?;
        self.send_bytes(body, size)?;
        self.receive_from_user()
    }

    fn input(&mut self, blob: Blob) -> Result<Box<dyn Read + '_>> {
        self.send(&Reply::<()>::Send(blob))?;
        Ok(Box::new(&mut self.0))
    }
}

pub(super) struct Caller<'a> {
    pub data: &'a DataDir,
    pub account: &'a Account,
    pub spool: Spool,
}

impl Caller<'_> {
    pub fn answer(&self, request: Request, connection: &mut Connection) -> Result<()> {
        match request {
            Request::Submit(offer) => {
                let submitted = self.submit(&offer, connection);
                let number = submitted.as_ref().map(|job| format!(" {}", job.number));
                self.audit(&format!("job submit{}", number.unwrap_or_default()), &submitted);
                connection.send(&Reply::Done(submitted?))
            }
            Request::List => {
                let jobs = self.spool.jobs();
                let views = jobs.iter().flat_map(|job| self.view(job));
                connection.send(&Reply::Done(Vec::from_iter(views.map(|view| view.status))))
            }
            Request::View(number) => {
                connection.send(&Reply::Done(self.view(&find(&self.spool, number)?)?))
            }
            Request::Cancel(number) => connection.send(&Reply::Done(self.cancel(number)?)),
            Request::Logs(number, query) => {
                let job = find(&self.spool, number)?;
                self.require_control(&job, "read its logs")?;
                connection.send(&Reply::Done(query.answer(&job)?))
            }
            Request::Fetch(number, id) => {
                let job = find(&self.spool, number)?;
                ensure!(self.owns(&job) && job.manifest()?.id == id, "the folder is another job's");
                delivery::deliver_and_mark(&job, connection)?;
                connection.send(&Reply::Done(()))
            }
            Request::Output(slurm_job) => {
                self.send_output(slurm_job, connection)?;
                connection.send(&Reply::Done(()))
            }
        }
    }

    fn owns(&self, job: &JobDirectory) -> bool {
        let owner = job.manifest().ok().and_then(|manifest| manifest.owner);
        owner.is_some_and(|owner| owner.uid == self.account.uid)
    }

    fn controls(&self, job: &JobDirectory) -> bool {
        self.account.admin || self.owns(job)
    }

    fn require_control(&self, job: &JobDirectory, action: &str) -> Result<()> {
        let number = job.number;
        ensure!(
            self.controls(job),
            "job {number} is not yours; only its owner or an admin may {action}"
        );
        Ok(())
    }

    fn view(&self, job: &JobDirectory) -> Result<JobView> {
        let view = JobView::of(job)?;
        match self.controls(job) {
            true => Ok(view),
            false => Ok(JobView { status: view.status.without_output(), ..view }),
        }
    }

    fn record(&self, request: &str, outcome: Outcome) {
        if let Err(error) =
            ServiceDirectory::of(self.data).audit(&self.account.name, request, outcome)
        {
            eprintln!("cannot write to the audit log: {error:#}");
        }
    }

    fn audit<T>(&self, request: &str, outcome: &Result<T>) {
        self.record(request, if outcome.is_ok() { Outcome::Done } else { Outcome::Failed });
    }

    fn cancel(&self, number: u32) -> Result<JobView> {
        let (job, request) = (find(&self.spool, number)?, format!("job cancel {number}"));
        let allowed = self.require_control(&job, "cancel it");
        allowed.inspect_err(|_| self.record(&request, Outcome::Forbidden))?;
        let cancelled = cancel(&job);
        self.audit(&request, &cancelled);
        cancelled
    }

    fn submit(&self, offer: &Offer, submitter: &mut Connection) -> Result<Submitted> {
        let Account { name, uid, gid, admin, .. } = self.account.clone();
        let owner = Some(JobOwner { name: name.to_string(), uid, gid, admin });
        let spec = &Spec::from_text(&offer.spec)?;
        offer.inputs.check()?;
        let executor =
            SlurmExecutor::new(self.data, spec.resources.clone(), offer.inputs.memory_bytes());
        let executor = &executor.for_owner(owner.as_ref());
        let earlier = offer.bookmark.as_ref().and_then(|bookmark| self.spool.job(bookmark.number));
        if earlier.is_none_or(|job| !job.is_requested()) {
            let jobs = self.spool.jobs();
            ensure!(
                jobs.iter().filter(|job| job.is_requested() && self.owns(job)).count()
                    < MAX_JOBS_PER_USER,
                "you have {MAX_JOBS_PER_USER} jobs under way; wait for one, or make a sweep of them"
            );
        }
        if offer.bookmark.is_none() {
            executor.check_resources()?;
        }
        let admission = Admission { spec, offer, owner, spool: &self.spool, executor, submitter };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let mut admitted = runtime.block_on(admission.admit())?;
        admitted.hand_over(spec, &offer.out)?;
        Ok(Submitted { number: admitted.job.number, is_resumed: admitted.is_resumed })
    }

    /// Output leaves the spool as it is saved, so not even an admin gets another user's.
    fn send_output(&self, slurm_job: u32, connection: &mut Connection) -> Result<()> {
        for stored in self.spool.batch_output().all()? {
            let file = &stored.file;
            if file.uid != self.account.uid || ![file.job, file.submitted_as].contains(&slurm_job) {
                continue;
            }
            stored.save_with(|mut data, range| {
                let (name, offset, size) =
                    (harmless_name(file), range.start, range.end - range.start);
                connection.send(&Reply::<()>::Append(OutputPart {
                    name,
                    job: file.job,
                    offset,
                    size,
                }))?;
                data.seek(SeekFrom::Start(offset))?;
                connection.send_bytes(&mut data, size)?;
                connection.receive_from_user().context("the output was not saved")
            })?;
        }
        Ok(())
    }
}
