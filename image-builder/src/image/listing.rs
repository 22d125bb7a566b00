//! What a built image holds, read without unpacking it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use rigboot_formats::image::Image;
use rigboot_formats::plugin::{Kind, checked_path};

use crate::tool::{self, Tool};
use crate::{Workshop, links};

/// Files' sizes are not kept.
pub struct Listing(BTreeMap<PathBuf, Kind>);

impl Listing {
    pub fn of(image: &Image, shop: &Workshop) -> Result<Self> {
        tool::require(&[("unsquashfs", "squashfs-tools")])?;
        let lines = Tool::new("unsquashfs")
            .arg("-lln")
            .arg(shop.artifacts.blob_path(image.root.hash))
            .lines()?;
        let entry = |line: &String| {
            let (_, path) = line.split_once(" squashfs-root/")?;
            Some(match path.split_once(" -> ") {
                Some((path, target)) => (path.into(), Kind::Symlink { target: target.into() }),
                None if line.starts_with('d') => (path.into(), Kind::Directory),
                None => (path.into(), Kind::File { size: 0 }),
            })
        };
        Ok(Self(lines.iter().filter_map(entry).collect()))
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.0.keys().map(PathBuf::as_path)
    }

    pub fn get(&self, path: &Path) -> Option<&Kind> {
        self.0.get(path)
    }

    pub fn delete(&mut self, top: &Path) {
        self.0.retain(|path, _| !path.starts_with(top));
    }

    fn target_of(&self, path: &Path) -> Option<&Path> {
        match self.0.get(path)? {
            Kind::Symlink { target } => Some(target),
            _ => None,
        }
    }

    /// Where a node would put this: a directory goes through a link in its place.
    pub fn place_of(&self, path: &Path, kind: &Kind) -> Result<PathBuf> {
        match kind {
            Kind::Directory => links::follow(path, |path| self.target_of(path)),
            _ => links::locate(path, |path| self.target_of(path)),
        }
    }

    /// Refuses what a node would, so that no boot has to.
    pub fn admit(&self, path: &Path, kind: &Kind) -> Result<()> {
        let place = checked_path(&self.place_of(path, kind)?)?;
        let mut directories = place.ancestors().skip(usize::from(*kind != Kind::Directory));
        if let Some(file) =
            directories.find(|part| matches!(self.get(part), Some(Kind::File { .. })))
        {
            bail!(
                "/{} is a file in the image; to replace it, list it under `delete`",
                file.display()
            );
        }
        let leads_to = match kind {
            Kind::Directory => return Ok(()),
            Kind::Symlink { .. } => place,
            _ => self.place_of(path, &Kind::Directory).unwrap_or(place),
        };
        if self.get(&leads_to) == Some(&Kind::Directory) {
            bail!(
                "/{} is a directory in the image; to replace it, list it under `delete`",
                path.display()
            );
        }
        Ok(())
    }
}
