//! How a command looks at jobs and cancels them: in the spool if it may, or else through the service.

use std::time::Duration;

use anyhow::{Context, Result};
use rigboot_spool::progress::JobStatus;
use rigboot_spool::{JobDirectory, Spool};
use serde::{Deserialize, Serialize};

use super::client::{Refusal, ServiceClient};
use super::protocol::Request;
use crate::logs::{LogPage, LogQuery};

const RETRY_PERIOD: Duration = Duration::from_secs(1);

/// A job's status, and who is looking after the job.
#[derive(Serialize, Deserialize)]
pub struct JobView {
    pub status: JobStatus,
    /// The service has the job.
    pub is_requested: bool,
    /// The service has the job, and nothing keeps it from going on.
    pub is_under_way: bool,
    pub has_controller: bool,
    pub is_concluded: bool,
}

impl JobView {
    pub(super) fn of(job: &JobDirectory) -> Result<Self> {
        // The status is read last, so that it is final if the job is no longer under way.
        Ok(Self {
            is_requested: job.is_requested(),
            is_under_way: job.is_under_way(),
            has_controller: job.has_controller(),
            is_concluded: job.is_concluded(),
            status: job.status()?,
        })
    }
}

pub(super) fn find(spool: &Spool, number: u32) -> Result<JobDirectory> {
    spool.job(number).with_context(|| format!("there is no job {number}; see `rigboot job status`"))
}

pub(super) fn cancel(job: &JobDirectory) -> Result<JobView> {
    job.cancel()?;
    job.clear_stall();
    JobView::of(job)
}

pub enum JobAccess {
    Direct(Spool),
    Service(ServiceClient),
}

impl JobAccess {
    pub fn to(spool: &Spool) -> Self {
        match spool.is_closed_to_caller() {
            true => Self::Service(ServiceClient::of(spool)),
            false => Self::Direct(spool.clone()),
        }
    }

    pub fn all(&self) -> Result<Vec<JobStatus>> {
        match self {
            Self::Direct(spool) => Ok(spool.jobs().iter().flat_map(JobDirectory::status).collect()),
            Self::Service(client) => client.ask(&Request::List),
        }
    }

    pub fn view(&self, number: u32) -> Result<JobView> {
        match self {
            Self::Direct(spool) => JobView::of(&find(spool, number)?),
            Self::Service(client) => client.ask(&Request::View(number)),
        }
    }

    pub fn cancel(&self, number: u32) -> Result<JobView> {
        match self {
            Self::Direct(spool) => cancel(&find(spool, number)?),
            Self::Service(client) => client.ask(&Request::Cancel(number)),
        }
    }

    pub fn logs(&self, number: u32, query: &LogQuery) -> Result<LogPage> {
        match self {
            Self::Direct(spool) => query.answer(&find(spool, number)?),
            Self::Service(client) => client.ask(&Request::Logs(number, query.clone())),
        }
    }

    /// Repeats a call for as long as the service is away, since jobs outlast its restart.
    pub async fn patiently<T>(&self, mut call: impl FnMut(&Self) -> Result<T>) -> Result<T> {
        let mut has_told = false;
        loop {
            match call(self) {
                Err(error) if matches!(self, Self::Service(_)) && !error.is::<Refusal>() => {
                    if !std::mem::replace(&mut has_told, true) {
                        eprintln!("waiting for the job service");
                    }
                    tokio::time::sleep(RETRY_PERIOD).await;
                }
                outcome => return outcome,
            }
        }
    }
}
