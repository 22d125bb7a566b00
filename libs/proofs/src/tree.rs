//! A keyed Merkle tree that pairs from the left. An unpaired last node moves up unchanged.

use rigboot_formats::Hash;

pub type Key = [u8; 32];

/// Expands a key into an endless stream of numbers, from which samples are picked.
pub(crate) fn draws(key: &Key) -> impl FnMut() -> u64 + use<> {
    let mut output = blake3::Hasher::new_keyed(key).finalize_xof();
    move || {
        let mut bytes = [0; 8];
        output.fill(&mut bytes);
        u64::from_le_bytes(bytes)
    }
}

fn parent(key: &Key, left: Hash, right: Hash) -> Hash {
    blake3::keyed_hash(key, [left.0, right.0].as_flattened()).into()
}

pub struct Tree {
    /// These are all levels below the root, with the leaves first.
    levels: Vec<Vec<Hash>>,
    root: Hash,
}

impl Tree {
    /// Returns `None` if there are no leaves.
    pub fn new(key: &Key, leaves: Vec<Hash>) -> Option<Self> {
        let mut levels = Vec::new();
        let mut level = leaves;
        while level.len() > 1 {
            let (pairs, unpaired) = level.as_chunks();
            let parents = pairs.iter().map(|&[left, right]| parent(key, left, right));
            let above = parents.chain(unpaired.iter().copied()).collect();
            levels.push(std::mem::replace(&mut level, above));
        }
        Some(Self { root: *level.first()?, levels })
    }

    pub fn root(&self) -> Hash {
        self.root
    }

    /// Returns the siblings that exist, from the leaf up.
    pub fn path(&self, leaf: usize) -> Vec<Hash> {
        let levels = self.levels.iter().enumerate();
        levels.filter_map(|(height, level)| level.get((leaf >> height) ^ 1).copied()).collect()
    }
}

/// Returns the root that a path leads to, or `None` if the path has the wrong length for that leaf.
pub fn root_from_path(
    key: &Key,
    leaf: Hash,
    mut index: u64,
    mut count: u64,
    path: &[Hash],
) -> Option<Hash> {
    let mut node = leaf;
    if index >= count {
        return None;
    }
    let mut siblings = path.iter().copied();
    while count > 1 {
        if index % 2 == 1 {
            node = parent(key, siblings.next()?, node);
        } else if index + 1 < count {
            node = parent(key, node, siblings.next()?);
        }
        index /= 2;
        count = count.div_ceil(2);
    }
    siblings.next().is_none().then_some(node)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_leaf_has_one_path_of_one_length() {
        let key = [9; 32];
        for count in 1..20_u64 {
            let leaves: Vec<Hash> =
                (0..count).map(|index| Hash::of(&index.to_le_bytes())).collect();
            let tree = Tree::new(&key, leaves.clone()).unwrap();
            for (index, &leaf) in (0..).zip(&leaves) {
                let follow = |index, path: &[Hash]| root_from_path(&key, leaf, index, count, path);
                let path = tree.path(index as usize);
                assert_eq!(follow(index, &path), Some(tree.root()));
                assert_ne!(follow(index ^ 1, &path), Some(tree.root()));
                assert_eq!(follow(index, &[&path[..], &[leaf]].concat()), None);
                if let Some((_, short)) = path.split_last() {
                    assert_eq!(follow(index, short), None);
                }
            }
        }
    }
}
