use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::Json;
use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::http::header::{CONNECTION, UPGRADE};
use axum::response::IntoResponse;
use hyper_util::rt::TokioIo;
use rigboot_formats::Mac;
use rigboot_formats::text::printable;
use rigboot_formats::wire::Reading;
use rusqlite::Connection;
use serde::Deserialize;
use tokio::net::TcpStream;
use utoipa::IntoParams;

use super::types::{
    Application, BootSummary, NodeDetail, NodeHistory, NodeId, NodeSummary, Succession,
    TimedReading,
};
use super::{Shared, gpus};
use crate::fleet::History;
use crate::http::Failure;
use crate::overview::summarise;
use crate::store::boots::{self, Boot};
use crate::store::{nodes, proofs, readings};
use crate::{Head, unix_ms};

const SSH_PORT: u16 = 22;
const MAX_UNITS_TO_RESTART: usize = 32;
/// Within the time that a request may take. The node's `unapplied` tells of what takes longer.
const APPLY_WAIT: Duration = Duration::from_secs(20);
/// Saving a file takes less.
const SAVE_TIME: Duration = Duration::from_millis(200);

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct NodePath {
    /// Its name or MAC.
    pub node: String,
}

pub type Acted = Result<Json<NodeId>, Failure>;

pub fn unknown(node: &str) -> Failure {
    Failure::not_found(format!("node {}; see `rigboot node list`", printable(node, 80)))
}

/// Takes a MAC that has never been seen, too.
pub fn find(head: &Head, node: &str) -> Result<Mac, Failure> {
    head.config().nodes.find(node).ok_or_else(|| unknown(node))
}

/// The MAC of a node that is listed, approved or has been seen.
pub async fn identify(head: &Head, node: &str) -> Result<Mac, Failure> {
    let mac = find(head, node)?;
    let exists = head.is_known(mac)
        || head.store.run(move |database| boots::latest(database, mac)).await?.is_some();
    exists.then_some(mac).ok_or_else(|| unknown(node))
}

fn acted(head: &Head, mac: Mac) -> Acted {
    Ok(Json(NodeId { name: head.config().nodes.name_of(mac), mac }))
}

pub async fn act<F: Future<Output = Result<()>>>(
    head: &Head,
    path: &NodePath,
    action: impl FnOnce(Mac) -> F,
) -> Acted {
    let mac = identify(head, &path.node).await?;
    action(mac).await.map_err(Failure::conflict)?;
    acted(head, mac)
}

fn next_boot(head: &Head, mac: Mac, boot: Option<&Boot>, history: &History) -> Vec<String> {
    let decision = match head.decide(mac, history) {
        Ok(decision) => decision,
        Err(error) => return vec![format!("{error:#}")],
    };
    let devices =
        boot.and_then(|boot| boot.inventory.as_ref()).map_or(&[][..], |inventory| &inventory.pci);
    let plugins = decision.release.contents.select(&decision.plan.group, devices);
    let mut lines = decision.reasons;
    lines.push(head.loaders_for(mac).reason);
    lines.extend(
        plugins.iter().map(|(plugin, reason)| format!("plugin {}: {reason}", plugin.info.name)),
    );
    lines.push(format!("kernel arguments: {}", decision.plan.kernel_args.join(" ")));
    lines
}

fn describe(head: &Head, mac: Mac, database: &Connection) -> Result<NodeDetail> {
    let (all, boot) =
        (boots::of_node(database, mac)?, boots::current(database, mac, head.links.connected(mac))?);
    let (boot, number) = (boot.as_ref(), boot.as_ref().map(|boot| boot.number));
    let others = all.iter().filter(|other| Some(other.number) != number).map(|other| BootSummary {
        started_ms: other.started_ms,
        release: other.plan.as_ref().map(|plan| plan.release),
        stage: other.stage,
        problem: other.problem.clone(),
    });
    let (config, traits, history) =
        (head.config(), head.roster.traits(mac), History::read(database, mac, None, unix_ms())?);
    let entry = config.nodes.get(mac);
    Ok(NodeDetail {
        summary: summarise(head, mac, boot, &gpus::medians(database, boot)?, unix_ms()),
        score: nodes::hardware(database, mac)?.score(&config.proof.table),
        switch: entry.and_then(|entry| entry.switch.clone()).or(traits.relay_switch.clone()),
        relay_port: traits.relay_port.clone(),
        outlet: entry.and_then(|entry| entry.outlet.clone()),
        unapplied: boot.and_then(|boot| boot.unapplied.clone()),
        root: boot.and_then(|boot| Some(boot.plan.as_ref()?.root)),
        ssh_host_key: nodes::secret(database, mac)?
            .map(|secret| secret.ssh_host_key().public_key().to_openssh())
            .transpose()?,
        events: number
            .map(|number| boots::events(database, number))
            .transpose()?
            .unwrap_or_default(),
        proofs: number
            .map(|number| proofs::of_boot(database, number))
            .transpose()?
            .unwrap_or_default(),
        other_boots: others.collect(),
        next_boot: next_boot(head, mac, all.iter().find(|boot| boot.inventory.is_some()), &history),
    })
}

/// A node's boot, its proofs, and what it would boot next.
#[utoipa::path(get, path = "/nodes/{node}", operation_id = "show_node", params(NodePath), responses((status = OK, body = NodeDetail)))]
pub async fn show(
    State(head): Shared,
    Path(path): Path<NodePath>,
) -> Result<Json<NodeDetail>, Failure> {
    let (mac, shared) = (identify(&head, &path.node).await?, head.clone());
    Ok(Json(head.store.run(move |database| describe(&shared, mac, database)).await?))
}

/// A node's proofs, temperatures and power over time.
#[utoipa::path(get, path = "/nodes/{node}/history", params(NodePath), responses((status = OK, body = NodeHistory)))]
pub async fn history(
    State(head): Shared,
    Path(path): Path<NodePath>,
) -> Result<Json<NodeHistory>, Failure> {
    let mac = identify(&head, &path.node).await?;
    let read = head.store.run(move |database| {
        let all = boots::of_node(database, mac)?
            .into_iter()
            .rev()
            .map(|boot| proofs::of_boot(database, boot.number));
        Ok((all.collect::<Result<Vec<_>>>()?, readings::of_last_day(database, mac, unix_ms())?))
    });
    let (proofs, mut stored) = read.await?;
    let latest = head
        .links
        .readings(mac)
        .filter(|(at_ms, _)| stored.last().is_none_or(|(last_ms, _)| last_ms < at_ms));
    stored.extend(latest.map(|(at_ms, readings)| (at_ms, readings.to_vec())));
    let timed = |(at_ms, readings): (u64, Vec<Reading>)| {
        readings.into_iter().map(move |Reading { device, celsius, watts }| TimedReading {
            at_ms,
            device,
            celsius,
            watts,
        })
    };
    Ok(Json(NodeHistory {
        proofs: proofs.into_iter().flatten().collect(),
        readings: stored.into_iter().flat_map(timed).collect(),
    }))
}

/// Lets a machine boot where only known ones may, and have secrets. It need not have been seen.
#[utoipa::path(post, path = "/nodes/{node}/approve", params(NodePath), responses((status = OK, body = NodeId)))]
pub async fn approve(State(head): Shared, Path(path): Path<NodePath>) -> Acted {
    let mac = find(&head, &path.node)?;
    head.approve(mac).await?;
    acted(&head, mac)
}

/// Drops a machine's approval, identity, secrets, boots and logs.
#[utoipa::path(post, path = "/nodes/{node}/forget", params(NodePath), responses((status = OK, body = NodeId)))]
pub async fn forget(State(head): Shared, Path(path): Path<NodePath>) -> Acted {
    act(&head, &path, |mac| head.forget(mac)).await
}

/// Moves a node's identity and secrets to another MAC. Its `[[node]]` entry is the caller's to edit.
#[utoipa::path(post, path = "/nodes/{node}/hand-over", params(NodePath), responses((status = OK, body = NodeId)))]
pub async fn hand_over(
    State(head): Shared,
    Path(path): Path<NodePath>,
    Json(request): Json<Succession>,
) -> Acted {
    head.hand_over(find(&head, &path.node)?, request.successor).await.map_err(Failure::conflict)?;
    acted(&head, request.successor)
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
#[utoipa::path(post, path = "/nodes/{node}/apply", params(NodePath), responses(
    (status = OK, body = NodeId),
    (status = ACCEPTED, body = NodeId, description = "It takes over 20 s; the node's `unapplied` says how it ends"),
))]
pub async fn apply(
    State(head): Shared,
    Path(path): Path<NodePath>,
    Json(request): Json<Application>,
) -> Result<impl IntoResponse, Failure> {
    check_units(&request.restart).map_err(Failure::bad_request)?;
    // Whoever has just saved a file means that one.
    head.source.catch_up(&head, SAVE_TIME).await;
    if let Some(fault) = head.config_fault.borrow().clone() {
        return Err(Failure(
            StatusCode::CONFLICT,
            format!("mend the configuration first: {fault}"),
        ));
    }
    let mac = identify(&head, &path.node).await?;
    let status =
        match tokio::time::timeout(APPLY_WAIT, head.apply_settings(mac, request.restart)).await {
            Ok(outcome) => outcome.map(|()| StatusCode::OK).map_err(Failure::conflict)?,
            Err(_) => StatusCode::ACCEPTED,
        };
    Ok((status, acted(&head, mac)))
}

/// Carries SSH through the head, so that it works from wherever the API does. For admins.
#[utoipa::path(get, path = "/nodes/{node}/ssh", params(NodePath), responses((status = SWITCHING_PROTOCOLS, description = "A raw stream to port 22")))]
pub async fn tunnel(
    head: Shared,
    node: Path<NodePath>,
    request: Request,
) -> Result<impl IntoResponse, Failure> {
    let NodeSummary { name, address, .. } = show(head, node).await?.0.summary;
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
        Failure(StatusCode::BAD_GATEWAY, format!("cannot reach {name}: {error:#}"))
    })?;
    tokio::spawn(async move {
        if let Ok(client) = hyper::upgrade::on(request).await {
            let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut node).await;
        }
    });
    Ok((StatusCode::SWITCHING_PROTOCOLS, [(CONNECTION, "upgrade"), (UPGRADE, "ssh")]))
}
