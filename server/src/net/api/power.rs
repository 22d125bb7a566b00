//! The routes that reboot nodes, and that switch them off and on.

use std::future::ready;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, Query, State};
use rigboot_api::{NodeId, OrderReceipt, PowerAction, WaitingOrder, paths};
use serde::Deserialize;
use utoipa::IntoParams;

use super::lookup::{ActionResult, NodeLookup, NodePath};
use crate::clock::unix_ms;
use crate::control::power::orders::PowerOrders;
use crate::control::power::{Power, PowerOn};
use crate::net::http::HttpError;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Urgency {
    /// With `true`, the head does not wait for the node's Slurm jobs, and they are lost.
    now: Option<bool>,
}

type OrderResult = Result<Json<OrderReceipt>, HttpError>;

async fn give(
    lookup: &NodeLookup,
    orders: &PowerOrders,
    path: NodePath,
    action: PowerAction,
    urgency: Urgency,
) -> OrderResult {
    let mac = lookup.existing(&path.node).await?;
    let given = orders.give(mac, action, urgency.now == Some(true), unix_ms()).await;
    let waits_for = given.map_err(HttpError::conflict)?.map(String::from);
    Ok(Json(OrderReceipt { node: lookup.id_of(mac).0, waits_for }))
}

/// Has a node reboot once its Slurm jobs have ended, also one that is stuck in its boot or held for looping.
#[utoipa::path(post, path = paths::NODE_REBOOT, params(NodePath, Urgency), responses((status = OK, body = OrderReceipt)))]
pub async fn reboot(
    State(lookup): State<Arc<NodeLookup>>,
    State(orders): State<Arc<PowerOrders>>,
    Path(path): Path<NodePath>,
    Query(urgency): Query<Urgency>,
) -> OrderResult {
    give(&lookup, &orders, path, PowerAction::Reboot, urgency).await
}

/// Has a node power off once its Slurm jobs have ended. Recovery then leaves it alone.
#[utoipa::path(post, path = paths::NODE_POWEROFF, params(NodePath, Urgency), responses((status = OK, body = OrderReceipt)))]
pub async fn power_off(
    State(lookup): State<Arc<NodeLookup>>,
    State(orders): State<Arc<PowerOrders>>,
    Path(path): Path<NodePath>,
    Query(urgency): Query<Urgency>,
) -> OrderResult {
    give(&lookup, &orders, path, PowerAction::PowerOff, urgency).await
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

/// Queues a cycling of the node's outlet once its Slurm jobs have ended. An event tells how it went.
#[utoipa::path(post, path = paths::NODE_CYCLE, params(NodePath, Urgency), responses((status = OK, body = OrderReceipt)))]
pub async fn cycle(
    State(lookup): State<Arc<NodeLookup>>,
    State(orders): State<Arc<PowerOrders>>,
    Path(path): Path<NodePath>,
    Query(urgency): Query<Urgency>,
) -> OrderResult {
    give(&lookup, &orders, path, PowerAction::Cycle, urgency).await
}

/// The orders to reboot, power off or cycle that are still waiting.
#[utoipa::path(get, path = paths::POWER_ORDERS, operation_id = "list_power_orders", responses((status = OK, body = [WaitingOrder])))]
pub async fn list(State(orders): State<Arc<PowerOrders>>) -> Json<Vec<WaitingOrder>> {
    Json(orders.list())
}

/// Calls off a node's waiting order. The node then takes jobs again.
#[utoipa::path(post, path = paths::NODE_CANCEL, operation_id = "cancel_power_order", params(NodePath), responses((status = OK, body = NodeId)))]
pub async fn cancel(
    State(lookup): State<Arc<NodeLookup>>,
    State(orders): State<Arc<PowerOrders>>,
    Path(path): Path<NodePath>,
) -> ActionResult {
    lookup.act(&path.node, |mac| orders.cancel(mac)).await
}
