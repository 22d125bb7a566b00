//! Freivalds' check of the whole product. It finds the lone flipped bit that sampling misses.

use std::num::Wrapping;

use rigboot_proofs::pog::task::{BLOCK_SIDE, K, Task, entries};
use rigboot_proofs::tree::Key;

use super::kernel::Block;

type Word = Wrapping<u64>;

const MAX_REPORTED: usize = 64;

pub struct SelfCheck {
    row_weights: Vec<Word>,
    column_weights: Vec<Word>,
    /// Each row's cells, weighted by column and added up.
    row_sums: Vec<Word>,
    column_sums: Vec<Word>,
}

fn widen(value: impl Into<i64>) -> Word {
    Wrapping(value.into().cast_unsigned())
}

impl SelfCheck {
    pub fn new(side: usize) -> Self {
        // An odd weight cannot cancel an error modulo 2^64.
        let weights = || (0..side).map(|_| Wrapping(fastrand::u64(..) | 1)).collect();
        let zeros = || vec![Wrapping(0); side];
        Self {
            row_weights: weights(),
            column_weights: weights(),
            row_sums: zeros(),
            column_sums: zeros(),
        }
    }

    pub fn add_block(&mut self, block_row: usize, block_column: usize, block: &Block) {
        for (row, cells) in (block_row * BLOCK_SIDE..).zip(block) {
            for (column, &cell) in (block_column * BLOCK_SIDE..).zip(cells) {
                self.row_sums[row] += widen(cell) * self.column_weights[column];
                self.column_sums[column] += widen(cell) * self.row_weights[row];
            }
        }
    }

    pub fn bad_rows(&self, task: &Task) -> Vec<u32> {
        mismatches(&task.a_key, &self.row_sums, &task.b_key, &self.column_weights)
    }

    pub fn bad_columns(&self, task: &Task) -> Vec<u32> {
        mismatches(&task.b_key, &self.column_sums, &task.a_key, &self.row_weights)
    }
}

/// The indices at which `sums` differs from own · (other · weights).
fn mismatches(own: &Key, sums: &[Word], other: &Key, weights: &[Word]) -> Vec<u32> {
    let mut folded = vec![Wrapping(0); K];
    for (index, &weight) in weights.iter().enumerate() {
        folded
            .iter_mut()
            .zip(entries(other, index))
            .for_each(|(sum, entry)| *sum += widen(entry) * weight);
    }
    let expected = |index: u32| -> Word {
        folded
            .iter()
            .zip(entries(own, index as usize))
            .map(|(&sum, entry)| sum * widen(entry))
            .sum()
    };
    let wrong = (0..).zip(sums).filter(|&(index, &sum)| sum != expected(index));
    wrong.map(|(index, _)| index).take(MAX_REPORTED).collect()
}
