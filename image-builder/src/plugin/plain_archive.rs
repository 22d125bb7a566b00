//! A plain tar of files for `/`, as Coinboot's packers and people make them.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rigboot_formats::plugin::{
    ArchiveMember, MOUNT_POINTS, MemberKind, RecordChanges, TarEntry, checked_path, each_entry,
};
use rigboot_formats::text::MAX_TEXT_BYTES;
use rigboot_formats::{dpkg, megabytes};
use rigboot_plugins::records;

use super::pack::Visit;
use super::{coinboot, difference};
use crate::compression;
use crate::exclusions::excludes;
use crate::image::listing::ImageListing;

const DPKG_STATUS: &str = "tmp/dpkg_status";
/// These paths are left out like a build's leftovers, but are reported because they may have been
/// packed on purpose.
const MISSED: [&str; 5] = ["boot", "etc/hostname", "etc/hosts", "etc/resolv.conf", "mnt"];
const XATTR_SPACES: [&str; 4] = ["security.", "system.posix_acl_", "trusted.", "user."];
/// Each member counts for at least 4,096 bytes, so this bounds their number too.
pub const MAX_UNPACKED_BYTES: u64 = 4_000_000_000;

pub struct PlainArchive {
    path: PathBuf,
    /// The members to keep, by their index in the archive and with the paths that they have on a
    /// node.
    kept: BTreeMap<usize, ArchiveMember>,
    pub dpkg: dpkg::Status,
    pub records: BTreeMap<String, RecordChanges>,
    /// The special files and other paths that were left out and that the operator may miss.
    pub dropped: BTreeSet<String>,
}

pub fn require_size(unpacked: u64) -> Result<()> {
    ensure!(
        unpacked <= MAX_UNPACKED_BYTES,
        "it unpacks to more than the limit of {}",
        megabytes(MAX_UNPACKED_BYTES)
    );
    Ok(())
}

fn text_of(data: &mut dyn Read) -> Result<String> {
    let mut bytes = Vec::new();
    data.take(MAX_TEXT_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// The archive has another system's whole file. Only its new records are taken, and no password.
fn offer(path: &str, text: &str) -> RecordChanges {
    let locked = |record: String| match (path, record.splitn(3, ':').nth(2)) {
        (records::SHADOW | records::GSHADOW, Some(rest)) => {
            format!("{}:!:{rest}", records::key(path, &record))
        }
        _ => record,
    };
    RecordChanges {
        offered: records::split(path, text).into_iter().map(locked).collect(),
        ..Default::default()
    }
}

impl PlainArchive {
    /// Reads the archive to its end, and writes nothing.
    pub fn read(path: &Path, image: &ImageListing) -> Result<Self> {
        let mut rules = coinboot::left_out()?;
        // Of dpkg's own files, only each package's suit another system.
        for rule in ["/var/lib/dpkg/*", "!/var/lib/dpkg/info/*"] {
            rules.push(rule.parse()?);
        }
        let rules = difference::rules(&rules)?;
        let mut plain = Self {
            path: path.into(),
            kept: BTreeMap::new(),
            dpkg: Default::default(),
            records: BTreeMap::new(),
            dropped: BTreeSet::new(),
        };
        let mut index = 0;
        let mut size = 0_u64;
        let mut places = BTreeMap::new();
        let rest = each_entry(compression::open(path)?, |entry, data| {
            index += 1;
            let (TarEntry::Member(ArchiveMember { path, .. }) | TarEntry::Unfit { path, .. }) =
                &entry;
            let name = path.to_string_lossy().into_owned();
            size = size.saturating_add(entry.footprint());
            require_size(size)?;
            let mut member = match entry {
                TarEntry::Member(member) => member,
                TarEntry::Unfit { path, .. } => {
                    let is_file = checked_path(&path).is_ok()
                        && !excludes(&rules, &path)
                        && name != "pax_global_header";
                    plain.dropped.extend(is_file.then(|| format!("/{name}")));
                    return Ok(());
                }
            };
            if name == DPKG_STATUS {
                plain.dpkg = dpkg::Status::parse(&text_of(data)?);
            } else if name.starts_with("etc/") && records::PATHS.contains(&name.as_str()) {
                plain.records.insert(name.clone(), offer(&name, &text_of(data)?));
            }
            if member.kind != MemberKind::Directory
                && MISSED.iter().any(|place| member.path.starts_with(place))
            {
                plain.dropped.insert(format!("/{name}"));
            }
            // macOS has attributes in other namespaces, which no node could set.
            member
                .xattrs
                .retain(|(name, _)| XATTR_SPACES.iter().any(|space| name.starts_with(space)));
            member.path = image.place_of(&member.path, &member.kind)?;
            if let MemberKind::HardLink { target } = &mut member.kind {
                *target = image.place_of(target, &MemberKind::File { size: 0 })?;
            }
            // The image's directories keep their modes. GNU tar stores a repeated file as a link
            // to itself.
            let adds_nothing = (member.kind == MemberKind::Directory
                && image.get(&member.path) == Some(&MemberKind::Directory))
                || member.kind == MemberKind::HardLink { target: member.path.clone() };
            let mounted_over = MOUNT_POINTS.iter().any(|mount| member.path.starts_with(mount));
            if !(adds_nothing
                || mounted_over
                || member.is_module_index()
                || excludes(&rules, &member.path))
            {
                if let Some(earlier) = places.insert(member.path.clone(), index) {
                    plain.kept.remove(&earlier);
                }
                plain.kept.insert(index, member);
            }
            Ok(())
        })?;
        // The checksum comes after tar's end marker.
        io::copy(&mut rest.take(1 << 20), &mut io::sink()).context("the archive is damaged")?;
        ensure!(index > 0, "the archive is empty");
        Ok(plain)
    }

    pub fn each_member(&self, visit: &mut Visit<'_>) -> Result<()> {
        let mut index = 0;
        let each = |_, data: &mut dyn Read| {
            index += 1;
            self.kept.get(&index).map_or(Ok(()), |member| visit(member, data))
        };
        each_entry(compression::open(&self.path)?, each).map(drop)
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.kept
            .values()
            .filter(|member| member.kind != MemberKind::Directory)
            .map(|member| member.path.as_path())
    }
}
