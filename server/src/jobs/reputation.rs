//! What a node has earned, by the checks of its results and by its proofs.

/// With this many passes and no fault, a node's reputation is a half.
const PASSES_FOR_A_HALF: f64 = 20.0;
/// In passes that it takes to make up for one.
const CATCH_WEIGHT: f64 = 200.0;
const FAILED_PROOF_WEIGHT: f64 = 20.0;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Conduct {
    pub checks_passed: u64,
    /// Those that are pardoned, too.
    pub catches: u64,
    /// The last catch that is not pardoned.
    pub charge: Option<String>,
    /// Of its last few.
    pub proofs_passed: u64,
    pub proofs_failed: u64,
}

impl Conduct {
    /// From 0 to 1, in hundredths.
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
        let earned = Conduct { checks_passed: 176, proofs_passed: 4, ..Conduct::default() };
        let caught = Conduct { catches: 1, ..earned.clone() };
        let shaky = Conduct { proofs_failed: 1, ..earned.clone() };
        assert_eq!(
            [Conduct::default(), earned, caught, shaky].map(|own| own.reputation()),
            [0.0, 0.9, 0.45, 0.81]
        );
    }
}
