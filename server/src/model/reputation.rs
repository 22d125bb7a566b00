//! A node's reputation, which it earns by the checks of its results and by its proofs.

use rigboot_spool::suspects::SuspectPeriod;

/// With this many passes and no fault, a node's reputation is a half.
const PASSES_FOR_A_HALF: f64 = 20.0;
/// A weight is the number of passes that it takes to make up for one such fault.
const CATCH_WEIGHT: f64 = 200.0;
const FAILED_PROOF_WEIGHT: f64 = 20.0;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TrackRecord {
    pub checks_passed: u64,
    /// This counts the jobs in which the node returned a wrong result, pardoned or not.
    pub catches: u64,
    /// This describes the last wrong result that is not pardoned.
    pub wrong_result: Option<String>,
    /// These two count only the node's last few proofs.
    pub proofs_passed: u64,
    pub proofs_failed: u64,
    pub suspect_periods: Vec<SuspectPeriod>,
}

impl TrackRecord {
    /// Returns a number from 0 to 1, rounded down to hundredths.
    pub fn reputation(&self) -> f64 {
        let good = (self.checks_passed + self.proofs_passed) as f64;
        let bad =
            CATCH_WEIGHT * self.catches as f64 + FAILED_PROOF_WEIGHT * self.proofs_failed as f64;
        (100.0 * good / (good + bad + PASSES_FOR_A_HALF)).floor() / 100.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_slow_to_earn_and_quick_to_lose() {
        let earned = TrackRecord { checks_passed: 176, proofs_passed: 4, ..TrackRecord::default() };
        let caught = TrackRecord { catches: 1, ..earned.clone() };
        let shaky = TrackRecord { proofs_failed: 1, ..earned.clone() };
        assert_eq!(
            [TrackRecord::default(), earned, caught, shaky].map(|own| own.reputation()),
            [0.0, 0.9, 0.45, 0.81]
        );
    }
}
