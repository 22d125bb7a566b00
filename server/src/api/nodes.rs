use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Json;
use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::http::header::{CONNECTION, UPGRADE};
use axum::response::IntoResponse;
use hyper_util::rt::TokioIo;
use rigboot_formats::Mac;
use rigboot_formats::text::printable;
use rusqlite::Connection;
use tokio::net::TcpStream;

use super::Shared;
use super::gpus::{self, Medians};
use super::types::{BootSummary, NodeDetail, NodeSummary};
use crate::http::Failure;
use crate::store::boots::{self, Boot};
use crate::store::{nodes, proofs};
use crate::{Head, fleet, unix_ms};

const SSH_PORT: u16 = 22;

fn summarise(head: &Head, mac: Mac, boot: Option<&Boot>, medians: &Medians) -> NodeSummary {
    let (config, stage) = (head.config(), boot.and_then(|boot| boot.stage));
    let release = boot.and_then(|boot| Some(boot.plan.as_ref()?.release));
    let online = head.links.connected(mac).is_some();
    let silent = |boot: &&Boot| {
        boot.problem.is_none()
            && !online
            && unix_ms() > boot.updated_ms + u64::from(config.stall_seconds) * 1000
    };
    NodeSummary {
        stalled: boot
            .filter(silent)
            .and_then(|boot| fleet::likely_cause(stage, boot.milestone))
            .map(String::from),
        known: head.is_known(mac),
        name: config.nodes.name_of(mac),
        mac,
        group: config.nodes.group_of(mac).0,
        address: boot.and_then(|boot| boot.address),
        online,
        release,
        stage,
        problem: boot.and_then(|boot| boot.problem.clone()),
        updated_ms: boot.map(|boot| boot.updated_ms),
        gpus: boot.map(|boot| gpus::describe(head, boot, medians)).unwrap_or_default(),
        proof_requested: boot.is_some_and(|boot| boot.proof.request.is_some()),
        proof_put_off: boot.and_then(|boot| Some(boot.proof.put_off.clone()?.1)),
    }
}

/// A boot whose agent is connected outranks a later one, which may be a forged MAC's.
fn running_or(latest: Boot, head: &Head, database: &Connection) -> Result<Boot> {
    match head.links.connected(latest.mac) {
        Some(number) if number != latest.number => boots::by_number(database, number),
        _ => Ok(latest),
    }
}

pub async fn list(State(head): Shared) -> Result<Json<Vec<NodeSummary>>, Failure> {
    let shared = head.clone();
    let read = head.store.run(move |database| {
        let latest = boots::latest_of_each_node(database)?.into_iter();
        let boots =
            latest.map(|boot| running_or(boot, &shared, database)).collect::<Result<Vec<_>>>()?;
        Ok((gpus::medians(database, &boots)?, boots))
    });
    let (medians, boots) = read.await?;
    let mut nodes = BTreeMap::from_iter(
        head.config().nodes.listed().chain(head.roster.approved()).map(|mac| (mac, None)),
    );
    nodes.extend(boots.into_iter().map(|boot| (boot.mac, Some(boot))));
    let mut summaries = Vec::from_iter(
        nodes.iter().map(|(mac, boot)| summarise(&head, *mac, boot.as_ref(), &medians)),
    );
    summaries.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(Json(summaries))
}

fn next_boot(head: &Head, mac: Mac, boot: Option<&Boot>) -> Vec<String> {
    let decision = match head.decide(mac) {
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
    let all = boots::of_node(database, mac)?;
    let boot = all.first().map(|latest| running_or(latest.clone(), head, database)).transpose()?;
    let (boot, number) = (boot.as_ref(), boot.as_ref().map(|boot| boot.number));
    let inventory = boot.and_then(|boot| boot.inventory.as_ref());
    let others = all.iter().filter(|other| Some(other.number) != number).map(|other| BootSummary {
        started_ms: other.started_ms,
        release: other.plan.as_ref().map(|plan| plan.release),
        stage: other.stage,
        problem: other.problem.clone(),
    });
    Ok(NodeDetail {
        summary: summarise(head, mac, boot, &gpus::medians(database, boot)?),
        score: nodes::hardware(database, mac)?.score(&head.config().proof.table),
        cpu: inventory.map(|inventory| inventory.cpu.clone()),
        memory_bytes: inventory.map(|inventory| inventory.memory_bytes),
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
        next_boot: next_boot(head, mac, all.iter().find(|boot| boot.inventory.is_some())),
    })
}

fn unknown(node: &str) -> Failure {
    Failure::not_found(format!("node {}; see `rigboot node list`", printable(node, 80)))
}

/// The MAC of a node that is listed, approved or has been seen.
pub async fn identify(head: &Head, node: &str) -> Result<Mac, Failure> {
    let mac = head.config().nodes.find(node).ok_or_else(|| unknown(node))?;
    let exists = head.is_known(mac)
        || head.store.run(move |database| boots::latest(database, mac)).await?.is_some();
    exists.then_some(mac).ok_or_else(|| unknown(node))
}

pub async fn show(
    State(head): Shared,
    Path(node): Path<String>,
) -> Result<Json<NodeDetail>, Failure> {
    let (mac, shared) = (identify(&head, &node).await?, head.clone());
    Ok(Json(head.store.run(move |database| describe(&shared, mac, database)).await?))
}

/// Takes a MAC that has never been seen, too.
pub async fn approve(State(head): Shared, Path(node): Path<String>) -> Result<Json<Mac>, Failure> {
    let mac = head.config().nodes.find(&node).ok_or_else(|| unknown(&node))?;
    head.approve(mac).await?;
    Ok(Json(mac))
}

pub async fn forget(State(head): Shared, Path(node): Path<String>) -> Result<Json<Mac>, Failure> {
    let mac = identify(&head, &node).await?;
    head.forget(mac).await.map_err(Failure::conflict)?;
    Ok(Json(mac))
}

/// Carries SSH through the head, so that it works from wherever the API does.
pub async fn tunnel(
    head: Shared,
    node: Path<String>,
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
