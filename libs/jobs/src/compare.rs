//! Decides whether two results agree. This module does no I/O.

use crate::arrays::{Array, ElementKind, OutputFormat, ParsedOutput};
use crate::spec::{Compare, Method};

/// With fewer values, the distance of two samples varies too much to be a measure.
pub const VALUES_TO_CALIBRATE: usize = 256;

/// How two files differ.
#[derive(Clone, Copy, Debug, Default)]
pub struct Difference {
    /// The root mean square of the differences. For an image it is a share of the brightest value.
    pub distance: f64,
    pub values: usize,
    /// How many values lie outside the tolerance.
    outliers: usize,
}

/// The PSNR rises as the distance falls, so a calibrated threshold is set on the distance instead.
fn decibels(distance: f64) -> f64 {
    -20.0 * distance.log10()
}

impl Compare {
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
            return Err("differs in size".into());
        }
        let [absolute, relative] =
            [self.absolute, self.relative].map(|most| most.map_or(0.0, |most| most.0));
        let mut difference = Difference::default();
        let mut squares = 0.0;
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
                let is_same = value == wanted || (value.is_nan() && wanted.is_nan());
                let gap = if is_same { 0.0 } else { (value - wanted).abs() };
                if !gap.is_finite() {
                    return Err(format!("has {value} for {wanted}"));
                }
                squares += (gap / scale).powi(2);
                difference.values += 1;
                difference.outliers += usize::from(gap > absolute + relative * wanted.abs());
            }
        }
        Ok(Difference {
            distance: (squares / difference.values.max(1) as f64).sqrt(),
            ..difference
        })
    }

    /// `spread` is the distance between two trusted samples, where the job calibrates.
    pub fn judge(&self, difference: Difference, spread: Option<f64>) -> Result<(), String> {
        let Difference { distance, values, outliers } = difference;
        let is_within_the_fixed_limit = match self.min_db {
            Some(least) => decibels(distance) >= least.0,
            None => outliers == 0,
        };
        // Two equal samples leave no room, so only the fixed limit counts then.
        if is_within_the_fixed_limit || spread.is_some_and(|spread| self.is_near(distance, spread))
        {
            return Ok(());
        }
        Err(match (self.by, spread) {
            (Method::Psnr, Some(spread)) => format!(
                "has a PSNR of {:.1} dB, where a second sample has {:.1} dB",
                decibels(distance),
                decibels(spread)
            ),
            (Method::Psnr, None) => format!("has a PSNR of {:.1} dB", decibels(distance)),
            (_, Some(spread)) => {
                format!("is {distance:.3e} away, where a second sample is {spread:.3e}")
            }
            (_, None) => format!("has {outliers} of {values} values outside the tolerance"),
        })
    }

    pub fn is_near(&self, distance: f64, spread: f64) -> bool {
        distance == 0.0 || distance < self.coefficient() * spread
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arrays::tests::png;

    fn numbers(values: &[f64]) -> ParsedOutput {
        let bytes = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        let array =
            Array { kind: ElementKind::Float, item_bytes: 8, shape: vec![values.len()], bytes };
        ParsedOutput { format: OutputFormat::Npy, arrays: [(String::new(), array)].into() }
    }

    fn grey(level: u8) -> ParsedOutput {
        OutputFormat::Png.read(png(2, 1, &[level; 2])).unwrap()
    }

    fn verdict(settings: &str, result: &ParsedOutput, samples: &[ParsedOutput]) -> String {
        let compare: Compare = toml::from_str(settings).unwrap();
        let spread =
            samples.get(1).map(|second| compare.difference(second, &samples[0]).unwrap().distance);
        let difference = compare.difference(result, &samples[0]);
        difference
            .and_then(|difference| compare.judge(difference, spread))
            .err()
            .unwrap_or_default()
    }

    #[test]
    fn a_tolerance_holds_for_each_value_and_no_nan_slips_through() {
        let settings = "by = 'tolerance'\nabsolute = 0.1\nrelative = 0.01";
        let reference = [numbers(&[0.0, 100.0, f64::NAN, f64::INFINITY])];
        for (values, expected) in [
            (&[0.1, 101.0, f64::NAN, f64::INFINITY][..], ""),
            (&[0.2, 101.0, f64::NAN, f64::INFINITY], "has 1 of 4 values outside the tolerance"),
            (&[f64::NAN, 100.0, f64::NAN, f64::INFINITY], "has NaN for 0"),
            (&[0.0, 100.0, f64::NAN, 1.0], "has 1 for inf"),
            (&[0.0], "differs in size"),
        ] {
            assert_eq!(verdict(settings, &numbers(values), &reference), expected);
        }
        assert_eq!(verdict("", &numbers(&[1e-300]), &[numbers(&[0.0])]), "differs");
    }

    #[test]
    fn a_higher_psnr_is_the_better_one() {
        let fixed = "by = 'psnr'\nmin_db = 40";
        assert_eq!(verdict(fixed, &grey(102), &[grey(100)]), "");
        assert_eq!(verdict(fixed, &grey(103), &[grey(100)]), "has a PSNR of 38.6 dB");
        let calibrated =
            |level| verdict("by = 'psnr'\ncalibrate = true", &grey(level), &[grey(100), grey(110)]);
        assert_eq!([calibrated(100), calibrated(112)], ["", ""]);
        assert_eq!(calibrated(113), "has a PSNR of 25.9 dB, where a second sample has 28.1 dB");
    }

    #[test]
    fn two_equal_samples_accept_their_equal_and_what_the_fixed_limit_allows() {
        let equal = [numbers(&[1.0]), numbers(&[1.0])];
        let settings = "by = 'tolerance'\ncalibrate = true";
        assert_eq!(verdict(settings, &numbers(&[1.0]), &equal), "");
        assert!(verdict(settings, &numbers(&[1.01]), &equal).contains("away"));
        assert_eq!(verdict(&format!("{settings}\nabsolute = 0.1"), &numbers(&[1.01]), &equal), "");
    }
}
