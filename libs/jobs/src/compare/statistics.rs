//! The two statistical tests of calibration.
//!
//! Both rest on ranks alone. An honest node's runs and the trusted samples come from one
//! distribution, so each order among them is as likely as any other. The bounds below therefore
//! hold however few the values are, and however they vary.

/// A result is judged again after each of these numbers of trusted samples, until it passes. An
/// honest result is the farthest of all nine once in nine times at most.
pub const SAMPLE_COUNTS: [usize; 3] = [2, 4, 8];
/// A retest ends after any of these numbers of runs on each side that clears the node. An honest
/// node has the 12 farthest of 24 runs once in 2,704,156 retests at most.
pub const RETEST_COUNTS: [usize; 3] = [2, 6, 12];

pub fn root_mean_square(distances: &[f64]) -> f64 {
    (squares(distances.iter().copied()) / distances.len() as f64).sqrt()
}

fn squares(distances: impl Iterator<Item = f64>) -> f64 {
    distances.map(|distance| distance * distance).sum()
}

/// The distances among a result and its trusted samples, by one measure.
#[derive(Clone, Default)]
pub struct Distances {
    to_result: Vec<f64>,
    /// For each sample, its distances to the other samples.
    between: Vec<Vec<f64>>,
}

impl Distances {
    pub fn add_sample(&mut self, to_result: f64, to_earlier_samples: Vec<f64>) {
        for (earlier, distance) in self.between.iter_mut().zip(&to_earlier_samples) {
            earlier.push(*distance);
        }
        self.between.push(to_earlier_samples);
        self.to_result.push(to_result);
    }

    pub fn of_result(&self) -> f64 {
        root_mean_square(&self.to_result)
    }

    /// Returns how far the farthest sample lies from the others.
    pub fn spread(&self) -> f64 {
        self.between.iter().map(|own| root_mean_square(own)).fold(0.0, f64::max)
    }

    pub fn result_is_outlier(&self, coefficient: f64) -> bool {
        let is_nearer_than_result = |(sample, own): (usize, &Vec<f64>)| {
            let others = self.to_result.iter().enumerate().filter(|(other, _)| *other != sample);
            squares(own.iter().copied()) < squares(others.map(|(_, distance)| *distance))
        };
        self.of_result() >= coefficient * self.spread()
            && self.between.iter().enumerate().all(is_nearer_than_result)
    }
}

/// The distances of fresh runs from earlier samples: those of a node, and those of the trusted.
#[derive(Default)]
pub struct Retest {
    pub node: Vec<f64>,
    pub trusted: Vec<f64>,
}

impl Retest {
    pub fn node_is_apart(&self, coefficient: f64) -> bool {
        let farthest_trusted = self.trusted.iter().copied().fold(0.0, f64::max);
        self.node.iter().all(|distance| *distance > farthest_trusted)
            && root_mean_square(&self.node) >= coefficient * root_mean_square(&self.trusted)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn is_outlier(result: f64, samples: &[f64], coefficient: f64) -> bool {
        let mut distances = Distances::default();
        for (count, sample) in samples.iter().enumerate() {
            let earlier = samples[..count].iter().map(|earlier| (sample - earlier).abs());
            distances.add_sample((sample - result).abs(), earlier.collect());
        }
        distances.result_is_outlier(coefficient)
    }

    #[test]
    fn further_samples_widen_what_passes_and_equal_samples_leave_no_room() {
        assert!(is_outlier(1.0, &[0.0, 0.1], 1.25));
        assert!(!is_outlier(1.0, &[0.0, 0.1, -0.9, 0.5], 1.25));
        assert!(is_outlier(f64::INFINITY, &[0.0, 0.1, -0.9, 0.5], 1.25));
        assert_eq!([1.0, 1.01].map(|own| is_outlier(own, &[1.0, 1.0], 1.25)), [false, true]);
    }

    #[test]
    fn one_ordinary_run_or_a_small_margin_clears_a_node() {
        let is_apart = |node: &[f64]| {
            Retest { node: node.into(), trusted: vec![1.0, 1.1] }.node_is_apart(1.25)
        };
        assert_eq!([&[1.6, 1.5][..], &[9.0, 1.1], &[1.2, 1.2]].map(is_apart), [true, false, false]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn of_any_nine_results_at_most_one_is_an_outlier(results in prop::collection::vec(-20..20_i32, 9)) {
            let results = Vec::from_iter(results.iter().map(|own| f64::from(own.pow(3))));
            let is_odd = |place: &usize| {
                let mut samples = results.clone();
                is_outlier(samples.remove(*place), &samples, 1.0)
            };
            prop_assert!((0..9).filter(is_odd).count() <= 1);
        }
    }
}
