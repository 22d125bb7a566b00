//! The limits on an archive. A compressed archive of a few bytes can describe a tree of any size,
//! so a reader counts what it has seen and stops at the first limit.

use std::path::Path;

use anyhow::{Result, ensure};

use super::member::footprint_of;
use super::{ArchiveMember, Folders, MemberKind};
use crate::megabytes;
use crate::text::printable;

/// Linux opens no longer path, and stores no longer link.
pub const MAX_PATH_BYTES: usize = 4095;
pub const MAX_NAME_BYTES: usize = 255;
pub const MAX_DEPTH: usize = 100;

#[derive(Clone, Copy)]
pub struct Limits {
    /// Links and folders count as files, also the folders that only a longer path names.
    pub files: u64,
    /// Each file counts in whole blocks of 4,096 bytes.
    pub unpacked_bytes: u64,
    /// The sum of all paths, link targets, extended attributes and other extended headers.
    pub header_bytes: u64,
}

impl Limits {
    pub const IMPORTED_PLUGIN: Self =
        Self { files: 250_000, unpacked_bytes: 4_000_000_000, header_bytes: 64_000_000 };
    /// The operator's own recipe decides how large its plugin is.
    pub const BUILT_PLUGIN: Self =
        Self { files: 1_000_000, unpacked_bytes: u64::MAX, header_bytes: 256_000_000 };
}

/// What is left of the [`Limits`] while one tree is read.
pub struct Budget {
    limits: Limits,
    files: u64,
    unpacked_bytes: u64,
    header_bytes: u64,
    folders: Folders,
}

/// Quotes the start of a path, which may be far too long for a message.
fn shown(path: &Path) -> String {
    format!("\"{}\"", printable(&path.to_string_lossy(), 100))
}

/// Refuses a path or a link's target that no node could use.
pub fn check_length(path: &Path) -> Result<()> {
    ensure!(
        path.as_os_str().len() <= MAX_PATH_BYTES,
        "the path {} is over {MAX_PATH_BYTES} bytes long",
        shown(path)
    );
    Ok(())
}

/// Checks all limits on one path.
pub fn check_shape(path: &Path) -> Result<()> {
    let mut depth = 0;
    for name in path {
        depth += 1;
        ensure!(depth <= MAX_DEPTH, "{} is over {MAX_DEPTH} folders deep", shown(path));
        ensure!(
            name.len() <= MAX_NAME_BYTES,
            "a name in {} is over {MAX_NAME_BYTES} bytes long",
            shown(path)
        );
    }
    check_length(path)
}

impl Budget {
    pub fn new(limits: Limits) -> Self {
        Self { limits, files: 0, unpacked_bytes: 0, header_bytes: 0, folders: Folders::default() }
    }

    pub fn add_member(&mut self, member: &ArchiveMember) -> Result<()> {
        let size = if let MemberKind::File { size } = member.kind { size } else { 0 };
        self.add_header_bytes(member.attribute_bytes())?;
        self.add_path(&member.path, member.kind == MemberKind::Directory, size)
    }

    /// Counts a path, and the folders above it that have not been counted yet.
    pub fn add_path(&mut self, path: &Path, is_folder: bool, size: u64) -> Result<()> {
        check_shape(path)?;
        let innermost = if is_folder { path } else { path.parent().unwrap_or(path) };
        let mut implied = self.folders.enter(innermost);
        implied.retain(|folder| *folder != path && !folder.as_os_str().is_empty());
        let Limits { files, unpacked_bytes, .. } = self.limits;
        self.files += 1 + implied.len() as u64;
        ensure!(self.files <= files, "it has more than the limit of {files} files and folders");
        self.unpacked_bytes = self.unpacked_bytes.saturating_add(footprint_of(size));
        ensure!(
            self.unpacked_bytes <= unpacked_bytes,
            "it unpacks to more than the limit of {}",
            megabytes(unpacked_bytes)
        );
        let paths = implied.into_iter().chain([path]);
        self.add_header_bytes(paths.map(|path| path.as_os_str().len() as u64).sum())
    }

    pub fn add_header_bytes(&mut self, bytes: u64) -> Result<()> {
        self.header_bytes = self.header_bytes.saturating_add(bytes);
        ensure!(
            self.header_bytes <= self.limits.header_bytes,
            "its paths, links and attributes come to more than the limit of {}",
            megabytes(self.limits.header_bytes)
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_limit_admits_its_value_and_refuses_one_more() {
        let any = Limits::IMPORTED_PLUGIN;
        let deep = |depth| vec!["d"; depth].join("/");
        let long = |last| format!("{}/", "n".repeat(199)).repeat(20) + &"n".repeat(last);
        let text = String::from;
        for (limits, fits, over, complaint) in [
            (any, deep(100), deep(101), "100 folders deep"),
            (any, "n".repeat(255), "n".repeat(256), "255 bytes long"),
            (any, long(95), long(96), "4095 bytes long"),
            (Limits { files: 4, ..any }, text("a/b/c a/d"), text("a/b/c e/d"), "4 files"),
            (Limits { unpacked_bytes: 8192, ..any }, text("a b"), text("a b c"), "unpacks to"),
            (Limits { header_bytes: 7, ..any }, text("a/b a/c"), text("a/b a/cd"), "its paths"),
        ] {
            let count = |paths: &str| {
                let mut budget = Budget::new(limits);
                paths.split(' ').try_for_each(|path| budget.add_path(Path::new(path), false, 1))
            };
            count(&fits).unwrap();
            let error = count(&over).unwrap_err().to_string();
            assert!(error.contains(complaint) && error.len() < 200, "{error}");
        }
    }
}
