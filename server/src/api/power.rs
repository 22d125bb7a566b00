use axum::extract::{Path, State};

use super::Shared;
use super::nodes::{Acted, NodePath, act};
use super::types::NodeId;
use crate::power::{Shutdown, Switch};

/// Has a node reboot, also one that is stuck in its boot or held for looping.
#[utoipa::path(post, path = "/nodes/{node}/reboot", params(NodePath), responses((status = OK, body = NodeId)))]
pub async fn reboot(State(head): Shared, Path(path): Path<NodePath>) -> Acted {
    act(&head, &path, |mac| head.shut_down(mac, Shutdown::Reboot)).await
}

/// Has a node power off. Recovery then leaves it alone.
#[utoipa::path(post, path = "/nodes/{node}/poweroff", params(NodePath), responses((status = OK, body = NodeId)))]
pub async fn power_off(State(head): Shared, Path(path): Path<NodePath>) -> Acted {
    act(&head, &path, |mac| head.shut_down(mac, Shutdown::PowerOff)).await
}

/// Queues a Wake-on-LAN packet.
#[utoipa::path(post, path = "/nodes/{node}/wake", params(NodePath), responses((status = OK, body = NodeId)))]
pub async fn wake(State(head): Shared, Path(path): Path<NodePath>) -> Acted {
    act(&head, &path, |mac| head.switch(mac, Switch::Wake)).await
}

/// Queues a cycling of the node's outlet. An event tells how it went.
#[utoipa::path(post, path = "/nodes/{node}/cycle", params(NodePath), responses((status = OK, body = NodeId)))]
pub async fn cycle(State(head): Shared, Path(path): Path<NodePath>) -> Acted {
    act(&head, &path, |mac| head.switch(mac, Switch::Cycle)).await
}
