//! Files that are written under a name of their own, and then take another file's place.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::{open_to_read, try_lock};

pub const DRAFT_EXTENSION: &str = "new";

/// A draft is locked while it is written. It is removed when dropped, unless it was kept.
pub struct Draft {
    pub path: PathBuf,
    pub file: File,
    is_kept: bool,
}

impl Draft {
    /// Makes an empty file beside `target`. Its mode follows the umask, but is no more open than that
    /// of `predecessor`, if that file exists.
    pub fn create(target: &Path, predecessor: &Path) -> Result<Self> {
        let path = target.with_added_extension(DRAFT_EXTENSION);
        let taken = || {
            let target = target.display();
            format!("another receiver is writing {target}; give each rank a path of its own")
        };
        if fs::symlink_metadata(&path).is_ok() {
            let leftover = File::open(&path);
            if let Ok(leftover) = &leftover {
                ensure!(try_lock(leftover, &path)?, taken());
            }
            // A leftover is removed and not truncated, because it may be a link.
            let _ = fs::remove_file(&path);
        }
        let old = fs::metadata(predecessor).ok();
        let mode = old.as_ref().map_or(0o666, |old| old.mode() & 0o666 | 0o600);
        let file = File::options().read(true).write(true).create_new(true).mode(mode).open(&path);
        ensure!(
            !file.as_ref().is_err_and(|error| error.kind() == ErrorKind::AlreadyExists),
            taken()
        );
        let file = file.with_context(|| format!("cannot make {}", path.display()))?;
        ensure!(try_lock(&file, &path)? && names(&path, &file), taken());
        if let Some(old) = old {
            // Only root can keep the owner, and only a member can keep the group.
            let _ = fchown(&file, None, Some(old.gid()));
            let _ = fchown(&file, Some(old.uid()), None);
        }
        Ok(Self { path, file, is_kept: false })
    }

    /// Fails if the draft's name has been removed, or given to another file.
    pub fn check_name(&self) -> Result<()> {
        ensure!(
            names(&self.path, &self.file),
            "{} was removed or replaced while it was written",
            self.path.display()
        );
        Ok(())
    }

    /// Leaves the file under the name that it has, and unlocks it.
    pub fn keep(&mut self) -> Result<()> {
        self.is_kept = true;
        Ok(self.file.unlock()?)
    }

    /// Gives the file the name `target`. A link there is replaced, and not followed. The file stays
    /// locked.
    pub fn replace(&mut self, target: &Path) -> Result<()> {
        self.file.sync_all().with_context(|| format!("cannot write {}", self.path.display()))?;
        self.check_name()?;
        rename(&self.path, target)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if !self.is_kept && names(&self.path, &self.file) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// Returns whether `path` is a name of this file.
pub fn names(path: &Path, file: &File) -> bool {
    let identity = |found: io::Result<fs::Metadata>| found.ok().map(|it| (it.dev(), it.ino()));
    identity(fs::metadata(path)).is_some_and(|named| identity(file.metadata()) == Some(named))
}

/// Returns once the new name would outlast a power cut.
pub fn rename(from: &Path, to: &Path) -> Result<()> {
    fs::rename(from, to).with_context(|| format!("cannot rename {}", from.display()))?;
    let directory = to.parent().filter(|parent| !parent.as_os_str().is_empty());
    let directory = directory.unwrap_or(Path::new("."));
    match open_to_read(directory)?.sync_all() {
        // Some file systems cannot sync a directory.
        Err(error) if error.kind() == ErrorKind::InvalidInput => Ok(()),
        synced => synced.with_context(|| format!("cannot sync {}", directory.display())),
    }
}

pub fn hard_link(file: &Path, name: &Path) -> Result<()> {
    let _ = fs::remove_file(name);
    fs::hard_link(file, name)
        .with_context(|| format!("cannot link {} to {}", name.display(), file.display()))
}

/// Returns whether `path` is the only name of a regular file.
pub fn is_unshared(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|found| found.is_file() && found.nlink() == 1)
}

/// Replaces a symbolic or hard link by a copy, so that writes leave the file's other names alone.
pub fn unshare(path: &Path) -> Result<()> {
    if is_unshared(path) {
        return Ok(());
    }
    let mut copy = Draft::create(path, path)?;
    io::copy(&mut open_to_read(path)?, &mut copy.file)
        .with_context(|| format!("cannot copy {}", path.display()))?;
    copy.replace(path)
}
