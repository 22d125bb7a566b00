//! Works out where each path of a plugin really lies in the root, before anything is changed.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};
use rigboot_formats::plugin::{ArchiveMember, Folders, MemberKind, checked_path};

pub struct ResolvedPaths {
    pub deletions: Vec<PathBuf>,
    /// The real path of each member, in the members' order.
    pub targets: Vec<PathBuf>,
}

struct Resolver {
    root: PathBuf,
    root_handle: File,
    deleted: HashSet<PathBuf>,
    directories: HashMap<PathBuf, PathBuf>,
}

impl ResolvedPaths {
    pub fn of(root: &Path, deletions: &[String], members: &[ArchiveMember]) -> Result<Self> {
        let mut resolver = Resolver {
            root: root.canonicalize()?,
            root_handle: File::open(root)?,
            deleted: HashSet::new(),
            directories: HashMap::new(),
        };
        let deletions = (deletions.iter())
            .map(|path| resolver.entry(&checked_path(Path::new(path))?))
            .collect::<Result<Vec<_>>>()?;
        resolver.deleted.extend(deletions.iter().cloned());
        resolver.directories.clear();
        let targets =
            members.iter().map(|member| resolver.target(member)).collect::<Result<Vec<_>>>()?;

        // The root's links give one file several names, which the archive's own check cannot see.
        let pairs = || members.iter().zip(&targets);
        let leaves: HashSet<&Path> = pairs()
            .filter(|(member, _)| member.kind != MemberKind::Directory)
            .map(|(_, target)| target.as_path())
            .collect();
        let mut checked = Folders::default();
        for (member, target) in pairs() {
            let directories = match member.kind {
                MemberKind::Directory => checked.enter(target),
                _ => checked.above(target),
            };
            let path = &member.path;
            ensure!(
                !directories.iter().any(|part| leaves.contains(part)),
                "{path:?} lies below a link or file of the same plugin"
            );
        }
        Ok(Self { deletions, targets })
    }
}

impl Resolver {
    fn existing(&self, place: &Path) -> Option<fs::Metadata> {
        fs::symlink_metadata(place)
            .ok()
            .filter(|_| !place.ancestors().any(|part| self.deleted.contains(part)))
    }

    /// Resolves a path, following links in all but its last part.
    fn entry(&mut self, path: &Path) -> Result<PathBuf> {
        match (path.parent(), path.file_name()) {
            (Some(parent), Some(name)) => Ok(self.directory(parent)?.join(name)),
            _ => Ok(self.root.clone()),
        }
    }

    /// Resolves a directory, which need not exist yet. A link in its place stays, as `/lib` must.
    fn directory(&mut self, path: &Path) -> Result<PathBuf> {
        if let Some(known) = self.directories.get(path) {
            return Ok(known.clone());
        }
        let mut place = self.entry(path)?;
        if self.existing(&place).is_some() {
            place = self.follow(&place).with_context(|| {
                format!(
                    "/{} is no directory, or leads outside the root file system",
                    path.display()
                )
            })?;
        }
        self.directories.insert(path.into(), place.clone());
        Ok(place)
    }

    fn follow(&self, place: &Path) -> Result<PathBuf> {
        let how =
            OpenHow::new().flags(OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC).resolve(
                ResolveFlag::RESOLVE_IN_ROOT
                    | ResolveFlag::RESOLVE_NO_XDEV
                    | ResolveFlag::RESOLVE_NO_MAGICLINKS,
            );
        let directory =
            openat2(&self.root_handle, &Path::new(".").join(place.strip_prefix(&self.root)?), how)?;
        Ok(fs::read_link(format!("/proc/self/fd/{}", directory.as_raw_fd()))?)
    }

    fn target(&mut self, member: &ArchiveMember) -> Result<PathBuf> {
        if member.kind == MemberKind::Directory {
            return self.directory(&member.path);
        }
        let place = self.entry(&member.path)?;
        if let Some(existing) = self.existing(&place) {
            let relinks =
                existing.is_symlink() && matches!(member.kind, MemberKind::Symlink { .. });
            if existing.is_dir() || (!relinks && self.follow(&place).is_ok()) {
                bail!(
                    "/{} is a directory; to replace it, list it under `delete`",
                    member.path.display()
                );
            }
        }
        Ok(place)
    }
}
