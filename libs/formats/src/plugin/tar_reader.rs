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

use super::budget::{Budget, check_length};
use super::member::{XATTR_PREFIX, relative_path};
use super::{ArchiveMember, MemberKind, checked_path};

const MAX_EXTENSION_BYTES: u64 = 1 << 20;
/// An extended header counts for this much at least, so that empty ones have a limit too.
const MIN_EXTENSION_BYTES: u64 = 64;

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
        why: anyhow::Error,
    },
}

/// Passes each member and its contents to `visit`, and returns what follows the end marker.
pub fn each_member<R: Read>(
    tar: R,
    budget: Option<&mut Budget>,
    mut visit: impl FnMut(ArchiveMember, &mut dyn Read) -> Result<()>,
) -> Result<R> {
    each_entry(tar, budget, |entry, data| match entry {
        TarEntry::Member(member) => visit(member, data),
        TarEntry::Unfit { why, .. } => Err(why),
    })
}

/// Works like [`each_member`], but also passes on the entries that a plugin cannot carry. Archives
/// that other tools made may have those.
///
/// Only a tar that has been checked before, or that Rigboot made, may come without a budget.
pub fn each_entry<R: Read>(
    tar: R,
    mut budget: Option<&mut Budget>,
    mut visit: impl FnMut(TarEntry, &mut dyn Read) -> Result<()>,
) -> Result<R> {
    let mut archive = tar::Archive::new(tar);
    let mut extensions = Extensions::default();
    for entry in archive.entries()?.raw(true) {
        let mut entry = entry.context("the archive is damaged")?;
        let (kind, size) = (entry.header().entry_type(), entry.size());
        if let EntryType::XHeader
        | EntryType::XGlobalHeader
        | EntryType::GNULongName
        | EntryType::GNULongLink = kind
        {
            if let Some(budget) = &mut budget {
                budget.add_header_bytes(size.max(MIN_EXTENSION_BYTES))?;
            }
            extensions.read(kind, size, &mut entry)?;
            continue;
        }
        let found = std::mem::take(&mut extensions).entry(entry.header())?;
        if let Some(budget) = &mut budget {
            let (TarEntry::Member(ArchiveMember { path, .. }) | TarEntry::Unfit { path, .. }) =
                &found;
            // Even a folder or a link may claim contents, which must be unpacked to be skipped.
            budget.add_path(path, kind.is_dir(), size)?;
            budget.add_header_bytes(
                entry.header().link_name_bytes().map_or(0, |to| to.len() as u64),
            )?;
        }
        visit(found, &mut entry)?;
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
        entry.read_to_end(&mut bytes).context("the archive is damaged")?;
        let name = || bytes.strip_suffix(b"\0").unwrap_or(&bytes).to_vec();
        match kind {
            EntryType::GNULongName => self.records.push(("path".into(), name())),
            EntryType::GNULongLink => self.records.push(("linkpath".into(), name())),
            // `git archive` stores the commit's name in one of these.
            EntryType::XGlobalHeader => {}
            _ => self.records.extend(
                pax_records(&bytes)
                    .context("the archive is damaged: an extended header is malformed")?,
            ),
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
        let path = as_path(self.get("path").unwrap_or(&header.path_bytes()));
        check_length(&path)?;
        let path = relative_path(&path)?;
        let size = header.entry_size()?;
        let has_other_size = |digits: &[u8]| digits != size.to_string().as_bytes();
        ensure!(!self.get("size").is_some_and(has_other_size), "{path:?} is over 8 GiB");
        // The stored bytes of a sparse file are a map and pieces, and not the file.
        let is_sparse = header.entry_type().is_gnu_sparse()
            || self.records.iter().any(|(key, _)| key.starts_with("GNU.sparse."));
        ensure!(
            !is_sparse,
            "{:?} is stored as a sparse file; pack it again without GNU tar's --sparse, or with \
             bsdtar's --no-read-sparse",
            self.get("GNU.sparse.name").filter(|name| name.len() < 1000).map_or(path, as_path)
        );
        if let Err(why) = checked_path(&path) {
            return Ok(TarEntry::Unfit { path, why });
        }
        let link = || {
            let target = self
                .get("linkpath")
                .map(as_path)
                .or_else(|| Some(as_path(&header.link_name_bytes()?)))
                .with_context(|| format!("the link {path:?} has no target"))?;
            check_length(&target).map(|()| target)
        };
        let kind = match header.entry_type() {
            EntryType::Directory => MemberKind::Directory,
            EntryType::Regular | EntryType::Continuous => MemberKind::File { size },
            EntryType::Symlink => MemberKind::Symlink { target: link()? },
            EntryType::Link => MemberKind::HardLink { target: checked_path(&link()?)? },
            other => {
                let why =
                    anyhow!("{path:?} is a special file ({other:?}), which a plugin cannot carry");
                return Ok(TarEntry::Unfit { path, why });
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plugin::budget::Limits;

    /// Each entry is a type, the size that its header claims, and its contents.
    fn read(entries: &[(EntryType, u64, &[u8])]) -> Result<Vec<ArchiveMember>> {
        let mut tar = tar::Builder::new(Vec::new());
        for &(kind, size, contents) in entries {
            let mut header = tar::Header::new_gnu();
            header.set_entry_type(kind);
            header.set_size(size);
            header.set_mode(0o644);
            header.set_uid(0);
            header.set_gid(0);
            tar.append_data(&mut header, "name", contents)?;
        }
        let mut budget = Budget::new(Limits { header_bytes: 10_000, ..Limits::IMPORTED_PLUGIN });
        let mut members = Vec::new();
        each_member(&tar.into_inner()?[..], Some(&mut budget), |member, _| {
            members.push(member);
            Ok(())
        })?;
        Ok(members)
    }

    fn whole(kind: EntryType, contents: &[u8]) -> (EntryType, u64, &[u8]) {
        (kind, contents.len() as u64, contents)
    }

    #[test]
    fn headers_that_change_nothing_are_passed_over() {
        let members = read(&[
            whole(EntryType::XGlobalHeader, b"13 comment=x\n"),
            whole(EntryType::XHeader, b"9 size=1\n"),
            whole(EntryType::Continuous, b"x"),
        ]);
        assert_eq!(
            members.unwrap(),
            [ArchiveMember::new("name", MemberKind::File { size: 1 }, 0o644)]
        );
    }

    #[test]
    fn every_kind_of_header_has_a_limit() {
        use EntryType::*;
        let (file, long) = (whole(Regular, b""), [b'x'; 4096]);
        for (entries, complaint) in [
            (vec![whole(GNULongName, &long), file], "4095 bytes long"),
            (vec![whole(GNULongLink, &long), whole(Symlink, b"")], "4095 bytes long"),
            (vec![whole(XHeader, b""); 200], "its paths, links and attributes"),
            ([whole(XGlobalHeader, &long), file].repeat(3), "its paths, links and attributes"),
            (vec![(Directory, 5 << 30, b"")], "unpacks to more than the limit"),
            (vec![whole(GNUSparse, b"")], "\"name\" is stored as a sparse file"),
            (vec![whole(XHeader, b"21 GNU.sparse.name=a\n"), file], "\"a\" is stored as a sparse"),
            (vec![whole(XHeader, b"19 size=9000000000\n"), file], "over 8 GiB"),
        ] {
            let error = format!("{:#}", read(&entries).unwrap_err());
            assert!(error.contains(complaint), "{error}");
        }
    }
}
