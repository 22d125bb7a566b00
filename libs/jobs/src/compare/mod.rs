//! Decides whether two results agree. This module does no I/O.

mod mismatch;
pub mod statistics;

pub use mismatch::Mismatch;

use crate::arrays::{Array, ElementKind, OutputFormat, ParsedOutput};
use crate::spec::{Compare, Method};

/// How two files differ.
#[derive(Clone, Copy, Debug, Default)]
pub struct Difference {
    /// The root mean square of the differences. For an image it is a share of the brightest value.
    pub distance: f64,
    /// The square of the mean root of the differences. A few large ones have little weight in it.
    pub typical: f64,
    values: usize,
    /// How many values lie outside the tolerance.
    outliers: usize,
}

/// The PSNR rises as the distance falls, so a calibrated threshold is set on the distance instead.
fn decibels(distance: f64) -> f64 {
    -20.0 * distance.log10()
}

fn gap(value: f64, wanted: f64) -> f64 {
    let is_same = value == wanted || (value.is_nan() && wanted.is_nan());
    if is_same { 0.0 } else { (value - wanted).abs() }
}

impl Compare {
    fn tolerance_at(&self, wanted: f64) -> f64 {
        let [absolute, relative] =
            [self.absolute, self.relative].map(|most| most.map_or(0.0, |most| most.0));
        absolute + if wanted.is_finite() { relative * wanted.abs() } else { 0.0 }
    }

    fn measures(&self, format: OutputFormat, array: &Array) -> bool {
        match self.by {
            Method::Tolerance => array.kind != ElementKind::Opaque,
            Method::Psnr => format == OutputFormat::Png,
            Method::Exact | Method::Command => false,
        }
    }

    /// Fails if the two differ in shape or type, or in an array that has no distance.
    pub fn difference(
        &self,
        result: &ParsedOutput,
        reference: &ParsedOutput,
    ) -> Result<Difference, String> {
        if !result.has_the_shapes_of(reference) {
            let is_text = matches!(result.format, OutputFormat::Text | OutputFormat::Json);
            return Err(if is_text { "differs" } else { "differs in size" }.into());
        }
        let mut difference = Difference::default();
        let (mut squares, mut roots) = (0.0, 0.0);
        for (array, other) in result.arrays.values().zip(reference.arrays.values()) {
            if (array.kind, array.item_bytes) != (other.kind, other.item_bytes) {
                return Err("differs in type".into());
            }
            if !self.measures(result.format, array) {
                (array.bytes == other.bytes).then_some(()).ok_or("differs")?;
                continue;
            }
            let is_image = result.format == OutputFormat::Png;
            let scale = if is_image { 256_f64.powi(array.item_bytes as i32) - 1.0 } else { 1.0 };
            for (value, wanted) in array.values().zip(other.values()) {
                let gap = gap(value, wanted);
                if !gap.is_finite() {
                    return Err(format!("has {value} for {wanted}"));
                }
                squares += (gap / scale).powi(2);
                roots += (gap / scale).sqrt();
                difference.values += 1;
                difference.outliers += usize::from(gap > self.tolerance_at(wanted));
            }
        }
        Ok(Difference {
            distance: (squares / difference.values.max(1) as f64).sqrt(),
            typical: (roots / difference.values.max(1) as f64).powi(2),
            ..difference
        })
    }

    /// Holds a difference against the job's fixed limit.
    pub fn judge(&self, difference: Difference) -> Result<(), String> {
        let Difference { distance, values, outliers, .. } = difference;
        match self.min_db {
            Some(least) if decibels(distance) >= least.0 => Ok(()),
            Some(_) => Err(format!("has a PSNR of {:.1} dB", decibels(distance))),
            None if outliers == 0 => Ok(()),
            None => Err(format!("has {outliers} of {values} values outside the tolerance")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arrays::tests::png;

    pub fn numbers(values: &[f64]) -> ParsedOutput {
        let bytes = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        let array =
            Array { kind: ElementKind::Float, item_bytes: 8, shape: vec![values.len()], bytes };
        ParsedOutput { format: OutputFormat::Npy, arrays: [(String::new(), array)].into() }
    }

    pub fn grey(level: u8) -> ParsedOutput {
        OutputFormat::Png.read(png(2, 1, &[level; 2])).unwrap()
    }

    fn verdict(settings: &str, result: &ParsedOutput, reference: &ParsedOutput) -> String {
        let compare: Compare = toml::from_str(settings).unwrap();
        let difference = compare.difference(result, reference);
        difference.and_then(|difference| compare.judge(difference)).err().unwrap_or_default()
    }

    #[test]
    fn a_tolerance_holds_for_each_value_and_no_nan_slips_through() {
        let settings = "by = 'tolerance'\nabsolute = 0.1\nrelative = 0.01";
        let reference = numbers(&[0.0, 100.0, f64::NAN, f64::INFINITY]);
        for (values, expected) in [
            (&[0.1, 101.0, f64::NAN, f64::INFINITY][..], ""),
            (&[0.2, 101.0, f64::NAN, f64::INFINITY], "has 1 of 4 values outside the tolerance"),
            (&[f64::NAN, 100.0, f64::NAN, f64::INFINITY], "has NaN for 0"),
            (&[0.0, 100.0, f64::NAN, 1.0], "has 1 for inf"),
            (&[0.0], "differs in size"),
        ] {
            assert_eq!(verdict(settings, &numbers(values), &reference), expected);
        }
        assert_eq!(verdict("", &numbers(&[1e-300]), &numbers(&[0.0])), "differs");
    }

    #[test]
    fn a_higher_psnr_is_the_better_one() {
        let fixed = "by = 'psnr'\nmin_db = 40";
        assert_eq!(verdict(fixed, &grey(102), &grey(100)), "");
        assert_eq!(verdict(fixed, &grey(103), &grey(100)), "has a PSNR of 38.6 dB");
    }
}
