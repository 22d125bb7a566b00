//! Says how bad a failed comparison is. Two honest machines may round differently, and that must
//! blame neither of them.

use super::decibels;
use crate::arrays::{Array, ElementKind, OutputFormat, ParsedOutput};
use crate::spec::{Compare, Method};

/// Rounding errors add up to this share of a value. One GPU may multiply with 10 bits of mantissa
/// where another uses 23, whatever type the result is stored in.
const ROUNDING: f64 = 1e-3;
/// A difference of two numbers near 1, such as a residual, keeps their rounding errors.
const NEAR_ZERO: f64 = 1e-6;
/// A type with few digits may instead be off by this many units in the last place.
const LAST_PLACES: f64 = 4.0;
/// A result within this many times the job's own limit shows only that the limit is tight.
const BEYOND_THE_LIMIT: f64 = 3.0;
/// Images that are this close look the same.
const SAME_LOOK_DB: f64 = 40.0;
/// Rounding may tip one integer in this many over to the next.
const INTEGERS_PER_TIPPED: usize = 100;

/// The variants are in rising order of gravity.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mismatch {
    /// Holds the advice on which comparison to choose.
    NearMiss(String),
    /// The files hold no numbers that can be read, so the difference may be of any size.
    Unmeasurable,
    Gross,
}

/// Errors follow the size of the operands, so a value near 0 is judged by the array's usual size.
fn usual_size(values: impl Iterator<Item = f64>) -> f64 {
    let add = |(mean, count): (f64, f64), value: f64| {
        (mean + (value.abs() - mean) / (count + 1.0), count + 1.0)
    };
    values.filter(|value| value.is_finite()).fold((0.0, 0.0), add).0
}

impl Compare {
    /// Returns `None` if the two are the same.
    pub fn mismatch(&self, result: &ParsedOutput, reference: &ParsedOutput) -> Option<Mismatch> {
        if !result.arrays.keys().eq(reference.arrays.keys()) {
            return Some(Mismatch::Gross);
        }
        let pairs = result.arrays.values().zip(reference.arrays.values());
        let mismatch = |(array, other): (&Array, &Array)| match result.format {
            OutputFormat::Bytes | OutputFormat::Text | OutputFormat::Json => {
                mismatch_of_bytes(&array.bytes, &other.bytes)
            }
            _ if (array.kind, array.item_bytes, &array.shape)
                != (other.kind, other.item_bytes, &other.shape) =>
            {
                Mismatch::Gross
            }
            _ if array.kind == ElementKind::Opaque => Mismatch::Unmeasurable,
            OutputFormat::Png => self.mismatch_of_images(array, other),
            OutputFormat::Npy | OutputFormat::Safetensors => self.mismatch_of_numbers(array, other),
        };
        pairs.filter(|(array, other)| array != other).map(mismatch).max()
    }

    fn mismatch_of_numbers(&self, array: &Array, reference: &Array) -> Mismatch {
        let rounding = match (array.kind, array.item_bytes) {
            (ElementKind::BrainFloat, _) => LAST_PLACES * half::bf16::EPSILON.to_f64(),
            (ElementKind::Float, 2) => LAST_PLACES * half::f16::EPSILON.to_f64(),
            (ElementKind::Float, _) => ROUNDING,
            _ => 0.0,
        };
        let size = usual_size(reference.values());
        let mut spare_tips =
            if rounding == 0.0 { array.values().count() / INTEGERS_PER_TIPPED } else { 0 };
        let mut widest = f64::MIN_POSITIVE;
        for (value, wanted) in array.values().zip(reference.values()) {
            let gap = super::gap(value, wanted);
            let allowed = (rounding * wanted.abs().max(size))
                .max(NEAR_ZERO)
                .max(BEYOND_THE_LIMIT * self.tolerance_at(wanted));
            if !gap.is_finite() || (gap > allowed && (gap > 1.0 || spare_tips == 0)) {
                return Mismatch::Gross;
            }
            spare_tips -= usize::from(gap > allowed);
            widest = widest.max(gap);
        }
        let absolute = format!("absolute = {:.0e}", 4.0 * widest);
        Mismatch::NearMiss(match self.by {
            Method::Tolerance => format!("set {absolute} or more in [compare]"),
            _ => format!(r#"set by = "tolerance" and {absolute} or more in [compare]"#),
        })
    }

    fn mismatch_of_images(&self, image: &Array, reference: &Array) -> Mismatch {
        let brightest = 256_f64.powi(image.item_bytes as i32) - 1.0;
        let pixels = || image.values().zip(reference.values());
        let squares: f64 = pixels().map(|(value, wanted)| (value - wanted).powi(2)).sum();
        let distance = (squares / pixels().count() as f64).sqrt() / brightest;
        let is_near = decibels(distance) >= SAME_LOOK_DB
            || self.min_db.is_some_and(|least| decibels(distance / BEYOND_THE_LIMIT) >= least.0)
            || pixels().all(|(value, wanted)| {
                (value - wanted).abs() <= BEYOND_THE_LIMIT * self.tolerance_at(wanted)
            });
        if !is_near {
            return Mismatch::Gross;
        }
        let least = decibels(2.0 * distance).clamp(0.0, SAME_LOOK_DB).floor();
        Mismatch::NearMiss(format!(r#"set by = "psnr" and min_db = {least} in [compare]"#))
    }
}

/// Splits a text into what may be numbers, and what lies between them. Padding is left out, since
/// it changes with a number's length.
fn pieces(text: &str) -> impl Iterator<Item = &str> {
    let is_numeric = |byte: &u8| byte.is_ascii_digit() || b".+-eE".contains(byte);
    let chunks = text.as_bytes().chunk_by(move |one, next| is_numeric(one) == is_numeric(next));
    chunks.flat_map(str::from_utf8).map(str::trim).filter(|piece| !piece.is_empty())
}

/// Returns the number, and the unit of its last decimal. That unit is 0 for an integer.
fn number_in(piece: &str) -> Option<(f64, f64)> {
    let digits =
        piece.trim_start_matches(['e', 'E']).trim_end_matches(|end: char| !end.is_ascii_digit());
    let number = digits.parse().ok().filter(|number: &f64| number.is_finite())?;
    let (mantissa, exponent) = digits.split_once(['e', 'E']).unwrap_or((digits, "0"));
    let decimals = mantissa.split_once('.').map_or(0, |(_, decimals)| decimals.len());
    let unit = 10_f64.powf(exponent.parse::<f64>().ok()? - decimals as f64);
    Some((number, if digits.contains(['.', 'e', 'E']) { unit } else { 0.0 }))
}

fn mismatch_of_bytes(bytes: &[u8], reference: &[u8]) -> Mismatch {
    let as_text = |bytes| str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let (text, reference) = match (as_text(bytes), as_text(reference)) {
        (Some(text), Some(reference)) => (text, reference),
        (_, None) => return Mismatch::Unmeasurable,
        (None, Some(_)) => return Mismatch::Gross,
    };
    let fractions = pieces(reference).filter_map(number_in).filter(|(_, unit)| *unit > 0.0);
    let size = usual_size(fractions.map(|(number, _)| number));
    let is_near = |(piece, other): (&str, &str)| {
        piece == other
            || number_in(piece).zip(number_in(other)).is_some_and(
                |((value, unit), (wanted, other_unit))| {
                    // Of "0.3" and "0.30004", the longer one shows how many digits the program prints.
                    let allowed = (ROUNDING * wanted.abs().max(size))
                        .max(1.5 * unit.min(other_unit))
                        .max(NEAR_ZERO);
                    value == wanted
                        || (unit + other_unit > 0.0 && (value - wanted).abs() <= allowed)
                },
            )
    };
    if pieces(text).count() != pieces(reference).count()
        || !pieces(text).zip(pieces(reference)).all(is_near)
    {
        return Mismatch::Gross;
    }
    Mismatch::NearMiss(
        r#"set by = "command" in [compare], or write .npy files and set by = "tolerance""#.into(),
    )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::tests::{grey, numbers};
    use super::*;

    fn grade(settings: &str, result: &ParsedOutput, reference: &ParsedOutput) -> String {
        match toml::from_str::<Compare>(settings).unwrap().mismatch(result, reference) {
            Some(Mismatch::NearMiss(advice)) => advice,
            other => format!("{other:?}"),
        }
    }

    #[test]
    fn rounding_and_a_tight_limit_are_near_misses_with_advice() {
        let tolerance = "by = 'tolerance'\nabsolute = 0.1";
        let reference = numbers(&[0.0, 1.0, f64::NAN]);
        for (settings, values, expected) in [
            ("", [0.0, 1.0, f64::NAN], "None"),
            (
                "",
                [0.0, 1.0 + f64::EPSILON, f64::NAN],
                r#"set by = "tolerance" and absolute = 9e-16"#,
            ),
            ("", [1e-7, 1.0, f64::NAN], r#"set by = "tolerance" and absolute = 4e-7"#),
            ("", [0.0, 1.01, f64::NAN], "Some(Gross)"),
            ("", [0.0, 1.0, 0.0], "Some(Gross)"),
            (tolerance, [0.0, 1.25, f64::NAN], "set absolute = 1e0"),
            (tolerance, [0.0, 1.5, f64::NAN], "Some(Gross)"),
        ] {
            let grade = grade(settings, &numbers(&values), &reference);
            assert!(grade.starts_with(expected), "{values:?}: {grade}");
        }
        assert!(grade("", &numbers(&[1e-16]), &numbers(&[0.0])).starts_with("set by"));
        let psnr = "by = 'psnr'\nmin_db = 40";
        assert!(grade("", &grey(101), &grey(100)).contains("min_db = 40"));
        assert!(grade(psnr, &grey(105), &grey(100)).contains("min_db = 28"));
        assert_eq!(grade(psnr, &grey(110), &grey(100)), "Some(Gross)");
    }

    #[test]
    fn rounding_may_tip_a_few_integers_by_one() {
        let integers = |first: &[u8]| {
            let bytes = [first, &[7; 100][first.len()..]].concat();
            let array =
                Array { kind: ElementKind::Unsigned, item_bytes: 1, shape: vec![100], bytes };
            ParsedOutput { format: OutputFormat::Npy, arrays: [(String::new(), array)].into() }
        };
        let is_gross = |first| grade("", &integers(first), &integers(&[])) == "Some(Gross)";
        assert_eq!([&[8][..], &[9], &[8, 8]].map(is_gross), [false, true, true]);
    }

    #[test]
    fn the_numbers_in_a_text_are_read() {
        for (text, reference, is_near) in [
            (r#"{"sum": 0.30000000000000004}"#, r#"{"sum": 0.3}"#, true),
            ("1.0000000000000002,5", "1,5", true),
            ("µ=  0.12 -0.00 1e-17", "µ= 0.13  0.00 0.0", true),
            ("1.1102230246251565e-16", "0.0", true),
            ("0.12", "0.15", false),
            ("1.4", "1", false),
            ("100001", "100000", false),
            ("0.3 x", "0.3", false),
            ("yes 0.3", "no 0.3", false),
        ] {
            let mismatch = mismatch_of_bytes(text.as_bytes(), reference.as_bytes());
            assert_eq!(mismatch != Mismatch::Gross, is_near, "{text}");
        }
        assert_eq!(mismatch_of_bytes(b"\xff\x01", b"\xff\x02"), Mismatch::Unmeasurable);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_printed_float_is_near_the_next_one(number in prop::num::f64::NORMAL, words in "[a-zµ.+ -]{0,6}") {
            let [one, next] = [number, number.next_down()].map(|own| format!("{words} {own:e}\n"));
            let mismatch = mismatch_of_bytes(one.as_bytes(), next.as_bytes());
            prop_assert!(matches!(mismatch, Mismatch::NearMiss(_)), "{}", one);
        }
    }
}
