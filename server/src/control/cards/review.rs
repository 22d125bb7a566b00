//! Brings the records of a node's cards up to date with its monitor's report and the configuration.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use rigboot_api::GpuTuning;
use rigboot_formats::Mac;
use rigboot_formats::gpu_monitor::{CardReport, Fault, MonitorReport, Orders, Severity, Tuning};
use rigboot_formats::pci::PciDevice;
use rigboot_proofs::round::Judgement;

use super::trials::Trials;
use crate::booter::BootInputs;
use crate::clock::count_from;
use crate::config::tuning_of;
use crate::model::boot::BootNumber;
use crate::model::card::SeatedCard;
use crate::model::gpu_health::GpuHealth;
use crate::model::tuning::Clearance;
use crate::store::cards::{self, ShownCard};
use crate::store::nodes;

/// What a review starts from.
pub struct Review {
    pub inputs: BootInputs,
    pub boot: BootNumber,
    pub release: u32,
    pub gpus: Vec<PciDevice>,
    pub health: GpuHealth,
    /// This is `None` while no monitor is connected. The last report then stands.
    pub report: Option<MonitorReport>,
    /// The report answers these orders.
    pub confirmed: Option<Orders>,
    /// The boot has found these cards wrong, perhaps before the head kept records of cards.
    pub wrong: BTreeMap<String, Judgement>,
    pub is_proving: bool,
    pub now_ms: u64,
}

#[derive(Default)]
pub struct Findings {
    /// These cards were wrong, in this boot or an earlier one.
    pub wrong: BTreeMap<String, Judgement>,
    /// A burn-in is to show whether a card was wrong only because of another release.
    pub wants_retest: bool,
    /// These cards may try these settings with the next proof.
    pub to_try: BTreeMap<String, Tuning>,
    /// A trial is over at this time.
    pub next_review_ms: Option<u64>,
    /// These lines go into the node's own log.
    pub notes: Vec<String>,
}

/// Adds a fault if the card's link is narrower than in an earlier boot.
fn compare_link(seated: &mut SeatedCard, report: &mut CardReport) {
    let widest = report.link_width.max(seated.card.widest_link);
    seated.card.widest_link = widest;
    if let Some((width, widest)) = report.link_width.zip(widest).filter(|(own, most)| own < most) {
        report.faults.push(Fault {
            kind: "link-narrower-than-before".into(),
            severity: Severity::Warning,
            detail: format!("its PCIe link has {width} lanes, and had {widest} in an earlier boot"),
        });
    }
}

impl Review {
    /// Returns the boot's new health too.
    pub fn run(
        mut self,
        trials: &mut Trials,
        seated: &mut Vec<SeatedCard>,
        is_online: impl Fn(Mac) -> bool,
    ) -> Result<(GpuHealth, Findings)> {
        let mut report = self.report.clone().unwrap_or(self.health.report.clone());
        report.cards.retain(|card| self.gpus.iter().any(|gpu| gpu.address == card.address));
        let new =
            cards::seat(trials.database, trials.mac, &self.shown(&report), is_online, self.now_ms)?;
        *seated = cards::of_node(trials.database, trials.mac)?;
        self.health.disabled = nodes::hardware(trials.database, trials.mac)?.disabled;
        self.health.tuning.clear();
        let mut findings = Findings::default();
        for own in seated.iter_mut().filter(|own| own.present) {
            if new.contains(&own.address) {
                own.card.wrong = self.wrong.remove(&own.address);
            }
            findings.wants_retest |= own.card.deserves_retest(self.release)
                && !self.health.disabled.contains(&own.address);
            findings.wrong.extend(own.card.wrong.clone().map(|round| (own.address.clone(), round)));
            if let Some(card) = report.cards.iter_mut().find(|card| card.address == own.address) {
                if self.report.is_some() {
                    compare_link(own, card);
                }
                self.note_new_faults(own, card, &mut findings.notes);
                self.follow_tuning(trials, own, card, &mut findings)?;
            }
        }
        let quarantine =
            |own: &SeatedCard| Some((own.address.clone(), own.card.quarantined.clone()?));
        self.health.quarantined = seated.iter().filter_map(quarantine).collect();
        // No proof would judge the settings of these cards.
        findings.to_try.retain(|address, _| {
            self.health.is_in_use(address) && !findings.wrong.contains_key(address)
        });
        self.health.take_report(MonitorReport { carried_out: None, ..report });
        Ok((self.health, findings))
    }

    fn shown(&self, report: &MonitorReport) -> Vec<ShownCard> {
        let show = |gpu: &PciDevice| {
            let card = report.cards.iter().find(|card| card.address == gpu.address);
            let uuid = card.and_then(|card| card.uuid.clone());
            ShownCard { address: gpu.address.clone(), model: gpu.model(), uuid }
        };
        self.gpus.iter().map(show).collect()
    }

    fn note_new_faults(&self, seated: &mut SeatedCard, card: &CardReport, notes: &mut Vec<String>) {
        let earlier = self.health.card(&card.address).into_iter().flat_map(|own| &own.faults);
        let known = BTreeSet::from_iter(earlier.map(|fault| (&fault.kind, fault.severity)));
        for fault in card.faults.iter().filter(|own| !known.contains(&(&own.kind, own.severity))) {
            seated.news.push(fault.detail.clone());
            if fault.severity > Severity::Note {
                notes.push(format!("{}: {}", card.address, fault.detail));
            }
        }
    }

    fn asked_of(&self, seated: &SeatedCard) -> Tuning {
        let group = self.inputs.group().entry.map(|group| &group.tuning);
        let node = self.inputs.site.config.nodes.get(self.inputs.mac).map(|node| &node.tuning);
        let gpu = self.gpus.iter().find(|gpu| gpu.address == seated.address);
        let asked =
            gpu.map(|gpu| tuning_of(group.into_iter().chain(node), gpu, seated.card.memory_bytes));
        asked.unwrap_or_default()
    }

    fn follow_tuning(
        &mut self,
        trials: &mut Trials,
        seated: &mut SeatedCard,
        card: &CardReport,
        findings: &mut Findings,
    ) -> Result<()> {
        seated.card.memory_bytes = card.memory_bytes.or(seated.card.memory_bytes);
        let asked = self.asked_of(seated);
        let ordered = self.confirmed.as_ref().and_then(|orders| orders.tuning.get(&card.address));
        let refused =
            card.refused.as_ref().filter(|_| ordered == Some(&seated.card.tuning.in_force()));
        let is_sound =
            self.report.is_some() && card.faults.iter().all(|own| own.severity < Severity::Hold);
        if let Some(trial) = seated.card.tuning.trial {
            let trial_ms = self.inputs.site.config.proof.tuning_trial_ms;
            match (
                refused,
                trial.passed_ms.map(|passed_ms| count_from(passed_ms, self.now_ms) + trial_ms),
            ) {
                _ if trial.boot != self.boot => trials.end_with_earlier_boot(seated, trial.boot)?,
                (Some(why), _) => trials.note_refusal(seated, why)?,
                // No settings stay in force that a proof has not judged.
                (_, None) if !self.is_proving => trials.abandon(seated)?,
                (_, Some(_)) if trial.settings != asked => trials.abandon(seated)?,
                (_, Some(ends_ms)) if ends_ms > self.now_ms => {
                    findings.next_review_ms =
                        Some(ends_ms.min(findings.next_review_ms.unwrap_or(ends_ms)));
                }
                (_, Some(_)) if is_sound => trials.accept(seated)?,
                _ => {}
            }
        }
        // The card's own settings need no trial.
        if asked == Tuning::default() && seated.card.tuning.trial.is_none() {
            seated.card.tuning = Default::default();
        }
        let state = &seated.card.tuning;
        let name_of = |mac: &Mac| self.inputs.site.config.nodes.name_of(*mac).to_string();
        let mut tuning = GpuTuning {
            asked,
            in_force: state.in_force(),
            applied: card.applied,
            progress: state.trial.map(|_| "they are on trial".into()),
            failure: state.rejection_of(&asked).or(refused).cloned(),
        };
        match trials.clearance(seated, &asked)?.filter(|_| state.trial.is_none()) {
            Some(Clearance::AsCanary | Clearance::Free) => {
                findings.to_try.insert(card.address.clone(), asked);
                tuning.progress = Some("they wait for a proof".into());
            }
            Some(Clearance::WaitsFor(canaries)) => {
                let names = Vec::from_iter(canaries.iter().map(name_of)).join(", ");
                tuning.progress = Some(format!("they wait for the canaries {names}"));
            }
            Some(Clearance::Halted(canary)) => {
                tuning.progress =
                    Some(format!("they are held back, since they failed on {}", name_of(&canary)));
            }
            None => {}
        }
        if tuning != GpuTuning::default() {
            self.health.tuning.insert(card.address.clone(), tuning);
        }
        Ok(())
    }
}
