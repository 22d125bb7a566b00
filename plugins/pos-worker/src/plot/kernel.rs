//! The two inner loops, with AVX2 where the processor has it. A rig's Celeron does not.

#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
use super::avx2;
use super::hashing::{self, Batch, RecordLayout};
use super::matching::{Cell, Plane, Targets};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Instructions {
    Scalar,
    #[cfg(target_arch = "x86_64")]
    Avx2,
}

/// A kernel can be made only for instructions that this processor has. All kernels give the same
/// results.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kernel(Instructions);

impl Kernel {
    pub const SCALAR: Self = Self(Instructions::Scalar);

    pub fn fastest() -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            return Self(Instructions::Avx2);
        }
        Self::SCALAR
    }

    pub fn name(self) -> String {
        format!("{:?}", self.0).to_lowercase()
    }

    /// For each left cell, sets the bits of those targets that some plane holds.
    pub(super) fn find_hits(
        self,
        planes: &[Plane],
        targets: &Targets,
        left: &[Cell],
        hits: &mut [u64],
    ) {
        match self.0 {
            Instructions::Scalar => scalar_hits(planes, targets, left, hits),
            #[cfg(target_arch = "x86_64")]
            // SAFETY: it needs only AVX2, which `fastest` found.
            Instructions::Avx2 => unsafe { avx2::find_hits(planes, targets, left, hits) },
        }
    }

    pub(super) fn combine(self, layout: &RecordLayout, batches: &mut [Batch]) {
        match self.0 {
            Instructions::Scalar => hashing::combine::<u32>(layout, batches),
            #[cfg(target_arch = "x86_64")]
            // SAFETY: it needs only AVX2, which `fastest` found.
            Instructions::Avx2 => unsafe { avx2::combine(layout, batches) },
        }
    }
}

/// Asks for `place` to be cached, and goes on meanwhile.
pub(super) fn prefetch<T>(place: &T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has SSE, and a prefetch changes nothing that a program sees.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(std::ptr::from_ref(place).cast());
    }
    let _ = place;
}

fn scalar_hits(planes: &[Plane], targets: &Targets, left: &[Cell], hits: &mut [u64]) {
    for (&cell, hits) in left.iter().zip(hits) {
        let targets = &targets.0[cell.column()];
        let mut found = [0_u8; 64];
        for plane in planes {
            for ((found, column), target) in found.iter_mut().zip(plane.window(cell)).zip(targets) {
                *found |= u8::from(column == target).wrapping_neg();
            }
        }
        // Byte n keeps bit n, and the product adds all eight up in its top byte.
        let gather = |bytes: &[u8; 8]| {
            let bits = u64::from_le_bytes(*bytes) & 0x8040_2010_0804_0201;
            bits.wrapping_mul(0x0101_0101_0101_0101) >> 56
        };
        *hits = found.as_chunks().0.iter().rfold(0, |bits, bytes| bits << 8 | gather(bytes));
    }
}
