//! Follows symbolic links in a tree that exists only as a list.

use std::path::{Component, Path, PathBuf};

use anyhow::{Result, ensure};

/// Linux has the same limit.
const MAX_LINKS: usize = 40;

/// Returns where `path` leads, relative to the root. `target_of` knows the tree's links.
pub fn follow<'a>(
    path: &'a Path,
    target_of: impl Fn(&Path) -> Option<&'a Path>,
) -> Result<PathBuf> {
    let mut place = PathBuf::new();
    let mut pending = Vec::from_iter(path.components().rev());
    let mut links = 0;
    while let Some(part) = pending.pop() {
        match part {
            Component::Normal(name) => {
                place.push(name);
                if let Some(target) = target_of(&place) {
                    links += 1;
                    ensure!(links <= MAX_LINKS, "the links on the way to {path:?} form a loop");
                    place.pop();
                    pending.extend(target.components().rev());
                }
            }
            Component::ParentDir => {
                place.pop();
            }
            Component::RootDir => place.clear(),
            _ => {}
        }
    }
    Ok(place)
}

/// Works like [`follow`], but does not follow a link in the path's last component.
pub fn locate<'a>(
    path: &'a Path,
    target_of: impl Fn(&Path) -> Option<&'a Path>,
) -> Result<PathBuf> {
    Ok(follow(path.parent().unwrap_or(path), target_of)?.join(path.file_name().unwrap_or_default()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn links_never_lead_above_the_root() {
        let links =
            [("lib", "usr/lib"), ("var/run", "/run"), ("usr/up", "../../.."), ("loop", "loop")];
        let target_of = |path: &Path| {
            links.iter().find(|(link, _)| path == *link).map(|(_, target)| Path::new(target))
        };
        for (path, place) in [
            ("lib/x", "usr/lib/x"),
            ("var/run/x", "run/x"),
            ("usr/up/etc/x", "etc/x"),
            ("lib", "lib"),
        ] {
            assert_eq!(locate(Path::new(path), target_of).unwrap(), Path::new(place));
        }
        assert!(follow(Path::new("loop"), target_of).is_err());
    }
}
