//! Records the progress of boots. Every boot event passes through here, into the database, the
//! node's log and the head's log.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use rigboot_formats::wire::{BootEvent, BootReport, MAX_EVENTS_PER_BOOT, Stage, StageOutcome};
use rigboot_formats::{BootId, Mac};
use tracing::{info, warn};

use super::links::Links;
use super::live_config::LiveConfig;
use super::logs::NodeLogs;
use super::nodes::Registry;
use crate::clock::unix_ms;
use crate::model::boot::{Boot, BootKey, BootNumber, Milestone};
use crate::store::{Store, bindings, boots};
use crate::throttle::{FleetThrottle, Throttle};

pub struct Boots {
    pub config: Arc<LiveConfig>,
    pub store: Store,
    pub registry: Arc<Registry>,
    pub links: Arc<Links>,
    pub logs: Arc<NodeLogs>,
    pub log_throttle: FleetThrottle,
    /// Strangers have a limit of their own, so that a flood hides no node's lines.
    pub strangers_throttle: Throttle<5000>,
    /// Strangers have caused this many events since they were last pruned.
    pub strangers_events: AtomicUsize,
}

impl Boots {
    pub async fn by_id(&self, id: BootId) -> Result<Option<Boot>> {
        self.store.run(move |database| boots::by_id(database, id)).await
    }

    pub async fn by_number(&self, number: BootNumber) -> Result<Boot> {
        self.store.run(move |database| boots::by_number(database, number)).await
    }

    /// Returns the node's boots, newest first.
    pub async fn of_node(&self, mac: Mac) -> Result<Vec<Boot>> {
        self.store.run(move |database| boots::of_node(database, mac)).await
    }

    /// Records what the head sees before a boot has a plan. It does not wait, so that it holds up
    /// no packet.
    pub fn firmware_event(
        self: &Arc<Self>,
        mac: Mac,
        address: Option<Ipv4Addr>,
        event: BootEvent,
        milestone: Option<Milestone>,
    ) {
        let stored = self.store.run(move |database| {
            // A transfer may be given up long after its boot has moved on, and begins no new boot.
            let belated = event.stage == Stage::Loader && event.outcome == StageOutcome::Note;
            let boot = match boots::latest(database, mac)?.filter(|_| belated) {
                Some(boot) => boot,
                None => boots::in_firmware(database, mac, address, unix_ms())?,
            };
            let is_outdated = |&milestone: &Milestone| {
                milestone == Milestone::LoaderBrokeOff && boot.milestone != Some(Milestone::Leased)
            };
            if let (Some(milestone), None) = (milestone.filter(|own| !is_outdated(own)), &boot.plan)
            {
                boots::set_milestone(database, boot.number, milestone)?;
            }
            Ok((boots::add_event(database, boot.number, None, &event, unix_ms())?, boot.key()))
        });
        let this = self.clone();
        tokio::spawn(async move {
            if let Ok((Some(event), boot)) = stored.await {
                this.log(boot, [event]);
                // A node that lost power left its link open. The probe closes a link that is dead.
                if let (None, Some(address)) = (this.links.answering(mac).await, address) {
                    this.registry.note_address(address, boot);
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
        self.firmware_event(mac, address, BootEvent::new(stage, StageOutcome::Failed, cause), None);
    }

    /// Queues the write, and does not wait for the disk.
    pub fn set_milestone(&self, boot: BootNumber, milestone: Milestone) {
        self.store.submit(move |database| boots::set_milestone(database, boot, milestone));
    }

    pub async fn set_address(&self, boot: BootKey, address: Ipv4Addr) -> Result<()> {
        self.registry.note_address(address, boot);
        self.registry.update_attributes(boot.mac, |attributes| attributes.address = Some(address));
        self.store.run(move |database| boots::set_address(database, boot.number, address)).await
    }

    /// Records an event that the head itself has observed.
    pub async fn record(&self, boot: BootKey, event: BootEvent) -> Result<()> {
        let add =
            move |database: &_| boots::add_event(database, boot.number, None, &event, unix_ms());
        self.log(boot, self.store.run(add).await?);
        Ok(())
    }

    /// Records why the boot may not register. That stays its problem until it does register.
    pub async fn refuse(&self, boot: BootKey, cause: String) -> Result<()> {
        let event = BootEvent::new(Stage::Plugins, StageOutcome::Failed, &cause);
        self.store.submit(move |database| bindings::set_refusal(database, boot.number, &cause));
        self.record(boot, event).await
    }

    /// Queues the write of a switch port that the node's latest boot was seen on.
    pub fn add_port(&self, mac: Mac, port: String) {
        self.store.submit(move |database| bindings::add_port(database, mac, &port));
    }

    /// Records a note at the stage that the boot has reached.
    pub async fn note(&self, boot: BootKey, detail: String) -> Result<()> {
        let stage = self.by_number(boot.number).await?.stage.unwrap_or(Stage::Dhcp);
        self.record(boot, BootEvent::new(stage, StageOutcome::Note, detail)).await
    }

    /// Records a node's own report. A node may report the stages from its kernel's start up to
    /// `last`. Only the head can say that a node is proved.
    pub async fn record_report(
        &self,
        boot: BootKey,
        report: BootReport,
        last: Stage,
    ) -> Result<()> {
        let added = self.store.run(move |database| {
            if report.is_progressing {
                boots::touch(database, boot.number, unix_ms())?;
            }
            let events = report.events.iter().take(MAX_EVENTS_PER_BOOT).enumerate();
            (events.filter(|(_, event)| (Stage::Kernel..=last).contains(&event.stage)))
                .filter_map(|(place, event)| {
                    boots::add_event(database, boot.number, Some(place), event, unix_ms())
                        .transpose()
                })
                .collect::<Result<Vec<BootEvent>>>()
        });
        self.log(boot, added.await?);
        Ok(())
    }

    fn log(&self, boot: BootKey, events: impl IntoIterator<Item = BootEvent>) {
        for BootEvent { stage, outcome, detail, .. } in events {
            let line = match outcome {
                StageOutcome::Reached => format!("{stage}: {detail}"),
                StageOutcome::Note => detail,
                StageOutcome::Failed => format!("cannot reach {stage}: {detail}"),
            };
            self.logs.append(boot.mac, boot.number, "head", &line);
            let name = self.config.name_of(boot.mac);
            let is_admitted = if self.registry.is_stranger(boot.mac) {
                self.strangers_events.fetch_add(1, Ordering::Relaxed);
                self.strangers_throttle.admits()
            } else {
                self.log_throttle.admits()
            };
            match outcome {
                _ if !is_admitted => {}
                StageOutcome::Failed => warn!("{name}: {line}"),
                _ => info!("{name}: {line}"),
            }
        }
    }
}
