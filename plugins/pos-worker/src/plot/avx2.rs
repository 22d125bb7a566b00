//! The inner loops in AVX2.

#![allow(unsafe_code)]

use std::arch::x86_64::*;

use super::hashing::{self, Batch, RecordLayout, Word};
use super::matching::{Cell, Plane, Targets};

#[target_feature(enable = "avx2")]
pub fn find_hits(planes: &[Plane], targets: &Targets, left: &[Cell], hits: &mut [u64]) {
    for (&cell, hits) in left.iter().zip(hits) {
        let targets: [__m256i; 2] = bytemuck::cast(targets.0[cell.column()]);
        let mut found = [_mm256_setzero_si256(); 2];
        for plane in planes {
            let columns: [__m256i; 2] = bytemuck::cast(*plane.window(cell));
            for half in 0..2 {
                let equal = _mm256_cmpeq_epi8(columns[half], targets[half]);
                found[half] = _mm256_or_si256(found[half], equal);
            }
        }
        let bits = |half: usize| u64::from(_mm256_movemask_epi8(found[half]).cast_unsigned());
        *hits = bits(1) << 32 | bits(0);
    }
}

#[target_feature(enable = "avx2")]
pub fn combine(layout: &RecordLayout, batches: &mut [Batch]) {
    hashing::combine::<EightLanes>(layout, batches);
}

#[derive(Clone, Copy)]
struct EightLanes(__m256i);

macro_rules! eight {
    ($value:expr) => {
        // SAFETY: these instructions touch no memory, and need only AVX2. The type is private, and
        // used by `combine` alone, which has that.
        EightLanes(unsafe { $value })
    };
}

impl EightLanes {
    /// Puts the bytes of each word in this order.
    #[inline(always)]
    fn shuffle(self, order: [u8; 4]) -> Self {
        let word = u32::from_le_bytes(order);
        let words = [word, word + 0x0404_0404, word + 0x0808_0808, word + 0x0c0c_0c0c];
        eight!(_mm256_shuffle_epi8(self.0, bytemuck::cast([words; 2])))
    }
}

impl Word for EightLanes {
    const LANES: usize = 8;

    #[inline(always)]
    fn splat(word: u32) -> Self {
        eight!(_mm256_set1_epi32(word.cast_signed()))
    }

    #[inline(always)]
    fn load(lanes: &[u32]) -> Self {
        Self(bytemuck::pod_read_unaligned(bytemuck::cast_slice(lanes)))
    }

    #[inline(always)]
    fn store(self, lanes: &mut [u32]) {
        lanes.copy_from_slice(&bytemuck::cast::<_, [u32; 8]>(self.0));
    }

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        eight!(_mm256_add_epi32(self.0, other.0))
    }

    #[inline(always)]
    fn and(self, other: Self) -> Self {
        eight!(_mm256_and_si256(self.0, other.0))
    }

    #[inline(always)]
    fn xor(self, other: Self) -> Self {
        eight!(_mm256_xor_si256(self.0, other.0))
    }

    #[inline(always)]
    fn shift_left(self, bits: u32) -> Self {
        let bits = Self::splat(bits);
        eight!(_mm256_sllv_epi32(self.0, bits.0))
    }

    #[inline(always)]
    fn shift_right(self, bits: u32) -> Self {
        let bits = Self::splat(bits);
        eight!(_mm256_srlv_epi32(self.0, bits.0))
    }

    #[inline(always)]
    fn rotate_right(self, bits: u32) -> Self {
        match bits {
            8 => self.shuffle([1, 2, 3, 0]),
            16 => self.shuffle([2, 3, 0, 1]),
            _ => self.shift_right(bits).xor(self.shift_left(32 - bits)),
        }
    }

    #[inline(always)]
    fn swap_bytes(self) -> Self {
        self.shuffle([3, 2, 1, 0])
    }
}
