//! Every boot event passes through here, into the database and the log.

use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::Result;
use axum::http::StatusCode;
use rigboot_formats::wire::{Event, MAX_EVENTS_PER_BOOT, Outcome, Report, ReportReply, Stage};
use rigboot_formats::{BootId, Mac};
use tracing::{info, warn};

use super::Milestone;
use crate::config::Network;
use crate::http::Failure;
use crate::store::boots::{self, Boot, BootKey, BootNumber};
use crate::store::leases;
use crate::{Head, unix_ms};

impl Head {
    fn log(&self, boot: BootKey, events: impl IntoIterator<Item = Event>) {
        for Event { stage, outcome, detail, .. } in events {
            let line = match outcome {
                Outcome::Reached => format!("{stage}: {detail}"),
                Outcome::Note => detail,
                Outcome::Failed => format!("cannot reach {stage}: {detail}"),
            };
            self.logs.append(boot.mac, boot.number, "head", &line);
            let name = self.config().nodes.name_of(boot.mac);
            match outcome {
                _ if !self.news.admits() => {}
                Outcome::Failed => warn!("{name}: {line}"),
                _ => info!("{name}: {line}"),
            }
        }
    }

    /// For what the head sees before a boot has a plan. It holds up no packet.
    pub fn firmware_event(
        self: &Arc<Self>,
        mac: Mac,
        address: Option<Ipv4Addr>,
        event: Event,
        milestone: Option<Milestone>,
    ) {
        let stored = self.store.run(move |database| {
            // A transfer may be given up long after its boot has moved on, and begins no new one.
            let belated = event.stage == Stage::Loader && event.outcome == Outcome::Note;
            let boot = match boots::latest(database, mac)?.filter(|_| belated) {
                Some(boot) => boot,
                None => boots::in_firmware(database, mac, address, unix_ms())?,
            };
            if let (Some(milestone), None) = (milestone, &boot.plan) {
                boots::set_milestone(database, boot.number, milestone)?;
            }
            Ok((boots::add_event(database, boot.number, None, &event, unix_ms())?, boot))
        });
        let head = self.clone();
        tokio::spawn(async move {
            if let Ok((Some(event), boot)) = stored.await {
                head.log(boot.key(), [event]);
                // A node that lost power left its link open. This ends it, unless it lives.
                if let (None, Some(address)) = (head.links.answering(mac).await, address) {
                    head.roster.note_address(address, mac, boot.number);
                }
            }
        });
    }

    pub fn firmware_failed(
        self: &Arc<Self>,
        mac: Mac,
        address: Option<Ipv4Addr>,
        stage: Stage,
        cause: &str,
    ) {
        self.firmware_event(mac, address, Event::new(stage, Outcome::Failed, cause), None);
    }

    pub async fn follow_address(&self, boot: BootKey, address: Ipv4Addr) -> Result<()> {
        let number = boot.number;
        self.roster.note_address(address, boot.mac, number);
        self.note_traits(boot.mac, |traits| traits.address = Some(address));
        self.store.run(move |database| boots::set_address(database, number, address)).await
    }

    /// The network on which `mac` may be using `address`. As a proxy, we cannot tell whose it is.
    pub async fn require_address(&self, mac: Mac, address: Ipv4Addr) -> Result<Network, Failure> {
        match self.config().network_of(address).cloned() {
            Some(network) if network.proxy => Ok(network),
            Some(network)
                if self.store.run(move |database| leases::holder(database, address)).await?
                    == Some(mac) =>
            {
                Ok(network)
            }
            _ => Err(Failure(StatusCode::FORBIDDEN, format!("{address} is not leased to {mac}"))),
        }
    }

    pub async fn record(&self, boot: BootKey, event: Event) -> Result<()> {
        let number = boot.number;
        self.log(
            boot,
            self.store
                .run(move |database| boots::add_event(database, number, None, &event, unix_ms()))
                .await?,
        );
        Ok(())
    }

    pub async fn note(&self, boot: BootNumber, detail: String) -> Result<()> {
        let boot = self.store.run(move |database| boots::by_number(database, boot)).await?;
        let stage = boot.stage.unwrap_or(Stage::Dhcp);
        self.record(boot.key(), Event::new(stage, Outcome::Note, detail)).await
    }

    pub async fn boot_by_id(&self, id: BootId) -> Result<Boot, Failure> {
        let boot = self.store.run(move |database| boots::by_id(database, id)).await?;
        boot.ok_or_else(|| {
            Failure(StatusCode::GONE, "the head does not know this boot; reboot the node".into())
        })
    }

    /// A node may speak of the stages from its kernel's start up to `last`. That it is proved is
    /// never its own to say.
    pub async fn take_report(&self, boot: BootKey, report: Report, last: Stage) -> Result<()> {
        let number = boot.number;
        let added = self.store.run(move |database| {
            let events = report.events.iter().take(MAX_EVENTS_PER_BOOT).enumerate();
            (events.filter(|(_, event)| (Stage::Kernel..=last).contains(&event.stage)))
                .filter_map(|(place, event)| {
                    boots::add_event(database, number, Some(place), event, unix_ms()).transpose()
                })
                .collect::<Result<Vec<Event>>>()
        });
        self.log(boot, added.await?);
        Ok(())
    }

    pub async fn answer_report(
        &self,
        boot: &Boot,
        report: Report,
        last: Stage,
    ) -> Result<ReportReply> {
        let stuck = report.events.last().is_some_and(|event| event.outcome == Outcome::Failed);
        self.take_report(boot.key(), report, last).await?;
        Ok(ReportReply { superseded: stuck && self.is_superseded(boot, true).await? })
    }
}
