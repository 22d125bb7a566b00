//! What a built image holds, read without unpacking it.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use rigboot_formats::image::Image;
use rigboot_formats::plugin::{MemberKind, Subtrees, checked_path};

use crate::tool::{self, Tool};
use crate::{BuildContext, links};

/// The kind of each path in the image. The files' sizes are not kept.
pub struct ImageListing {
    kinds: HashMap<PathBuf, MemberKind>,
    /// The length of the longest path. Most folders above a deep member need no lookup.
    longest: usize,
}

impl ImageListing {
    pub fn of(image: &Image, context: &BuildContext) -> Result<Self> {
        tool::require(&[("unsquashfs", "squashfs-tools")])?;
        let lines = Tool::new("unsquashfs")
            .arg("-lln")
            .arg(context.artifacts.blob_path(image.root.hash))
            .lines()?;
        let entry = |line: &String| {
            let (_, path) = line.split_once(" squashfs-root/")?;
            Some(match path.split_once(" -> ") {
                Some((path, target)) => {
                    (path.into(), MemberKind::Symlink { target: target.into() })
                }
                None if line.starts_with('d') => (path.into(), MemberKind::Directory),
                None => (path.into(), MemberKind::File { size: 0 }),
            })
        };
        let kinds: HashMap<PathBuf, _> = lines.iter().filter_map(entry).collect();
        let longest = kinds.keys().map(|path| path.as_os_str().len()).max().unwrap_or(0);
        Ok(Self { kinds, longest })
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.kinds.keys().map(PathBuf::as_path)
    }

    pub fn get(&self, path: &Path) -> Option<&MemberKind> {
        (path.as_os_str().len() <= self.longest).then(|| self.kinds.get(path))?
    }

    pub fn delete(&mut self, deleted: &Subtrees<'_>) {
        self.kinds.retain(|path, _| !deleted.contains(path));
    }

    fn target_of(&self, path: &Path) -> Option<&Path> {
        match self.get(path)? {
            MemberKind::Symlink { target } => Some(target),
            _ => None,
        }
    }

    /// Returns where a node would put this member. A directory goes through a link in its place.
    pub fn place_of(&self, path: &Path, kind: &MemberKind) -> Result<PathBuf> {
        match kind {
            MemberKind::Directory => links::follow(path, |path| self.target_of(path)),
            _ => links::locate(path, |path| self.target_of(path)),
        }
    }

    /// Refuses a member that a node would refuse, so that the build fails and not the boot.
    pub fn admit(&self, path: &Path, kind: &MemberKind) -> Result<()> {
        let place = checked_path(&self.place_of(path, kind)?)?;
        let mut directories = place.ancestors().skip(usize::from(*kind != MemberKind::Directory));
        if let Some(file) =
            directories.find(|part| matches!(self.get(part), Some(MemberKind::File { .. })))
        {
            bail!(
                "/{} is a file in the image; to replace it, list it under `delete`",
                file.display()
            );
        }
        let leads_to = match kind {
            MemberKind::Directory => return Ok(()),
            MemberKind::Symlink { .. } => place,
            _ => self.place_of(path, &MemberKind::Directory).unwrap_or(place),
        };
        if self.get(&leads_to) == Some(&MemberKind::Directory) {
            bail!(
                "/{} is a directory in the image; to replace it, list it under `delete`",
                path.display()
            );
        }
        Ok(())
    }
}
