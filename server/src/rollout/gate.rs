//! Judges one node's try of a new release. No I/O: the caller brings its boots and the time.

use std::collections::{BTreeMap, BTreeSet};

use rigboot_formats::wire::{Stage, Unit};
use serde::{Deserialize, Serialize};

use crate::api::types::{RolloutOptions, Worker};
use crate::fleet::Milestone;
use crate::store::boots::Boot;

/// What a node did well before, and so must do well after.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Baseline {
    passed: bool,
    /// The devices that passed, with their rates.
    devices: BTreeMap<String, Option<f64>>,
    /// The release is not to blame for these.
    looping: BTreeSet<String>,
}

impl Baseline {
    pub fn of(boot: &Boot) -> Self {
        let good = boot.proof.in_use().filter(|standing| standing.failure().is_none());
        Self {
            passed: boot.proof.passed == Some(true),
            devices: good
                .filter_map(|own| Some((own.device.clone(), own.speed.as_ref()?.rate())))
                .collect(),
            looping: boot
                .units
                .iter()
                .filter(|unit| unit.crash_looping)
                .map(|unit| unit.name.clone())
                .collect(),
        }
    }

    /// Where no node is healthy, a release that mends nothing must not pass for want of a comparison.
    pub fn demanding_a_pass(self) -> Self {
        Self { passed: self.passed || self.devices.is_empty(), ..self }
    }
}

#[derive(Debug, PartialEq)]
pub enum Finding {
    /// For this, which is the cause should the time run out.
    Waiting(String),
    /// One measurement can be off, so this earns a second proof.
    Slow(String),
    Failed(String),
    Passed,
}

pub struct Attempt<'a> {
    pub release: u32,
    pub baseline: &'a Baseline,
    /// Those with a plan since the node was told to reboot, oldest first.
    pub boots: &'a [Boot],
    pub online: bool,
}

fn how_far(boot: &Boot) -> String {
    let stage = boot.stage.map_or("its start".into(), |stage| format!("stage {stage}"));
    boot.problem.as_ref().map_or(stage.clone(), |problem| format!("{stage}: {problem}"))
}

impl Attempt<'_> {
    fn is_of_release(&self, boot: &Boot) -> bool {
        boot.plan.as_ref().is_some_and(|plan| plan.release == self.release)
    }

    pub fn judge(&self, options: &RolloutOptions, now_ms: u64) -> Finding {
        let Some((boot, earlier)) = self.boots.split_last() else {
            return Finding::Waiting("it has not asked to boot".into());
        };
        let was_no_try = |other: &Boot| {
            (other.fell_silent_at(Milestone::FetchedScript)
                || other.fell_silent_at(Milestone::FetchedSmallStage1))
                && self.is_of_release(boot)
        };
        if let Some(given_up) =
            earlier.iter().find(|other| self.is_of_release(other) && !was_no_try(other))
        {
            return Finding::Failed(format!("it started over after {}", how_far(given_up)));
        }
        if !self.is_of_release(boot) {
            return Finding::Waiting("it has not booted the release".into());
        }
        if boot.stage < Some(Stage::Ready) {
            return Finding::Waiting(format!("its boot stands at {}", how_far(boot)));
        }
        (self.judge_devices(boot, options)).or_else(|| self.judge_workers(boot)).unwrap_or_else(
            || {
                // Its last event is the one that started its work.
                match now_ms >= boot.updated_ms + u64::from(options.settle_seconds) * 1000 {
                    _ if !self.online => Finding::Waiting("its agent is gone".into()),
                    true => Finding::Passed,
                    false => Finding::Waiting("its workers are being watched".into()),
                }
            },
        )
    }

    /// For a node that has passed, and whose last boot is the only one given.
    pub fn relapse(&self, options: &RolloutOptions) -> Option<String> {
        let boot = self.boots.last().filter(|boot| self.is_of_release(boot))?;
        let findings = [self.judge_devices(boot, options), self.judge_workers(boot)];
        let failure = findings.into_iter().find_map(|finding| match finding {
            Some(Finding::Failed(why)) => Some(why),
            _ => None,
        });
        failure.or((!self.online && boot.ending.is_none()).then(|| "it fell silent".into()))
    }

    fn judge_devices(&self, boot: &Boot, options: &RolloutOptions) -> Option<Finding> {
        let (record, before) = (&boot.proof, self.baseline);
        if before.passed && record.passed == Some(false) {
            return Some(Finding::Failed(
                boot.problem.clone().unwrap_or("its proof failed".into()),
            ));
        }
        if (before.passed || !before.devices.is_empty())
            && (record.concluded_ms.is_none() || record.request.is_some())
        {
            let why =
                record.put_off.as_ref().map(|(_, why)| format!(": {why}")).unwrap_or_default();
            return Some(Finding::Waiting(format!("its proof has no verdict{why}")));
        }
        let mut slow = None;
        for (device, earlier) in
            before.devices.iter().filter(|(device, _)| !record.disabled.contains(*device))
        {
            let Some(standing) = record.standing(device) else {
                return Some(Finding::Failed(format!("{device} passed before, and is gone")));
            };
            if let Some(failure) = standing.failure() {
                return Some(Finding::Failed(format!("{device}: {failure}")));
            }
            let share =
                standing.speed.as_ref().and_then(|round| Some(100.0 * round.rate()? / (*earlier)?));
            if let Some(share) =
                share.filter(|share| *share < 100.0 - f64::from(options.slower_percent))
            {
                slow.get_or_insert(Finding::Slow(format!(
                    "{device} runs at {share:.0}% of its earlier rate"
                )));
            }
        }
        slow
    }

    fn judge_workers(&self, boot: &Boot) -> Option<Finding> {
        let watched =
            || boot.units.iter().filter(|unit| !self.baseline.looping.contains(&unit.name));
        if let Some(unit) = watched().find(|unit| unit.crash_looping) {
            return Some(Finding::Failed(Worker::from(unit.clone()).describe_loop()));
        }
        let restarting = |unit: &&Unit| unit.state.starts_with("auto-restart");
        watched()
            .find(restarting)
            .map(|unit| Finding::Waiting(format!("{} is restarting", unit.name)))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// A boot whose devices pass in these many seconds, or with none are wrong.
    fn proved(release: u32, devices: &[(&str, Option<u64>)]) -> Boot {
        let standing = |(device, seconds): &(&str, Option<u64>)| {
            json!({"device": device, "speed": {
                "verdict": if seconds.is_some() { "pass" } else { "wrong" }, "cause": seconds.is_none().then_some("a cell is off"),
                "workload": {"work": {"product": {"size": 256}}}, "took": {"secs": seconds.unwrap_or(1), "nanos": 0}}})
        };
        let passed = devices.iter().all(|(_, seconds)| seconds.is_some());
        let proof = json!({"passed": passed, "concluded_ms": 0, "devices": Vec::from_iter(devices.iter().map(standing))});
        let plan = json!({"group": "default", "release": release, "root": "overlay", "kernel_args": [], "name": "a",
            "authorized_keys": [], "environment": rigboot_formats::Blob::of(b""), "secrets": []});
        Boot {
            number: 1,
            id: rigboot_formats::Hex([0; 16]),
            mac: rigboot_formats::Mac([0; 6]),
            started_ms: 0,
            updated_ms: 0,
            address: None,
            plan: serde_json::from_value(plan).unwrap(),
            inventory: None,
            stage: Some(if passed { Stage::Proved } else { Stage::Ready }),
            problem: None,
            proof: serde_json::from_value(proof).unwrap(),
            milestone: None,
            units: Vec::new(),
            unapplied: None,
            ending: None,
        }
    }

    fn judge(before: &Boot, boots: &[Boot], now_ms: u64) -> String {
        let attempt = Attempt { release: 2, baseline: &Baseline::of(before), boots, online: true };
        format!("{:?}", attempt.judge(&RolloutOptions::default(), now_ms))
    }

    const LATER: u64 = 1_000_000;

    #[test]
    fn every_device_that_passed_must_pass_about_as_fast_and_a_broken_one_holds_nothing_up() {
        let before = proved(1, &[("a", Some(100)), ("b", None), ("cpu", Some(100))]);
        for (devices, finding) in [
            (&[("a", Some(110)), ("b", None), ("cpu", Some(50))][..], "Passed"),
            (
                &[("a", Some(100)), ("cpu", Some(125))],
                "Slow(\"cpu runs at 80% of its earlier rate\")",
            ),
            (&[("a", Some(200)), ("cpu", None)], "Failed(\"cpu: wrong: a cell is off\")"),
            (&[("cpu", Some(100))], "Failed(\"a passed before, and is gone\")"),
        ] {
            assert_eq!(judge(&before, &[proved(2, devices)], LATER), finding);
        }
    }

    #[test]
    fn workers_are_watched_for_a_while_and_only_a_new_loop_counts() {
        let (mut before, mut after) =
            (proved(1, &[("cpu", Some(1))]), proved(2, &[("cpu", Some(1))]));
        assert!(judge(&before, &[after.clone()], 1000).starts_with("Waiting"));
        after.units = vec![Unit {
            name: "miner".into(),
            state: "auto-restart".into(),
            restarts: 1,
            crash_looping: false,
        }];
        assert_eq!(judge(&before, &[after.clone()], LATER), "Waiting(\"miner is restarting\")");
        after.units[0].crash_looping = true;
        assert!(judge(&before, &[after.clone()], LATER).starts_with("Failed(\"miner"));
        before.units = after.units.clone();
        assert_eq!(judge(&before, &[after], LATER), "Passed");
    }

    #[test]
    fn a_node_that_has_passed_can_still_fail() {
        let (good, bad) = (proved(2, &[("cpu", Some(1))]), proved(2, &[("cpu", None)]));
        let relapse = |boot: &Boot, online| {
            let (baseline, boots) = (&Baseline::of(&good), std::slice::from_ref(boot));
            Attempt { release: 2, baseline, boots, online }.relapse(&RolloutOptions::default())
        };
        assert_eq!(relapse(&good, true), None);
        assert_eq!(relapse(&good, false).unwrap(), "it fell silent");
        assert_eq!(relapse(&bad, true).unwrap(), "its proof failed");
    }

    #[test]
    fn where_nothing_passed_before_a_canary_must_pass_now() {
        let broken = proved(1, &[("cpu", None)]);
        let baseline = &Baseline::of(&broken).demanding_a_pass();
        let passes = |boot: Boot| {
            let attempt = Attempt { release: 2, baseline, boots: &[boot], online: true };
            attempt.judge(&RolloutOptions::default(), LATER) == Finding::Passed
        };
        let unjudged = Boot { proof: Default::default(), ..proved(2, &[]) };
        let boots = [unjudged, proved(2, &[("cpu", None)]), proved(2, &[("cpu", Some(1))])];
        assert_eq!(boots.map(passes), [false, false, true]);
    }

    #[test]
    fn a_boot_that_starts_over_fails_unless_only_its_script_or_its_nics_driver_was_missing() {
        let (before, good) = (proved(1, &[("cpu", Some(1))]), proved(2, &[("cpu", Some(1))]));
        let at = |stage| Boot {
            stage: Some(stage),
            milestone: Some(Milestone::FetchedScript),
            ..good.clone()
        };
        assert_eq!(
            judge(&before, &[at(Stage::Root)], LATER),
            "Waiting(\"its boot stands at stage root\")"
        );
        assert_eq!(
            judge(&before, &[at(Stage::Root), good.clone()], LATER),
            "Failed(\"it started over after stage root\")"
        );
        assert!(judge(&before, &[at(Stage::Loader), before.clone()], LATER).starts_with("Failed"));
        assert_eq!(judge(&before, &[at(Stage::Loader), good.clone()], LATER), "Passed");
        let silent =
            |milestone| [Boot { milestone: Some(milestone), ..at(Stage::Loader) }, good.clone()];
        assert_eq!(judge(&before, &silent(Milestone::FetchedSmallStage1), LATER), "Passed");
        assert!(judge(&before, &silent(Milestone::FetchedStage1), LATER).starts_with("Failed"));
    }
}
