//! Decides when a node's next proof is due, and what that proof asks of each device.

use std::time::Duration;

use rigboot_formats::Name;
use rigboot_formats::pci::PciDevice;
use rigboot_proofs::Worker;
use rigboot_proofs::plan::ProofPlan;
use rigboot_proofs::pog::CPU_DEVICE;
use rigboot_proofs::pos::SPACE_DEVICE;
use rigboot_proofs::sizing::Expected;

use crate::config::ProofSettings;
use crate::model::hardware::gpus_among;
use crate::model::proof::ProofRecord;

const PAUSE_AFTER_PUTTING_OFF_MS: u64 = 30_000;
/// In a shorter round, the network's delay would show in the rate.
const SHORTEST_ROUND: Duration = Duration::from_secs(1);
/// A calibration runs for longer, because a card slows down as it warms up.
const SHORTEST_CALIBRATION_ROUND: Duration = Duration::from_secs(5);

/// Returns `None` if no further proof is scheduled.
pub fn due_ms(record: &ProofRecord, settings: &ProofSettings) -> Option<u64> {
    let delayed = |time_ms: u64, span_ms: u64| time_ms + (span_ms as f64 * record.delay) as u64;
    match (&record.put_off, record.concluded_ms.filter(|_| record.request.is_none())) {
        // A node that is at work is not frozen again and again for nothing.
        (Some((at_ms, _)), Some(_)) => {
            Some(delayed(at_ms + 20 * PAUSE_AFTER_PUTTING_OFF_MS, settings.random_delay_ms))
        }
        (Some((at_ms, _)), None) => {
            Some(delayed(at_ms + PAUSE_AFTER_PUTTING_OFF_MS, PAUSE_AFTER_PUTTING_OFF_MS))
        }
        (None, Some(at_ms)) => {
            Some(delayed(at_ms + settings.interval_ms?, settings.random_delay_ms))
        }
        (None, None) => Some(0),
    }
}

/// A device that has computed a wrong result is not asked again in the same boot.
pub fn plan(
    record: &ProofRecord,
    worker: Worker,
    devices: &[PciDevice],
    group: &Name,
    settings: &ProofSettings,
) -> ProofPlan {
    let calibrating = record.request.is_some_and(|request| request.calibrate);
    let gpus = gpus_among(devices).filter(|gpu| !record.disabled.contains(&gpu.address));
    let mut devices = match worker {
        Worker::Space => vec![(SPACE_DEVICE.into(), settings.expected_of_space)],
        Worker::Gpu => gpus
            .map(|gpu| (gpu.address.clone(), settings.expected_of(&gpu.model(), group)))
            .chain([(CPU_DEVICE.into(), settings.expected_of_cpu)])
            .collect(),
    };
    devices.retain(|(device, _)| !record.was_wrong(device));
    if calibrating {
        devices.iter_mut().for_each(|(_, expected)| *expected = Expected::default());
    }
    let has_passed = record.passed == Some(true);
    ProofPlan {
        devices,
        space: (worker == Worker::Space).then_some(settings.space),
        pause: settings.pause.clone(),
        long_enough: if calibrating { SHORTEST_CALIBRATION_ROUND } else { SHORTEST_ROUND },
        burn_in: Duration::ZERO,
        insist_on_memory: !has_passed,
        measure: worker == Worker::Gpu && (!has_passed || record.request.is_some()),
        calibrating,
    }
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
        let due = [&ProofRecord::default(), &done, &asked, &put_off]
            .map(|record| due_ms(record, &settings));
        assert_eq!(due, [0, 51_050, 0, 105_000].map(Some));
        assert_eq!(due_ms(&done, &ProofSettings { interval_ms: None, ..settings }), None);
    }
}
