//! The routes for all of the cluster's jobs, plain Slurm jobs too, and for what they have used.

use std::sync::Arc;

use anyhow::anyhow;
use axum::Json;
use axum::extract::{Path, Query, State};
use rigboot_api::{JobListing, ListedJob, MAX_ENDED_JOBS, UsageReport, paths};
use rigboot_spool::Spool;
use serde::Deserialize;
use utoipa::IntoParams;

use crate::clock::unix_ms;
use crate::net::http::HttpError;
use crate::status::job_list::{self, JobFilter};
use crate::status::usage;
use crate::store::Store;

#[derive(Deserialize, IntoParams)]
pub struct JobSelection {
    /// Only the jobs of this owner.
    user: Option<String>,
    /// Only the plain Slurm job or job array of this number.
    slurm_job: Option<u32>,
    /// How many of the last ended jobs to add, up to 10,000.
    #[serde(default)]
    ended: usize,
}

/// The jobs that run or wait, and the last that have ended: Rigboot's own, and plain Slurm jobs.
#[utoipa::path(get, path = paths::QUEUE, operation_id = "list_queue", params(JobSelection), responses((status = OK, body = JobListing)))]
pub async fn list(
    State(store): State<Store>,
    State(spool): State<Arc<Spool>>,
    Query(JobSelection { user, slurm_job, ended }): Query<JobSelection>,
) -> Result<Json<JobListing>, HttpError> {
    if ended > MAX_ENDED_JOBS {
        return Err(HttpError::bad_request(anyhow!("ask for at most {MAX_ENDED_JOBS} ended jobs")));
    }
    let filter = JobFilter { owner: user, slurm_job, ended };
    Ok(Json(job_list::list(&store, &spool, filter, unix_ms()).await?))
}

/// Has Slurm cancel anybody's plain job or job array, which takes a few seconds.
#[utoipa::path(post, path = paths::SLURM_JOB_CANCEL, operation_id = "cancel_slurm_job", params(("number" = u32, Path)), responses(
    (status = OK, body = Option<ListedJob>, description = "The job as it stood, or null if the queue is too long to show it"),
))]
pub async fn cancel(
    State(store): State<Store>,
    State(spool): State<Arc<Spool>>,
    Path(number): Path<u32>,
) -> Result<Json<Option<ListedJob>>, HttpError> {
    if spool.fresh_slurm_report().is_none() {
        return Err(HttpError::conflict(anyhow!("Slurm is not running")));
    }
    let filter = JobFilter { owner: None, slurm_job: Some(number), ended: 0 };
    let job = job_list::list(&store, &spool, filter, unix_ms()).await?.jobs.pop();
    if job.is_none() && spool.queue().report().is_none_or(|queue| queue.left_out.is_empty()) {
        let what = format!("plain Slurm job {number} that runs or waits; see `rigboot job list`");
        return Err(HttpError::not_found(what));
    }
    spool.queue().order_cancel(number)?;
    Ok(Json(job))
}

/// The GPU-hours and CPU-hours of each user in each month. Running jobs count up to now.
#[utoipa::path(get, path = paths::USAGE, operation_id = "show_usage", responses((status = OK, body = UsageReport)))]
pub async fn show_usage(
    State(store): State<Store>,
    State(spool): State<Arc<Spool>>,
) -> Result<Json<UsageReport>, HttpError> {
    Ok(Json(usage::report(&store, &spool, unix_ms()).await?))
}
