//! Applies one archive, whole or not at all. The archive is unpacked into a staging directory and
//! checked against the root, and only then moved into place.

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::fcntl::AT_FDCWD;
use nix::sys::stat::{UtimensatFlags, utimensat};
use nix::sys::time::TimeSpec;
use rigboot_formats::dpkg;
use rigboot_formats::plugin::{ArchiveMember, MemberKind, PluginInfo, PluginManifest, archive};

use crate::accounts::Renumbering;
use crate::records;
use crate::resolve::ResolvedPaths;

#[derive(Debug)]
pub struct Applied {
    pub manifest: PluginManifest,
    pub members: Vec<ArchiveMember>,
}

/// The archive's hash must have been verified.
pub fn apply(compressed: impl Read, expected: &PluginInfo, root: &Path) -> Result<Applied> {
    // The staging directory lies in the root itself, so that moving a file into place copies
    // nothing.
    let staging = tempfile::Builder::new().prefix(".rigboot").tempdir_in(root)?;
    let mut members: Vec<ArchiveMember> = Vec::new();
    let mut staged = HashMap::new();
    let manifest = archive::read(compressed, |member, data| {
        stage(&member, data, numbered(staging.path(), members.len()), &mut staged)
            .with_context(|| format!("cannot unpack {:?}", member.path))?;
        members.push(member);
        Ok(())
    })?;
    // The other fields may differ, since a head drops the fields that it does not know.
    let identity =
        |info: &PluginInfo| (info.name.clone(), info.version.clone(), info.unpacked_size);
    ensure!(
        identity(&manifest.info) == identity(expected),
        "its manifest is not the one in the signed release"
    );
    let (databases, numbers) = merge_databases(&manifest, root)?;
    for member in &mut members {
        (member.uid, member.gid) = numbers.owner(member.uid, member.gid);
    }
    for (path, text) in databases {
        let mut member =
            ArchiveMember::new(&path, MemberKind::File { size: text.len() as u64 }, 0o644);
        if let Ok(present) = fs::metadata(root.join(path)) {
            member.mode = present.mode() & 0o7777;
            member.uid = present.uid();
            member.gid = present.gid();
        }
        stage(&member, &mut text.as_bytes(), numbered(staging.path(), members.len()), &mut staged)?;
        members.push(member);
    }
    for (index, member) in members.iter().enumerate() {
        if !matches!(member.kind, MemberKind::HardLink { .. }) {
            set_attributes(member, &numbered(staging.path(), index))
                .with_context(|| format!("cannot unpack {:?}", member.path))?;
        }
    }
    let resolved = ResolvedPaths::of(root, &manifest.deletions, &members)?;

    for path in &resolved.deletions {
        match fs::symlink_metadata(path) {
            Ok(existing) if existing.is_dir() => fs::remove_dir_all(path)?,
            Ok(_) => fs::remove_file(path)?,
            Err(_) => {}
        }
    }
    for (index, (member, target)) in members.iter().zip(&resolved.targets).enumerate() {
        move_into_place(member, &numbered(staging.path(), index), target)
            .with_context(|| format!("cannot place {:?}", member.path))?;
    }
    Ok(Applied { manifest, members })
}

/// The new texts of the files that plugins share.
fn merge_databases(
    manifest: &PluginManifest,
    root: &Path,
) -> Result<(records::Files, Renumbering)> {
    let (mut merged, numbers) = records::merge(&records::read(root)?, &manifest.records)?;
    if manifest.dpkg != dpkg::Changes::default() {
        let status = fs::read_to_string(root.join(dpkg::STATUS_PATH))
            .context("cannot read dpkg's database")?;
        let mut status = dpkg::Status::parse(&status);
        status.apply(&manifest.dpkg);
        merged.insert(dpkg::STATUS_PATH.into(), status.to_string());
    }
    Ok((merged, numbers))
}

fn numbered(staging: &Path, index: usize) -> PathBuf {
    staging.join(index.to_string())
}

/// Stages one member at `path`, and adds it to `staged`, which hard links look their targets up in.
/// A directory is staged too, which shows that its attributes can be set.
fn stage(
    member: &ArchiveMember,
    data: &mut dyn Read,
    path: PathBuf,
    staged: &mut HashMap<PathBuf, PathBuf>,
) -> Result<()> {
    match &member.kind {
        MemberKind::Directory => fs::create_dir(&path)?,
        MemberKind::Symlink { target } => symlink(target, &path)?,
        MemberKind::File { size } => {
            let mut out = io::BufWriter::with_capacity(1 << 17, File::create_new(&path)?);
            ensure!(io::copy(data, &mut out)? == *size, "the archive is cut short");
            out.into_inner()?;
        }
        MemberKind::HardLink { target } => {
            fs::hard_link(staged.get(target).context("its target is missing")?, &path)?;
        }
    }
    staged.insert(member.path.clone(), path);
    Ok(())
}

/// Sets the owner first, because a change of owner clears the setuid bit and capabilities.
pub fn set_attributes(member: &ArchiveMember, path: &Path) -> Result<()> {
    lchown(path, Some(member.uid), Some(member.gid))?;
    if !matches!(member.kind, MemberKind::Symlink { .. }) {
        fs::set_permissions(path, Permissions::from_mode(member.mode))?;
    }
    for (name, value) in &member.xattrs {
        xattr::set(path, name, value).with_context(|| format!("the attribute {name}"))?;
    }
    let time = TimeSpec::new(member.mtime.try_into()?, 0);
    Ok(utimensat(AT_FDCWD, path, &time, &time, UtimensatFlags::NoFollowSymlink)?)
}

fn move_into_place(member: &ArchiveMember, staged: &Path, target: &Path) -> Result<()> {
    if member.kind == MemberKind::Directory {
        fs::create_dir_all(target)?;
        return set_attributes(member, target);
    }
    fs::create_dir_all(target.parent().context("it has no parent")?)?;
    Ok(fs::rename(staged, target)?)
}

#[cfg(test)]
mod tests {
    use nix::unistd::{getegid, geteuid};
    use rigboot_formats::command::output_of;
    use tempfile::TempDir;

    use super::*;

    /// The user who runs the test owns the member, so that applying it needs no root.
    fn member(path: &str, kind: MemberKind, mode: u32) -> ArchiveMember {
        ArchiveMember {
            uid: geteuid().as_raw(),
            gid: getegid().as_raw(),
            ..ArchiveMember::new(path, kind, mode)
        }
    }

    fn file(path: &str) -> ArchiveMember {
        member(path, MemberKind::File { size: 3 }, 0o644)
    }

    fn link(path: &str, target: &str) -> ArchiveMember {
        member(path, MemberKind::Symlink { target: target.into() }, 0o777)
    }

    /// Packs with no checks, as someone else's tool might.
    fn pack(deletions: &[&str], members: &[ArchiveMember]) -> (Vec<u8>, PluginInfo) {
        let mut info = PluginInfo::new("test".parse().unwrap(), "1");
        info.unpacked_size = members.iter().map(ArchiveMember::footprint).sum();
        let deletions = deletions.iter().map(|path| path.to_string()).collect();
        let json =
            serde_json::to_vec(&PluginManifest { deletions, ..info.clone().into() }).unwrap();
        let mut tar = tar::Builder::new(Vec::new());
        let manifest = ArchiveMember::new(
            archive::MANIFEST_PATH,
            MemberKind::File { size: json.len() as u64 },
            0o644,
        );
        manifest.append_to(&mut tar, &json[..]).unwrap();
        for member in members {
            if member.path.starts_with("..") {
                let mut header = tar::Header::new_gnu();
                let name = member.path.to_str().unwrap().as_bytes();
                header.as_old_mut().name[..name.len()].copy_from_slice(name);
                header.set_size(3);
                header.set_cksum();
                tar.append(&header, &b"new"[..]).unwrap();
            } else {
                member.append_to(&mut tar, &b"new"[..]).unwrap();
            }
        }
        (zstd::encode_all(&tar.into_inner().unwrap()[..], 1).unwrap(), info)
    }

    /// Makes a small root inside a temporary directory, which stands for all that lies outside the
    /// root.
    fn sandbox() -> (TempDir, PathBuf) {
        let sandbox = tempfile::tempdir().unwrap();
        let root = sandbox.path().join("root");
        for directory in ["usr/lib", "etc/old"] {
            fs::create_dir_all(root.join(directory)).unwrap();
        }
        fs::write(root.join("etc/old/file"), "old").unwrap();
        fs::write(root.join("etc/motd"), "old").unwrap();
        symlink("usr/lib", root.join("lib")).unwrap();
        symlink("/usr/lib", root.join("absolute")).unwrap();
        symlink(sandbox.path(), root.join("exit")).unwrap();
        (sandbox, root)
    }

    fn listing(top: &Path) -> String {
        output_of(std::process::Command::new("find").arg(top).args(["-printf", "%P %y %i\n"]))
            .unwrap()
    }

    #[test]
    fn owners_modes_links_attributes_and_deletions_arrive() {
        let (_sandbox, root) = sandbox();
        // Only root can give a file to another user.
        let uid = if geteuid().is_root() { 12 } else { geteuid().as_raw() };
        let gid = if geteuid().is_root() { 34 } else { getegid().as_raw() };
        let xattrs = vec![("user.note".into(), b"kept".to_vec())];
        let (archive, info) = pack(
            &["etc/old", "etc/absent"],
            &[
                member("lib", MemberKind::Directory, 0o755),
                ArchiveMember { uid, gid, mode: 0o4750, mtime: 99, xattrs, ..file("lib/tool") },
                member("etc/motd", MemberKind::HardLink { target: "lib/tool".into() }, 0o4750),
                file("absolute/deep/file"),
                link("etc/old", "nowhere"),
            ],
        );
        apply(&archive[..], &info, &root).unwrap();

        let tool = fs::metadata(root.join("usr/lib/tool")).unwrap();
        assert_eq!(
            (tool.uid(), tool.gid(), tool.mode() & 0o7777, tool.mtime(), tool.nlink()),
            (uid, gid, 0o4750, 99, 2)
        );
        assert_eq!(xattr::get(root.join("etc/motd"), "user.note").unwrap().unwrap(), b"kept");
        assert_eq!(fs::read(root.join("usr/lib/deep/file")).unwrap(), b"new");
        assert_eq!(fs::read_link(root.join("etc/old")).unwrap(), Path::new("nowhere"));
        assert!(root.join("lib").is_symlink());
        assert!(!listing(&root).contains(".rigboot"));
    }

    #[test]
    fn a_bad_archive_changes_nothing() {
        let (sandbox, root) = sandbox();
        let before = listing(sandbox.path());
        let refuse = |(archive, info): (Vec<u8>, PluginInfo), cause: &str| {
            let error = format!("{:#}", apply(&archive[..], &info, &root).unwrap_err());
            assert!(error.contains(cause), "{error}");
            assert_eq!(listing(sandbox.path()), before, "{error}");
        };
        let after_good =
            |bad: &[ArchiveMember]| pack(&["etc/old"], &[&[file("etc/motd")], bad].concat());
        refuse(after_good(&[file("../escaped")]), "outside the root");
        refuse(after_good(&[file("exit/escaped")]), "outside the root");
        refuse(after_good(&[file("proc/sys/x")]), "outside the root");
        refuse(after_good(&[link("door", ".."), file("door/escaped")]), "outside the root");
        refuse(
            after_good(&[link("usr/lib/door", "../../.."), file("lib/door/escaped")]),
            "below a link",
        );
        refuse(after_good(&[file("lib")]), "/lib is a directory");
        refuse(pack(&["../root"], &[]), "outside the root");

        let (archive, info) = after_good(&[file("more")]);
        refuse((archive[..archive.len() - 2].to_vec(), info.clone()), "damaged");
        refuse((archive, PluginInfo { version: "2".into(), ..info }), "signed release");
    }
}
