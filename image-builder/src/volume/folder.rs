//! `--from`: a folder of the user's, read in place.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::libc::{ELOOP, O_NOFOLLOW, O_NONBLOCK};
use nix::unistd::{AccessFlags, access};
use rigboot_formats::Hash;
use rigboot_formats::plugin::{ArchiveMember, MemberKind};
use rigboot_formats::volume::VolumeKind;
use serde::Serialize;

use super::limits::Tally;
use super::outside_links::{self, is_the_heads_own, relative_target};
use super::pack::{self, LATEST_TIME, Packed};
use super::{Contents, Workplace};
use crate::SOURCE_DATE_EPOCH;
use crate::build_context::short_list;

pub struct Folder {
    root: PathBuf,
    /// Each file comes with the path to read it from.
    members: Vec<(ArchiveMember, Option<(PathBuf, Stamp)>)>,
    tally: Tally,
}

/// Changes whenever a file is written or replaced, even if its date is then set back.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Stamp([u64; 5]);

impl Stamp {
    fn of(file: &Metadata) -> Self {
        Self([file.dev(), file.ino(), file.len(), file.ctime() as u64, file.ctime_nsec() as u64])
    }
}

struct Scan<'a> {
    folder: Folder,
    workplace: &'a Workplace,
    /// The folder itself and the outside folders that the scan is in, each with its path in the
    /// volume.
    tops: Vec<(PathBuf, PathBuf)>,
    /// The first path in the volume of each file, for hard links to it.
    first_paths: HashMap<Stamp, PathBuf>,
    outside_folders: BTreeSet<String>,
}

impl Folder {
    pub fn scan(path: &Path, workplace: &Workplace) -> Result<Self> {
        let root = path.canonicalize().with_context(|| format!("cannot read {path:?}"))?;
        ensure!(root.is_dir(), "{path:?} is not a folder; put it into one, and name that");
        ensure!(
            !is_the_heads_own(&root, &workplace.data),
            "{path:?} holds Rigboot's own keys or artifacts, which no node may read; name another folder"
        );
        let mut scan = Scan {
            folder: Self { root: root.clone(), members: Vec::new(), tally: Tally::default() },
            workplace,
            tops: vec![(root.clone(), PathBuf::new())],
            first_paths: HashMap::new(),
            outside_folders: BTreeSet::new(),
        };
        scan.add_children(&root, Path::new(""), None)?;
        ensure!(scan.folder.tally.files > 0, "{path:?} is empty");
        if !scan.outside_folders.is_empty() {
            workplace.say(format!("following links into {}", short_list(&scan.outside_folders)));
        }
        Ok(scan.folder)
    }
}

/// The link through which the scan has left the folder.
#[derive(Clone, Copy)]
struct Exit<'a> {
    link: &'a Path,
    owner: u32,
}

impl Scan<'_> {
    fn add_children(&mut self, real: &Path, path: &Path, exit: Option<Exit<'_>>) -> Result<()> {
        let mut names: Vec<_> = fs::read_dir(real)
            .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect())
            .with_context(|| format!("cannot list {real:?}"))?;
        names.sort();
        names.iter().try_for_each(|name| self.add(&real.join(name), &path.join(name), exit))
    }

    /// Adds what is at `real` to the volume as `path`.
    fn add(&mut self, real: &Path, path: &Path, exit: Option<Exit<'_>>) -> Result<()> {
        let found = fs::symlink_metadata(real).with_context(|| format!("cannot read {real:?}"))?;
        if found.is_symlink() {
            return self.add_link(real, path, found.uid());
        }
        if let Some(Exit { link, owner }) = exit {
            outside_links::admit(real, &found, owner, self.workplace)
                .with_context(|| format!("the link {link:?} leads out of the folder"))?;
        }
        if found.is_file() {
            self.add_file(real, path, &found)
        } else if !found.is_dir() {
            let kind = match found.file_type() {
                kind if kind.is_fifo() => "pipe",
                kind if kind.is_socket() => "socket",
                _ => "device",
            };
            let through = exit.map(|exit| format!("the link {:?}", exit.link));
            let remedy = through.as_deref().unwrap_or("it");
            bail!("{real:?} is a {kind}, which a volume cannot hold; remove {remedy}")
        } else if real == self.workplace.data.root() {
            self.workplace.say(format!("leaving out {real:?}, which is Rigboot's data directory"));
            Ok(())
        } else {
            self.push(undated(path, MemberKind::Directory, 0o755), None)?;
            self.add_children(real, path, exit)
        }
    }

    fn add_file(&mut self, real: &Path, path: &Path, found: &Metadata) -> Result<()> {
        access(real, AccessFlags::R_OK)
            .map_err(io::Error::from)
            .with_context(|| format!("cannot read {real:?}"))?;
        let stamp = Stamp::of(found);
        let mode = if found.mode() & 0o111 == 0 { 0o644 } else { 0o755 };
        // Python's bytecode is valid only while its source keeps this date.
        let mtime = u64::try_from(found.mtime()).unwrap_or(0).min(LATEST_TIME);
        let member = |kind| ArchiveMember { mtime, ..ArchiveMember::new(path, kind, mode) };
        if let Some(target) = self.first_paths.get(&stamp).cloned() {
            return self.push(member(MemberKind::HardLink { target }), None);
        }
        if found.nlink() > 1 {
            self.first_paths.insert(stamp, path.into());
        }
        self.push(member(MemberKind::File { size: found.len() }), Some((real.into(), stamp)))
    }

    fn add_link(&mut self, link: &Path, path: &Path, owner: u32) -> Result<()> {
        let text = fs::read_link(link)?;
        let end = link.canonicalize().map_err(|error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::NotADirectory => anyhow!(
                "the link {link:?} leads to {text:?}, which does not exist; mend or remove it"
            ),
            _ if error.raw_os_error() == Some(ELOOP) => {
                anyhow!("the link {link:?} is part of a loop; mend or remove it")
            }
            _ => anyhow!("cannot follow the link {link:?} to {text:?}: {error}"),
        })?;
        // A link to another link in the folder stays a link, wherever that one leads.
        let named = link.with_file_name(&text);
        let next = (named.parent().zip(named.file_name()))
            .and_then(|(folder, name)| Some(folder.canonicalize().ok()?.join(name)));
        if let Some(place) = next.iter().chain([&end]).find_map(|real| self.place_of(real)) {
            let target = relative_target(path, &place);
            return self.push(undated(path, MemberKind::Symlink { target }, 0o777), None);
        }
        ensure!(
            self.tops.iter().all(|(top, _)| !top.starts_with(&end)),
            "the link {link:?} leads to {end:?}, which holds the link itself; remove this loop"
        );
        let folder = if end.is_dir() { &end } else { end.parent().unwrap_or(&end) };
        self.outside_folders.insert(folder.display().to_string());
        self.tops.push((end.clone(), path.into()));
        self.add(&end, path, Some(Exit { link, owner }))?;
        self.tops.pop();
        Ok(())
    }

    /// Returns the path in the volume of something that the scan reaches without another link.
    fn place_of(&self, real: &Path) -> Option<PathBuf> {
        (self.tops.iter()).find_map(|(top, path)| Some(path.join(real.strip_prefix(top).ok()?)))
    }

    fn push(&mut self, member: ArchiveMember, file: Option<(PathBuf, Stamp)>) -> Result<()> {
        self.folder.tally.add(&member)?;
        self.folder.members.push((member, file));
        Ok(())
    }
}

/// The dates of folders and links change for many reasons, and must not change the volume's hash.
fn undated(path: &Path, kind: MemberKind, mode: u32) -> ArchiveMember {
    ArchiveMember { mtime: SOURCE_DATE_EPOCH, ..ArchiveMember::new(path, kind, mode) }
}

impl Contents for Folder {
    const KIND: VolumeKind = VolumeKind::Files;

    fn source(&self) -> String {
        format!("folder {}", self.root.display())
    }

    fn inputs(&self) -> impl Serialize {
        let mut hasher = blake3::Hasher::new();
        for (member, file) in &self.members {
            let (kind, target) = match &member.kind {
                MemberKind::Directory => (b"d", Path::new("")),
                MemberKind::File { .. } => (b"f", Path::new("")),
                MemberKind::Symlink { target } => (b"s", target.as_path()),
                MemberKind::HardLink { target } => (b"h", target.as_path()),
            };
            for text in [kind, member.path.as_os_str().as_bytes(), target.as_os_str().as_bytes()] {
                hasher.update(text).update(b"\0");
            }
            for number in file.iter().flat_map(|(_, stamp)| stamp.0).chain([member.mtime]) {
                hasher.update(&number.to_le_bytes());
            }
        }
        Hash::from(hasher.finalize())
    }

    async fn pack(&self, workplace: &Workplace) -> Result<Packed> {
        pack::pack(&self.tally, workplace, |packer| {
            for (member, file) in &self.members {
                let Some((real, stamp)) = file else {
                    packer.add(member, io::empty())?;
                    continue;
                };
                // Since the scan, the file may have been replaced by a link or a pipe.
                let file = (File::options().read(true).custom_flags(O_NOFOLLOW | O_NONBLOCK))
                    .open(real)
                    .with_context(|| format!("cannot read {real:?}"))?;
                packer.add(member, &file).with_context(|| format!("cannot pack {real:?}"))?;
                ensure!(
                    Stamp::of(&file.metadata()?) == *stamp,
                    "{real:?} changed during the build; try again when nothing writes to it"
                );
            }
            Ok(())
        })
    }
}
