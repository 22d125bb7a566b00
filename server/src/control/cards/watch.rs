//! Looks after one node's cards for as long as its link lasts.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Result;
use rigboot_api::BurnInReport;
use rigboot_formats::gpu_monitor::{self, Orders, Severity, Tuning};
use rigboot_formats::pci::PciDevice;
use rigboot_formats::wire::ToAgent;
use rigboot_proofs::device_result::DeviceResult;
use rigboot_proofs::round::{Judgement, Verdict};

use super::monitor::MonitorLink;
use super::review::{Findings, Review};
use super::{Cards, recovery};
use crate::clock::JumpWatch;
use crate::config::Config;
use crate::model::boot::BootKey;
use crate::model::proof::ProofRecord;

const RECOVERY_POLL_PERIOD: Duration = Duration::from_secs(1);

/// What the node's validator is doing.
#[derive(Clone, Copy, PartialEq)]
pub enum Activity {
    /// The drivers may not have shown yet which card is in which slot.
    Booting,
    Idle,
    Proving,
    BurningIn,
}

impl Activity {
    /// A burn-in is a proof too.
    pub fn is_proving(self) -> bool {
        matches!(self, Self::Proving | Self::BurningIn)
    }
}

pub struct CardWatch<'a> {
    cards: &'a Cards,
    boot: BootKey,
    release: u32,
    monitor: MonitorLink,
    findings: Findings,
    /// The findings hold for this configuration, count of canary changes and activity. With `None`,
    /// something else has changed.
    reviewed: Option<(Weak<Config>, u64, Activity)>,
    clock: JumpWatch,
}

/// What [`CardWatch::tend`] has done.
#[derive(Default)]
pub struct Tended {
    pub has_reviewed: bool,
    pub has_changed_record: bool,
    pub orders: Option<ToAgent>,
}

fn orders_for(record: &ProofRecord, activity: Activity) -> Orders {
    let health = &record.health;
    let quarantined = health.quarantined.keys().filter(|_| activity != Activity::BurningIn);
    // Closing a card would kill the provers of the other cards, which Vulkan makes open them all.
    let faults = health.faults_to_recover_from().filter(|_| !activity.is_proving());
    let broken = faults.filter(|(_, fault)| fault.severity == Severity::Serious);
    let closed = record.disabled.iter().chain(&health.disabled).chain(quarantined).cloned();
    let tuning = health.tuning.iter().map(|(address, own)| (address.clone(), own.in_force));
    Orders {
        serial: 0,
        closed: closed.chain(broken.map(|(address, _)| address.into())).collect(),
        tuning: tuning
            .filter(|(_, own)| activity != Activity::Booting && *own != Tuning::default())
            .collect(),
    }
}

impl<'a> CardWatch<'a> {
    pub fn new(cards: &'a Cards, boot: BootKey, release: u32) -> Self {
        let monitor = MonitorLink::default();
        Self {
            cards,
            boot,
            release,
            monitor,
            findings: Findings::default(),
            reviewed: None,
            clock: JumpWatch::default(),
        }
    }

    pub fn receive(&mut self, line: &str) {
        self.monitor.receive(line);
        self.note_change();
    }

    pub fn monitor_is_gone(&mut self) {
        self.monitor.disconnect();
        self.note_change();
    }

    pub fn has_monitor(&self) -> bool {
        self.monitor.report.is_some()
    }

    /// Has the next call of [`Self::tend`] read the cards' records again.
    pub fn note_change(&mut self) {
        self.reviewed = None;
    }

    /// Returns whether the monitor, if there is one, has carried out all that the head wants.
    pub fn is_settled(&self) -> bool {
        self.reviewed.is_some() && (!self.has_monitor() || self.monitor.confirmed().is_some())
    }

    pub fn has_settings_to_try(&self) -> bool {
        !self.findings.to_try.is_empty()
    }

    pub fn wants_retest(&self) -> bool {
        self.findings.wants_retest
    }

    /// Returns the round in which the card at this address was wrong, in whichever boot.
    pub fn wrong_round(&self, address: &str) -> Option<&Judgement> {
        self.findings.wrong.get(address)
    }

    /// Returns how soon [`Self::tend`] must be called again, although nothing else happens.
    pub fn pause(&self, record: &ProofRecord, now_ms: u64) -> Duration {
        match self.findings.next_review_ms {
            _ if !record.health.alarms_ms.is_empty() => RECOVERY_POLL_PERIOD,
            Some(at_ms) if at_ms > now_ms => Duration::from_millis(at_ms - now_ms),
            _ => Duration::MAX,
        }
    }

    /// Carries out all that is due. It costs next to nothing if nothing has changed.
    pub async fn tend(
        &mut self,
        gpus: &[PciDevice],
        record: &mut ProofRecord,
        activity: Activity,
        now_ms: u64,
    ) -> Result<Tended> {
        let config = Arc::downgrade(&self.cards.booter.config.get());
        let canary_changes = self.cards.canary_changes.load(Ordering::Relaxed);
        let is_current = |(own, changes, then): &(Weak<Config>, u64, Activity)| {
            own.ptr_eq(&config) && (*changes, *then) == (canary_changes, activity)
        };
        // A review works out its times anew.
        let has_reviewed = self.clock.has_jumped()
            || !self.reviewed.as_ref().is_some_and(is_current)
            || self.findings.next_review_ms.is_some_and(|at_ms| at_ms <= now_ms);
        let is_proving = activity.is_proving();
        let mut tended = Tended { has_reviewed, ..Tended::default() };
        if has_reviewed {
            tended.has_changed_record = self.review(gpus, record, is_proving, now_ms).await?;
            self.reviewed = Some((config, canary_changes, activity));
        } else if record.health.alarms_ms.is_empty() {
            return Ok(tended);
        }
        let health = &mut record.health;
        tended.has_changed_record |=
            recovery::advance(self.cards, self.boot.mac, health, is_proving, now_ms).await?;
        if let Some(orders) = self.monitor.order(orders_for(record, activity)) {
            let line = serde_json::to_string(orders)?;
            tended.orders = Some(ToAgent::Worker { worker: gpu_monitor::WORKER.parse()?, line });
        }
        Ok(tended)
    }

    /// Brings the record up to date with the cards' own, and returns whether it has changed.
    pub async fn review(
        &mut self,
        gpus: &[PciDevice],
        record: &mut ProofRecord,
        is_proving: bool,
        now_ms: u64,
    ) -> Result<bool> {
        let wrong_round =
            |result: &DeviceResult| Some((result.device.clone(), result.wrong_round()?.clone()));
        let review = Review {
            inputs: self.cards.booter.inputs(self.boot.mac),
            boot: self.boot.number,
            release: self.release,
            gpus: gpus.to_vec(),
            health: record.health.clone(),
            report: self.monitor.report.clone(),
            confirmed: self.monitor.confirmed().cloned(),
            wrong: record.devices.iter().filter_map(wrong_round).collect(),
            is_proving,
            now_ms,
        };
        let links = self.cards.links.clone();
        let is_online = move |mac| links.connected(mac).is_some();
        let job =
            self.cards.edit(self.boot.mac, |trials, seated| review.run(trials, seated, is_online));
        let (health, findings) = job.await?;
        self.findings = findings;
        for note in std::mem::take(&mut self.findings.notes) {
            self.cards.boots.note(self.boot, note).await?;
        }
        Ok(std::mem::replace(&mut record.health, health) != record.health)
    }

    /// Puts the new settings on trial that the coming proof is to judge.
    pub async fn begin_trials(&mut self) -> Result<()> {
        self.note_change();
        let to_try = std::mem::take(&mut self.findings.to_try);
        if to_try.is_empty() {
            return Ok(());
        }
        let boot = self.boot.number;
        self.cards
            .edit(self.boot.mac, move |trials, seated| {
                let mut asked =
                    seated.iter_mut().filter_map(|own| Some((*to_try.get(&own.address)?, own)));
                asked.try_for_each(|(settings, own)| trials.begin(own, settings, boot))
            })
            .await
    }

    /// Notes that a card has failed a round for good. Returns whether the card has gone back to
    /// other settings, and so deserves another proof.
    pub async fn note_failure(&mut self, device: &str, round: &Judgement) -> Result<bool> {
        self.note_change();
        let (device, round, release) = (device.to_owned(), round.clone(), self.release);
        self.cards
            .edit(self.boot.mac, move |trials, seated| {
                let Some(own) = seated.iter_mut().find(|own| own.address == device) else {
                    return Ok(false);
                };
                own.news.push(format!("its proof fails: {round}"));
                trials.excuse_settings(own)?;
                let before = own.card.tuning.in_force();
                let is_wrong = round.verdict == Verdict::Wrong;
                // Only a wrong result speaks against settings that have passed their trial.
                if is_wrong || own.card.tuning.trial.is_some() {
                    let is_explained = trials.note_failure(own, &round.to_string())?;
                    if is_wrong && !is_explained {
                        own.card.note_wrong(round, release);
                    }
                }
                Ok(own.card.tuning.in_force() != before)
            })
            .await
    }

    /// Notes which cards have passed their proof. That starts the clock of their trials.
    pub async fn note_passes(&mut self, passed: Vec<String>, now_ms: u64) -> Result<()> {
        self.note_change();
        let release = self.release;
        self.cards
            .edit(self.boot.mac, move |_, seated| {
                for own in seated.iter_mut().filter(|own| passed.contains(&own.address)) {
                    own.card.passed_release = Some(release);
                    if let Some(trial) = &mut own.card.tuning.trial {
                        trial.passed_ms.get_or_insert(now_ms);
                    }
                }
                Ok(())
            })
            .await
    }

    /// Stores each card's report. A card that has passed has nothing against it any more.
    pub async fn note_burn_in(
        &mut self,
        mut reports: BTreeMap<String, BurnInReport>,
    ) -> Result<()> {
        self.note_change();
        self.cards
            .edit(self.boot.mac, move |_, seated| {
                for own in seated {
                    let Some(report) = reports.remove(&own.address) else { continue };
                    let seconds = report.ended_ms.saturating_sub(report.began_ms) / 1000;
                    let outcome = if report.failure.is_some() { "fails" } else { "passes" };
                    own.news.push(format!("it {outcome} a burn-in of {seconds} s"));
                    if report.failure.is_none() {
                        own.clear();
                    }
                    own.card.suspect_release = None;
                    own.card.burn_in = Some(report);
                }
                Ok(())
            })
            .await
    }
}
