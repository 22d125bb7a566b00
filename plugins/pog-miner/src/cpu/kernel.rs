//! The product of two panels, in 16-bit integers with 32-bit sums.

#![allow(unsafe_code)]

use rigboot_proofs::pog::task::{BLOCK_SIDE, K};

/// 256 rows of A, or 256 columns of B, one after another.
pub type Panel = [[i16; K]];
/// 256 rows of 256 cells.
pub type Block = Vec<[i32; BLOCK_SIDE]>;

/// The terms taken at a time, so that the rows in use stay in the first-level cache.
const TERMS: usize = 2048;
const ROWS: usize = 4;
const COLUMNS: usize = 2;

/// Uses the widest vectors that this processor has: a rig's Celeron has no AVX.
pub fn multiply(rows: &Panel, columns: &Panel) -> Block {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // SAFETY: the function needs only AVX2, which the line above found.
        return unsafe { multiply_avx2(rows, columns) };
    }
    multiply_portable(rows, columns)
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn multiply_avx2(rows: &Panel, columns: &Panel) -> Block {
    multiply_portable(rows, columns)
}

/// Shaped so that the compiler turns the innermost loop into multiply-add instructions.
#[inline(always)]
pub fn multiply_portable(rows: &Panel, columns: &Panel) -> Block {
    let mut block = vec![[0_i32; BLOCK_SIDE]; BLOCK_SIDE];
    for part in 0..K / TERMS {
        for (rows, cells) in rows.as_chunks::<ROWS>().0.iter().zip(block.as_chunks_mut::<ROWS>().0)
        {
            let a = rows.each_ref().map(|row| &row.as_chunks::<TERMS>().0[part]);
            for (first, columns) in (0..).step_by(COLUMNS).zip(columns.as_chunks::<COLUMNS>().0) {
                let b = columns.each_ref().map(|column| &column.as_chunks::<TERMS>().0[part]);
                let mut sums = [[0_i32; COLUMNS]; ROWS];
                for term in 0..TERMS {
                    for (sums, a) in sums.iter_mut().zip(a) {
                        for (sum, b) in sums.iter_mut().zip(b) {
                            *sum = sum.wrapping_add(i32::from(a[term]) * i32::from(b[term]));
                        }
                    }
                }
                for (cells, sums) in cells.iter_mut().zip(sums) {
                    cells[first..].iter_mut().zip(sums).for_each(|(cell, sum)| *cell += sum);
                }
            }
        }
    }
    block
}
