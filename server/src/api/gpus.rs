//! A node's GPUs: what is known of each, and the operator's say in their proofs.

use std::collections::HashMap;

use anyhow::{Context, Result};
use axum::Json;
use axum::extract::{Path, State};
use rigboot_formats::Mac;
use rigboot_formats::pci::{self, PciDevice};
use rigboot_formats::text::printable;
use rigboot_formats::wire::Stage;
use rusqlite::Connection;
use serde::Deserialize;
use utoipa::IntoParams;

use super::Shared;
use super::nodes::{Acted, NodePath, act};
use super::types::{Gpu, NodeId, ProofRequest};
use crate::Head;
use crate::store::boots::{self, Boot};
use crate::store::{nodes, proofs};
use crate::validator::hardware::Hardware;
use crate::validator::kind_and_rate;

/// A card is flagged below this share of its model's median.
const FAR_BELOW: f64 = 0.7;

/// The fleet's median rate, by kind of card.
pub type Medians = HashMap<String, Option<f64>>;

fn devices(boot: &Boot) -> impl Iterator<Item = &PciDevice> {
    boot.inventory.iter().flat_map(|inventory| &inventory.pci)
}

fn rate_of(boot: &Boot, device: &PciDevice) -> Option<(String, f64)> {
    kind_and_rate(device, boot.proof.standing(&device.address)?)
}

pub fn medians<'a>(
    database: &Connection,
    boots: impl IntoIterator<Item = &'a Boot>,
) -> Result<Medians> {
    let rates =
        boots.into_iter().flat_map(|boot| devices(boot).filter_map(|device| rate_of(boot, device)));
    let mut medians = Medians::from_iter(rates.map(|(kind, _)| (kind, None)));
    for (kind, median) in &mut medians {
        *median = proofs::median_rate(database, kind)?;
    }
    Ok(medians)
}

fn why_no_driver(head: &Head, boot: &Boot, device: &PciDevice) -> Option<String> {
    let (plan, catalog) = (boot.plan.as_ref()?, head.releases.catalog());
    let release = &catalog.releases.get(&plan.release)?.contents;
    let mut chosen = release.select(&plan.group, std::slice::from_ref(device));
    chosen.retain(|(plugin, _)| pci::covers(&plugin.info.pci, device));
    match chosen.iter().map(|(plugin, _)| &plugin.info).find(|info| info.disowns(device)) {
        Some(info) => Some(format!(
            "{} {} does not support this card",
            info.name,
            printable(&info.version, 40)
        )),
        None if chosen.is_empty() && device.fault.is_none() => {
            Some(format!("release {} has no plugin for it", plan.release))
        }
        None => device.fault.clone(),
    }
}

pub fn describe(head: &Head, boot: &Boot, medians: &Medians) -> Vec<Gpu> {
    let gpu = |device: &PciDevice| {
        let vendor = device.gpu_vendor()?.into();
        let without_driver = device.driver.is_none() && boot.stage >= Some(Stage::Ready);
        let standing = boot.proof.standing(&device.address).cloned().unwrap_or_default();
        let share =
            rate_of(boot, device).and_then(|(kind, rate)| Some(rate / (*medians.get(&kind)?)?));
        let lagging = share
            .filter(|share| *share < FAR_BELOW)
            .map(|share| format!("{:.0}% of the median rate of its model", 100.0 * share));
        Some(Gpu {
            vendor,
            address: device.address.clone(),
            id: device.model(),
            driver: device.driver.clone(),
            without_driver,
            cause: without_driver.then(|| why_no_driver(head, boot, device)).flatten(),
            disabled: boot.proof.disabled.contains(&device.address),
            warning: standing.warning().or(lagging),
            reported: standing.reported(&head.config().proof.table),
            name: standing.facts.as_ref().map(|facts| facts.name.clone()),
            memory_bytes: standing.facts.as_ref().and_then(|facts| facts.memory_bytes),
            backend: standing.facts.map(|facts| facts.backend),
            product: standing.speed.map(Into::into),
            memory: standing.memory.map(Into::into),
        })
    };
    devices(boot).filter_map(gpu).collect()
}

/// Asks for a proof. The node's `proof_requested` is true until its verdict.
#[utoipa::path(post, path = "/nodes/{node}/prove", params(NodePath), responses((status = OK, body = NodeId)))]
pub async fn prove(
    State(head): Shared,
    Path(path): Path<NodePath>,
    Json(request): Json<ProofRequest>,
) -> Acted {
    let links = &head.links;
    act(&head, &path, async |mac| {
        links.request_proof(mac, request).await.context("it is not connected")
    })
    .await
}

/// A node that is connected is then proved anew.
async fn change(
    head: &Head,
    mac: Mac,
    edit: impl FnOnce(&mut Hardware, &[PciDevice]) -> Result<()> + Send + 'static,
) -> Result<()> {
    let job = move |database: &Connection| {
        let inventory = boots::of_node(database, mac)?
            .into_iter()
            .find_map(|boot| boot.inventory)
            .context("it has never booted")?;
        nodes::change_hardware(database, mac, |hardware| edit(hardware, &inventory.pci))
    };
    head.store.run(job).await?;
    head.links.request_proof(mac, ProofRequest::default()).await;
    Ok(())
}

/// Expects of a node just the GPUs that it has now.
#[utoipa::path(post, path = "/nodes/{node}/accept-hardware", params(NodePath), responses((status = OK, body = NodeId)))]
pub async fn accept_hardware(State(head): Shared, Path(path): Path<NodePath>) -> Acted {
    let edit = |hardware: &mut Hardware, devices: &[PciDevice]| {
        hardware.accept(devices);
        Ok(())
    };
    act(&head, &path, |mac| change(&head, mac, edit)).await
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct GpuPath {
    /// Its node's name or MAC.
    node: String,
    /// Its PCI address.
    address: String,
}

async fn set_disabled(head: &Head, GpuPath { node, address }: GpuPath, disabled: bool) -> Acted {
    let edit = move |hardware: &mut Hardware, devices: &[PciDevice]| {
        hardware.set_disabled(&address, disabled, devices)
    };
    act(head, &NodePath { node }, |mac| change(head, mac, edit)).await
}

/// Takes a GPU out of its node's proofs.
#[utoipa::path(post, path = "/nodes/{node}/gpus/{address}/disable", params(GpuPath), responses((status = OK, body = NodeId)))]
pub async fn disable_gpu(State(head): Shared, Path(path): Path<GpuPath>) -> Acted {
    set_disabled(&head, path, true).await
}

/// Puts a GPU back into its node's proofs.
#[utoipa::path(post, path = "/nodes/{node}/gpus/{address}/enable", params(GpuPath), responses((status = OK, body = NodeId)))]
pub async fn enable_gpu(State(head): Shared, Path(path): Path<GpuPath>) -> Acted {
    set_disabled(&head, path, false).await
}
