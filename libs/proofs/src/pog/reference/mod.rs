//! The protocol of neuralinternet/compute-subnet 1.8.3, for compatibility. It is unsound: the node
//! reports its own times, and its matrices have a shortcut. So whatever passes is *unverified*.

pub mod output;
mod pickle;
pub mod responses;
pub mod verify;

use rigboot_formats::{Hash, Hex};
use sha2::{Digest, Sha256};

pub fn xorshift(mut x: u32) -> u32 {
    x ^= x << 13;
    x ^= x >> 17;
    x ^ x << 5
}

/// What entry (i, j) is made from. It depends on `i + j` alone.
pub fn state(seed: u64, diagonal: usize) -> u32 {
    (0..10).fold(seed.wrapping_add(diagonal as u64) as u32, |x, _| xorshift(x))
}

pub fn worker_entry(seed: u64, diagonal: usize) -> f32 {
    state(seed, diagonal) as f32 / 4_294_967_296.0
}

pub fn validator_entry(seed: u64, diagonal: usize) -> f32 {
    (f64::from(state(seed, diagonal)) / f64::from(u32::MAX)) as f32
}

/// The largest buffer, in GB, that doubling reaches while it still holds the one before.
pub fn usable_vram(free_bytes: u64) -> f64 {
    let sizes = std::iter::successors(Some(2_u64 << 20), |size| size.checked_mul(2));
    sizes.take_while(|size| size.saturating_add(size / 2) <= free_bytes).last().unwrap_or(0) as f64
        / 1e9
}

fn side(vram_gb: f64, element_bytes: f64, share: f64) -> usize {
    (vram_gb * share * 1e9 / (2.0 * element_bytes)).sqrt() as usize / 32 * 32
}

/// For FP16 and for FP32.
pub fn benchmark_sides(vram_gb: f64) -> [usize; 2] {
    [side(vram_gb, 2.0, 1.0), side(vram_gb, 4.0, 0.5)]
}

pub fn proof_side(vram_gb: f64) -> usize {
    side(vram_gb, 4.0, 0.1)
}

pub fn sha256(bytes: &[u8]) -> Hash {
    Hex(Sha256::digest(bytes).into())
}

fn parent(left: Hash, right: Hash) -> Hash {
    sha256([left.0, right.0].as_flattened())
}

/// All levels, leaves first. An unpaired last node is paired with itself.
pub fn tree(leaves: Vec<Hash>) -> Vec<Hash> {
    let mut nodes = leaves;
    let mut start = 0;
    while nodes.len() - start > 1 {
        let parents = Vec::from_iter(
            nodes[start..].chunks(2).map(|pair| parent(pair[0], pair[pair.len() - 1])),
        );
        start = nodes.len();
        nodes.extend(parents);
    }
    nodes
}

/// The sizes of the levels below the root.
fn levels(leaves: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(leaves), |count| Some(count.div_ceil(2)))
        .take_while(|count| *count > 1)
}

/// `None` if `nodes` is no tree with that leaf.
pub fn path(nodes: &[Hash], leaves: usize, leaf: usize) -> Option<Vec<Hash>> {
    let mut start = 0;
    let sibling = |(height, count): (usize, usize)| {
        start += count;
        nodes.get(start - count + ((leaf >> height) ^ 1).min(count - 1)).copied()
    };
    levels(leaves).enumerate().map(sibling).collect::<Option<_>>().filter(|_| leaf < leaves)
}

/// Unlike the original, this refuses a path of the wrong length, and an index past the end.
pub fn leads_to(root: Hash, row: &[u8], index: usize, leaves: usize, path: &[Hash]) -> bool {
    let climb = |node, (height, &sibling): (usize, &Hash)| {
        if (index >> height).is_multiple_of(2) {
            parent(node, sibling)
        } else {
            parent(sibling, node)
        }
    };
    index < leaves
        && path.len() == levels(leaves).count()
        && path.iter().enumerate().fold(sha256(row), climb) == root
}
