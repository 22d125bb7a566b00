//! Describes a node's GPUs: their drivers, their proofs, and their rates against the fleet's.

use std::collections::HashMap;

use anyhow::Result;
use rigboot_api::Gpu;
use rigboot_formats::pci::{self, PciDevice};
use rigboot_formats::text::printable;
use rigboot_formats::wire::Stage;
use rusqlite::Connection;

use crate::booter::SiteInputs;
use crate::model::boot::Boot;
use crate::model::proof::kind_and_rate;
use crate::model::release::Catalog;
use crate::store::proofs;

/// A card gets a warning below this share of its model's median rate.
const FAR_BELOW: f64 = 0.7;

/// The fleet's median rate for each kind of card. A kind with too few cards has none.
pub type Medians = HashMap<String, Option<f64>>;

fn rate_of(boot: &Boot, device: &PciDevice) -> Option<(String, f64)> {
    kind_and_rate(device, boot.proof.result_of(&device.address)?)
}

/// Reads the medians of the kinds of card that this boot has.
pub fn medians_for(database: &Connection, boot: &Boot) -> Result<Medians> {
    let rates = boot.devices().iter().filter_map(|device| rate_of(boot, device));
    let mut medians = Medians::from_iter(rates.map(|(kind, _)| (kind, None)));
    for (kind, median) in &mut medians {
        *median = proofs::median_rate(database, kind)?;
    }
    Ok(medians)
}

pub fn all_medians(database: &Connection) -> Result<Medians> {
    let median = |kind: String| proofs::median_rate(database, &kind).map(|rate| (kind, rate));
    proofs::kinds(database)?.into_iter().map(median).collect()
}

fn why_no_driver(catalog: &Catalog, boot: &Boot, device: &PciDevice) -> Option<String> {
    let plan = boot.plan.as_ref()?;
    let release = &catalog.releases.get(&plan.release)?.contents;
    let mut chosen = release.select(&plan.group, std::slice::from_ref(device));
    chosen.retain(|(plugin, _)| pci::covers(&plugin.info.pci, device));
    match chosen.iter().map(|(plugin, _)| &plugin.info).find(|info| info.disowns(device)) {
        Some(info) => {
            let version = printable(&info.version, 40);
            Some(format!("{} {version} does not support this card", info.name))
        }
        None if chosen.is_empty() && device.fault.is_none() => {
            Some(format!("release {} has no plugin for it", plan.release))
        }
        None => device.fault.clone(),
    }
}

pub fn describe(site: &SiteInputs, boot: &Boot, medians: &Medians) -> Vec<Gpu> {
    let gpu = |device: &PciDevice| {
        let vendor = device.gpu_vendor()?.into();
        let without_driver = device.driver.is_none() && boot.stage >= Some(Stage::Ready);
        let result = boot.proof.result_of(&device.address).cloned().unwrap_or_default();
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
            cause: without_driver.then(|| why_no_driver(&site.catalog, boot, device)).flatten(),
            disabled: boot.proof.disabled.contains(&device.address),
            integrated: device.is_integrated(),
            warning: result.warning().or(lagging),
            reported: result.reported(&site.config.proof.table),
            name: result.facts.as_ref().map(|facts| facts.name.clone()),
            memory_bytes: result.facts.as_ref().and_then(|facts| facts.memory_bytes),
            backend: result.facts.map(|facts| facts.backend),
            product: result.speed.map(Into::into),
            memory: result.memory.map(Into::into),
        })
    };
    boot.devices().iter().filter_map(gpu).collect()
}
