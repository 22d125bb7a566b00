use axum::Json;
use axum::extract::{Path, State};
use rigboot_spool::Job;
use rigboot_spool::cluster::Member;
use rigboot_spool::progress::JobStatus;

use super::Shared;
use super::nodes::{Acted, NodePath, act};
use super::types::NodeId;
use crate::Head;
use crate::http::Failure;

const JOBS_LISTED: usize = 50;

fn find(head: &Head, number: u32) -> Result<Job, Failure> {
    head.jobs.spool.job(number).ok_or_else(|| Failure::not_found(format!("job {number}")))
}

/// The last 50 jobs, newest first. Of their nodes, only those that were caught are listed.
#[utoipa::path(get, path = "/jobs", operation_id = "list_jobs", responses((status = OK, body = [JobStatus])))]
pub async fn list(State(head): Shared) -> Json<Vec<JobStatus>> {
    let brief = |mut status: JobStatus| {
        status.progress.nodes.retain(|_, tally| tally.caught.is_some());
        status
    };
    let jobs = head.jobs.spool.jobs();
    Json(jobs.iter().rev().flat_map(Job::status).map(brief).take(JOBS_LISTED).collect())
}

/// How a job stands, and what each node has done in it.
#[utoipa::path(get, path = "/jobs/{number}", operation_id = "show_job", params(("number" = u32, Path)), responses((status = OK, body = JobStatus)))]
pub async fn show(
    State(head): Shared,
    Path(number): Path<u32>,
) -> Result<Json<JobStatus>, Failure> {
    Ok(Json(find(&head, number)?.status()?))
}

/// Has a job stop. Its accepted results are delivered; if it was paused, when it is submitted again.
#[utoipa::path(post, path = "/jobs/{number}/cancel", operation_id = "cancel_job", params(("number" = u32, Path)), responses((status = OK, body = JobStatus)))]
pub async fn cancel(head: Shared, Path(number): Path<u32>) -> Result<Json<JobStatus>, Failure> {
    find(&head, number)?.cancel().map_err(Failure::conflict)?;
    show(head, Path(number)).await
}

/// The nodes that have the plugin `slurm`, with their reputations.
#[utoipa::path(get, path = "/job-nodes", responses((status = OK, body = [Member])))]
pub async fn members(State(head): Shared) -> Json<Vec<Member>> {
    Json(head.jobs.members())
}

/// Lets a node that returned a wrong result take jobs again. Its reputation stays low.
#[utoipa::path(post, path = "/nodes/{node}/pardon", params(NodePath), responses((status = OK, body = NodeId)))]
pub async fn pardon(State(head): Shared, Path(path): Path<NodePath>) -> Acted {
    act(&head, &path, |mac| head.pardon(mac)).await
}
