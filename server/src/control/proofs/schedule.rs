//! Decides when a node's next proof is due, and what that proof asks of each device.

use std::sync::Arc;
use std::time::Duration;

use rigboot_formats::pci::PciDevice;
use rigboot_proofs::Worker;
use rigboot_proofs::plan::ProofPlan;
use rigboot_proofs::pog::{CPU_DEVICE, catalog};
use rigboot_proofs::pos::SPACE_DEVICE;
use rigboot_proofs::sizing::Expected;

use super::expectations::Expectations;
use crate::clock::count_from;
use crate::config::ProofSettings;
use crate::model::proof::ProofRecord;

const PAUSE_AFTER_PUTTING_OFF_MS: u64 = 30_000;
/// In a shorter round, the network's delay would show in the rate.
const SHORTEST_ROUND: Duration = Duration::from_secs(1);
/// A calibration runs for longer, because a card slows down as it warms up.
const SHORTEST_CALIBRATION_ROUND: Duration = Duration::from_secs(5);
/// A burn-in's rounds grow to this length, so that checking them costs the head little.
const LONG_BURN_IN_ROUND: Duration = Duration::from_secs(10);

/// Returns `None` if no further proof is scheduled. New settings of the cards have waited for a
/// proof since `tuning_since_ms`.
pub fn due_ms(
    record: &ProofRecord,
    tuning_since_ms: Option<u64>,
    settings: &ProofSettings,
    now_ms: u64,
) -> Option<u64> {
    let delayed = |time_ms: u64, span_ms: u64| time_ms + (span_ms as f64 * record.delay) as u64;
    let since = |at_ms: Option<u64>| at_ms.map(|at_ms| count_from(at_ms, now_ms));
    let put_off_ms = since(record.put_off.as_ref().map(|(at_ms, _)| *at_ms));
    match (put_off_ms, since(record.concluded_ms).filter(|_| record.request.is_none())) {
        // A node that is at work is not frozen again and again for nothing.
        (Some(at_ms), Some(_)) => {
            Some(delayed(at_ms + 20 * PAUSE_AFTER_PUTTING_OFF_MS, settings.random_delay_ms))
        }
        (Some(at_ms), None) => {
            Some(delayed(at_ms + PAUSE_AFTER_PUTTING_OFF_MS, PAUSE_AFTER_PUTTING_OFF_MS))
        }
        (None, Some(_)) if record.is_outdated => Some(0),
        (None, Some(at_ms)) => {
            let scheduled =
                settings.interval_ms.map(|ms| delayed(at_ms + ms, settings.random_delay_ms));
            scheduled.into_iter().chain(since(tuning_since_ms)).min()
        }
        (None, None) => Some(0),
    }
}

/// Lists the cards that the next proof is for. A card that has been wrong is not asked again.
pub fn cards_to_prove<'a>(
    record: &'a ProofRecord,
    gpus: &'a [PciDevice],
) -> impl Iterator<Item = String> + 'a {
    let provable = gpus.iter().filter(|gpu| catalog::why_unprovable(gpu).is_none());
    let addresses = provable.map(|gpu| gpu.address.clone());
    addresses.filter(|address| !record.disabled.contains(address) && !record.was_wrong(address))
}

pub fn plan(
    record: &ProofRecord,
    worker: Worker,
    gpus: &[PciDevice],
    expectations: &Arc<Expectations>,
    settings: &ProofSettings,
) -> ProofPlan {
    let request = record.request.unwrap_or_default();
    let mut devices = match worker {
        Worker::Space => vec![(SPACE_DEVICE.into(), settings.expected_of_space)],
        Worker::Gpu => cards_to_prove(record, gpus)
            .map(|address| (address, Expected::default()))
            .chain([(CPU_DEVICE.into(), settings.expected_of_cpu)])
            .collect(),
    };
    devices.retain(|(device, _)| !record.was_wrong(device));
    let expectations = expectations.clone();
    let burn_in_seconds = request.burn_in_seconds.filter(|_| worker == Worker::Gpu);
    let burn_in = Duration::from_secs(burn_in_seconds.unwrap_or(0).into());
    let has_passed = record.passed == Some(true);
    let is_on_trial = record.health.tuning.values().any(|own| own.progress.is_some());
    let mut plan = ProofPlan {
        devices,
        expected_by_facts: Some(Arc::new(move |device, facts| expectations.of(device, facts))),
        space: (worker == Worker::Space).then_some(settings.space),
        pause: settings.pause.clone(),
        long_enough: (burn_in / 20).clamp(SHORTEST_ROUND, LONG_BURN_IN_ROUND),
        burn_in,
        insist_on_memory: !has_passed || !burn_in.is_zero(),
        measure: worker == Worker::Gpu && (!has_passed || record.request.is_some() || is_on_trial),
        calibrating: request.calibrate,
    };
    if request.calibrate {
        plan.devices.iter_mut().for_each(|(_, expected)| *expected = Expected::default());
        plan.expected_by_facts = None;
        plan.long_enough = SHORTEST_CALIBRATION_ROUND;
    }
    plan
}

#[cfg(test)]
mod tests {
    use rigboot_api::ProofRequest;

    use super::*;

    #[test]
    fn a_proof_is_due_at_boot_on_request_and_on_schedule_with_its_own_delay() {
        let settings = ProofSettings {
            interval_ms: Some(1000),
            random_delay_ms: 100,
            ..ProofSettings::default()
        };
        let done = ProofRecord { concluded_ms: Some(50_000), delay: 0.5, ..ProofRecord::default() };
        let asked = ProofRecord { request: Some(ProofRequest::default()), ..done.clone() };
        let put_off = ProofRecord { put_off: Some((60_000, "busy".into())), ..asked.clone() };
        let outdated = ProofRecord { is_outdated: true, ..done.clone() };
        let due = [&ProofRecord::default(), &done, &asked, &put_off, &outdated]
            .map(|record| due_ms(record, None, &settings, u64::MAX));
        assert_eq!(due, [0, 51_050, 0, 105_000, 0].map(Some));
        assert_eq!(due_ms(&done, Some(50_500), &settings, u64::MAX), Some(50_500));
        assert_eq!(
            due_ms(&done, None, &ProofSettings { interval_ms: None, ..settings }, u64::MAX),
            None
        );
    }
}
