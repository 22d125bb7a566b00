//! The reference protocol's Merkle tree, whose leaves are the SHA-256 hashes of the product's rows.

use rigboot_formats::{Hash, Hex};
use sha2::{Digest, Sha256};

pub fn sha256(bytes: &[u8]) -> Hash {
    Hex(Sha256::digest(bytes).into())
}

fn parent(left: Hash, right: Hash) -> Hash {
    sha256([left.0, right.0].as_flattened())
}

/// Returns all levels, with the leaves first. An unpaired last node is paired with itself.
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

/// Yields the sizes of the levels below the root.
fn levels(leaves: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(leaves), |count| Some(count.div_ceil(2)))
        .take_while(|count| *count > 1)
}

/// Returns `None` unless `nodes` is a tree that has this leaf.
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
