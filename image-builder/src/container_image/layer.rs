//! One layer of a container image, read where it lies.

use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rigboot_formats::Hex;
use rigboot_formats::plugin::budget::Budget;
use rigboot_formats::plugin::{ArchiveMember, MemberKind, TarEntry, each_entry};
use ring::digest;
use walkdir::WalkDir;

use crate::{SOURCE_DATE_EPOCH, compression};

/// Archivers pad a tar after its end marker, but never by this much.
const MAX_PADDING_BYTES: u64 = 1 << 20;

/// A part of an open file, such as one member of a tar.
#[derive(Clone)]
pub struct FileRange {
    pub file: Arc<File>,
    pub start: u64,
    pub end: u64,
}

impl FileRange {
    pub fn whole(path: &Path) -> Result<Self> {
        let cannot = || format!("cannot read {}", path.display());
        // Opening a pipe would wait for ever.
        ensure!(fs::metadata(path).with_context(cannot)?.is_file(), "{path:?} is not a file");
        let file = File::open(path).with_context(cannot)?;
        Ok(Self { end: file.metadata()?.len(), file: Arc::new(file), start: 0 })
    }
}

impl Read for FileRange {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = self.end.saturating_sub(self.start).min(buffer.len() as u64) as usize;
        let count = self.file.read_at(&mut buffer[..wanted], self.start)?;
        self.start += count as u64;
        Ok(count)
    }
}

pub enum Layer {
    /// A tar, which may be compressed. `diff_id` is the digest of the uncompressed tar.
    Tar { name: String, bytes: FileRange, diff_id: Option<String> },
    /// The folder `top` in the tree at `root`. Root owns its files, everyone can read them, and
    /// all have the date `SOURCE_DATE_EPOCH`.
    Folder { root: PathBuf, top: PathBuf },
}

type Visit<'a> = &'a mut dyn FnMut(ArchiveMember, &mut dyn Read) -> Result<()>;

impl Layer {
    /// Visits the members in the same order each time. Devices and pipes are left out, and so is
    /// all that is under `/dev` and its like.
    ///
    /// A layer is read twice. Only the first reading has a budget, and checks the digest.
    pub fn each_member(&self, budget: Option<&mut Budget>, visit: Visit<'_>) -> Result<()> {
        match self {
            Self::Tar { name, bytes, diff_id } => {
                let diff_id = diff_id.as_deref().filter(|_| budget.is_some());
                each_in_tar(bytes.clone(), diff_id, budget, visit)
                    .with_context(|| format!("layer {name}"))
            }
            Self::Folder { root, top } => each_in_folder(root, top, visit),
        }
    }
}

struct Hashing<R> {
    input: R,
    sha256: Option<digest::Context>,
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        self.sha256.iter_mut().for_each(|sha256| sha256.update(&buffer[..count]));
        Ok(count)
    }
}

fn each_in_tar(
    bytes: FileRange,
    diff_id: Option<&str>,
    budget: Option<&mut Budget>,
    visit: Visit<'_>,
) -> Result<()> {
    let expected = diff_id.and_then(|id| id.strip_prefix("sha256:"));
    let input = compression::decompress(BufReader::with_capacity(1 << 17, bytes))?;
    let sha256 = expected.map(|_| digest::Context::new(&digest::SHA256));
    let tar = BufReader::with_capacity(1 << 17, Hashing { input, sha256 });
    let mut rest = each_entry(tar, budget, |entry, data| match entry {
        TarEntry::Member(member) => visit(member, data),
        TarEntry::Unfit { .. } => Ok(()),
    })?;
    // The checksum of a compressed layer comes last.
    io::copy(&mut rest.by_ref().take(MAX_PADDING_BYTES), &mut io::sink())?;
    if let Some((expected, sha256)) = expected.zip(rest.into_inner().sha256) {
        let found = Hex::<32>(sha256.finish().as_ref().try_into()?);
        ensure!(found.to_string() == expected, "it is damaged: its digest is not the image's");
    }
    Ok(())
}

fn each_in_folder(root: &Path, top: &Path, visit: Visit<'_>) -> Result<()> {
    for entry in WalkDir::new(root.join(top)).follow_root_links(false).sort_by_file_name() {
        let entry = entry?;
        let (path, found) = (entry.path().strip_prefix(root)?, entry.metadata()?);
        let member = |kind, mode| ArchiveMember {
            mtime: SOURCE_DATE_EPOCH,
            ..ArchiveMember::new(path, kind, mode)
        };
        if found.is_file() {
            let mode = if found.mode() & 0o111 == 0 { 0o644 } else { 0o755 };
            let kind = MemberKind::File { size: found.len() };
            visit(member(kind, mode), &mut File::open(entry.path())?)?;
        } else if found.is_symlink() {
            let target = fs::read_link(entry.path())?;
            visit(member(MemberKind::Symlink { target }, 0o777), &mut io::empty())?;
        } else if found.is_dir() {
            visit(member(MemberKind::Directory, 0o755), &mut io::empty())?;
        }
    }
    Ok(())
}
