//! The self-calibrating threshold, on Monte Carlo estimates of a quarter circle's area.

use rigboot_jobs::arrays::{Array, ElementKind, OutputFormat, ParsedOutput};
use rigboot_jobs::spec::Compare;

use super::percent;
use crate::table::Table;

const TRIALS: usize = 1000;
const SAMPLES: usize = 400;

fn estimates(random: &mut fastrand::Rng, values: usize, samples: usize) -> ParsedOutput {
    let estimate = |_| {
        let hits =
            (0..samples).filter(|_| random.f64().powi(2) + random.f64().powi(2) < 1.0).count();
        (hits as f64 / samples as f64).to_le_bytes()
    };
    let bytes = (0..values).flat_map(estimate).collect();
    let array = Array { kind: ElementKind::Float, item_bytes: 8, shape: vec![values], bytes };
    ParsedOutput { format: OutputFormat::Npy, arrays: [(String::new(), array)].into() }
}

/// Returns the percentage rejected of results with this many times the variance of a trusted sample. The
/// logarithm of the ratio of the two squared distances is taken for normal.
fn theory(values: usize, variance: f64) -> f64 {
    let correlation_squared = 1.0 / (2.0 * (variance + 1.0));
    let deviation = (4.0 * (1.0 - correlation_squared) / values as f64).sqrt();
    let limit = (Compare::USUAL_COEFFICIENT.powi(2) / ((variance + 1.0) / 2.0)).ln() / deviation;
    let density = |step| (-(limit + (f64::from(step) + 0.5) / 1000.0).powi(2) / 2.0).exp();
    100.0 * (0..30_000).map(density).sum::<f64>() / 1000.0 / std::f64::consts::TAU.sqrt()
}

pub fn measure(table: &mut Table) {
    let compare: Compare =
        serde_json::from_str(r#"{"by": "tolerance", "calibrate": true}"#).unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    for values in [4, 32, 256, 1024] {
        for (kind, samples) in [("honest", SAMPLES), ("quarter-sampled", SAMPLES / 4)] {
            let is_rejected = |_: &usize| {
                let [result, first, second] =
                    [samples, SAMPLES, SAMPLES].map(|own| estimates(&mut random, values, own));
                let spread = compare.difference(&second, &first).unwrap().distance;
                compare.judge(compare.difference(&result, &first).unwrap(), Some(spread)).is_err()
            };
            let rejected = percent((0..TRIALS).filter(is_rejected).count(), TRIALS);
            let expected = theory(values, (SAMPLES / samples) as f64);
            let what =
                format!("calibrated, {values} values: % of {kind} rejected (theory {expected:.3})");
            match (values >= 256, samples == SAMPLES) {
                (false, _) => table.add(what, rejected),
                (true, true) => table.at_most(what, rejected, 1.0),
                (true, false) => table.at_least(what, rejected, 95.0),
            }
        }
    }
}
