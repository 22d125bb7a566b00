//! The limits on what a volume holds. A build checks them on the list of files, before it packs any.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use rigboot_formats::megabytes;
use rigboot_formats::plugin::budget::{Limits, check_shape};
use rigboot_formats::plugin::{ArchiveMember, MemberKind};
use rigboot_formats::volume::MAX_VOLUME_BYTES;

/// The build holds the list of files in memory, and so does mksquashfs.
pub const MAX_FILES: u64 = 5_000_000;
/// For each file, mksquashfs searches the list of its folder from the start.
const MAX_FILES_IN_FOLDER: u64 = 250_000;
/// Linux opens no path over 4,095 bytes, and a node puts the volume's own path in front.
const MAX_PATH_BYTES: usize = 3800;
/// To find duplicates, mksquashfs compares each file with all others of its size. This many pairs
/// take it some seconds, and 20,000 files of one size make as many.
const MAX_PAIRS_TO_COMPARE: u64 = 200_000_000;

/// These hold for all layers of an image together.
pub const LAYER_LIMITS: Limits =
    Limits { files: MAX_FILES, unpacked_bytes: MAX_VOLUME_BYTES, header_bytes: 1_000_000_000 };

#[derive(Default)]
pub struct Tally {
    /// Folders and links count as files.
    pub files: u64,
    pub bytes: u64,
    /// The latest time at which a file was modified.
    pub newest: u64,
    files_in: HashMap<PathBuf, u64>,
    files_of_size: HashMap<u64, u64>,
    pairs_of_one_size: u64,
}

impl Tally {
    /// A data set of equally large samples would take hours to search for duplicates.
    pub fn can_search_for_duplicates(&self) -> bool {
        self.pairs_of_one_size <= MAX_PAIRS_TO_COMPARE
    }

    pub fn add(&mut self, member: &ArchiveMember) -> Result<()> {
        let path = &member.path;
        self.files += 1;
        self.newest = self.newest.max(member.mtime);
        if let MemberKind::File { size } = member.kind {
            self.bytes = self.bytes.saturating_add(size);
            let peers = self.files_of_size.entry(size).or_default();
            self.pairs_of_one_size += if size > 0 { *peers } else { 0 };
            *peers += 1;
        }
        let folder = path.parent().unwrap_or(Path::new(""));
        let neighbours = self.files_in.entry(folder.into()).or_default();
        *neighbours += 1;
        ensure!(
            self.files <= MAX_FILES,
            "a volume holds at most {MAX_FILES} files; split it, or pack small files into archives"
        );
        ensure!(
            *neighbours <= MAX_FILES_IN_FOLDER,
            "{:?} holds over {MAX_FILES_IN_FOLDER} files; spread them over several folders",
            Path::new(".").join(folder)
        );
        ensure!(
            self.bytes <= MAX_VOLUME_BYTES,
            "a volume holds at most {}; split it",
            megabytes(MAX_VOLUME_BYTES)
        );
        ensure!(
            path.as_os_str().len() <= MAX_PATH_BYTES,
            "the path {path:?} is over {MAX_PATH_BYTES} bytes long"
        );
        check_shape(path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_very_many_files_of_one_size_stop_the_search_for_duplicates() {
        let searches = |size_of: fn(u64) -> u64| {
            let mut tally = Tally::default();
            for size in (0..21_000).map(size_of) {
                tally.add(&ArchiveMember::new("f", MemberKind::File { size }, 0o644)).unwrap();
            }
            tally.can_search_for_duplicates()
        };
        assert_eq!([searches(|n| n), searches(|_| 0), searches(|_| 784)], [true, true, false]);
    }

    #[test]
    fn each_limit_admits_its_value_and_refuses_one_more() {
        let file = |path: String, size| ArchiveMember::new(path, MemberKind::File { size }, 0o644);
        let deep = |depth| vec!["d"; depth].join("/");
        let long =
            |bytes: usize| format!("{}/", "n".repeat(199)).repeat(18) + &"n".repeat(bytes - 3600);
        for (fits, over, complaint) in [
            (file(deep(100), 0), file(deep(101), 0), "100 folders deep"),
            (file(long(MAX_PATH_BYTES), 0), file(long(MAX_PATH_BYTES + 1), 0), "3800 bytes"),
            (file("n".repeat(255), 0), file("n".repeat(256), 0), "255 bytes"),
            (file("a".into(), MAX_VOLUME_BYTES), file("b".into(), 1), "split it"),
        ] {
            let mut tally = Tally::default();
            tally.add(&fits).unwrap();
            let error = tally.add(&over).unwrap_err().to_string();
            assert!(error.contains(complaint), "{error}");
        }
        let crowded = [("d".into(), MAX_FILES_IN_FOLDER - 1)].into();
        for mut tally in [
            Tally { files: MAX_FILES - 1, ..Tally::default() },
            Tally { files_in: crowded, ..Tally::default() },
        ] {
            tally.add(&file("d/a".into(), 0)).unwrap();
            assert!(tally.add(&file("d/b".into(), 0)).is_err());
        }
    }
}
