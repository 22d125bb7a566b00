//! Freivalds' check of the whole product. It finds the lone flipped bit that sampling misses.

use rigboot_proofs::pog::task::{BLOCK_SIDE, K, ProductTask, entries};
use rigboot_proofs::tree::Key;

use crate::block::{Block, mismatches, random_weights};

pub struct SelfCheck {
    row_weights: Vec<u64>,
    column_weights: Vec<u64>,
    /// Each sum adds up one row's cells, weighted by column.
    row_sums: Vec<u64>,
    column_sums: Vec<u64>,
}

fn add_weighted(sum: u64, value: impl Into<i64>, weight: u64) -> u64 {
    sum.wrapping_add(value.into().cast_unsigned().wrapping_mul(weight))
}

impl SelfCheck {
    pub fn new(side: usize) -> Self {
        Self {
            row_weights: random_weights(side),
            column_weights: random_weights(side),
            row_sums: vec![0; side],
            column_sums: vec![0; side],
        }
    }

    pub fn add_block(&mut self, block_row: usize, block_column: usize, block: &Block) {
        for (row, cells) in (block_row * BLOCK_SIDE..).zip(block) {
            for (column, &cell) in (block_column * BLOCK_SIDE..).zip(cells) {
                self.row_sums[row] =
                    add_weighted(self.row_sums[row], cell, self.column_weights[column]);
                self.column_sums[column] =
                    add_weighted(self.column_sums[column], cell, self.row_weights[row]);
            }
        }
    }

    pub fn bad_rows(&self, task: &ProductTask) -> Vec<u32> {
        mismatches(&self.row_sums, expected(&task.a_key, &task.b_key, &self.column_weights))
    }

    pub fn bad_columns(&self, task: &ProductTask) -> Vec<u32> {
        mismatches(&self.column_sums, expected(&task.b_key, &task.a_key, &self.row_weights))
    }
}

/// Computes own · (other · weights), line by line.
fn expected(own: &Key, other: &Key, weights: &[u64]) -> impl Iterator<Item = u64> {
    let mut folded = vec![0; K];
    for (index, &weight) in weights.iter().enumerate() {
        folded
            .iter_mut()
            .zip(entries(other, index))
            .for_each(|(sum, entry)| *sum = add_weighted(*sum, entry, weight));
    }
    (0..).map(move |index| {
        folded
            .iter()
            .zip(entries(own, index))
            .fold(0, |sum, (&weight, entry)| add_weighted(sum, entry, weight))
    })
}
