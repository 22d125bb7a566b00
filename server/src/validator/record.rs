//! Where a boot's proofs stand. It is stored, so that reconnecting earns a node nothing.

use std::collections::BTreeSet;
use std::time::Duration;

use rigboot_formats::Name;
use rigboot_formats::pci::PciDevice;
use rigboot_proofs::Worker;
use rigboot_proofs::plan::Plan;
use rigboot_proofs::pog::CPU_DEVICE;
use rigboot_proofs::pos::SPACE_DEVICE;
use rigboot_proofs::round::{Judgement, Verdict};
use rigboot_proofs::sizing::Expected;
use rigboot_proofs::standing::Standing;
use serde::{Deserialize, Serialize};

use super::hardware::gpus_among;
use crate::api::types::ProofRequest;
use crate::config::ProofSettings;

/// Else a cheat could hang up or keep silent until the samples miss the rows that it skipped.
const MAX_UNANSWERED_PICKS: usize = 5;
const PAUSE_AFTER_PUTTING_OFF_MS: u64 = 30_000;
/// Below a second, the network's delay would show in a rate. A card also slows as it warms.
const LONG_ENOUGH: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(5)];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    /// `None` before the first verdict.
    pub passed: Option<bool>,
    pub concluded_ms: Option<u64>,
    /// Its share of the random delay, from 0 to 1.
    pub delay: f64,
    pub request: Option<ProofRequest>,
    /// When and why the last trial gave no verdict.
    pub put_off: Option<(u64, String)>,
    /// Rounds since the last verdict whose samples it saw and did not open.
    pub unanswered_picks: usize,
    pub devices: Vec<Standing>,
    pub disabled: BTreeSet<String>,
}

fn is_wrong(standing: &Standing) -> bool {
    standing.failure().is_some_and(|judgement| judgement.verdict == Verdict::Wrong)
}

impl Record {
    pub fn due_ms(&self, settings: &ProofSettings) -> Option<u64> {
        let later = |time_ms: u64, span_ms: u64| time_ms + (span_ms as f64 * self.delay) as u64;
        match (&self.put_off, self.concluded_ms.filter(|_| self.request.is_none())) {
            // A node that is at work is not frozen again and again for nothing.
            (Some((at_ms, _)), Some(_)) => {
                Some(later(at_ms + 20 * PAUSE_AFTER_PUTTING_OFF_MS, settings.random_delay_ms))
            }
            (Some((at_ms, _)), None) => {
                Some(later(at_ms + PAUSE_AFTER_PUTTING_OFF_MS, PAUSE_AFTER_PUTTING_OFF_MS))
            }
            (None, Some(at_ms)) => {
                Some(later(at_ms + settings.interval_ms?, settings.random_delay_ms))
            }
            (None, None) => Some(0),
        }
    }

    pub fn standing(&self, device: &str) -> Option<&Standing> {
        self.devices.iter().find(|standing| standing.device == device)
    }

    /// A device that was wrong is not asked again in this boot.
    pub fn plan(
        &self,
        worker: Worker,
        devices: &[PciDevice],
        group: &Name,
        settings: &ProofSettings,
    ) -> Plan {
        let calibrating = self.request.is_some_and(|request| request.calibrate);
        let gpus = gpus_among(devices).filter(|gpu| !self.disabled.contains(&gpu.address));
        let mut devices = match worker {
            Worker::Space => vec![(SPACE_DEVICE.into(), settings.expected_of_space)],
            Worker::Gpu => gpus
                .map(|gpu| (gpu.address.clone(), settings.expected_of(&gpu.model(), group)))
                .chain([(CPU_DEVICE.into(), settings.expected_of_cpu)])
                .collect(),
        };
        devices.retain(|(device, _)| !self.standing(device).is_some_and(is_wrong));
        devices
            .iter_mut()
            .filter(|_| calibrating)
            .for_each(|(_, expected)| *expected = Expected::default());
        Plan {
            devices,
            space: (worker == Worker::Space).then_some(settings.space),
            pause: settings.pause.clone(),
            long_enough: LONG_ENOUGH[usize::from(calibrating)],
            burn_in: Duration::ZERO,
            insist_on_memory: self.passed != Some(true),
            measure: worker == Worker::Gpu && (self.passed != Some(true) || self.request.is_some()),
            calibrating,
        }
    }

    /// Returns whether this is a `wrong` that fails the node at once.
    pub fn note(&mut self, device: &str, judgement: &Judgement) -> bool {
        let mut standing = Standing { device: device.into(), ..Standing::default() };
        standing.note(judgement.clone());
        let wrong = is_wrong(&standing);
        if wrong {
            self.devices.retain(|earlier| earlier.device != device);
            self.devices.push(standing);
        }
        wrong
    }

    /// Takes a trial's standings. What that left out stays: figures, memory, and wrong devices.
    pub fn update(&mut self, standings: Vec<Standing>) {
        let earlier = std::mem::replace(&mut self.devices, standings);
        for old in earlier {
            match self.devices.iter_mut().find(|standing| standing.device == old.device) {
                Some(new) => {
                    new.figures = new.figures.take().or(old.figures);
                    new.memory = new.memory.take().or(old.memory);
                }
                None if is_wrong(&old) => self.devices.push(old),
                None => {}
            }
        }
    }

    pub fn in_use(&self) -> impl Iterator<Item = &Standing> {
        self.devices.iter().filter(|standing| !self.disabled.contains(&standing.device))
    }

    pub fn failures(&self) -> impl Iterator<Item = String> {
        self.in_use()
            .filter_map(|standing| Some(format!("{}: {}", standing.device, standing.failure()?)))
    }

    pub fn evasion(&self) -> Option<String> {
        (self.unanswered_picks >= MAX_UNANSWERED_PICKS)
            .then(|| format!("it broke off {MAX_UNANSWERED_PICKS} rounds on seeing what to open"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proof_is_due_at_boot_on_request_and_on_schedule_with_its_own_delay() {
        let settings = ProofSettings {
            interval_ms: Some(1000),
            random_delay_ms: 100,
            ..ProofSettings::default()
        };
        let done = Record { concluded_ms: Some(50_000), delay: 0.5, ..Record::default() };
        let asked = Record { request: Some(ProofRequest::default()), ..done.clone() };
        let put_off = Record { put_off: Some((60_000, "busy".into())), ..asked.clone() };
        let due =
            [&Record::default(), &done, &asked, &put_off].map(|record| record.due_ms(&settings));
        assert_eq!(due, [0, 51_050, 0, 105_000].map(Some));
        assert_eq!(done.due_ms(&ProofSettings { interval_ms: None, ..settings }), None);
    }
}
