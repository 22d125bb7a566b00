//! What a node's earlier boots mean for its next: the last good release, and the limit on loops.

use rigboot_formats::wire::Stage;

use super::boot::{Boot, BootNumber, Milestone};
use crate::clock::is_recent;

const HOUR_MS: u64 = 3_600_000;
/// A loader that asks again this soon never got its script.
const LOST_SCRIPT_MS: u64 = 30_000;

#[derive(Clone, Copy)]
struct BootAttempt {
    release: u32,
    stage: Option<Stage>,
    started_ms: u64,
    /// The operator or a rollout has asked for a fresh start since.
    forgiven: bool,
}

/// A node's attempts to boot, newest first.
#[derive(Default)]
pub struct BootHistory(Vec<BootAttempt>);

impl BootHistory {
    /// Takes a node's `boots`, newest first, and leaves out the one that is `beginning`. Boots up
    /// to the number `forgiven` count neither as a loop nor against their release.
    pub fn new(
        boots: Vec<Boot>,
        forgiven: BootNumber,
        beginning: Option<BootNumber>,
        now_ms: u64,
    ) -> Self {
        let attempt = |boot: Boot| {
            let lost_script = boot.fell_silent_at(Milestone::FetchedScript)
                && is_recent(boot.updated_ms, LOST_SCRIPT_MS, now_ms);
            let was_no_try = lost_script || boot.fell_silent_at(Milestone::FetchedSmallStage1);
            let release =
                boot.plan.filter(|_| Some(boot.number) != beginning && !was_no_try)?.release;
            Some(BootAttempt {
                release,
                stage: boot.stage,
                started_ms: boot.started_ms,
                forgiven: boot.number <= forgiven,
            })
        };
        Self(boots.into_iter().filter_map(attempt).collect())
    }

    /// Returns the release to boot if the last attempt to boot `wanted` failed. That release is
    /// never a newer one, because the operator may just have rolled back from it.
    pub fn fallback_from(&self, wanted: u32) -> Option<u32> {
        let last = self.0.first()?;
        let failed = last.release == wanted && last.stage < Some(Stage::Ready) && !last.forgiven;
        let latest_at = |stage| self.0.iter().find(|attempt| attempt.stage == Some(stage));
        let good = latest_at(Stage::Proved).or(latest_at(Stage::Ready))?;
        (failed && good.release < wanted).then_some(good.release)
    }

    /// Only boots that loaded their kernel count, since those cost the head and the network.
    pub fn is_looping(&self, boots_per_hour: u32, now_ms: u64) -> bool {
        let counts = |attempt: &&BootAttempt| {
            !attempt.forgiven
                && attempt.stage >= Some(Stage::Kernel)
                && is_recent(attempt.started_ms, HOUR_MS, now_ms)
        };
        boots_per_hour > 0 && self.0.iter().filter(counts).count() >= boots_per_hour as usize
    }
}

#[cfg(test)]
mod tests {
    use Stage::{Loader, Proved, Ready, Root};

    use super::*;

    fn history(attempts: &[(u32, Stage)]) -> BootHistory {
        let attempt = |&(release, stage): &(u32, Stage)| BootAttempt {
            release,
            stage: Some(stage),
            started_ms: 0,
            forgiven: false,
        };
        BootHistory(attempts.iter().map(attempt).collect())
    }

    #[test]
    fn only_a_failed_try_of_a_newer_release_falls_back() {
        for (attempts, fallback) in [
            (&[(3, Root), (2, Ready), (1, Proved)][..], Some(1)),
            (&[(3, Loader), (2, Ready)], Some(2)),
            (&[(3, Ready), (1, Proved)], None),
            (&[(3, Root), (3, Proved), (1, Proved)], None),
            (&[(3, Root), (4, Proved)], None),
            (&[(1, Proved), (3, Root)], None),
            (&[(3, Root)], None),
        ] {
            assert_eq!(history(attempts).fallback_from(3), fallback, "{attempts:?}");
        }
    }

    #[test]
    fn monthly_boots_are_no_loop_when_the_clock_is_set_back() {
        let mut history = history(&[(1, Proved); 6]);
        for (month, attempt) in (1..).zip(&mut history.0) {
            attempt.started_ms = month * 720 * HOUR_MS;
        }
        assert!(!history.is_looping(6, 0));
    }

    #[test]
    fn a_loop_ends_with_the_hour_or_on_request() {
        let mut history = history(&[(1, Root), (1, Loader), (1, Proved)]);
        let looping = [(2, 0), (3, 0), (0, 0), (2, HOUR_MS)]
            .map(|(limit, now)| history.is_looping(limit, now));
        assert_eq!(looping, [true, false, false, false]);
        history.0[2].forgiven = true;
        assert!(!history.is_looping(2, 0));
    }
}
