//! The routes that reboot nodes, and that switch them off and on.

use std::future::ready;
use std::sync::Arc;

use axum::extract::{Path, State};
use rigboot_api::{NodeId, paths};

use super::lookup::{ActionResult, NodeLookup, NodePath};
use crate::clock::unix_ms;
use crate::control::power::{Power, PowerOn};
use crate::model::boot::Shutdown;

/// Has a node reboot, also one that is stuck in its boot or held for looping.
#[utoipa::path(post, path = paths::NODE_REBOOT, params(NodePath), responses((status = OK, body = NodeId)))]
pub async fn reboot(
    State(lookup): State<Arc<NodeLookup>>,
    State(power): State<Arc<Power>>,
    Path(path): Path<NodePath>,
) -> ActionResult {
    lookup.act(&path.node, |mac| power.shut_down(mac, Shutdown::Reboot, unix_ms())).await
}

/// Has a node power off. Recovery then leaves it alone.
#[utoipa::path(post, path = paths::NODE_POWEROFF, params(NodePath), responses((status = OK, body = NodeId)))]
pub async fn power_off(
    State(lookup): State<Arc<NodeLookup>>,
    State(power): State<Arc<Power>>,
    Path(path): Path<NodePath>,
) -> ActionResult {
    lookup.act(&path.node, |mac| power.shut_down(mac, Shutdown::PowerOff, unix_ms())).await
}

/// Queues a Wake-on-LAN packet.
#[utoipa::path(post, path = paths::NODE_WAKE, params(NodePath), responses((status = OK, body = NodeId)))]
pub async fn wake(
    State(lookup): State<Arc<NodeLookup>>,
    State(power): State<Arc<Power>>,
    Path(path): Path<NodePath>,
) -> ActionResult {
    lookup.act(&path.node, |mac| ready(power.power_on(mac, PowerOn::Wake))).await
}

/// Queues a cycling of the node's outlet. An event tells how it went.
#[utoipa::path(post, path = paths::NODE_CYCLE, params(NodePath), responses((status = OK, body = NodeId)))]
pub async fn cycle(
    State(lookup): State<Arc<NodeLookup>>,
    State(power): State<Arc<Power>>,
    Path(path): Path<NodePath>,
) -> ActionResult {
    lookup.act(&path.node, |mac| ready(power.power_on(mac, PowerOn::Cycle))).await
}
