//! Reads an output as rows of values. Outputs come from untrusted nodes, so every size is bounded.

mod npy;

use std::collections::BTreeMap;
use std::io::Cursor;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;

use crate::spec::choose;

const MAX_IMAGE_SIDE: u32 = 32_768;
const MAX_PIXELS: u64 = 1 << 26;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub enum OutputFormat {
    Bytes,
    Text,
    Json,
    Npy,
    Safetensors,
    Png,
}

impl TryFrom<String> for OutputFormat {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        use OutputFormat::{Bytes, Json, Npy, Png, Safetensors, Text};
        let words = ["bytes", "text", "json", "npy", "safetensors", "png"];
        choose(
            &text,
            &Vec::from_iter(words.into_iter().zip([Bytes, Text, Json, Npy, Safetensors, Png])),
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ElementKind {
    Unsigned,
    Signed,
    Float,
    BrainFloat,
    /// Values of this kind have no distance. They are equal or they are not.
    Opaque,
}

/// An array of little-endian values in row-major order.
#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    pub kind: ElementKind,
    pub item_bytes: usize,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

/// The arrays in one output file. Only safetensors files name theirs; the others have one, named
/// "".
#[derive(Clone, Debug)]
pub struct ParsedOutput {
    pub format: OutputFormat,
    pub arrays: BTreeMap<String, Array>,
}

/// Selects rows of each array.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rows {
    All,
    Part { index: u32, of: u32 },
    First(u32),
    Last(u32),
}

impl Rows {
    fn among(self, rows: usize) -> Range<usize> {
        match self {
            Self::All => 0..rows,
            Self::Part { index, of } => {
                let edge =
                    |index: u32| (rows as u128 * u128::from(index) / u128::from(of)) as usize;
                edge(index)..edge(index + 1)
            }
            Self::First(count) => 0..rows.min(count as usize),
            Self::Last(count) => rows.saturating_sub(count as usize)..rows,
        }
    }
}

impl Array {
    fn new(
        kind: ElementKind,
        item_bytes: usize,
        shape: Vec<usize>,
        bytes: Vec<u8>,
    ) -> Result<Self> {
        let size = shape.iter().try_fold(item_bytes, |size, &side| size.checked_mul(side));
        ensure!(size == Some(bytes.len()), "its size does not fit its shape {shape:?}");
        Ok(Self { kind, item_bytes, shape, bytes })
    }

    pub fn values(&self) -> impl Iterator<Item = f64> {
        self.bytes.chunks_exact(self.item_bytes).map(|item| {
            let bits = item.iter().rev().fold(0, |bits: u64, &byte| bits << 8 | u64::from(byte));
            let spare = 64 - 8 * item.len().min(8);
            match (self.kind, item.len()) {
                (ElementKind::Float, 2) => half::f16::from_bits(bits as u16).to_f64(),
                (ElementKind::Float, 4) => f32::from_bits(bits as u32).into(),
                (ElementKind::Float, _) => f64::from_bits(bits),
                (ElementKind::BrainFloat, _) => f32::from_bits((bits as u32) << 16).into(),
                (ElementKind::Signed, _) => ((bits << spare) as i64 >> spare) as f64,
                (ElementKind::Unsigned | ElementKind::Opaque, _) => bits as f64,
            }
        })
    }

    fn cut(&self, rows: Rows, by_lines: bool) -> Self {
        if by_lines {
            let lines = || self.bytes.split_inclusive(|&byte| byte == b'\n');
            let range = rows.among(lines().count());
            let bytes =
                Vec::from_iter(lines().skip(range.start).take(range.len()).flatten().copied());
            return Self { shape: vec![bytes.len()], bytes, ..*self };
        }
        let Some((&count, others)) = self.shape.split_first() else { return self.clone() };
        let range = rows.among(count);
        let row_bytes = self.bytes.len() / count.max(1);
        let bytes = self.bytes[range.start * row_bytes..range.end * row_bytes].into();
        Self { shape: [&[range.len()], others].concat(), bytes, ..*self }
    }
}

impl OutputFormat {
    pub fn by_extension(name: &str) -> Self {
        match name.rsplit_once('.').map_or(String::new(), |(_, ending)| ending.to_lowercase()) {
            ending if ["txt", "csv", "tsv"].contains(&ending.as_str()) => Self::Text,
            ending => ending.try_into().unwrap_or(Self::Bytes),
        }
    }

    pub fn read(self, bytes: Vec<u8>) -> Result<ParsedOutput> {
        let plain = |bytes: Vec<u8>| Array::new(ElementKind::Opaque, 1, vec![bytes.len()], bytes);
        let only = match self {
            Self::Bytes => plain(bytes),
            Self::Text => plain(String::from_utf8(bytes).context("it is not UTF-8")?.into()),
            Self::Json => {
                serde_json::from_slice::<serde::de::IgnoredAny>(&bytes)
                    .context("it is not JSON")?;
                plain(bytes)
            }
            Self::Npy => npy::read(bytes),
            Self::Png => read_png(&bytes),
            Self::Safetensors => {
                return Ok(ParsedOutput { format: self, arrays: read_tensors(&bytes)? });
            }
        };
        Ok(ParsedOutput { format: self, arrays: [(String::new(), only?)].into() })
    }
}

impl ParsedOutput {
    pub fn cut(&self, rows: Rows) -> Self {
        let by_lines = matches!(self.format, OutputFormat::Text | OutputFormat::Json);
        let cut = |(name, array): (&String, &Array)| (name.clone(), array.cut(rows, by_lines));
        Self { format: self.format, arrays: self.arrays.iter().map(cut).collect() }
    }

    pub fn has_the_rows_of(&self, other: &Self) -> bool {
        let lines = |parsed: &Self| {
            let texts = parsed.arrays.values();
            texts.flat_map(|text| text.bytes.split_inclusive(|&byte| byte == b'\n')).count()
        };
        match self.format {
            OutputFormat::Text | OutputFormat::Json => lines(self) == lines(other),
            _ => self.has_the_shapes_of(other),
        }
    }

    pub fn has_the_shapes_of(&self, other: &Self) -> bool {
        fn shapes(parsed: &ParsedOutput) -> impl Iterator<Item = (&String, &Vec<usize>)> {
            parsed.arrays.iter().map(|(name, array)| (name, &array.shape))
        }
        shapes(self).eq(shapes(other))
    }
}

fn read_png(bytes: &[u8]) -> Result<Array> {
    let mut decoder = png::Decoder::new(Cursor::new(bytes));
    decoder.set_transformations(png::Transformations::EXPAND);
    decoder.set_ignore_text_chunk(true);
    decoder.set_ignore_iccp_chunk(true);
    let (width, height) = decoder.read_header_info().context("it is no PNG")?.size();
    ensure!(
        width.max(height) <= MAX_IMAGE_SIDE && u64::from(width) * u64::from(height) <= MAX_PIXELS,
        "at {width} by {height} it is over the limit of {MAX_IMAGE_SIDE} a side and {MAX_PIXELS} pixels"
    );
    let mut reader = decoder.read_info().context("it is damaged")?;
    let mut pixels = vec![0; reader.output_buffer_size().context("it is too large")?];
    let frame = reader.next_frame(&mut pixels).context("it is damaged")?;
    let item_bytes = if frame.bit_depth == png::BitDepth::Sixteen { 2 } else { 1 };
    pixels.chunks_exact_mut(item_bytes).for_each(<[u8]>::reverse);
    let shape = vec![height as usize, width as usize, frame.color_type.samples()];
    Array::new(ElementKind::Unsigned, item_bytes, shape, pixels)
}

fn read_tensors(bytes: &[u8]) -> Result<BTreeMap<String, Array>> {
    let file = SafeTensors::deserialize(bytes).context("it is no sound safetensors file")?;
    let arrays = file.iter().map(|(name, tensor)| {
        let kind = match tensor.dtype() {
            Dtype::F16 | Dtype::F32 | Dtype::F64 => ElementKind::Float,
            Dtype::BF16 => ElementKind::BrainFloat,
            Dtype::I8 | Dtype::I16 | Dtype::I32 | Dtype::I64 => ElementKind::Signed,
            Dtype::BOOL | Dtype::U8 | Dtype::U16 | Dtype::U32 | Dtype::U64 => ElementKind::Unsigned,
            _ => ElementKind::Opaque,
        };
        // A type of under 8 bits is compared as plain bytes.
        let (item_bytes, shape) = match tensor.dtype().bitsize() {
            bits if bits % 8 == 0 => (bits / 8, tensor.shape().into()),
            _ => (1, vec![tensor.data().len()]),
        };
        Ok((name.into(), Array::new(kind, item_bytes, shape, tensor.data().into())?))
    });
    arrays.collect()
}

#[cfg(test)]
pub(crate) mod tests {
    use proptest::prelude::*;

    use super::*;

    pub fn png(width: u32, height: u32, pixels: &[u8]) -> Vec<u8> {
        let mut bytes = Vec::new();
        let mut writer = png::Encoder::new(&mut bytes, width, height).write_header().unwrap();
        let _ = writer.write_image_data(pixels);
        drop(writer);
        bytes
    }

    fn tensors() -> Vec<u8> {
        let header = r#"{"w":{"dtype":"BF16","shape":[2,1],"data_offsets":[0,4]},"n":{"dtype":"I8","shape":[],"data_offsets":[4,5]}}"#;
        [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[0xc0, 0x3f, 0, 0xc0, 0xfd]]
            .concat()
    }

    fn values(parsed: &ParsedOutput) -> Vec<f64> {
        parsed.arrays.values().flat_map(Array::values).collect()
    }

    #[test]
    fn each_format_is_cut_by_its_own_rows() {
        let second_half = |format: OutputFormat, bytes| {
            format.read(bytes).unwrap().cut(Rows::Part { index: 1, of: 2 })
        };
        assert_eq!(
            values(&second_half(OutputFormat::Png, png(2, 3, &[1, 2, 3, 4, 5, 6]))),
            [3.0, 4.0, 5.0, 6.0]
        );
        assert_eq!(values(&second_half(OutputFormat::Safetensors, tensors())), [-3.0, -2.0]);
        assert_eq!(
            second_half(OutputFormat::Text, "long line\nb\n".into()).arrays[""].bytes,
            b"b\n"
        );
    }

    #[test]
    fn a_vast_image_is_refused_by_its_header() {
        let error = OutputFormat::Png.read(png(30_000, 30_000, &[])).unwrap_err().to_string();
        assert!(error.contains("over the limit"), "{error}");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_parts_of_whatever_is_read_add_up_to_it(place: prop::sample::Index, byte: u8, which in 0..3_usize, of in 1..9_u32) {
            let files = [(OutputFormat::Png, png(2, 3, &[7; 6])), (OutputFormat::Safetensors, tensors()), (OutputFormat::Npy, npy::tests::file("<i2", "True", "2, 3", &[1; 12]))];
            let (format, mut bytes) = files[which].clone();
            let place = place.index(bytes.len());
            bytes[place] = byte;
            for (name, array) in format.read(bytes).iter().flat_map(|parsed| &parsed.arrays) {
                let parts = (0..of).flat_map(|index| array.cut(Rows::Part { index, of }, false).bytes);
                prop_assert!(array.shape.is_empty() || parts.eq(array.bytes.iter().copied()), "{}", name);
            }
        }
    }
}
