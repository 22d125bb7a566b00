//! How much work a round asks for. Only the operator's figure sets a deadline, never the node's.

use std::time::Duration;

use super::task::{K, Size};

const TARGET_SECONDS: f64 = 10.0;
/// Below this, the network's delay would dominate the measured rate.
const LONG_ENOUGH: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Workload {
    pub size: Size,
    /// `None` where the operator expects no particular rate.
    pub deadline: Option<Duration>,
}

impl Workload {
    /// `expected_rate` is in operations per second.
    pub fn first(expected_rate: Option<f64>) -> Self {
        let Some(rate) = expected_rate else { return Self { size: Size::MIN, deadline: None } };
        let size = Size::at_most((rate * TARGET_SECONDS / (2.0 * K as f64)).sqrt() as u32);
        let deadline = Duration::try_from_secs_f64(1.25 * size.operations() / rate + 0.5).ok();
        Self { size, deadline }
    }

    /// The larger round that must follow a pass which was too quick to measure.
    pub fn after_pass(self, took: Duration) -> Option<Self> {
        (self.deadline.is_none() && took < LONG_ENOUGH && self.size < Size::MAX)
            .then(|| Self { size: Size::at_most(self.size.get() * 2), deadline: None })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_expected_rate_gives_ten_seconds_of_work() {
        let workload = Workload::first(Some(500e12));
        assert_eq!(workload.size.get(), 390_400);
        assert_eq!(workload.deadline.unwrap().as_millis(), 12_985);
        assert_eq!(workload.after_pass(Duration::ZERO), None);
    }

    #[test]
    fn without_one_the_size_doubles_until_a_round_takes_a_second() {
        let first = Workload::first(None);
        let quick = |workload: &Workload| workload.after_pass(Duration::from_millis(999));
        assert_eq!(std::iter::successors(Some(first), quick).count(), 13);
        assert_eq!(first.after_pass(LONG_ENOUGH), None);
    }
}
