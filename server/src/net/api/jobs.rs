//! The routes for jobs, and for the nodes that take them.

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::{Extension, Json};
use rigboot_api::{NodeId, paths};
use rigboot_spool::cluster::ClusterMember;
use rigboot_spool::progress::JobStatus;
use rigboot_spool::{JobDirectory, Spool};

use super::access::ApiCaller;
use super::lookup::{ActionResult, NodeLookup, NodePath};
use crate::control::slurm::SlurmMembers;
use crate::net::http::HttpError;
use crate::state::reputation::Reputations;

const JOBS_LISTED: usize = 50;

fn find(spool: &Spool, number: u32) -> Result<JobDirectory, HttpError> {
    spool.job(number).ok_or_else(|| HttpError::not_found(format!("job {number}")))
}

fn owns(caller: &ApiCaller, job: &JobDirectory) -> bool {
    let ApiCaller::User { uid, .. } = caller else { return false };
    job.manifest().is_ok_and(|manifest| manifest.owner.is_some_and(|owner| owner.uid == *uid))
}

/// A token that is no admin's sees the output only of jobs that have no owner.
fn status_for(caller: &ApiCaller, job: &JobDirectory) -> anyhow::Result<JobStatus> {
    let status = job.status()?;
    let is_open = matches!(caller, ApiCaller::Token { .. }) && status.owner.is_none();
    let sees_all = caller.is_admin() || is_open || owns(caller, job);
    Ok(if sees_all { status } else { status.without_output() })
}

/// The last 50 jobs, newest first. Of their nodes, only those that were caught are listed.
#[utoipa::path(get, path = paths::JOBS, operation_id = "list_jobs", responses((status = OK, body = [JobStatus])))]
pub async fn list(
    State(spool): State<Arc<Spool>>,
    Extension(caller): Extension<ApiCaller>,
) -> Json<Vec<JobStatus>> {
    let brief = |mut status: JobStatus| {
        status.progress.nodes.retain(|_, tally| tally.caught.is_some());
        status
    };
    let jobs = spool.jobs();
    let statuses = jobs.iter().rev().flat_map(|job| status_for(&caller, job));
    Json(statuses.map(brief).take(JOBS_LISTED).collect())
}

/// How a job stands, and what each node has done in it.
#[utoipa::path(get, path = paths::JOB, operation_id = "show_job", params(("number" = u32, Path)), responses((status = OK, body = JobStatus)))]
pub async fn show(
    State(spool): State<Arc<Spool>>,
    Extension(caller): Extension<ApiCaller>,
    Path(number): Path<u32>,
) -> Result<Json<JobStatus>, HttpError> {
    Ok(Json(status_for(&caller, &find(&spool, number)?)?))
}

/// Has a job stop. Its accepted results are delivered; if it was paused, when it is submitted again.
#[utoipa::path(post, path = paths::JOB_CANCEL, operation_id = "cancel_job", params(("number" = u32, Path)), responses((status = OK, body = JobStatus)))]
pub async fn cancel(
    State(spool): State<Arc<Spool>>,
    Extension(caller): Extension<ApiCaller>,
    Path(number): Path<u32>,
) -> Result<Json<JobStatus>, HttpError> {
    let job = find(&spool, number)?;
    if !caller.is_admin() && !owns(&caller, &job) {
        return Err(HttpError::forbidden("only the job's owner or an admin may cancel it"));
    }
    job.cancel().map_err(HttpError::conflict)?;
    Ok(Json(status_for(&caller, &job)?))
}

/// The nodes that have the plugin `slurm`, with their reputations.
#[utoipa::path(get, path = paths::JOB_NODES, responses((status = OK, body = [ClusterMember])))]
pub async fn members(State(members): State<Arc<SlurmMembers>>) -> Json<Vec<ClusterMember>> {
    Json(members.get())
}

/// Lets a node that returned a wrong result take jobs again. Its reputation stays low.
#[utoipa::path(post, path = paths::NODE_PARDON, params(NodePath), responses((status = OK, body = NodeId)))]
pub async fn pardon(
    State(lookup): State<Arc<NodeLookup>>,
    State(reputations): State<Arc<Reputations>>,
    Path(path): Path<NodePath>,
) -> ActionResult {
    lookup.act(&path.node, |mac| reputations.pardon(mac)).await
}
