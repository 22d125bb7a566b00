//! The health check of one node on a new release. It does no I/O, and is given the time.

use rigboot_api::{RolloutOptions, Worker};
use rigboot_formats::wire::{Stage, Unit};

use crate::clock::has_passed;
use crate::model::boot::{Boot, Milestone};
use crate::model::rollout::Baseline;

#[derive(Debug, PartialEq)]
pub enum Health {
    /// The text says what the check waits for. It becomes the cause if the time runs out.
    Waiting(String),
    /// One measurement can be off, so this earns a second proof.
    Slow(String),
    Failed(String),
    Passed,
}

pub struct HealthCheck<'a> {
    pub release: u32,
    pub baseline: &'a Baseline,
    /// These are the boots that got a plan since the node was told to reboot, oldest first.
    pub boots: &'a [Boot],
    pub online: bool,
    /// The agent reports these now, such as a mount that the node lacks.
    pub problems: &'a [String],
}

fn how_far(boot: &Boot) -> String {
    let stage = boot.stage.map_or("its start".into(), |stage| format!("stage {stage}"));
    boot.problem.as_ref().map_or(stage.clone(), |problem| format!("{stage}: {problem}"))
}

impl HealthCheck<'_> {
    fn is_of_release(&self, boot: &Boot) -> bool {
        boot.release() == Some(self.release)
    }

    pub fn judge(&self, options: &RolloutOptions, now_ms: u64) -> Health {
        let Some((boot, earlier)) = self.boots.split_last() else {
            return Health::Waiting("it has not asked to boot".into());
        };
        let was_no_try = |other: &Boot| {
            (other.fell_silent_at(Milestone::FetchedScript)
                || other.fell_silent_at(Milestone::FetchedSmallStage1))
                && self.is_of_release(boot)
        };
        if let Some(given_up) =
            earlier.iter().find(|other| self.is_of_release(other) && !was_no_try(other))
        {
            return Health::Failed(format!("it started over after {}", how_far(given_up)));
        }
        if !self.is_of_release(boot) {
            return Health::Waiting("it has not booted the release".into());
        }
        if boot.stage < Some(Stage::Ready) {
            return Health::Waiting(format!("its boot stands at {}", how_far(boot)));
        }
        let new_problem = self.problems.first().filter(|_| !self.baseline.had_problems);
        (self.judge_devices(boot, options))
            .or_else(|| self.judge_workers(boot))
            .or(new_problem.cloned().map(Health::Waiting))
            .unwrap_or_else(|| {
                // The boot's last event is the one that started its work.
                match has_passed(boot.updated_ms, u64::from(options.settle_seconds) * 1000, now_ms)
                {
                    _ if !self.online => Health::Waiting("its agent is gone".into()),
                    true => Health::Passed,
                    false => Health::Waiting("its workers are being watched".into()),
                }
            })
    }

    /// Checks a node that has passed already. Only its last boot is looked at.
    pub fn late_failure(&self, options: &RolloutOptions) -> Option<String> {
        let boot = self.boots.last().filter(|boot| self.is_of_release(boot))?;
        let verdicts = [self.judge_devices(boot, options), self.judge_workers(boot)];
        let failure = verdicts.into_iter().find_map(|health| match health {
            Some(Health::Failed(why)) => Some(why),
            _ => None,
        });
        failure.or((!self.online && boot.shutdown.is_none()).then(|| "it fell silent".into()))
    }

    fn judge_devices(&self, boot: &Boot, options: &RolloutOptions) -> Option<Health> {
        let record = &boot.proof;
        let before = self.baseline;
        if before.passed && record.passed == Some(false) {
            return Some(Health::Failed(boot.problem.clone().unwrap_or("its proof failed".into())));
        }
        if (before.passed || !before.devices.is_empty())
            && (record.concluded_ms.is_none() || record.request.is_some())
        {
            let why =
                record.put_off.as_ref().map(|(_, why)| format!(": {why}")).unwrap_or_default();
            return Some(Health::Waiting(format!("its proof has no verdict{why}")));
        }
        let mut slow = None;
        for (device, earlier) in
            before.devices.iter().filter(|(device, _)| !record.disabled.contains(*device))
        {
            let Some(result) = record.result_of(device) else {
                return Some(Health::Failed(format!("{device} passed before, and is gone")));
            };
            if let Some(failure) = result.failure() {
                return Some(Health::Failed(format!("{device}: {failure}")));
            }
            let share =
                result.speed.as_ref().and_then(|round| Some(100.0 * round.rate()? / (*earlier)?));
            if let Some(share) =
                share.filter(|share| *share < 100.0 - f64::from(options.slower_percent))
            {
                slow.get_or_insert(Health::Slow(format!(
                    "{device} runs at {share:.0}% of its earlier rate"
                )));
            }
        }
        slow
    }

    fn judge_workers(&self, boot: &Boot) -> Option<Health> {
        let watched =
            || boot.units.iter().filter(|unit| !self.baseline.looping.contains(&unit.name));
        if let Some(unit) = watched().find(|unit| unit.crash_looping) {
            return Some(Health::Failed(Worker::from(unit.clone()).describe_loop()));
        }
        let restarting = |unit: &&Unit| unit.state.starts_with("auto-restart");
        watched()
            .find(restarting)
            .map(|unit| Health::Waiting(format!("{} is restarting", unit.name)))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::booter::samples;

    /// Each device of the boot passes in the given seconds. Without seconds, its result is wrong.
    fn proved(release: u32, devices: &[(&str, Option<u64>)]) -> Boot {
        let result = |(device, seconds): &(&str, Option<u64>)| {
            json!({"device": device, "speed": {
                "verdict": if seconds.is_some() { "pass" } else { "wrong" }, "cause": seconds.is_none().then_some("a cell is off"),
                "workload": {"work": {"product": {"size": 256}}}, "took": {"secs": seconds.unwrap_or(1), "nanos": 0}}})
        };
        let passed = devices.iter().all(|(_, seconds)| seconds.is_some());
        let proof = json!({"passed": passed, "concluded_ms": 0, "devices": Vec::from_iter(devices.iter().map(result))});
        let mut boot = samples::boot(if passed { Stage::Proved } else { Stage::Ready });
        boot.plan.as_mut().unwrap().release = release;
        Boot { proof: serde_json::from_value(proof).unwrap(), ..boot }
    }

    fn judge(before: &Boot, boots: &[Boot], now_ms: u64) -> String {
        let check = HealthCheck {
            release: 2,
            baseline: &Baseline::of(before),
            boots,
            online: true,
            problems: &[],
        };
        format!("{:?}", check.judge(&RolloutOptions::default(), now_ms))
    }

    const LATER: u64 = 1_000_000;

    #[test]
    fn every_device_that_passed_must_pass_about_as_fast_and_a_broken_one_holds_nothing_up() {
        let before = proved(1, &[("a", Some(100)), ("b", None), ("cpu", Some(100))]);
        for (devices, health) in [
            (&[("a", Some(110)), ("b", None), ("cpu", Some(50))][..], "Passed"),
            (
                &[("a", Some(100)), ("cpu", Some(125))],
                "Slow(\"cpu runs at 80% of its earlier rate\")",
            ),
            (&[("a", Some(200)), ("cpu", None)], "Failed(\"cpu: wrong: a cell is off\")"),
            (&[("cpu", Some(100))], "Failed(\"a passed before, and is gone\")"),
        ] {
            assert_eq!(judge(&before, &[proved(2, devices)], LATER), health);
        }
    }

    #[test]
    fn a_node_that_lacks_its_storage_does_not_pass_unless_it_did_so_before() {
        let problems = &["it lacks /home".to_owned()];
        let boots = &[proved(2, &[])];
        let health = [false, true].map(|had_problems| {
            let baseline = &Baseline { had_problems, ..Baseline::default() };
            let check = HealthCheck { release: 2, baseline, boots, online: true, problems };
            check.judge(&RolloutOptions::default(), LATER)
        });
        assert_eq!(health, [Health::Waiting(problems[0].clone()), Health::Passed]);
    }

    #[test]
    fn workers_are_watched_for_a_while_and_only_a_new_loop_counts() {
        let mut before = proved(1, &[("cpu", Some(1))]);
        let mut after = proved(2, &[("cpu", Some(1))]);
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
        let good = proved(2, &[("cpu", Some(1))]);
        let bad = proved(2, &[("cpu", None)]);
        let late_failure = |boot: &Boot, online| {
            let baseline = &Baseline::of(&good);
            let boots = std::slice::from_ref(boot);
            HealthCheck { release: 2, baseline, boots, online, problems: &[] }
                .late_failure(&RolloutOptions::default())
        };
        assert_eq!(late_failure(&good, true), None);
        assert_eq!(late_failure(&good, false).unwrap(), "it fell silent");
        assert_eq!(late_failure(&bad, true).unwrap(), "its proof failed");
    }

    #[test]
    fn where_nothing_passed_before_a_canary_must_pass_now() {
        let broken = proved(1, &[("cpu", None)]);
        let baseline = &Baseline::of(&broken).demanding_a_pass();
        let passes = |boot: Boot| {
            let check =
                HealthCheck { release: 2, baseline, boots: &[boot], online: true, problems: &[] };
            check.judge(&RolloutOptions::default(), LATER) == Health::Passed
        };
        let unjudged = Boot { proof: Default::default(), ..proved(2, &[]) };
        let boots = [unjudged, proved(2, &[("cpu", None)]), proved(2, &[("cpu", Some(1))])];
        assert_eq!(boots.map(passes), [false, false, true]);
    }

    #[test]
    fn a_boot_that_starts_over_fails_unless_only_its_script_or_its_nics_driver_was_missing() {
        let before = proved(1, &[("cpu", Some(1))]);
        let good = proved(2, &[("cpu", Some(1))]);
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
