//! A plain tar of files for `/`, as Coinboot's packers and people make them.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rigboot_formats::plugin::budget::{Budget, Limits};
use rigboot_formats::plugin::{
    ArchiveMember, MOUNT_POINTS, MemberKind, RecordChanges, TarEntry, checked_path, each_entry,
};
use rigboot_formats::{dpkg, megabytes};
use rigboot_plugins::records;

use super::owners::{Accounts, Owners};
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
const MAX_DPKG_STATUS_BYTES: u64 = 8_000_000;
/// This is the limit for `/etc/passwd` and each of its like.
const MAX_RECORD_FILE_BYTES: u64 = 1_000_000;

pub struct PlainArchive {
    path: PathBuf,
    /// The members to keep, by their index in the archive and with the paths that they have on a
    /// node.
    kept: BTreeMap<usize, ArchiveMember>,
    pub dpkg: dpkg::Status,
    pub records: BTreeMap<String, RecordChanges>,
    /// The special files and other paths that were left out and that the operator may miss.
    pub dropped: BTreeSet<String>,
    owners: Owners,
}

fn text_of(name: &str, data: &mut dyn Read, max_bytes: u64) -> Result<String> {
    let mut bytes = Vec::new();
    data.take(max_bytes + 1).read_to_end(&mut bytes).context("the archive is damaged")?;
    ensure!(
        bytes.len() as u64 <= max_bytes,
        "its /{name} is larger than the limit of {}",
        megabytes(max_bytes)
    );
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
            owners: Owners::default(),
        };
        let mut index = 0;
        let mut budget = Budget::new(Limits::IMPORTED_PLUGIN);
        // A file may be in the archive many times, and only its last text is parsed.
        let mut texts = BTreeMap::new();
        let mut places = BTreeMap::new();
        let rest = each_entry(compression::open(path)?, Some(&mut budget), |entry, data| {
            index += 1;
            let (TarEntry::Member(ArchiveMember { path, .. }) | TarEntry::Unfit { path, .. }) =
                &entry;
            let name = path.to_string_lossy().into_owned();
            let mut member = match entry {
                TarEntry::Member(member) => member,
                TarEntry::Unfit { path, .. } => {
                    let is_file = checked_path(&path).is_ok() && !excludes(&rules, &path);
                    plain.dropped.extend(is_file.then(|| format!("/{name}")));
                    return Ok(());
                }
            };
            plain.owners.see(&member);
            if name == DPKG_STATUS {
                texts.insert(name.clone(), text_of(&name, data, MAX_DPKG_STATUS_BYTES)?);
            } else if name.starts_with("etc/") && records::PATHS.contains(&name.as_str()) {
                texts.insert(name.clone(), text_of(&name, data, MAX_RECORD_FILE_BYTES)?);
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
        plain.dpkg = dpkg::Status::parse(&texts.remove(DPKG_STATUS).unwrap_or_default());
        plain.records.extend(texts.iter().map(|(name, text)| (name.clone(), offer(name, text))));
        Ok(plain)
    }

    /// Returns what was changed, for a message.
    pub fn correct_owners(&mut self, image: &ImageListing) -> Option<String> {
        let accounts = Accounts::of(&self.records, |path| image.get(path).is_some());
        self.owners.correct(self.kept.values_mut(), &accounts)
    }

    pub fn each_member(&self, visit: &mut Visit<'_>) -> Result<()> {
        let mut index = 0;
        let each = |_, data: &mut dyn Read| {
            index += 1;
            self.kept.get(&index).map_or(Ok(()), |member| visit(member, data))
        };
        each_entry(compression::open(&self.path)?, None, each).map(drop)
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.kept
            .values()
            .filter(|member| member.kind != MemberKind::Directory)
            .map(|member| member.path.as_path())
    }
}
