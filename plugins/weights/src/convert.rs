//! Number formats. All rounding is to the nearest value, and ties go to the even one.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::tensor::Dtype;

const FP8_MAX: f32 = 448.0;
/// Keeps a block of zeros from a division by zero.
const LEAST_MAGNITUDE: f32 = 1e-12;
/// This many values stay in the L1 cache between decoding and encoding.
const CHUNK_VALUES: usize = 512;

/// Calls `work` with the values in `bytes`, some at a time. `dtype` must be convertible.
fn decode(dtype: Dtype, bytes: &[u8], mut work: impl FnMut(&[f32])) {
    let mut values = [0.0; CHUNK_VALUES];
    for bytes in bytes.chunks(CHUNK_VALUES * dtype.bytes() as usize) {
        let values = &mut values[..bytes.len() / dtype.bytes() as usize];
        match dtype {
            Dtype::F16 => {
                let mut halves = [f16::ZERO; CHUNK_VALUES];
                map(bytes.as_chunks().0, &mut halves, f16::from_le_bytes);
                halves[..values.len()].convert_to_f32_slice(values);
            }
            Dtype::Bf16 => map(bytes.as_chunks().0, values, |pair| {
                f32::from_bits(u32::from(u16::from_le_bytes(pair)) << 16)
            }),
            _ => map(bytes.as_chunks().0, values, f32::from_le_bytes),
        }
        work(values);
    }
}

fn map<A: Copy, B>(from: &[A], to: &mut [B], function: impl Fn(A) -> B) {
    to.iter_mut().zip(from).for_each(|(to, from)| *to = function(*from));
}

/// Fills `out` with the same values as another type. For FP8 they are first divided by `scale`.
pub fn convert(from: Dtype, bytes: &[u8], to: Dtype, scale: f32, out: &mut [u8]) {
    if from == to {
        return out.copy_from_slice(bytes);
    }
    let mut chunks = out.chunks_mut(CHUNK_VALUES * to.bytes() as usize);
    decode(from, bytes, |values| {
        let out = chunks.next().unwrap_or_default();
        match to {
            Dtype::F8E4M3 => map(values, out, |value| to_fp8(value / scale)),
            Dtype::F16 => {
                let mut halves = [f16::ZERO; CHUNK_VALUES];
                halves[..values.len()].convert_from_f32_slice(values);
                map(&halves, out.as_chunks_mut().0, f16::to_le_bytes);
            }
            Dtype::Bf16 => {
                map(values, out.as_chunks_mut().0, |value| bf16::from_f32(value).to_le_bytes());
            }
            _ => map(values, out.as_chunks_mut().0, f32::to_le_bytes),
        }
    });
}

/// Returns the bits of the greatest magnitude. They order as the numbers do, with NaN above all.
pub fn peak(dtype: Dtype, bytes: &[u8]) -> u32 {
    let mut peak = 0;
    decode(dtype, bytes, |values| {
        peak = values.iter().fold(peak, |peak, value| peak.max(value.abs().to_bits()));
    });
    peak
}

/// Returns the scale of a block with this [`peak`].
pub fn scale_for(peak: u32) -> f32 {
    f32::from_bits(peak.max(LEAST_MAGNITUDE.to_bits())) / FP8_MAX
}

/// E4M3 has no infinity, so a value that is too large saturates. The code has no branches, so that
/// loops over it vectorise.
fn to_fp8(value: f32) -> u8 {
    const LEAST_NORMAL: f32 = 1.0 / 64.0;
    /// This number's last bit is worth 2^-9, as a subnormal's is, so adding it does the rounding.
    const ROUNDER: f32 = 16384.0;
    const BIAS_GAP: u32 = (127 - 7) << 23;

    let magnitude = value.abs().min(FP8_MAX);
    let bits = magnitude.to_bits();
    let subnormal = (magnitude + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits());
    let normal = bits.wrapping_sub(BIAS_GAP).wrapping_add(0x7_ffff + (bits >> 20 & 1)) >> 20;
    let code = if magnitude < LEAST_NORMAL { subnormal } else { normal };
    (if value.is_nan() { 0x7f } else { code } | value.to_bits() >> 24 & 0x80) as u8
}
