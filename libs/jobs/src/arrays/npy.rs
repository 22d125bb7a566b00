//! NumPy's `.npy`, for arrays of plain numbers.

use anyhow::{Context, Result, bail};

use super::{Array, ElementKind};

/// NumPy's own limit.
const MAX_DIMENSIONS: usize = 64;

/// The text after a key of the header, which is a Python dictionary.
fn field<'a>(header: &'a str, key: &str) -> Option<&'a str> {
    Some(header.split_once(key)?.1.split_once(':')?.1.trim_start())
}

fn split(bytes: &[u8]) -> Option<(&str, usize)> {
    let (start, length) = match bytes.strip_prefix(b"\x93NUMPY")? {
        [1, _, a, b, ..] => (10, usize::from(u16::from_le_bytes([*a, *b]))),
        [2 | 3, _, a, b, c, d, ..] => (12, u32::from_le_bytes([*a, *b, *c, *d]) as usize),
        _ => return None,
    };
    Some((str::from_utf8(bytes.get(start..start + length)?).ok()?, start + length))
}

fn shape(header: &str) -> Option<Vec<usize>> {
    let sides = field(header, "shape")?.strip_prefix('(')?.split_once(')')?.0.split(',');
    let sides = sides.map(str::trim).filter(|side| !side.is_empty()).take(MAX_DIMENSIONS + 1);
    let shape: Vec<usize> = sides.map(|side| side.parse().ok()).collect::<Option<_>>()?;
    (shape.len() <= MAX_DIMENSIONS).then_some(shape)
}

pub fn read(mut bytes: Vec<u8>) -> Result<Array> {
    let (header, start) = split(&bytes).context("it is no .npy file")?;
    let shape = shape(header).context("its header has no shape")?;
    let descr = field(header, "descr").and_then(|rest| rest.split(['\'', '"']).nth(1));
    let (order, code) = descr.and_then(|descr| descr.split_at_checked(1)).unwrap_or_default();
    let (kind, item_bytes) = match code {
        "b1" | "u1" | "u2" | "u4" | "u8" => (ElementKind::Unsigned, code[1..].parse()?),
        "i1" | "i2" | "i4" | "i8" => (ElementKind::Signed, code[1..].parse()?),
        "f2" | "f4" | "f8" => (ElementKind::Float, code[1..].parse()?),
        _ => bail!(r#"it holds no real numbers of up to 64 bits; set format = "bytes""#),
    };
    let is_big_endian = order == ">";
    let is_transposed = field(header, "fortran_order").is_some_and(|rest| rest.starts_with("True"));
    bytes.drain(..start);
    if is_big_endian {
        bytes.chunks_exact_mut(item_bytes).for_each(<[u8]>::reverse);
    }
    let array = Array::new(kind, item_bytes, shape, bytes)?;
    Ok(if is_transposed { in_row_order(array) } else { array })
}

fn in_row_order(array: Array) -> Array {
    let item = |mut place: usize| {
        let mut stored = 0;
        for &side in array.shape.iter().rev() {
            (stored, place) = (stored * side + place % side, place / side);
        }
        &array.bytes[stored * array.item_bytes..][..array.item_bytes]
    };
    let bytes = (0..array.bytes.len() / array.item_bytes).flat_map(item).copied().collect();
    Array { bytes, ..array }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn file(descr: &str, fortran: &str, shape: &str, data: &[u8]) -> Vec<u8> {
        let header =
            format!("{{'descr': '{descr}', 'fortran_order': {fortran}, 'shape': ({shape}), }}\n");
        [b"\x93NUMPY\x01\x00", &[header.len() as u8, 0][..], header.as_bytes(), data].concat()
    }

    #[test]
    fn any_order_of_bytes_or_axes_reads_alike() {
        let values = |bytes| Vec::from_iter(read(bytes).unwrap().values());
        let rows = [1.0, 2.0, 3.0, 4.0, 5.0, -1.0];
        assert_eq!(values(file("|i1", "False", "2, 3", &[1, 2, 3, 4, 5, 255])), rows);
        assert_eq!(
            values(file(">i2", "True", "2, 3", &[0, 1, 0, 4, 0, 2, 0, 5, 0, 3, 255, 255])),
            rows
        );
        assert_eq!(values(file("<f2", "False", "", &[0, 0x3e])), [1.5]);
        assert!(read(file("<f8", "False", "99999999999, 99999999999", &[])).is_err());
        assert!(read(file("|O", "False", "1,", &[0; 8])).is_err());
    }
}
