//! Makes one tree of a container image's layers.
//!
//! The result is worked out from the headers first, and only then written. So nothing is ever
//! written through a link, and an image that is too big fills no disk.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rigboot_formats::plugin::budget::{Budget, Limits, check_shape};
use rigboot_formats::plugin::{ArchiveMember, MOUNT_POINTS, MemberKind};

use super::layer::Layer;
use crate::links;

/// The limit for the root of a node.
pub const MAX_UNPACKED_BYTES: u64 = 30_000_000_000;
const NODE_ROOT_LIMITS: Limits =
    Limits { files: 1_000_000, unpacked_bytes: MAX_UNPACKED_BYTES, header_bytes: 256_000_000 };
const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..opq";

/// A layer's index, and a member's index in that layer. Hard links share one inode.
type Inode = (usize, usize);

/// Each path has its member and, unless it was only implied, the place that the member came from.
#[derive(Default)]
pub struct MergedTree(BTreeMap<PathBuf, (ArchiveMember, Option<Inode>)>);

impl MergedTree {
    /// Reads the layers' headers. `admit` sees each member of each layer, and can refuse it.
    pub fn of(
        layers: &[Layer],
        limits: Limits,
        mut admit: impl FnMut(&ArchiveMember) -> Result<()>,
    ) -> Result<Self> {
        let (mut tree, mut budget) = (Self::default(), Budget::new(limits));
        for (number, layer) in layers.iter().enumerate() {
            let mut members = Vec::new();
            layer.each_member(Some(&mut budget), &mut |member, _| {
                admit(&member)?;
                members.push(((number, members.len()), member));
                Ok(())
            })?;
            tree.add_layer(members, &mut budget)?;
        }
        MOUNT_POINTS.iter().for_each(|directory| tree.ensure_directory(Path::new(directory)));
        tree.0.remove(Path::new(""));
        Ok(tree)
    }

    /// Makes `path` lead to a directory. One that is added gets `mode`.
    pub fn provide_directory(&mut self, path: &Path, mode: u32) -> Result<()> {
        check_shape(path)?;
        let place = links::follow(path, |path| self.target_of(path))?;
        check_shape(&place)?;
        let is_new = !self.is_directory(&place);
        let parts = place.ancestors().filter(|part| !part.as_os_str().is_empty());
        parts.for_each(|part| self.ensure_directory(part));
        if let Some((member, _)) = self.0.get_mut(&place).filter(|_| is_new) {
            member.mode = mode;
        }
        Ok(())
    }

    pub fn remove(&mut self, path: &Path) {
        self.empty(path);
        self.0.remove(path);
    }

    /// Returns the members, each under its final path, with parents first. Of several hard links to
    /// a file, the first is the file.
    pub fn members(&self) -> impl Iterator<Item = (ArchiveMember, Option<Inode>)> {
        let mut first_paths = BTreeMap::new();
        self.0.iter().map(move |(path, (member, inode))| {
            let mut member = ArchiveMember { path: path.clone(), ..member.clone() };
            let file = inode.filter(|_| matches!(member.kind, MemberKind::File { .. }));
            if let Some(first) = file.map(|inode| *first_paths.entry(inode).or_insert(path))
                && first != path
            {
                member.kind = MemberKind::HardLink { target: first.clone() };
            }
            (member, file)
        })
    }

    /// Visits each member with its contents. Directories and symbolic links come first, and each
    /// hard link follows its file.
    pub fn each_member(
        &self,
        layers: &[Layer],
        mut visit: impl FnMut(&ArchiveMember, &mut dyn Read) -> Result<()>,
    ) -> Result<()> {
        let mut files: BTreeMap<Inode, Vec<ArchiveMember>> = BTreeMap::new();
        for (member, file) in self.members() {
            match file {
                Some(inode) => files.entry(inode).or_default().push(member),
                None => visit(&member, &mut io::empty())?,
            }
        }
        for (number, layer) in layers.iter().enumerate() {
            let mut index = 0;
            layer.each_member(None, &mut |_, data| {
                let names = files.remove(&(number, index)).unwrap_or_default();
                index += 1;
                names.iter().try_for_each(|member| visit(member, data))
            })?;
        }
        ensure!(files.is_empty(), "the image changed while it was read");
        Ok(())
    }

    fn target_of(&self, path: &Path) -> Option<&Path> {
        match &self.0.get(path)?.0.kind {
            MemberKind::Symlink { target } => Some(target),
            _ => None,
        }
    }

    fn is_directory(&self, path: &Path) -> bool {
        self.0.get(path).is_some_and(|(member, _)| member.kind == MemberKind::Directory)
    }

    /// Links can make a short path cost as much as many long ones, so each step is counted.
    fn locate(&self, path: &Path, budget: &mut Budget) -> Result<PathBuf> {
        // Only directories lie above a directory of the tree.
        if path.parent().is_some_and(|parent| self.is_directory(parent)) {
            return Ok(path.into());
        }
        let steps = Cell::new(0);
        let place = links::locate(path, |path| {
            steps.update(|bytes| bytes + path.as_os_str().len() as u64);
            self.target_of(path)
        })?;
        budget.add_header_bytes(steps.get())?;
        check_shape(&place).map(|()| place)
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

    fn add_layer(
        &mut self,
        members: Vec<(Inode, ArchiveMember)>,
        budget: &mut Budget,
    ) -> Result<()> {
        // A directory replaces a lower link first, or its whiteouts would hit the link's target.
        for (_, member) in members.iter().filter(|(_, member)| member.kind == MemberKind::Directory)
        {
            let place = self.locate(&member.path, budget)?;
            if self.0.contains_key(&place) {
                self.ensure_directory(&place);
            }
        }
        // Whiteouts hide lower layers only, wherever they stand in their own.
        let mut additions = Vec::new();
        for (inode, member) in members {
            let name = member.path.file_name().unwrap_or_default().as_bytes();
            let Some(hidden) = name.strip_prefix(WHITEOUT) else {
                additions.push((inode, member));
                continue;
            };
            let place = self.locate(&member.path, budget)?;
            match hidden {
                OPAQUE => self.empty(place.parent().unwrap_or(Path::new(""))),
                _ => self.remove(&place.with_file_name(OsStr::from_bytes(hidden))),
            }
        }
        additions.into_iter().try_for_each(|(inode, member)| self.add(inode, member, budget))
    }

    fn add(&mut self, inode: Inode, member: ArchiveMember, budget: &mut Budget) -> Result<()> {
        let place = self.locate(&member.path, budget)?;
        if MOUNT_POINTS.iter().any(|mount| place.starts_with(mount)) {
            return Ok(());
        }
        let node = match &member.kind {
            MemberKind::HardLink { target } => {
                let linked = self.0.get(&self.locate(target, budget)?).with_context(|| {
                    format!("the hard link {place:?} names {target:?}, which is not there")
                })?;
                // Each link gets its own copy of the file's headers.
                let (file, _) = linked;
                budget.add_header_bytes(
                    file.attribute_bytes() + file.path.as_os_str().len() as u64,
                )?;
                linked.clone()
            }
            _ => (member, Some(inode)),
        };
        if node.0.kind != MemberKind::Directory {
            self.empty(&place);
        }
        let missing = place.ancestors().skip(1).take_while(|parent| !self.is_directory(parent));
        for parent in Vec::from_iter(missing) {
            self.ensure_directory(parent);
        }
        self.0.insert(place, node);
        Ok(())
    }

    fn ensure_directory(&mut self, path: &Path) {
        if !self.is_directory(path) {
            self.0.insert(
                path.into(),
                (ArchiveMember::new(path, MemberKind::Directory, 0o755), None),
            );
        }
    }
}

/// Unpacks the root of a node. `root` must not exist.
pub fn flatten(layers: &[Layer], root: &Path) -> Result<()> {
    write_contents(layers, root)?.0.iter().try_for_each(|(path, (member, _))| {
        rigboot_plugins::set_attributes(member, &root.join(path))
            .with_context(|| format!("cannot unpack {path:?}"))
    })
}

/// Writes the merged tree without its owners and modes. Only setting those needs root.
fn write_contents(layers: &[Layer], root: &Path) -> Result<MergedTree> {
    let mut tree = MergedTree::of(layers, NODE_ROOT_LIMITS, |_| Ok(()))?;
    ["", "etc"].iter().for_each(|directory| tree.ensure_directory(Path::new(directory)));
    tree.each_member(layers, |member, data| {
        let path = root.join(&member.path);
        match &member.kind {
            MemberKind::Directory => fs::create_dir(path)?,
            MemberKind::Symlink { target } => std::os::unix::fs::symlink(target, path)?,
            MemberKind::HardLink { target } => fs::hard_link(root.join(target), path)?,
            MemberKind::File { size } => {
                ensure!(io::copy(data, &mut File::create_new(path)?)? == *size, "it is cut short")
            }
        }
        Ok(())
    })?;
    Ok(tree)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::container_image::layer::FileRange;

    /// A layer is words: `DIRECTORY/`, `LINK>TARGET`, `HARD=TARGET`, or a file that holds the
    /// layer's number.
    fn packed(layers: &[&str], sandbox: &Path) -> Vec<Layer> {
        let write = |(number, words): (usize, &&str)| {
            let path = sandbox.join(number.to_string());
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
            tar.finish().unwrap();
            Layer::Tar {
                name: number.to_string(),
                bytes: FileRange::whole(&path).unwrap(),
                diff_id: None,
            }
        };
        layers.iter().enumerate().map(write).collect()
    }

    fn flattened(layers: &[&str]) -> String {
        let sandbox = tempfile::tempdir().unwrap();
        let root = sandbox.path().join("root");
        write_contents(&packed(layers, sandbox.path()), &root).unwrap();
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

    #[test]
    fn the_limits_span_all_layers_and_count_where_links_lead() {
        let limits = Limits { files: 4, header_bytes: 12_000, ..NODE_ROOT_LIMITS };
        let far = |depth| format!("link>{}", "d/".repeat(depth));
        for (layers, complaint) in [
            (["a b c", "a b"], "limit of 4 files"),
            ([&far(100), "link/x"], "over 100 folders deep"),
            ([&far(90), "link/x link/y"], "its paths, links and attributes"),
        ] {
            let sandbox = tempfile::tempdir().unwrap();
            let merged = MergedTree::of(&packed(&layers, sandbox.path()), limits, |_| Ok(()));
            let error = format!("{:#}", merged.err().unwrap());
            assert!(error.contains(complaint), "{error}");
        }
    }
}
