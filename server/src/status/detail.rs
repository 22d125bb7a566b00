//! Describes one node in full, straight from the database.

use anyhow::Result;
use rigboot_api::{BootSummary, CardHistory, NodeDetail, NodeHistory, NodeVolume, TimedReading};
use rigboot_formats::Mac;
use rigboot_formats::pci::PciDevice;
use rigboot_formats::wire::Reading;
use rusqlite::Connection;

use super::facts::{FactReader, StatusFacts};
use super::summary::summarise;
use super::{gpus, identity, volumes};
use crate::booter::BootInputs;
use crate::booter::decision::decide;
use crate::booter::loader::choose_loader;
use crate::model::boot::Boot;
use crate::model::card::SeatedCard;
use crate::model::history::BootHistory;
use crate::store::{Store, bindings, boots, cards, nodes, proofs, readings};

pub struct NodeDetails {
    pub store: Store,
    pub facts: FactReader,
}

impl NodeDetails {
    pub async fn describe(&self, mac: Mac, now_ms: u64) -> Result<NodeDetail> {
        let reader = self.facts.clone();
        let volumes = volumes::of_node(&reader.volumes.nodes.lock(), mac);
        self.store
            .run(move |database| describe(database, &reader.read(database, mac)?, volumes, now_ms))
            .await
    }

    pub async fn history(&self, mac: Mac, now_ms: u64) -> Result<NodeHistory> {
        let config = self.facts.booter.site_inputs().config;
        let read = self.store.run(move |database| {
            let history = |seated: SeatedCard| {
                let events =
                    cards::events(database, seated.number, |mac| config.nodes.name_of(mac))?;
                let SeatedCard { address, uuid, card, .. } = seated;
                Ok(CardHistory { address, uuid, burn_in: card.burn_in, events })
            };
            let cards =
                cards::of_node(database, mac)?.into_iter().map(history).collect::<Result<_>>()?;
            let mut attempts = Vec::new();
            for boot in boots::of_node(database, mac)?.iter().rev() {
                attempts.extend(proofs::of_boot(database, boot.number)?);
            }
            Ok((attempts, cards, readings::of_last_day(database, mac, now_ms)?))
        });
        let (proofs, cards, mut samples) = read.await?;
        if let Some((at_ms, latest)) = self.facts.links.readings(mac)
            && samples.last().is_none_or(|(last_ms, _)| *last_ms < at_ms)
        {
            samples.push((at_ms, latest.to_vec()));
        }
        let timed = |(at_ms, readings): (u64, Vec<Reading>)| {
            readings.into_iter().map(move |Reading { device, celsius, watts }| TimedReading {
                at_ms,
                device,
                celsius,
                watts,
            })
        };
        Ok(NodeHistory { proofs, readings: samples.into_iter().flat_map(timed).collect(), cards })
    }
}

fn describe(
    database: &Connection,
    facts: &StatusFacts,
    volumes: Vec<NodeVolume>,
    now_ms: u64,
) -> Result<NodeDetail> {
    let BootInputs { mac, ref site, ref attributes, .. } = facts.inputs;
    let entry = site.config.nodes.get(mac);
    let boot = facts.boot.as_ref();
    let number = boot.map(|boot| boot.number);
    let all_boots = boots::of_node(database, mac)?;
    let other_boots =
        all_boots.iter().filter(|other| Some(other.number) != number).map(|other| BootSummary {
            started_ms: other.started_ms,
            release: other.release(),
            stage: other.stage,
            problem: other.problem.clone(),
        });
    let medians = boot.map(|boot| gpus::medians_for(database, boot)).transpose()?;
    let events = number.map(|number| boots::events(database, number)).transpose()?;
    let attempts = number.map(|number| proofs::of_boot(database, number)).transpose()?;
    let last_registered = all_boots.iter().find(|boot| boot.inventory.is_some());
    let devices = last_registered.map(Boot::devices).unwrap_or_default();
    let binding = bindings::of_node(database, mac)?;
    Ok(NodeDetail {
        summary: summarise(facts, &medians.unwrap_or_default(), now_ms),
        score: nodes::hardware(database, mac)?.score(&site.config.proof.table),
        switch: entry.and_then(|entry| entry.switch.clone()).or(attributes.relay_switch.clone()),
        relay_port: attributes.relay_port.clone(),
        outlet: entry.and_then(|entry| entry.outlet.clone()),
        unapplied: boot.and_then(|boot| boot.unapplied.clone()),
        root: boot.and_then(|boot| Some(boot.plan.as_ref()?.root)),
        ssh_host_key: nodes::seed(database, mac)?
            .map(|seed| seed.in_use(&binding).ssh_host_key().public_key().to_openssh())
            .transpose()?,
        binding: identity::describe(&facts.inputs, &binding),
        events: events.unwrap_or_default(),
        proofs: attempts.unwrap_or_default(),
        volumes,
        other_boots: other_boots.collect(),
        next_boot: next_boot(&facts.inputs, devices, &boots::history(database, mac, None, now_ms)?),
    })
}

/// Explains, line by line, what the node would boot now.
fn next_boot(inputs: &BootInputs, devices: &[PciDevice], history: &BootHistory) -> Vec<String> {
    let decision = match decide(inputs, history) {
        Ok(decision) => decision,
        Err(error) => return vec![format!("{error:#}")],
    };
    let plugins = decision.release.contents.select(&decision.plan.group, devices);
    let mut lines = decision.reasons;
    lines.push(choose_loader(inputs).reason());
    lines.extend(
        plugins.iter().map(|(plugin, reason)| format!("plugin {}: {reason}", plugin.info.name)),
    );
    lines.push(format!("kernel arguments: {}", decision.plan.kernel_args.join(" ")));
    lines
}
