//! Sets of paths whose cost does not grow with the square of an archive's depth or size.

use std::collections::{BTreeSet, HashSet};
use std::ops::Bound;
use std::path::{Path, PathBuf};

/// The folders that a walk over an archive has met.
#[derive(Default)]
pub struct Folders(HashSet<PathBuf>);

impl Folders {
    /// Returns the folder and those above it, as far as they are new. The empty path is the root.
    pub fn enter<'a>(&mut self, folder: &'a Path) -> Vec<&'a Path> {
        let new = Vec::from_iter(folder.ancestors().take_while(|part| !self.0.contains(*part)));
        self.0.extend(new.iter().map(PathBuf::from));
        new
    }

    /// Returns the folders above `path` that are new.
    pub fn above<'a>(&mut self, path: &'a Path) -> Vec<&'a Path> {
        path.parent().map(|parent| self.enter(parent)).unwrap_or_default()
    }
}

/// Paths, each with all that lies below it.
pub struct Subtrees<'a>(BTreeSet<&'a Path>);

impl<'a> Subtrees<'a> {
    pub fn of<P: AsRef<Path>>(tops: &'a [P]) -> Self {
        let mut tops = Vec::from_iter(tops.iter().map(AsRef::as_ref));
        tops.sort_unstable();
        tops.dedup_by(|later, top| later.starts_with(top));
        Self(tops.into_iter().collect())
    }

    /// No top lies below another.
    pub fn tops(&self) -> impl Iterator<Item = &'a Path> {
        self.0.iter().copied()
    }

    pub fn contains(&self, path: &Path) -> bool {
        let mut before = self.0.range::<&Path, _>((Bound::Unbounded, Bound::Included(path)));
        before.next_back().is_some_and(|top| path.starts_with(top))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const PATH: &str = "(a|b|a-b)(/(a|b|a-b)){0,3}";

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn subtrees_hold_just_what_lies_below_a_top(
            tops in prop::collection::vec(PATH, 0..6),
            path in PATH,
        ) {
            let path = Path::new(&path);
            let expected = tops.iter().any(|top| path.starts_with(top));
            prop_assert_eq!(Subtrees::of(&tops).contains(path), expected);
        }

        #[test]
        fn each_folder_is_new_once(paths in prop::collection::vec(PATH, 0..6)) {
            let (mut folders, paths) = (Folders::default(), paths.iter().map(Path::new));
            let mut new = Vec::from_iter(paths.clone().flat_map(|path| folders.above(path)));
            new.sort();
            let all = BTreeSet::from_iter(paths.flat_map(|path| path.ancestors().skip(1)));
            prop_assert_eq!(new, Vec::from_iter(all));
        }
    }
}
