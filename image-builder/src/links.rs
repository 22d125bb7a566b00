//! Follows symbolic links in a tree that exists only as a list.

use std::path::{Component, Path, PathBuf};

use anyhow::{Result, ensure};

/// Linux has the same limit.
const MAX_LINKS: usize = 40;
/// Forty links with long targets could otherwise make a short path take 80,000 steps.
const MAX_NAMES_IN_TARGETS: usize = 400;

/// Returns where `path` leads, relative to the root. `target_of` knows the tree's links.
pub fn follow<'a>(
    path: &'a Path,
    target_of: impl Fn(&Path) -> Option<&'a Path>,
) -> Result<PathBuf> {
    let mut place = PathBuf::new();
    let mut pending = Vec::from_iter(path.components().rev());
    let (mut links, mut names) = (0, 0);
    while let Some(part) = pending.pop() {
        match part {
            Component::Normal(name) => {
                place.push(name);
                if let Some(target) = target_of(&place) {
                    links += 1;
                    ensure!(links <= MAX_LINKS, "the links on the way to {path:?} form a loop");
                    names += target.components().count();
                    ensure!(
                        names <= MAX_NAMES_IN_TARGETS,
                        "the links on the way to {path:?} lead through over {MAX_NAMES_IN_TARGETS} folders"
                    );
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

    #[test]
    fn a_link_may_not_wander_without_end() {
        let leads_on = |turns| {
            let target = PathBuf::from("a/../".repeat(turns));
            follow(Path::new("link"), |path| (path == "link").then_some(target.as_path())).is_ok()
        };
        assert_eq!([leads_on(200), leads_on(201)], [true, false]);
    }
}
