//! Describes an image's finished tree.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};
use rigboot_formats::plugin::uses::{Account, AccountKind, ImageContents, ImageFile, ImagePackage};
use rigboot_formats::plugin::{ArchiveMember, MemberKind};
use rigboot_formats::{Hash, dpkg};

use super::packages::Package;
use crate::records;

/// Package managers keep their books here, the node makes these files itself, and Rigboot's own
/// programs are no reason to build a plugin again.
const NEVER_READ: [&str; 7] = [
    "etc/ld.so.cache",
    "usr/bin/rigboot-run",
    "usr/lib/modules",
    "usr/lib/rigboot",
    "var/cache",
    "var/lib/apt",
    "var/lib/dpkg",
];

/// Plugins store digests, so they must not follow the layout of our types. Owners are left out,
/// because a node may give accounts other IDs.
pub fn digest(member: &ArchiveMember, data: &mut dyn Read) -> io::Result<Hash> {
    let mut hasher = blake3::Hasher::new();
    match &member.kind {
        MemberKind::Directory => return Ok(directory_digest()),
        MemberKind::Symlink { target } | MemberKind::HardLink { target } => {
            hasher.update(b"link").update(target.as_os_str().as_encoded_bytes())
        }
        MemberKind::File { .. } => {
            hasher.update(b"file").update(&member.mode.to_le_bytes()).update_reader(data)?
        }
    };
    Ok(hasher.finalize().into())
}

pub fn directory_digest() -> Hash {
    Hash::of(b"directory")
}

/// Parses the records of `etc/passwd` or `etc/group`.
pub fn accounts<'a>(
    kind: AccountKind,
    records: impl Iterator<Item = &'a str>,
) -> impl Iterator<Item = Account> {
    records.filter_map(move |record| {
        let mut fields = record.split(':');
        Some(Account { kind, name: fields.next()?.into(), id: fields.nth(1)?.parse().ok()? })
    })
}

pub const ACCOUNT_FILES: [(AccountKind, &str); 2] =
    [(AccountKind::User, records::PASSWD), (AccountKind::Group, records::GROUP)];

/// Maps each path that dpkg knows, relative to the root, to a package that has it.
pub fn package_of_each_path(root: &Path) -> Result<BTreeMap<String, String>> {
    let mut owners = BTreeMap::<String, String>::new();
    for entry in fs::read_dir(root.join("var/lib/dpkg/info"))? {
        let entry = entry?;
        let file = entry.file_name().to_string_lossy().into_owned();
        let Some(package) = file.strip_suffix(".list").and_then(|name| name.split(':').next())
        else {
            continue;
        };
        for path in String::from_utf8_lossy(&fs::read(entry.path())?).lines() {
            // The order of a directory's entries must not decide between two packages.
            let owner = owners.entry(path.trim_start_matches('/').into()).or_default();
            *owner = package.max(owner).to_owned();
        }
    }
    Ok(owners)
}

/// `written` holds the paths that the profile's files and scripts wrote.
pub fn describe(
    root: &Path,
    base: Hash,
    written: BTreeSet<String>,
    container: Option<String>,
    pruning: Hash,
) -> Result<ImageContents> {
    let mut files = BTreeMap::new();
    add_files(root, Path::new(""), &package_of_each_path(root)?, &mut files)?;
    let is_setting = |path: &str| Path::new(path).starts_with("etc");
    let mut hashers = BTreeMap::<&str, blake3::Hasher>::new();
    for (path, file) in files.iter().filter(|(path, _)| !is_setting(path)) {
        if let Some(package) = &file.package {
            hashers.entry(package).or_default().update(path.as_bytes()).update(&file.digest.0);
        }
    }
    let status = fs::read_to_string(root.join(dpkg::STATUS_PATH))?;
    let installed = status.split("\n\n").map(Package::of).filter(Package::is_installed);
    let packages = BTreeMap::from_iter(installed.map(|package| {
        let described = ImagePackage {
            version: package.version().into(),
            files: hashers.entry(package.name()).or_default().finalize().into(),
            provides: package.provides(),
            conflicts: package.conflicts(),
        };
        (package.name().to_owned(), described)
    }));
    let may_be_read = |path: &String| {
        // The tools for accounts keep a copy of each file, with a dash at the end of its name.
        !records::PATHS.contains(&path.trim_end_matches('-'))
            && !NEVER_READ.iter().any(|top| Path::new(path).starts_with(top))
            && files.get(path).is_some_and(|file| file.package.is_none() || is_setting(path))
    };
    let from_profile = written.into_iter().filter(may_be_read).collect();
    let texts = records::read(root)?;
    let of_file = |(kind, path)| accounts(kind, texts.get(path).map_or("", String::as_str).lines());
    let accounts = ACCOUNT_FILES.into_iter().flat_map(of_file).collect();
    Ok(ImageContents {
        base,
        files,
        from_profile,
        packages,
        accounts,
        container,
        pruning: Some(pruning),
    })
}

fn add_files(
    root: &Path,
    folder: &Path,
    packages: &BTreeMap<String, String>,
    files: &mut BTreeMap<String, ImageFile>,
) -> Result<()> {
    for entry in fs::read_dir(root.join(folder))? {
        let entry = entry?;
        let (path, found) = (folder.join(entry.file_name()), entry.metadata()?);
        let member = |kind| ArchiveMember::new(&path, kind, found.mode() & 0o7777);
        let digest = if found.is_dir() {
            add_files(root, &path, packages, files)?;
            directory_digest()
        } else if found.is_symlink() {
            let target = fs::read_link(entry.path())?;
            digest(&member(MemberKind::Symlink { target }), &mut io::empty())?
        } else if found.is_file() {
            let file = member(MemberKind::File { size: found.len() });
            File::open(entry.path())
                .and_then(|mut data| digest(&file, &mut data))
                .with_context(|| format!("cannot read /{}", path.display()))?
        } else {
            continue;
        };
        let path = path.to_string_lossy().into_owned();
        // Many packages share each directory.
        let package = packages.get(&path).filter(|_| !found.is_dir()).cloned();
        files.insert(path, ImageFile { digest, package });
    }
    Ok(())
}
