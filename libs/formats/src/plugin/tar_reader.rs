//! Reads a tar stream as members.
//!
//! The tar crate's own handling of extended headers has no size limit, and splits them at every
//! newline byte, which a file capability may well contain. So it gives us raw entries only.

use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use tar::EntryType;

use super::member::{XATTR_PREFIX, relative_path};
use super::{ArchiveMember, MemberKind, checked_path};

const MAX_EXTENSION_BYTES: u64 = 1 << 20;

/// What extended headers say about the next member.
#[derive(Default)]
struct Extensions {
    records: Vec<(String, Vec<u8>)>,
    bytes: u64,
}

pub enum TarEntry {
    Member(ArchiveMember),
    /// A special file, the root itself, or a path that another file system covers on a node.
    Unfit {
        path: PathBuf,
        size: u64,
        why: anyhow::Error,
    },
}

impl TarEntry {
    pub fn footprint(&self) -> u64 {
        match self {
            Self::Member(member) => member.footprint(),
            Self::Unfit { path, size, .. } => {
                ArchiveMember::new(path, MemberKind::File { size: *size }, 0).footprint()
            }
        }
    }
}

/// Passes each member and its contents to `visit`, and returns what follows the end marker.
pub fn each_member<R: Read>(
    tar: R,
    mut visit: impl FnMut(ArchiveMember, &mut dyn Read) -> Result<()>,
) -> Result<R> {
    each_entry(tar, |entry, data| match entry {
        TarEntry::Member(member) => visit(member, data),
        TarEntry::Unfit { why, .. } => Err(why),
    })
}

/// Works like [`each_member`], but also passes on the entries that a plugin cannot carry. Archives
/// that other tools made may have those.
pub fn each_entry<R: Read>(
    tar: R,
    mut visit: impl FnMut(TarEntry, &mut dyn Read) -> Result<()>,
) -> Result<R> {
    let mut archive = tar::Archive::new(tar);
    let mut extensions = Extensions::default();
    for entry in archive.entries()?.raw(true) {
        let mut entry = entry.context("the archive is damaged")?;
        match entry.header().entry_type() {
            kind @ (EntryType::XHeader | EntryType::GNULongName | EntryType::GNULongLink) => {
                extensions
                    .read(kind, entry.size(), &mut entry)
                    .context("the archive is damaged")?;
            }
            _ => visit(std::mem::take(&mut extensions).entry(entry.header())?, &mut entry)?,
        }
    }
    Ok(archive.into_inner())
}

impl Extensions {
    fn read(&mut self, kind: EntryType, size: u64, mut entry: impl Read) -> Result<()> {
        self.bytes = self.bytes.saturating_add(size.max(512));
        ensure!(
            self.bytes <= MAX_EXTENSION_BYTES,
            "a member's headers are over {MAX_EXTENSION_BYTES} bytes"
        );
        let mut bytes = Vec::new();
        entry.read_to_end(&mut bytes)?;
        let name = || bytes.strip_suffix(b"\0").unwrap_or(&bytes).to_vec();
        match kind {
            EntryType::GNULongName => self.records.push(("path".into(), name())),
            EntryType::GNULongLink => self.records.push(("linkpath".into(), name())),
            _ => {
                self.records.extend(pax_records(&bytes).context("an extended header is malformed")?)
            }
        }
        Ok(())
    }

    fn get(&self, key: &str) -> Option<&[u8]> {
        self.records.iter().rev().find(|(name, _)| name == key).map(|(_, value)| value.as_slice())
    }

    fn id(&self, key: &str, in_header: std::io::Result<u64>) -> Result<u32> {
        match self.get(key) {
            Some(digits) => Ok(str::from_utf8(digits)?.parse()?),
            None => Ok(in_header?.try_into()?),
        }
    }

    fn entry(self, header: &tar::Header) -> Result<TarEntry> {
        let as_path = |bytes: &[u8]| PathBuf::from(OsStr::from_bytes(bytes));
        let path = relative_path(&as_path(self.get("path").unwrap_or(&header.path_bytes())))?;
        if let Err(why) = checked_path(&path) {
            return Ok(TarEntry::Unfit { path, size: header.entry_size()?, why });
        }
        ensure!(self.get("size").is_none(), "{path:?} is over 8 GiB");
        let link = || {
            let target = self
                .get("linkpath")
                .map(as_path)
                .or_else(|| Some(as_path(&header.link_name_bytes()?)));
            target.with_context(|| format!("the link {path:?} has no target"))
        };
        let kind = match header.entry_type() {
            EntryType::Directory => MemberKind::Directory,
            EntryType::Regular => MemberKind::File { size: header.entry_size()? },
            EntryType::Symlink => MemberKind::Symlink { target: link()? },
            EntryType::Link => MemberKind::HardLink { target: checked_path(&link()?)? },
            other => {
                let why =
                    anyhow!("{path:?} is a special file ({other:?}), which a plugin cannot carry");
                return Ok(TarEntry::Unfit { path, size: header.entry_size()?, why });
            }
        };
        let xattr = |(key, value): &(String, Vec<u8>)| {
            Some((key.strip_prefix(XATTR_PREFIX)?.to_owned(), value.clone()))
        };
        Ok(TarEntry::Member(ArchiveMember {
            path,
            kind,
            mode: header.mode()? & 0o7777,
            uid: self.id("uid", header.uid())?,
            gid: self.id("gid", header.gid())?,
            mtime: header.mtime()?,
            xattrs: self.records.iter().filter_map(xattr).collect(),
        }))
    }
}

/// Each record reads `LENGTH KEY=VALUE\n`, and the length counts all of that.
fn pax_records(mut bytes: &[u8]) -> Option<Vec<(String, Vec<u8>)>> {
    let mut records = Vec::new();
    while !bytes.is_empty() {
        let space = bytes.iter().position(|&byte| byte == b' ')?;
        let (record, rest) =
            bytes.split_at_checked(str::from_utf8(&bytes[..space]).ok()?.parse().ok()?)?;
        let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
        let equals = pair.iter().position(|&byte| byte == b'=')?;
        records
            .push((str::from_utf8(&pair[..equals]).ok()?.to_owned(), pair[equals + 1..].to_vec()));
        bytes = rest;
    }
    Some(records)
}
