//! Reads a backup's archive, and refuses one that is damaged or holds what no backup should.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use rigboot_formats::DataDir;

use super::{BackupManifest, MANIFEST, depth_in_nodes_root};

const MAX_MANIFEST_BYTES: u64 = 2_000_000;
const DAMAGED: &str = "the backup is cut short or damaged";

pub struct Unpacked {
    pub manifest: BackupManifest,
    pub has_folders: bool,
}

fn first_member<R: Read>(entries: &mut tar::Entries<R>) -> Result<BackupManifest> {
    let first = entries.next().and_then(Result::ok);
    let first = first.filter(|entry| *entry.path_bytes() == *MANIFEST.as_bytes());
    let first = first.context("this is no backup of Rigboot's")?;
    Ok(serde_json::from_reader(first.take(MAX_MANIFEST_BYTES))?)
}

pub fn read_manifest(backup: impl Read) -> Result<BackupManifest> {
    first_member(&mut tar::Archive::new(zstd::Decoder::new(backup)?).entries()?)
}

/// Returns the part of a data directory that the member lies in, if a backup may hold the member.
fn part_of(member: &Path, kind: tar::EntryType) -> Option<PathBuf> {
    let is_plain = member.components().all(|name| matches!(name, Component::Normal(_)));
    let is_nodes_link = kind.is_symlink() && depth_in_nodes_root(member) > Some(0);
    let mut parts = DataDir::relative().backed_up_parts().into_iter();
    let part = parts.find(|part| member.starts_with(part));
    part.filter(|_| is_plain && (kind.is_file() || kind.is_dir() || is_nodes_link))
}

/// `place` gets each member's part and path, and says where to unpack it, if at all.
pub fn unpack(
    backup: impl Read,
    place: impl Fn(&Path, &Path) -> Option<PathBuf>,
) -> Result<Unpacked> {
    let mut archive = tar::Archive::new(zstd::Decoder::new(backup)?);
    let mut entries = archive.entries()?;
    let manifest = first_member(&mut entries)?;
    let mut has_folders = false;
    let mut links = Vec::new();
    for entry in entries {
        let mut entry = entry.context(DAMAGED)?;
        let path = entry.path()?.into_owned();
        let kind = entry.header().entry_type();
        let Some(part) = part_of(&path, kind) else {
            bail!("the backup holds {path:?}, which no backup should");
        };
        let Some(place) = place(&part, &path) else { continue };
        if kind.is_dir() {
            has_folders = true;
            fs::create_dir_all(&place)?;
            let mode = entry.header().mode().context(DAMAGED)? & 0o777 | 0o700;
            fs::set_permissions(&place, Permissions::from_mode(mode))?;
            continue;
        }
        fs::create_dir_all(place.parent().context(DAMAGED)?)?;
        if kind.is_symlink() {
            links.push((entry.link_name()?.context(DAMAGED)?.into_owned(), place, path));
            continue;
        }
        entry.unpack(&place).map_err(|error| match error.kind() {
            ErrorKind::InvalidData | ErrorKind::UnexpectedEof => anyhow!("{DAMAGED}, in {path:?}"),
            _ => anyhow!(error).context(format!("cannot unpack {path:?}")),
        })?;
    }
    read_checksum(archive.into_inner()).context(DAMAGED)?;
    // All files and folders exist by now, so nothing is written through a link.
    for (target, place, path) in links {
        symlink(target, place).with_context(|| format!("cannot unpack {path:?}"))?;
    }
    Ok(Unpacked { manifest, has_folders })
}

/// The checksum lies past the archive's end. On a device other bytes follow it, and zstd has passed
/// the checksum by the time that it complains of those.
fn read_checksum(mut rest: impl Read) -> io::Result<()> {
    match io::copy(&mut rest, &mut io::sink()) {
        Err(error) if error.to_string() != "Unknown frame descriptor" => Err(error),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use tar::EntryType;

    use super::*;

    /// A member with a target is a link, and any other is an empty file.
    fn backup(members: &[(&str, Option<&Path>)]) -> Vec<u8> {
        let mut archive = tar::Builder::new(Vec::new());
        let manifest = br#"{"format": 1, "version": "", "made_ms": 0}"#;
        let mut header = tar::Header::new_gnu();
        header.set_size(manifest.len() as u64);
        archive.append_data(&mut header, MANIFEST, &manifest[..]).unwrap();
        for (path, target) in members {
            let mut header = tar::Header::new_gnu();
            header.set_size(0);
            header.set_mode(0o644);
            header.set_entry_type(target.map_or(EntryType::Regular, |_| EntryType::Symlink));
            match target {
                Some(target) => archive.append_link(&mut header, path, target).unwrap(),
                None => archive.append_data(&mut header, path, io::empty()).unwrap(),
            }
        }
        let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
        encoder.include_checksum(true).unwrap();
        encoder.write_all(&archive.into_inner().unwrap()).unwrap();
        encoder.finish().unwrap()
    }

    fn outcome(backup: &[u8]) -> Result<(), String> {
        let top = tempfile::tempdir().unwrap();
        let unpacked = unpack(backup, |_, member| Some(top.path().join(member)));
        unpacked.map(drop).map_err(|error| error.to_string())
    }

    #[test]
    fn only_the_nodes_files_may_be_links_and_nothing_is_written_through_one() {
        let outside = tempfile::tempdir().unwrap();
        let link = Some(outside.path());
        assert_eq!(outcome(&backup(&[("config/files/groups/a/etc", link)])), Ok(()));
        for path in ["state/keys", "config/env", "config/files/all", "config/files/groups/a"] {
            assert!(outcome(&backup(&[(path, link)])).unwrap_err().contains("no backup should"));
        }
        for below in [None, link] {
            let members = [("config/files/all/etc", link), ("config/files/all/etc/a", below)];
            assert!(outcome(&backup(&members)).unwrap_err().contains("cannot unpack"));
        }
        assert_eq!(fs::read_dir(&outside).unwrap().count(), 0);
    }

    #[test]
    fn the_rest_of_a_device_is_ignored_and_the_checksum_is_not() {
        let mut bytes = backup(&[("config/rigboot.toml", None)]);
        let last = bytes.len() - 1;
        bytes.extend([0; 4096]);
        assert_eq!(outcome(&bytes), Ok(()));
        bytes[last] ^= 1;
        assert!(outcome(&bytes).is_err());
    }
}
