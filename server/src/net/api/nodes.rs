//! The routes that describe one node, approve or forget it, or reach it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::Json;
use axum::extract::{Path, Query, Request, State};
use axum::http::StatusCode;
use axum::http::header::{CONNECTION, UPGRADE};
use axum::response::IntoResponse;
use hyper_util::rt::TokioIo;
use rigboot_api::{Application, NodeDetail, NodeHistory, NodeId, NodeSummary, Succession, paths};
use rigboot_formats::text::printable;
use serde::Deserialize;
use tokio::net::TcpStream;
use utoipa::IntoParams;

use super::lookup::{ActionResult, NodeLookup, NodePath};
use crate::booter::Booter;
use crate::clock::unix_ms;
use crate::net::http::HttpError;
use crate::state::links::Links;
use crate::state::live_config::LiveConfig;
use crate::state::nodes::Registry;
use crate::state::removal::NodeRemoval;
use crate::status::detail::NodeDetails;

const SSH_PORT: u16 = 22;
const MAX_UNITS_TO_RESTART: usize = 32;
/// This is within the time that a request may take. If an apply takes longer, the node's
/// `unapplied` field says how it ends.
const APPLY_WAIT: Duration = Duration::from_secs(20);
/// An editor saves a file in less time than this.
const SAVE_TIME: Duration = Duration::from_millis(200);

/// A node's boot, its proofs, and what it would boot next.
#[utoipa::path(get, path = paths::NODE, operation_id = "show_node", params(NodePath), responses((status = OK, body = NodeDetail)))]
pub async fn show(
    State(lookup): State<Arc<NodeLookup>>,
    State(details): State<Arc<NodeDetails>>,
    Path(path): Path<NodePath>,
) -> Result<Json<NodeDetail>, HttpError> {
    let mac = lookup.existing(&path.node).await?;
    Ok(Json(details.describe(mac, unix_ms()).await?))
}

/// A node's proofs, temperatures and power over time.
#[utoipa::path(get, path = paths::NODE_HISTORY, params(NodePath), responses((status = OK, body = NodeHistory)))]
pub async fn history(
    State(lookup): State<Arc<NodeLookup>>,
    State(details): State<Arc<NodeDetails>>,
    Path(path): Path<NodePath>,
) -> Result<Json<NodeHistory>, HttpError> {
    let mac = lookup.existing(&path.node).await?;
    Ok(Json(details.history(mac, unix_ms()).await?))
}

#[derive(Deserialize, IntoParams)]
pub struct Approval {
    /// Whether a machine with no TPM and no usable serial numbers gets secrets for its MAC alone.
    #[serde(default)]
    by_mac: bool,
}

/// Lets a machine boot where only known ones may, and have secrets. It need not have been seen.
///
/// The node is bound anew: to the machine that is running, or else to the one that asked last.
#[utoipa::path(post, path = paths::NODE_APPROVE, params(NodePath, Approval), responses((status = OK, body = NodeId)))]
pub async fn approve(
    State(lookup): State<Arc<NodeLookup>>,
    State(registry): State<Arc<Registry>>,
    State(links): State<Arc<Links>>,
    Path(path): Path<NodePath>,
    Query(approval): Query<Approval>,
) -> ActionResult {
    let mac = lookup.any(&path.node)?;
    registry.approve(mac, links.connected(mac).is_some(), approval.by_mac).await?;
    Ok(lookup.id_of(mac))
}

/// Drops a machine's approval, identity, secrets, boots and logs.
#[utoipa::path(post, path = paths::NODE_FORGET, params(NodePath), responses((status = OK, body = NodeId)))]
pub async fn forget(
    State(lookup): State<Arc<NodeLookup>>,
    State(removal): State<Arc<NodeRemoval>>,
    Path(path): Path<NodePath>,
) -> ActionResult {
    lookup.act(&path.node, |mac| removal.forget(mac)).await
}

/// Moves a node's identity and secrets to another MAC. Its `[[node]]` entry is the caller's to edit.
#[utoipa::path(post, path = paths::NODE_HAND_OVER, params(NodePath), responses((status = OK, body = NodeId)))]
pub async fn hand_over(
    State(lookup): State<Arc<NodeLookup>>,
    State(removal): State<Arc<NodeRemoval>>,
    Path(path): Path<NodePath>,
    Json(request): Json<Succession>,
) -> ActionResult {
    removal
        .hand_over(lookup.any(&path.node)?, request.successor)
        .await
        .map_err(HttpError::conflict)?;
    Ok(lookup.id_of(request.successor))
}

fn check_units(units: &[String]) -> Result<()> {
    ensure!(units.len() <= MAX_UNITS_TO_RESTART, "name at most {MAX_UNITS_TO_RESTART} units");
    for unit in units {
        let is_plain =
            unit.bytes().all(|byte| byte.is_ascii_alphanumeric() || b":-_.@\\".contains(&byte));
        ensure!(
            is_plain && (1..=255).contains(&unit.len()),
            "{:?} names no systemd unit",
            printable(unit, 80)
        );
    }
    Ok(())
}

/// Brings today's environment, files, keys and secrets to a running node, and restarts units.
#[utoipa::path(post, path = paths::NODE_APPLY, params(NodePath), responses(
    (status = OK, body = NodeId),
    (status = ACCEPTED, body = NodeId, description = "It takes over 20 s; the node's `unapplied` says how it ends"),
))]
pub async fn apply(
    State(lookup): State<Arc<NodeLookup>>,
    State(config): State<Arc<LiveConfig>>,
    State(booter): State<Arc<Booter>>,
    Path(path): Path<NodePath>,
    Json(request): Json<Application>,
) -> Result<impl IntoResponse, HttpError> {
    check_units(&request.restart).map_err(HttpError::bad_request)?;
    // An operator who has just saved a file expects that file to be applied.
    config.catch_up(SAVE_TIME).await;
    if let Some(fault) = config.fault() {
        return Err(HttpError(
            StatusCode::CONFLICT,
            format!("mend the configuration first: {fault}"),
        ));
    }
    let mac = lookup.existing(&path.node).await?;
    let status =
        match tokio::time::timeout(APPLY_WAIT, booter.apply_settings(mac, request.restart)).await {
            Ok(outcome) => outcome.map(|()| StatusCode::OK).map_err(HttpError::conflict)?,
            Err(_) => StatusCode::ACCEPTED,
        };
    Ok((status, lookup.id_of(mac)))
}

/// Carries SSH through the head, so that it works from wherever the API does. For admins.
#[utoipa::path(get, path = paths::NODE_SSH, params(NodePath), responses((status = SWITCHING_PROTOCOLS, description = "A raw stream to port 22")))]
pub async fn tunnel(
    State(lookup): State<Arc<NodeLookup>>,
    State(details): State<Arc<NodeDetails>>,
    node: Path<NodePath>,
    request: Request,
) -> Result<impl IntoResponse, HttpError> {
    let NodeSummary { name, address, .. } =
        show(State(lookup), State(details), node).await?.0.summary;
    let connect = async {
        let address = address.context("it has never booted")?;
        let stream =
            tokio::time::timeout(Duration::from_secs(10), TcpStream::connect((address, SSH_PORT)))
                .await
                .context("no answer")??;
        stream.set_nodelay(true)?;
        anyhow::Ok(stream)
    };
    let mut node = connect.await.map_err(|error| {
        HttpError(StatusCode::BAD_GATEWAY, format!("cannot reach {name}: {error:#}"))
    })?;
    tokio::spawn(async move {
        if let Ok(client) = hyper::upgrade::on(request).await {
            let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut node).await;
        }
    });
    Ok((StatusCode::SWITCHING_PROTOCOLS, [(CONNECTION, "upgrade"), (UPGRADE, "ssh")]))
}
