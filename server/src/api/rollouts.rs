use std::sync::Arc;

use anyhow::Result;
use axum::Json;
use axum::extract::{Path, State};
use rusqlite::Connection;

use super::Shared;
use super::types::{MemberStep, NewRollout, Rollout, RolloutNode, RolloutState};
use crate::Head;
use crate::http::Failure;
use crate::rollout::{Course, can_take_part};
use crate::store::rollouts;

/// Each takes a read of all its members.
const ROLLOUTS_LISTED: usize = 5;

fn describe(
    head: &Head,
    database: &Connection,
    (number, course): (u32, Course),
) -> Result<Rollout> {
    let (members, config) = (rollouts::members(database, number)?, head.config());
    let awaiting = if course.state == RolloutState::Running {
        head.nodes_awaiting(&course)
    } else {
        Vec::new()
    };
    let notable = members.iter().filter(|(_, member)| {
        member.note.is_some() || ![MemberStep::Passed, MemberStep::Returned].contains(&member.step)
    });
    let mut nodes = Vec::from_iter(notable.map(|(mac, member)| RolloutNode {
        name: config.nodes.name_of(*mac),
        wave: member.wave,
        canary: member.canary,
        step: member.step,
        note: member.note.clone(),
    }));
    nodes.sort_by(|a, b| a.name.cmp(&b.name));
    let Course { release, group, options, state, cause, started_ms, ended_ms } = course;
    Ok(Rollout {
        wave: members.values().map(|member| member.wave).max().unwrap_or(0),
        reached: members.len(),
        passed: members.values().filter(|member| member.step == MemberStep::Passed).count(),
        waiting: awaiting
            .iter()
            .filter(|entry| can_take_part(entry) && !members.contains_key(&entry.mac))
            .count(),
        number,
        release,
        group,
        options,
        state,
        cause,
        started_ms,
        ended_ms,
        nodes,
    })
}

async fn read(head: Arc<Head>, only: Option<u32>) -> Result<Vec<Rollout>> {
    let store = head.store.clone();
    let read = store.run(move |database| {
        let wanted = rollouts::all(database)?
            .into_iter()
            .filter(|(number, _)| only.is_none_or(|only| only == *number));
        wanted.take(ROLLOUTS_LISTED).map(|rollout| describe(&head, database, rollout)).collect()
    });
    read.await
}

/// The last five rollouts, newest first.
#[utoipa::path(get, path = "/rollouts", operation_id = "list_rollouts", responses((status = OK, body = [Rollout])))]
pub async fn list(State(head): Shared) -> Result<Json<Vec<Rollout>>, Failure> {
    Ok(Json(read(head, None).await?))
}

/// How far a rollout has come.
#[utoipa::path(get, path = "/rollouts/{number}", operation_id = "show_rollout", params(("number" = u32, Path)), responses((status = OK, body = Rollout)))]
pub async fn show(State(head): Shared, Path(number): Path<u32>) -> Result<Json<Rollout>, Failure> {
    read(head, Some(number))
        .await?
        .pop()
        .map(Json)
        .ok_or_else(|| Failure::not_found(format!("rollout {number}")))
}

/// Starts a rollout. One runs at a time.
#[utoipa::path(post, path = "/rollouts", operation_id = "start_rollout", responses((status = OK, body = Rollout)))]
pub async fn start(
    head: Shared,
    Json(request): Json<NewRollout>,
) -> Result<Json<Rollout>, Failure> {
    let number = head.start_rollout(request).await.map_err(Failure::conflict)?;
    show(head, Path(number)).await
}

/// Stops a rollout, and takes its nodes back.
#[utoipa::path(post, path = "/rollouts/{number}/abort", operation_id = "abort_rollout", params(("number" = u32, Path)), responses((status = OK, body = Rollout)))]
pub async fn abort(head: Shared, Path(number): Path<u32>) -> Result<Json<Rollout>, Failure> {
    head.abort_rollout(number).await.map_err(Failure::conflict)?;
    show(head, Path(number)).await
}
