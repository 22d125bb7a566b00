//! Every boot event passes through here, into the database and the log.

use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::Result;
use axum::http::StatusCode;
use rigboot_formats::wire::{Event, MAX_EVENTS_PER_BOOT, Outcome, Report, ReportReply, Stage};
use rigboot_formats::{BootId, Mac};
use tracing::{info, warn};

use crate::http::Failure;
use crate::store::boots::{self, Boot};
use crate::{Head, unix_ms};

impl Head {
    fn log(&self, mac: Mac, events: impl IntoIterator<Item = Event>) {
        for Event { stage, outcome, detail, .. } in events {
            let name = self.config().nodes.name_of(mac);
            match outcome {
                Outcome::Reached => info!("{name}: {stage}: {detail}"),
                Outcome::Note => info!("{name}: {detail}"),
                Outcome::Failed => warn!("{name}: cannot reach {stage}: {detail}"),
            }
        }
    }

    /// For what the head sees before a boot has a plan. It holds up no packet.
    pub fn firmware_event(self: &Arc<Self>, mac: Mac, address: Option<Ipv4Addr>, event: Event) {
        let stored = self.store.run(move |database| {
            // A transfer may be given up long after its boot has moved on, and begins no new one.
            let belated = event.stage == Stage::Loader && event.outcome == Outcome::Note;
            let boot = match boots::latest(database, mac)?.filter(|_| belated) {
                Some(boot) => boot,
                None => boots::in_firmware(database, mac, address, unix_ms())?,
            };
            boots::add_event(database, boot.number, None, &event, unix_ms())
        });
        let head = self.clone();
        tokio::spawn(async move {
            if let Ok(Some(event)) = stored.await {
                head.log(mac, [event]);
                // A node that lost power left its link open. This ends it, unless it lives.
                head.links.answering(mac).await;
            }
        });
    }

    pub async fn record(&self, boot: &Boot, event: Event) -> Result<()> {
        let number = boot.number;
        self.log(
            boot.mac,
            self.store
                .run(move |database| boots::add_event(database, number, None, &event, unix_ms()))
                .await?,
        );
        Ok(())
    }

    pub async fn boot_by_id(&self, id: BootId) -> Result<Boot, Failure> {
        let boot = self.store.run(move |database| boots::by_id(database, id)).await?;
        boot.ok_or_else(|| {
            Failure(StatusCode::GONE, "the head does not know this boot; reboot the node".into())
        })
    }

    /// A node may speak of the stages from its kernel's start up to `last`. That it is proved is
    /// never its own to say.
    pub async fn take_report(
        &self,
        boot: &Boot,
        report: Report,
        last: Stage,
    ) -> Result<ReportReply> {
        let number = boot.number;
        let added = self.store.run(move |database| {
            let events = report.events.iter().take(MAX_EVENTS_PER_BOOT).enumerate();
            (events.filter(|(_, event)| (Stage::Kernel..=last).contains(&event.stage)))
                .filter_map(|(place, event)| {
                    boots::add_event(database, number, Some(place), event, unix_ms()).transpose()
                })
                .collect::<Result<Vec<Event>>>()
        });
        self.log(boot.mac, added.await?);
        Ok(ReportReply {
            superseded: self.decide(boot.mac).is_ok_and(|now| Some(now.plan) != boot.plan),
        })
    }
}
