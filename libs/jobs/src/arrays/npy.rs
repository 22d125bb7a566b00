//! Reads NumPy's `.npy` files of plain numbers, with `npyz` as the parser of their headers.
//!
//! The files come from untrusted nodes, and `npyz` trusts its input. It allocates whatever length
//! a header claims, takes exponential time on nested brackets, and multiplies the dimensions
//! without a check for overflow. [`screen_header`] refuses such headers before `npyz` sees them.

use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use npyz::{DType, Endianness, NpyHeader, TypeChar};
use regex_lite::Regex;

use super::{Array, ElementKind};

/// This is NumPy's own limit.
const MAX_DIMENSIONS: usize = 64;
/// `numpy.load` refuses longer headers too, unless it is told otherwise.
const MAX_HEADER_BYTES: usize = 10_000;

const NOT_NPY: &str = "it is no .npy file";
const NO_SHAPE: &str = "its header has no shape";
const NO_NUMBERS: &str = r#"it holds no real numbers of up to 64 bits; set format = "bytes""#;

pub fn read(mut bytes: Vec<u8>) -> Result<Array> {
    screen_header(header_text(&bytes).context(NOT_NPY)?)?;
    let mut data = &bytes[..];
    let header = NpyHeader::from_reader(&mut data).context(NOT_NPY)?;
    let header_bytes = bytes.len() - data.len();

    let DType::Plain(element) = header.dtype() else { bail!(NO_NUMBERS) };
    let (kind, item_bytes) = match (element.type_char(), element.num_bytes()) {
        (TypeChar::Bool | TypeChar::Uint, Some(size)) => (ElementKind::Unsigned, size),
        (TypeChar::Int, Some(size)) => (ElementKind::Signed, size),
        (TypeChar::Float, Some(size @ ..=8)) => (ElementKind::Float, size),
        _ => bail!(NO_NUMBERS),
    };
    // An output may have gigabytes, so its values stay in the buffer that they were read into.
    bytes.drain(..header_bytes);
    if element.endianness() == Endianness::Big {
        bytes.chunks_exact_mut(item_bytes).for_each(<[u8]>::reverse);
    }
    let shape = header.shape().iter().map(|&side| side as usize).collect();
    let array = Array::new(kind, item_bytes, shape, bytes)?;
    Ok(match header.order() {
        npyz::Order::C => array,
        npyz::Order::Fortran => in_row_major_order(array),
    })
}

/// Returns the header's text, unless its claimed length is over the limit or past the file's end.
fn header_text(bytes: &[u8]) -> Option<&str> {
    let (length, rest) = match bytes.strip_prefix(b"\x93NUMPY")? {
        [1, _, a, b, rest @ ..] => (usize::from(u16::from_le_bytes([*a, *b])), rest),
        [_, _, a, b, c, d, rest @ ..] => (u32::from_le_bytes([*a, *b, *c, *d]) as usize, rest),
        _ => return None,
    };
    str::from_utf8(rest.get(..length).filter(|_| length <= MAX_HEADER_BYTES)?).ok()
}

/// Passes only a flat dictionary with one tuple, the shape, whose product cannot overflow.
fn screen_header(header: &str) -> Result<()> {
    static SHAPE: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"shape['"]\s*:\s*\(([\d,\s]*)\)"#).expect("the pattern is valid")
    });
    let tuple = SHAPE.captures(header).context(NO_SHAPE)?;
    let sides = tuple[1].split(',').map(str::trim).filter(|side| !side.is_empty());
    let shape: Vec<usize> = sides.map(str::parse).collect::<Result<_, _>>().context(NO_SHAPE)?;
    ensure!(shape.len() <= MAX_DIMENSIONS, NO_SHAPE);
    // Only the types of records and of times are written with square brackets.
    ensure!(!header.contains('['), NO_NUMBERS);
    // The parser would evaluate signs as arithmetic, and escapes in quadratic time.
    let is_flat = header.matches(['{', '(']).count() == 2 && !header.contains(['+', '-', '\\']);
    ensure!(is_flat, NOT_NPY);
    let elements = shape.iter().try_fold(1_usize, |all, &side| all.checked_mul(side.max(1)));
    ensure!(elements.is_some(), "its size does not fit its shape {shape:?}");
    Ok(())
}

/// Reorders the values of an array that was stored in column-major order.
fn in_row_major_order(array: Array) -> Array {
    let item = |mut index: usize| {
        let mut stored_index = 0;
        for &side in array.shape.iter().rev() {
            stored_index = stored_index * side + index % side;
            index /= side;
        }
        &array.bytes[stored_index * array.item_bytes..][..array.item_bytes]
    };
    let bytes = (0..array.bytes.len() / array.item_bytes).flat_map(item).copied().collect();
    Array { bytes, ..array }
}

#[cfg(test)]
pub mod tests {
    use proptest::prelude::*;

    use super::*;

    fn with_header(header: &str, data: &[u8]) -> Vec<u8> {
        let length = u16::try_from(header.len()).unwrap().to_le_bytes();
        [b"\x93NUMPY\x01\x00", &length[..], header.as_bytes(), data].concat()
    }

    pub fn file(descr: &str, fortran: &str, shape: &str, data: &[u8]) -> Vec<u8> {
        let header =
            format!("{{'descr': '{descr}', 'fortran_order': {fortran}, 'shape': ({shape}), }}  \n");
        with_header(&header, data)
    }

    fn values(bytes: Vec<u8>) -> Vec<f64> {
        read(bytes).unwrap().values().collect()
    }

    /// Fails if `npyz` was the one to refuse the file, because its error would be the cause.
    #[track_caller]
    fn assert_screened_out(bytes: Vec<u8>, expected: &str) {
        assert_eq!(format!("{:#}", read(bytes).unwrap_err()), expected);
    }

    #[test]
    fn any_order_of_bytes_or_axes_reads_alike() {
        let rows = [1.0, 2.0, 3.0, 4.0, 5.0, -1.0];
        assert_eq!(values(file("|i1", "False", "2, 3", &[1, 2, 3, 4, 5, 255])), rows);
        assert_eq!(
            values(file(">i2", "True", "2, 3", &[0, 1, 0, 4, 0, 2, 0, 5, 0, 3, 255, 255])),
            rows
        );
        assert_eq!(values(file("<f2", "False", "", &[0, 0x3e])), [1.5]);
        assert_eq!(values(file("|b1", "True", "2, 0", &[])), [0.0; 0]);
    }

    #[test]
    fn the_later_versions_of_the_format_are_read() {
        let first = file("|u1", "False", "1,", &[7]);
        for version in [2, 3] {
            let later = [&first[..6], &[version, 0], &first[8..10], &[0, 0], &first[10..]].concat();
            assert_eq!(values(later), [7.0]);
        }
    }

    #[test]
    fn only_real_numbers_of_up_to_64_bits_are_read() {
        for descr in ["|O", "<c8", "<f16", "<U2", "|S0", "<M8[ns]"] {
            let error = read(file(descr, "False", "1,", &[0; 8])).unwrap_err();
            assert_eq!(error.to_string(), NO_NUMBERS, "{descr}");
        }
        let record = "{'descr': [('x', '<f8')], 'fortran_order': False, 'shape': (1,), }\n";
        assert_screened_out(with_header(record, &[0; 8]), NO_NUMBERS);
    }

    #[test]
    fn a_shape_is_bounded_and_must_fit_the_data() {
        let shaped = |shape: &str| file("|u1", "False", shape, &[7]);
        assert_eq!(values(shaped(&"1, ".repeat(MAX_DIMENSIONS))), [7.0]);
        assert_screened_out(shaped(&"1, ".repeat(MAX_DIMENSIONS + 1)), NO_SHAPE);
        assert_screened_out(shaped("0xffffffffffff, 0xffffffffffff"), NO_SHAPE);
        for shape in ["2, 1", "99999999999, 99999999999", "99999999999, 99999999999, 0"] {
            assert_screened_out(
                shaped(shape),
                &format!("its size does not fit its shape [{shape}]"),
            );
        }
    }

    #[test]
    fn a_header_that_is_vast_or_nested_never_reaches_the_parser() {
        assert_screened_out(b"\x93NUMPY\x02\x00\xff\xff\xff\xff{".into(), NOT_NPY);
        for value in
            [" ".repeat(MAX_HEADER_BYTES), "(".repeat(5000), "{".repeat(5000), "1+1".into()]
        {
            assert_screened_out(file("|u1", &value, "1,", &[7]), NOT_NPY);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_header_makes_the_reader_panic(
            descr in r"[<>|=é]?[biufcOSUVMé]?(1|2|4|8|16|0|[0-9]{19,21})?|[<>|][iuf][1248]",
            fortran in r#"True|False|[\[\](){}'",:+\\0-9ejx. -]{0,60}"#,
            shape in r"(([0-3]|[0-9]{10,20}), ){0,4}|[0-9x_(),+ -]{0,20}",
            data_bytes in prop::sample::select(&[0, 1, 2, 4, 8, 12, 24][..]),
        ) {
            if let Ok(array) = read(file(&descr, &fortran, &shape, &vec![1; data_bytes])) {
                prop_assert_eq!(array.values().count(), array.shape.iter().product::<usize>());
            }
        }

        #[test]
        fn no_damage_makes_the_reader_panic(
            damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
            end in prop::option::of(any::<prop::sample::Index>()),
        ) {
            let mut bytes = file(">i2", "True", "2, 3", &[1; 12]);
            let length = bytes.len();
            for (position, byte) in damage {
                bytes[position.index(length)] = byte;
            }
            bytes.truncate(end.map_or(length, |end| end.index(length)));
            if let Ok(array) = read(bytes) {
                prop_assert_eq!(array.values().count(), array.shape.iter().product::<usize>());
            }
        }
    }
}
