//! The product of two panels of bytes, with the widest vectors that the processor has.

#![allow(unsafe_code)]

use rigboot_proofs::pog::task::{BLOCK_SIDE, K};

pub use crate::block::Block;

/// A panel has up to 256 rows of A or columns of B, in a multiple of four.
pub type Panel = [[i8; K]];
pub type Kernel = fn(&Panel, &Panel) -> Block;

/// This many terms are taken at a time, so that the columns in use stay in the second-level cache.
const TERMS: usize = 1024;
const ROWS: usize = 4;
const COLUMNS: usize = 2;
/// The instructions want one factor unsigned, so this is added to A and taken off the sums.
const OFFSET: i8 = 32;

type Lines<'a, const COUNT: usize> = [&'a [i8; TERMS]; COUNT];
type Sums = [[i32; COLUMNS]; ROWS];

/// Lists the kernels that this processor can run, the fastest first. A rig's Celeron has no AVX.
pub fn available() -> Vec<(&'static str, Kernel)> {
    let mut kernels: Vec<(&str, Kernel)> = Vec::new();
    #[cfg(target_arch = "x86_64")]
    {
        if is_x86_feature_detected!("avx2") {
            kernels.push(("avx2", |rows, columns| {
                // SAFETY: the function needs only AVX2, which was found above.
                in_parts(rows, columns, |a, b| unsafe { x86::avx2(a, b) })
            }));
        }
        if is_x86_feature_detected!("ssse3") {
            kernels.push(("ssse3", |rows, columns| {
                // SAFETY: the function needs only SSSE3, which was found above.
                in_parts(rows, columns, |a, b| unsafe { x86::ssse3(a, b) })
            }));
        }
    }
    kernels.push(("portable", |rows, columns| in_parts(rows, columns, portable)));
    kernels
}

pub fn multiply(rows: &Panel, columns: &Panel) -> Block {
    available()[0].1(rows, columns)
}

fn in_parts(
    rows: &Panel,
    columns: &Panel,
    sums_of: impl Fn(Lines<'_, ROWS>, Lines<'_, COLUMNS>) -> Sums,
) -> Block {
    let mut block = vec![[0_i32; BLOCK_SIDE]; BLOCK_SIDE];
    let mut shifted = [[0; TERMS]; ROWS];
    let mut packed = vec![[0; TERMS]; columns.len()];
    for part in 0..K / TERMS {
        // Lines that lie K apart would all fall into the same few sets of the cache.
        packed.iter_mut().zip(columns).for_each(|(own, column)| *own = column.as_chunks().0[part]);
        let total = |column: &[i8; TERMS]| {
            column.iter().fold(0_i16, |sum, &entry| sum.wrapping_add(entry.into()))
        };
        let excess = Vec::from_iter(
            packed.iter().map(|column| i32::from(OFFSET) * i32::from(total(column))),
        );
        for (rows, cells) in rows.as_chunks::<ROWS>().0.iter().zip(block.as_chunks_mut::<ROWS>().0)
        {
            for (own, row) in shifted.iter_mut().zip(rows) {
                own.iter_mut()
                    .zip(&row[part * TERMS..])
                    .for_each(|(own, entry)| *own = entry.wrapping_add(OFFSET));
            }
            for (first, columns) in (0..).step_by(COLUMNS).zip(packed.as_chunks::<COLUMNS>().0) {
                for (cells, sums) in
                    cells.iter_mut().zip(sums_of(shifted.each_ref(), columns.each_ref()))
                {
                    for (column, sum) in (first..).zip(sums) {
                        cells[column] =
                            cells[column].wrapping_add(sum.wrapping_sub(excess[column]));
                    }
                }
            }
        }
    }
    block
}

fn portable(a: Lines<'_, ROWS>, b: Lines<'_, COLUMNS>) -> Sums {
    let mut sums = Sums::default();
    for term in 0..TERMS {
        for (sums, a) in sums.iter_mut().zip(a) {
            for (sum, b) in sums.iter_mut().zip(b) {
                *sum = sum.wrapping_add(i32::from(a[term]) * i32::from(b[term]));
            }
        }
    }
    sums
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::{COLUMNS, Lines, ROWS, Sums, TERMS};

    /// A pair of products is at most 2 · 63 · 32, so 16 bits hold the sum of this many pairs.
    const PAIRS: usize = 8;

    macro_rules! kernel {
        ($name:ident, $feature:literal, $vector:ty, $ones:ident, $multiply:ident, $add:ident, $widen:ident, $add_wide:ident) => {
            #[target_feature(enable = $feature)]
            pub fn $name(a: Lines<'_, ROWS>, b: Lines<'_, COLUMNS>) -> Sums {
                const WIDTH: usize = size_of::<$vector>();
                let load = |line: &[i8; TERMS], step: usize| -> $vector {
                    bytemuck::cast(line.as_chunks::<WIDTH>().0[step])
                };
                let zeros = [[$ones(0); COLUMNS]; ROWS];
                let mut wide = zeros;
                for run in 0..TERMS / WIDTH / PAIRS {
                    let mut narrow = zeros;
                    for pair in 0..PAIRS {
                        let step = run * PAIRS + pair;
                        for row in 0..ROWS {
                            for column in 0..COLUMNS {
                                narrow[row][column] = $add(
                                    narrow[row][column],
                                    $multiply(load(a[row], step), load(b[column], step)),
                                );
                            }
                        }
                    }
                    for (wide, narrow) in
                        wide.as_flattened_mut().iter_mut().zip(narrow.as_flattened())
                    {
                        *wide = $add_wide(*wide, $widen(*narrow, $ones(1)));
                    }
                }
                let mut sums = Sums::default();
                for (sum, wide) in sums.as_flattened_mut().iter_mut().zip(wide.as_flattened()) {
                    *sum = bytemuck::cast::<_, [i32; WIDTH / 4]>(*wide)
                        .into_iter()
                        .fold(0, i32::wrapping_add);
                }
                sums
            }
        };
    }

    kernel!(
        avx2,
        "avx2",
        __m256i,
        _mm256_set1_epi16,
        _mm256_maddubs_epi16,
        _mm256_add_epi16,
        _mm256_madd_epi16,
        _mm256_add_epi32
    );
    kernel!(
        ssse3,
        "ssse3",
        __m128i,
        _mm_set1_epi16,
        _mm_maddubs_epi16,
        _mm_add_epi16,
        _mm_madd_epi16,
        _mm_add_epi32
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_extreme_sums_are_exact() {
        let panel = [[-32; K], [31; K], [-32; K], [0; K]];
        for (name, kernel) in available() {
            let block = kernel(&panel, &panel);
            assert_eq!(
                [block[0][0], block[1][0], block[1][1], block[3][2]],
                [1 << 24, -992 << 14, 961 << 14, 0],
                "{name}"
            );
        }
    }
}
