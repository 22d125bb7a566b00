//! Rectangular parts of tensors. Every shape is padded with leading ones to the same rank.

use std::array::from_fn;

pub const DIMENSIONS: usize = 6;

pub type Point = [u64; DIMENSIONS];

pub const ONES: Point = [1; DIMENSIONS];

pub fn padded(shape: &[u64]) -> Point {
    let mut point = ONES;
    point.iter_mut().rev().zip(shape.iter().rev()).for_each(|(slot, size)| *slot = *size);
    point
}

/// Returns the axis on which `dimension` of a shape lies once the shape is padded.
pub fn axis(shape: &[u64], dimension: usize) -> usize {
    DIMENSIONS - shape.len() + dimension
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Area {
    pub start: Point,
    pub size: Point,
}

impl Area {
    pub fn whole(size: Point) -> Self {
        Self { start: [0; DIMENSIONS], size }
    }

    fn between(start: Point, end: Point) -> Self {
        Self { start, size: from_fn(|axis| end[axis].saturating_sub(start[axis])) }
    }

    pub fn end(&self, axis: usize) -> u64 {
        self.start[axis] + self.size[axis]
    }

    pub fn elements(&self) -> u64 {
        self.size.iter().product()
    }

    /// Returns the part of the area from `start` up to `end` along one axis.
    pub fn clipped(mut self, axis: usize, start: u64, end: u64) -> Self {
        let end = end.min(self.end(axis));
        self.start[axis] = self.start[axis].max(start);
        self.size[axis] = end.saturating_sub(self.start[axis]);
        self
    }

    /// Shifts the area by the distance from `from` to `to`. The area must not begin before `from`.
    pub fn moved(&self, from: &Point, to: &Point) -> Self {
        Self { start: from_fn(|axis| self.start[axis] - from[axis] + to[axis]), size: self.size }
    }

    /// Returns the blocks of this size that the area overlaps.
    pub fn blocks_touched(&self, block: &Point) -> Self {
        Self::between(from_fn(|axis| self.start[axis] / block[axis]), self.blocks_end(block))
    }

    /// Returns the blocks of this size whose first element lies in the area.
    pub fn blocks_begun(&self, block: &Point) -> Self {
        let start = from_fn(|axis| self.start[axis].div_ceil(block[axis]));
        Self::between(start, self.blocks_end(block))
    }

    fn blocks_end(&self, block: &Point) -> Point {
        from_fn(|axis| self.end(axis).div_ceil(block[axis]))
    }

    /// Cuts the area, only at multiples of `grain`, into parts that `fits` accepts or that cannot
    /// be cut. Outer axes are cut first, which keeps runs long.
    pub fn split(self, grain: &Point, fits: &impl Fn(&Self) -> bool, part: &mut impl FnMut(Self)) {
        if fits(&self) {
            return part(self);
        }
        let blocks = self.blocks_touched(grain);
        let Some(axis) = (0..DIMENSIONS).find(|&axis| blocks.size[axis] > 1) else {
            return part(self);
        };
        let middle = (blocks.start[axis] + blocks.size[axis] / 2) * grain[axis];
        self.clipped(axis, 0, middle).split(grain, fits, part);
        self.clipped(axis, middle, u64::MAX).split(grain, fits, part);
    }

    /// Returns the area's contiguous runs in a tensor of this shape.
    pub fn runs(&self, shape: &Point) -> Runs {
        let outer = (0..DIMENSIONS).rfind(|&axis| self.size[axis] != shape[axis]).unwrap_or(0);
        Runs::new(self, shape, outer)
    }

    /// Returns the area's runs along the last axis.
    pub fn rows(&self, shape: &Point) -> Runs {
        Runs::new(self, shape, DIMENSIONS - 1)
    }
}

/// Yields the element at which each run begins.
#[derive(Clone)]
pub struct Runs {
    /// The length of every run, in elements.
    pub length: u64,
    pub remaining: u64,
    offset: u64,
    /// The number of axes along which runs follow each other.
    outer: usize,
    position: Point,
    size: Point,
    strides: Point,
}

impl Runs {
    fn new(area: &Area, shape: &Point, outer: usize) -> Self {
        let strides: Point = from_fn(|axis| shape[axis + 1..].iter().product());
        let length = area.size[outer..].iter().product();
        Self {
            length,
            remaining: if length == 0 { 0 } else { area.size[..outer].iter().product() },
            offset: area.start.iter().zip(strides).map(|(start, stride)| start * stride).sum(),
            outer,
            position: [0; DIMENSIONS],
            size: area.size,
            strides,
        }
    }
}

impl Iterator for Runs {
    type Item = u64;

    fn next(&mut self) -> Option<u64> {
        self.remaining = self.remaining.checked_sub(1)?;
        let offset = self.offset;
        for axis in (0..self.outer).rev() {
            self.position[axis] += 1;
            self.offset += self.strides[axis];
            if self.position[axis] < self.size[axis] {
                break;
            }
            self.position[axis] = 0;
            self.offset -= self.size[axis] * self.strides[axis];
        }
        Some(offset)
    }
}
