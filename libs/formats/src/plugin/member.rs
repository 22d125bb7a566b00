//! One file change in a plugin, and its form as a tar entry.

use std::io::{Read, Write};
use std::path::{Component, Path, PathBuf};

use anyhow::{Result, bail, ensure};
use tar::{EntryType, Header};

pub(super) const XATTR_PREFIX: &str = "SCHILY.xattr.";
const BLOCK_BYTES: u64 = 4096;
/// These are other file systems on a running node.
pub const MOUNT_POINTS: [&str; 4] = ["dev", "proc", "run", "sys"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ArchiveMember {
    /// The path is relative to the root, and made of plain names only.
    pub path: PathBuf,
    pub kind: MemberKind,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub mtime: u64,
    pub xattrs: Vec<(String, Vec<u8>)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MemberKind {
    Directory,
    File {
        size: u64,
    },
    Symlink {
        target: PathBuf,
    },
    /// `target` is an earlier member.
    HardLink {
        target: PathBuf,
    },
}

pub(super) fn relative_path(path: &Path) -> Result<PathBuf> {
    let mut plain = PathBuf::new();
    for component in path.components() {
        match component {
            Component::Normal(name) => plain.push(name),
            Component::RootDir | Component::CurDir => {}
            _ => bail!("the path {path:?} could lead outside the root"),
        }
    }
    Ok(plain)
}

/// Makes a path relative to the root, refusing any that could name something outside it.
pub fn checked_path(path: &Path) -> Result<PathBuf> {
    let plain = relative_path(path)?;
    ensure!(plain.file_name().is_some(), "the path {path:?} names the root itself");
    if let Some(mount) = MOUNT_POINTS.iter().find(|mount| plain.starts_with(mount)) {
        bail!("the path {path:?} lies outside the root file system: /{mount} is mounted over it");
    }
    Ok(plain)
}

pub(super) fn footprint_of(size: u64) -> u64 {
    size.div_ceil(BLOCK_BYTES).max(1).saturating_mul(BLOCK_BYTES)
}

impl ArchiveMember {
    /// A member that root owns, dated 1970.
    pub fn new(path: impl Into<PathBuf>, kind: MemberKind, mode: u32) -> Self {
        Self { path: path.into(), kind, mode, uid: 0, gid: 0, mtime: 0, xattrs: Vec::new() }
    }

    /// The space that the member takes in a file system before compression.
    pub fn footprint(&self) -> u64 {
        footprint_of(if let MemberKind::File { size } = self.kind { size } else { 0 })
    }

    /// The size of the member's extended attributes and of its link's target.
    pub fn attribute_bytes(&self) -> u64 {
        let target = match &self.kind {
            MemberKind::Symlink { target } | MemberKind::HardLink { target } => {
                target.as_os_str().len()
            }
            _ => 0,
        };
        let xattrs = self.xattrs.iter().map(|(name, value)| name.len() + value.len());
        (target + xattrs.sum::<usize>()) as u64
    }

    /// The kernel whose module directory holds this member, if one does.
    pub fn kernel_release(&self) -> Option<String> {
        let release = self.path.strip_prefix("usr/lib/modules").ok()?.iter().next()?;
        Some(release.to_string_lossy().into_owned())
    }

    /// Whether this is one of the files that `depmod` writes.
    pub fn is_module_index(&self) -> bool {
        let mut parts = self.path.strip_prefix("usr/lib/modules").into_iter().flatten().skip(1);
        parts.next().is_some_and(|name| name.as_encoded_bytes().starts_with(b"modules."))
    }

    pub fn append_to(&self, tar: &mut tar::Builder<impl Write>, data: impl Read) -> Result<()> {
        let keys: Vec<String> =
            self.xattrs.iter().map(|(name, _)| format!("{XATTR_PREFIX}{name}")).collect();
        let values = self.xattrs.iter().map(|(_, value)| value.as_slice());
        tar.append_pax_extensions(keys.iter().map(String::as_str).zip(values))?;

        let (entry_type, size, target) = match &self.kind {
            MemberKind::Directory => (EntryType::Directory, 0, None),
            MemberKind::File { size } => (EntryType::Regular, *size, None),
            MemberKind::Symlink { target } => (EntryType::Symlink, 0, Some(target)),
            MemberKind::HardLink { target } => (EntryType::Link, 0, Some(target)),
        };
        let mut header = Header::new_gnu();
        header.set_entry_type(entry_type);
        header.set_size(size);
        header.set_mode(self.mode);
        header.set_uid(self.uid.into());
        header.set_gid(self.gid.into());
        header.set_mtime(self.mtime);
        if let Some(target) = target {
            return Ok(tar.append_link(&mut header, &self.path, target)?);
        }
        let mut data = data.take(size);
        tar.append_data(&mut header, &self.path, &mut data)?;
        ensure!(data.limit() == 0, "{:?} shrank while it was being packed", self.path);
        Ok(())
    }
}
