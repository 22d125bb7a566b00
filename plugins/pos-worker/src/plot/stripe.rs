//! Makes one stripe of a table from the buckets of the table before.

use rigboot_proofs::pos::K;
use rigboot_proofs::pos::functions::BUCKET_SPAN;
use rigboot_proofs::pos::layout::{STRIPE_BUCKETS, STRIPE_SLOTS};

use super::buckets::Buckets;
use super::hashing::{Batch, LANES, MAX_WIDTH, RecordLayout};
use super::kernel::{Kernel, prefetch};
use super::matching::{CAPACITY, Cells, Matcher, Pair};
use super::records::Records;

/// A link is written as eight bytes, which would not fit in the last slot.
const MAX_ENTRIES: usize = STRIPE_SLOTS - 1;

/// What all threads read while they make one table.
#[derive(Clone, Copy)]
pub struct TableBuilder<'a> {
    pub k: K,
    pub table: usize,
    pub kernel: Kernel,
    pub parents: &'a Records,
    pub buckets: Buckets<'a>,
}

/// A stripe is its number, and the places for its records and its links.
pub type Stripe<'a> = (usize, (&'a mut [u32], &'a mut [u8]));

/// One bucket's entries, fetched from all over the table.
struct Bucket<const WIDTH: usize> {
    positions: [u32; CAPACITY],
    records: [[u32; WIDTH]; CAPACITY],
    cells: Cells,
}

impl<const WIDTH: usize> Bucket<WIDTH> {
    fn new() -> Box<Self> {
        Box::new(Self { positions: [0; _], records: [[0; _]; _], cells: Cells::EMPTY })
    }

    fn fetch(&mut self, builder: TableBuilder<'_>, number: usize) {
        let all = builder.parents.words().as_chunks().0;
        let y_in = builder.parents.y_in();
        let positions = builder.buckets.positions(number);
        let first_y = number as u32 * BUCKET_SPAN;
        self.positions[..positions.len()].copy_from_slice(positions);
        let records = &mut self.records[..positions.len()];
        for (record, &position) in records.iter_mut().zip(positions) {
            *record = all[position as usize];
        }
        self.cells.set(records.iter().map(|record| y_in(record[0]).wrapping_sub(first_y) as u16));
    }
}

impl<'a> TableBuilder<'a> {
    /// Makes one thread's worker, which fills a stripe and returns the number of entries in it.
    pub fn worker(self) -> Box<dyn FnMut(Stripe<'_>) -> usize + 'a> {
        match self.parents.width {
            2 => Box::new(self.worker_for::<2>()),
            3 => Box::new(self.worker_for::<3>()),
            4 => Box::new(self.worker_for::<4>()),
            _ => Box::new(self.worker_for::<MAX_WIDTH>()),
        }
    }

    fn worker_for<const WIDTH: usize>(self) -> impl FnMut(Stripe<'_>) -> usize + 'a {
        let k = self.k;
        let layout = RecordLayout::new(self.k, self.table);
        let mut left = Bucket::<WIDTH>::new();
        let mut right = Bucket::new();
        let mut matcher = Matcher::new();
        let mut batches = vec![Batch::default(); CAPACITY / LANES];
        let parents = self.parents.words().as_chunks::<WIDTH>().0;
        let width = k.record_words(self.table);
        move |(stripe, (records, links))| {
            let first = stripe * STRIPE_BUCKETS;
            let last = k.buckets() - 1;
            let mut made = 0;
            right.fetch(self, first);
            for number in first..last.min(first + STRIPE_BUCKETS) {
                std::mem::swap(&mut left, &mut right);
                right.fetch(self, number + 1);
                let pairs = matcher.pairs(self.kernel, number, [&left.cells, &right.cells]);
                let pairs = &pairs[..pairs.len().min(MAX_ENTRIES - made)];
                let batches = &mut batches[..pairs.len().div_ceil(LANES)];
                load(pairs, [&left, &right], batches);
                write_links(k, pairs, [&left, &right], links, made);
                // The next bucket's records arrive while this one's are hashed.
                let mut coming = self.buckets.positions(last.min(number + 2)).chunks(4 * LANES);
                for batches in batches.chunks_mut(4) {
                    for &position in coming.next().unwrap_or_default() {
                        prefetch(&parents[position as usize]);
                    }
                    self.kernel.combine(&layout, batches);
                }
                let records = &mut records[made * width..][..pairs.len() * width];
                match width {
                    1 => store::<1>(batches, records),
                    2 => store::<2>(batches, records),
                    3 => store::<3>(batches, records),
                    4 => store::<4>(batches, records),
                    _ => store::<MAX_WIDTH>(batches, records),
                }
                made += pairs.len();
            }
            made
        }
    }
}

fn load<const WIDTH: usize>(pairs: &[Pair], from: [&Bucket<WIDTH>; 2], batches: &mut [Batch]) {
    for (pairs, batch) in pairs.chunks(LANES).zip(batches) {
        for (lane, pair) in pairs.iter().enumerate() {
            let [left, right] =
                [0, 1].map(|side| from[side].records[usize::from(pair[side]) % CAPACITY]);
            for word in 0..WIDTH {
                batch.left[word][lane] = left[word];
                batch.right[word][lane] = right[word];
            }
        }
    }
}

fn store<const WIDTH: usize>(batches: &[Batch], records: &mut [u32]) {
    for (records, batch) in records.as_chunks_mut::<WIDTH>().0.chunks_mut(LANES).zip(batches) {
        for (lane, record) in records.iter_mut().enumerate() {
            *record = std::array::from_fn(|word| batch.made[word][lane]);
        }
    }
}

fn write_links<const WIDTH: usize>(
    k: K,
    pairs: &[Pair],
    from: [&Bucket<WIDTH>; 2],
    links: &mut [u8],
    earlier: usize,
) {
    let position_bits = k.position_bits();
    let link_bits = k.link_bits();
    let mut bit = earlier * link_bits;
    // The previous link may have left bits in its last byte.
    let mut pending = u64::from(links[bit / 8]);
    for pair in pairs {
        let [left, right] =
            [0, 1].map(|side| u64::from(from[side].positions[usize::from(pair[side]) % CAPACITY]));
        pending |= (right << position_bits | left) << (bit % 8);
        links[bit / 8..][..8].copy_from_slice(&pending.to_le_bytes());
        pending >>= (bit % 8 + link_bits) / 8 * 8;
        bit += link_bits;
    }
}
