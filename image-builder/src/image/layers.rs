//! Makes one tree of a container image's layers.
//!
//! The result is worked out from the headers first, and only then written. So nothing is ever
//! written through a link, and an image that is too big fills no disk.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rigboot_formats::megabytes;
use rigboot_formats::plugin::{ArchiveMember, MOUNT_POINTS, MemberKind, TarEntry, each_entry};

use crate::{compression, links};

const MAX_UNPACKED_BYTES: u64 = 30_000_000_000;
const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..opq";

/// A layer's index, and a member's index in that layer. Hard links share one inode.
type Inode = (usize, usize);

#[derive(Default)]
struct MergedTree(BTreeMap<PathBuf, (ArchiveMember, Option<Inode>)>);

pub fn add_within_limit(total: &mut u64, bytes: u64) -> Result<()> {
    *total = total.saturating_add(bytes);
    ensure!(
        *total <= MAX_UNPACKED_BYTES,
        "the image unpacks to over {}",
        megabytes(MAX_UNPACKED_BYTES)
    );
    Ok(())
}

/// Devices, and all that is under `/dev` and its like, are left out.
fn each_numbered(
    layer: &Path,
    mut visit: impl FnMut(usize, ArchiveMember, &mut dyn Read) -> Result<()>,
) -> Result<()> {
    let mut count = 0;
    let rest = each_entry(compression::open(layer)?, |entry, data| {
        count += 1;
        if let TarEntry::Member(member) = entry { visit(count, member, data) } else { Ok(()) }
    });
    // The checksum of a compressed layer comes last.
    (rest.and_then(|rest| Ok(io::copy(&mut rest.take(1 << 20), &mut io::sink())?)).map(drop))
        .with_context(|| format!("layer {}", layer.display()))
}

impl MergedTree {
    fn locate(&self, path: &Path) -> Result<PathBuf> {
        links::locate(path, |path| match &self.0.get(path)?.0.kind {
            MemberKind::Symlink { target } => Some(target.as_path()),
            _ => None,
        })
    }

    fn empty(&mut self, directory: &Path) {
        let below = self
            .0
            .range(directory.to_owned()..)
            .map(|(path, _)| path)
            .take_while(|path| path.starts_with(directory));
        for path in Vec::from_iter(below.filter(|path| *path != directory).cloned()) {
            self.0.remove(&path);
        }
    }

    fn add_layer(&mut self, members: Vec<(Inode, ArchiveMember)>) -> Result<()> {
        // A directory replaces a lower link first, or its whiteouts would hit the link's target.
        for (_, member) in members.iter().filter(|(_, member)| member.kind == MemberKind::Directory)
        {
            let place = self.locate(&member.path)?;
            if self.0.contains_key(&place) {
                self.ensure_directory(&place);
            }
        }
        // Whiteouts hide lower layers only, wherever they stand in their own.
        let mut additions = Vec::new();
        for (inode, member) in members {
            let place = self.locate(&member.path)?;
            match place.file_name().and_then(|name| name.as_bytes().strip_prefix(WHITEOUT)) {
                Some(OPAQUE) => self.empty(place.parent().unwrap_or(Path::new(""))),
                Some(name) => {
                    let hidden = place.with_file_name(OsStr::from_bytes(name));
                    self.empty(&hidden);
                    self.0.remove(&hidden);
                }
                None => additions.push((inode, member)),
            }
        }
        additions.into_iter().try_for_each(|(inode, member)| self.add(inode, member))
    }

    fn add(&mut self, inode: Inode, member: ArchiveMember) -> Result<()> {
        let place = self.locate(&member.path)?;
        if MOUNT_POINTS.iter().any(|mount| place.starts_with(mount)) {
            return Ok(());
        }
        let node = match &member.kind {
            MemberKind::HardLink { target } => (self.0.get(&self.locate(target)?).cloned())
                .with_context(|| {
                    format!("the hard link {place:?} names {target:?}, which is not there")
                })?,
            _ => (member, Some(inode)),
        };
        if node.0.kind != MemberKind::Directory {
            self.empty(&place);
        }
        for parent in place.ancestors().skip(1) {
            self.ensure_directory(parent);
        }
        self.0.insert(place, node);
        Ok(())
    }

    fn ensure_directory(&mut self, path: &Path) {
        if self.0.get(path).is_none_or(|(member, _)| member.kind != MemberKind::Directory) {
            self.0.insert(
                path.into(),
                (ArchiveMember::new(path, MemberKind::Directory, 0o755), None),
            );
        }
    }
}

/// `root` must not exist.
pub fn flatten(layers: &[PathBuf], root: &Path) -> Result<()> {
    write_contents(layers, root)?.0.iter().try_for_each(|(path, (member, _))| {
        rigboot_plugins::set_attributes(member, &root.join(path))
            .with_context(|| format!("cannot unpack {path:?}"))
    })
}

/// Writes the merged tree without its owners and modes. Only setting those needs root.
fn write_contents(layers: &[PathBuf], root: &Path) -> Result<MergedTree> {
    let mut tree = MergedTree::default();
    let mut size = 0_u64;
    for (number, layer) in layers.iter().enumerate() {
        let mut members = Vec::new();
        each_numbered(layer, |index, member, _| {
            add_within_limit(&mut size, member.footprint())?;
            members.push(((number, index), member));
            Ok(())
        })?;
        tree.add_layer(members)?;
    }
    MOUNT_POINTS
        .iter()
        .chain(&["", "etc"])
        .for_each(|directory| tree.ensure_directory(Path::new(directory)));

    let mut files: BTreeMap<Inode, Vec<PathBuf>> = BTreeMap::new();
    for (path, (member, inode)) in &tree.0 {
        match (&member.kind, inode) {
            (MemberKind::File { .. }, Some(inode)) => {
                files.entry(*inode).or_default().push(root.join(path))
            }
            (MemberKind::Symlink { target }, _) => {
                std::os::unix::fs::symlink(target, root.join(path))?
            }
            _ => fs::create_dir(root.join(path))?,
        }
    }
    for (number, layer) in layers.iter().enumerate() {
        each_numbered(layer, |index, member, data| {
            let Some([first, others @ ..]) = files.get(&(number, index)).map(Vec::as_slice) else {
                return Ok(());
            };
            let size = io::copy(data, &mut File::create_new(first)?)?;
            ensure!(member.kind == MemberKind::File { size }, "it is cut short");
            Ok(others.iter().try_for_each(|other| fs::hard_link(first, other))?)
        })?;
    }
    Ok(tree)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A layer is words: `DIRECTORY/`, `LINK>TARGET`, `HARD=TARGET`, or a file that holds the
    /// layer's number.
    fn flattened(layers: &[&str]) -> String {
        let sandbox = tempfile::tempdir().unwrap();
        let write = |(number, words): (usize, &&str)| {
            let path = sandbox.path().join(number.to_string());
            let mut tar = tar::Builder::new(File::create(&path).unwrap());
            for word in words.split(' ') {
                let (name, kind) = match (word.split_once('>'), word.split_once('=')) {
                    (Some((name, target)), _) => {
                        (name, MemberKind::Symlink { target: target.into() })
                    }
                    (_, Some((name, target))) => {
                        (name, MemberKind::HardLink { target: target.into() })
                    }
                    _ if word.ends_with('/') => (word, MemberKind::Directory),
                    _ => (word, MemberKind::File { size: 1 }),
                };
                ArchiveMember::new(name, kind, 0o755)
                    .append_to(&mut tar, number.to_string().as_bytes())
                    .unwrap();
            }
            path
        };
        let root = sandbox.path().join("root");
        write_contents(&Vec::from_iter(layers.iter().enumerate().map(write)), &root).unwrap();
        let files = walkdir::WalkDir::new(&root).sort_by_file_name().into_iter().flatten();
        let word = |file: walkdir::DirEntry| {
            let name = file.path().strip_prefix(&root).unwrap().display();
            format!("{name}:{}", fs::read_to_string(file.path()).unwrap())
        };
        Vec::from_iter(files.filter(|entry| entry.file_type().is_file()).map(word)).join(" ")
    }

    #[test]
    fn an_opaque_directory_hides_lower_layers_and_not_its_own() {
        assert_eq!(
            flattened(&["d/old d/sub/old e", "d/.keep d/.wh..wh..opq d/new"]),
            "d/.keep:1 d/new:1 e:0"
        );
    }

    #[test]
    fn layers_apply_one_by_one() {
        for (layers, expected) in [
            (&["a/x ab", ".wh.a"][..], "ab:0"),
            (&["a", ".wh.a", "a"], "a:2"),
            (&["a", "a .wh.a"], "a:1"),
            (&["a/x b", "a b/ b/x"], "a:1 b/x:1"),
            (&["t/x d>t", "d/ d/.wh..wh..opq"], "t/x:0"),
            (&["a", "b=a", "a"], "a:2 b:0"),
            (&["lib>usr/lib out>/../.. var/run>/run", "lib/x out/y var/run/z"], "usr/lib/x:1 y:1"),
        ] {
            assert_eq!(flattened(layers), expected, "{layers:?}");
        }
    }
}
