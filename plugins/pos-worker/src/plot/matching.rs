//! Finds the matches between two neighbouring buckets.
//!
//! A left entry has one target in each of 64 consecutive rows of the right bucket, and a row holds
//! two entries on average. So the right bucket becomes a few planes, of which the nth has the
//! column of each row's nth entry. Comparing 64 bytes of each plane with the 64 target columns
//! then takes a dozen vector instructions, where looking each target up takes 64 loads.

use rigboot_proofs::pos::functions::{COLUMNS, ROWS, TARGETS, target_column};
use rigboot_proofs::pos::layout::BUCKET_SLOTS;

use super::kernel::Kernel;

/// This is a power of two above any slot and any count of matches, so that indices need no bounds
/// checks.
pub const CAPACITY: usize = 512;
/// Only one row in 10⁹ has this many entries. The last plane takes the excess, and is never read.
const PLANES: usize = 16;
const NO_COLUMN: u8 = u8::MAX;

/// A place in a bucket's grid: the row times 128, plus the column.
#[derive(Clone, Copy, PartialEq)]
pub struct Cell(u16);

impl Cell {
    const NONE: Self = Self(u16::MAX);

    pub fn row(self) -> usize {
        usize::from(self.0 >> 7) % 128
    }

    pub fn column(self) -> usize {
        usize::from(self.0) % 128
    }
}

/// The cell of each slot of a bucket, and [`Cell::NONE`] in those that are empty.
pub struct Cells {
    length: usize,
    cells: [Cell; CAPACITY],
}

impl Cells {
    pub const EMPTY: Self = Self { length: 0, cells: [Cell::NONE; _] };

    /// Takes each entry's y, less the bucket's first.
    pub fn set(&mut self, offsets: impl ExactSizeIterator<Item = u16>) {
        self.length = offsets.len();
        for (cell, offset) in self.cells.iter_mut().zip(offsets) {
            *cell = Cell(offset.wrapping_add(offset / COLUMNS as u16));
        }
        self.cells[self.length..BUCKET_SLOTS].fill(Cell::NONE);
    }

    fn used(&self) -> &[Cell] {
        &self.cells[..self.length]
    }
}

/// A window has a column for each of the 64 rows from some row on.
pub type Window = [u8; TARGETS as usize];

/// The first rows are repeated after the last, so that no window wraps around.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub struct Plane([u8; 192]);

impl Plane {
    pub fn window(&self, cell: Cell) -> &Window {
        self.0[cell.row()..].first_chunk().unwrap_or(&[NO_COLUMN; _])
    }
}

/// The targets of a left entry in each column.
#[repr(align(64))]
pub struct Targets(pub [Window; 128]);

const fn targets(parity: u32) -> Targets {
    let mut windows = [[0; _]; _];
    let mut place = 0;
    while place < COLUMNS * TARGETS {
        let column = place / TARGETS;
        let step = place % TARGETS;
        windows[column as usize][step as usize] = target_column(column, step, parity) as u8;
        place += 1;
    }
    Targets(windows)
}

static TARGETS_BY_PARITY: [Targets; 2] = [targets(0), targets(1)];

/// A pair is the slots of a left and a right entry.
pub type Pair = [u16; 2];

pub struct Matcher {
    planes: [Plane; PLANES],
    /// Holds the first right slot in each cell. It is never cleared, since only hits are looked up.
    first: [u16; 128 * 128],
    /// Holds, for each right slot, the next slot in the same cell, or a stale value if there is
    /// none.
    next: [u16; CAPACITY],
    /// Holds, for each left slot, a bit for each target that is present and not yet paired.
    hits: [u64; CAPACITY],
    /// The left slots that have such bits wait here.
    queue: [u16; CAPACITY],
    pairs: [Pair; CAPACITY],
}

impl Matcher {
    pub fn new() -> Box<Self> {
        Box::new(Self {
            planes: [Plane([NO_COLUMN; _]); _],
            first: [0; _],
            next: [0; _],
            hits: [0; _],
            queue: [0; _],
            pairs: [[0; 2]; _],
        })
    }

    /// Returns the number of planes in use.
    fn index(&mut self, right: &[Cell]) -> usize {
        let mut depths = [0_u8; 128];
        for (slot, &cell) in right.iter().enumerate().rev() {
            let depth = &mut depths[cell.row()];
            self.planes[usize::from(*depth) % PLANES].0[cell.row()] = cell.column() as u8;
            *depth = depth.wrapping_add(1).min(PLANES as u8 - 1);
            let first = &mut self.first[cell.row() * 128 + cell.column()];
            self.next[slot % CAPACITY] = std::mem::replace(first, slot as u16);
        }
        let planes = depths.into_iter().fold(0, u8::max).into();
        for Plane(columns) in &mut self.planes[..planes] {
            columns.copy_within(..TARGETS as usize, ROWS as usize);
        }
        planes
    }

    /// Of right entries with one y, only the first and one duplicate are paired.
    pub fn pairs(&mut self, kernel: Kernel, bucket: usize, cells: [&Cells; 2]) -> &[Pair] {
        const { assert!(BUCKET_SLOTS < CAPACITY) };
        let left = cells[0].used();
        let right = cells[1];
        let targets = &TARGETS_BY_PARITY[bucket % 2];
        let planes = self.index(right.used());
        kernel.find_hits(&self.planes[..planes], targets, left, &mut self.hits);
        self.planes[..planes].fill(Plane([NO_COLUMN; _]));

        // A loop over each entry's bits would be mispredicted about once for each entry. This one
        // takes one bit, and sends the entry to the back of the queue if it has more.
        let mut head = 0_usize;
        let mut tail = 0_usize;
        let mut count = 0;
        for (slot, &hits) in self.hits[..left.len()].iter().enumerate() {
            self.queue[tail % CAPACITY] = slot as u16;
            tail = tail.wrapping_add((hits != 0).into());
        }
        while head != tail && count < CAPACITY - 1 {
            let slot = self.queue[head % CAPACITY];
            let own = left[usize::from(slot)];
            let hits = &mut self.hits[usize::from(slot) % CAPACITY];
            let step = (hits.trailing_zeros() % TARGETS) as usize;
            *hits &= hits.wrapping_sub(1);
            self.queue[tail % CAPACITY] = slot;
            head = head.wrapping_add(1);
            tail = tail.wrapping_add((*hits != 0).into());

            let row = own.row() + step;
            let row = row.min(row.wrapping_sub(ROWS as usize)) % 128;
            let target = row * 128 + usize::from(targets.0[own.column()][step]) % 128;
            let first = self.first[target];
            let second = self.next[usize::from(first) % CAPACITY];
            self.pairs[count] = [slot, first];
            count += 1;
            // A stale value that passes this test names a true duplicate too.
            if right.cells[usize::from(second) % CAPACITY] == Cell(target as u16) && second != first
            {
                self.pairs[count] = [slot, second];
                count += 1;
            }
        }
        &self.pairs[..count]
    }
}

#[cfg(test)]
mod tests {
    use rigboot_proofs::pos::functions::{BUCKET_SPAN, matches};

    use super::*;

    #[test]
    fn each_kernel_finds_the_pairs_that_trying_all_does_with_one_duplicate_at_most() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut matcher = Matcher::new();
        let mut cells = [Cells::EMPTY, Cells::EMPTY];
        for bucket in 0..200 {
            let mut draw = || {
                let length = random.usize(..=BUCKET_SLOTS) * usize::from(bucket % 50 != 7);
                Vec::from_iter((0..length).map(|_| random.u16(..BUCKET_SPAN as u16)))
            };
            let left = draw();
            let mut right = draw();
            if let [first, second, .., last] = &mut right[..] {
                *second = *first;
                *last = *first;
            }
            let y = |side: u32, offset: u16| (bucket + side) * BUCKET_SPAN + u32::from(offset);
            let is_kept =
                |slot: usize| right[..slot].iter().filter(|&&own| own == right[slot]).count() < 2;
            let all =
                (0..left.len()).flat_map(|one| (0..right.len()).map(move |other| [one, other]));
            let wanted = all.filter(|&[one, other]| {
                matches(y(0, left[one]), y(1, right[other])) && is_kept(other)
            });
            let wanted = Vec::from_iter(wanted.map(|pair| pair.map(|slot| slot as u16)));
            cells[0].set(left.iter().copied());
            cells[1].set(right.iter().copied());
            for kernel in [Kernel::SCALAR, Kernel::fastest()] {
                let mut pairs = matcher.pairs(kernel, bucket as usize, cells.each_ref()).to_vec();
                pairs.sort_unstable();
                assert_eq!(pairs, wanted);
            }
        }
    }

    #[test]
    fn buckets_whose_entries_all_match_fill_the_slots_and_no_more() {
        let mut left = Cells::EMPTY;
        let mut right = Cells::EMPTY;
        left.set([0; BUCKET_SLOTS].into_iter());
        right.set([0; BUCKET_SLOTS].into_iter());
        assert_eq!(Matcher::new().pairs(Kernel::fastest(), 0, [&left, &right]).len(), CAPACITY);
    }
}
