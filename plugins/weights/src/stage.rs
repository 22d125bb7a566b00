//! Gathers a batch from a sender's tensors, and converts it, in one pass.

use crate::area::DIMENSIONS;
use crate::convert::{convert, peak, scale_for};
use crate::schedule::{Batch, Piece, Scaling, SendPlan};

const ROWS: usize = DIMENSIONS - 2;
const COLUMNS: usize = DIMENSIONS - 1;

/// Returns this sender's peak in each of its shared blocks. `tensors` are in its inventory's order.
pub fn shared_peaks(send_plan: &SendPlan, tensors: &[&[u8]]) -> Vec<u32> {
    let mut peaks = vec![0; send_plan.shared_blocks.len()];
    for piece in &send_plan.shared_pieces {
        let Some((scaling, blocks)) = piece.scaling.zip(piece.shared_blocks()) else { continue };
        for (block, found) in blocks.zip(own_peaks(piece, &scaling, tensors)) {
            let peak = &mut peaks[place_of(send_plan, block)];
            *peak = found.max(*peak);
        }
    }
    peaks
}

fn place_of(send_plan: &SendPlan, block: u32) -> usize {
    send_plan.shared_blocks.partition_point(|&other| other < block)
}

/// Writes the batch to the start of `slot`. `peaks` are those of [`shared_peaks`], over all senders.
pub fn stage(
    send_plan: &SendPlan,
    batch: &Batch,
    tensors: &[&[u8]],
    peaks: &[u32],
    mut slot: &mut [u8],
) {
    for piece in &batch.pieces {
        let (out, rest) = slot.split_at_mut(piece.bytes() as usize);
        slot = rest;
        let Some(scaling) = &piece.scaling else {
            gather(piece, tensors[piece.from.tensor as usize], out);
            continue;
        };
        let peaks = match piece.shared_blocks() {
            Some(blocks) => blocks.map(|block| peaks[place_of(send_plan, block)]).collect(),
            None => own_peaks(piece, scaling, tensors),
        };
        quantise(piece, scaling, tensors, &Vec::from_iter(peaks.into_iter().map(scale_for)), out);
    }
}

fn gather(Piece { from, to, .. }: &Piece, tensor: &[u8], out: &mut [u8]) {
    let runs = from.area.runs(&from.shape);
    let size = from.dtype.bytes() as usize;
    let length = runs.length as usize;
    for (start, out) in runs.zip(out.chunks_mut(length * to.dtype.bytes() as usize)) {
        convert(from.dtype, &tensor[start as usize * size..][..length * size], to.dtype, 1.0, out);
    }
}

/// Calls `visit` with each row of each block, in the order of the piece's elements, and with the
/// block's place among those that the piece touches.
fn for_each_segment(
    Piece { from, to, .. }: &Piece,
    Scaling { block, .. }: &Scaling,
    tensors: &[&[u8]],
    mut visit: impl FnMut(usize, &[u8]),
) {
    let tensor = tensors[from.tensor as usize];
    let size = from.dtype.bytes();
    let area = &to.area;
    let touched = area.blocks_touched(block);
    for (number, start) in (0..).zip(from.area.rows(&from.shape)) {
        let matrix = number / area.size[ROWS];
        let row = area.start[ROWS] + number % area.size[ROWS];
        let band = matrix * touched.size[ROWS] + row / block[ROWS] - touched.start[ROWS];
        let mut place = band * touched.size[COLUMNS];
        let mut column = area.start[COLUMNS];
        let byte = |column| ((start + column - area.start[COLUMNS]) * size) as usize;
        let mut edge = touched.start[COLUMNS] * block[COLUMNS];
        while column < area.end(COLUMNS) {
            edge = (edge + block[COLUMNS]).min(area.end(COLUMNS));
            visit(place as usize, &tensor[byte(column)..byte(edge)]);
            place += 1;
            column = edge;
        }
    }
}

fn own_peaks(piece: &Piece, scaling: &Scaling, tensors: &[&[u8]]) -> Vec<u32> {
    let mut peaks = vec![0; piece.to.area.blocks_touched(&scaling.block).elements() as usize];
    for_each_segment(piece, scaling, tensors, |place, bytes| {
        peaks[place] = peaks[place].max(peak(piece.from.dtype, bytes));
    });
    peaks
}

/// `scales` are those of all blocks that the piece touches.
fn quantise(piece: &Piece, scaling: &Scaling, tensors: &[&[u8]], scales: &[f32], out: &mut [u8]) {
    let Piece { from, to, .. } = piece;
    let mut done = 0;
    for_each_segment(piece, scaling, tensors, |place, bytes| {
        let length = bytes.len() / from.dtype.bytes() as usize;
        convert(from.dtype, bytes, to.dtype, scales[place], &mut out[done..done + length]);
        done += length;
    });
    let touched = to.area.blocks_touched(&scaling.block);
    let begun = to.area.blocks_begun(&scaling.block).moved(&touched.start, &[0; DIMENSIONS]);
    let runs = begun.runs(&touched.size);
    let length = runs.length as usize;
    let begun_scales = runs.flat_map(|start| &scales[start as usize..][..length]);
    for (out, scale) in out[done..].as_chunks_mut().0.iter_mut().zip(begun_scales) {
        *out = scale.to_le_bytes();
    }
}
