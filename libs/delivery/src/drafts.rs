//! Files and folders that are still being written, and that must not outlast a killed writer.
//!
//! A draft file has no name until it is whole, so the kernel frees it however its writer ends. A
//! folder needs a name, and so does a file on NFS. Their writer holds a lock on them, by which
//! [`sweep`] tells them from the drafts of a writer that has died.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::Path;

use nix::fcntl::{AT_FDCWD, AtFlags, OFlag};
use tempfile::{TempDir, TempPath};

const PREFIX: &str = ".rigboot-draft-";

pub fn is_draft(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(PREFIX.as_bytes())
}

fn namer() -> tempfile::Builder<'static, 'static> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(PREFIX);
    builder
}

/// Returns false if a sweep has removed the new draft before it was locked.
fn hold(draft: &File) -> io::Result<bool> {
    // On a file system without locks, no sweep removes a draft either.
    let _ = draft.lock();
    Ok(draft.metadata()?.nlink() > 0)
}

/// Only its owner may open a new draft.
pub struct DraftFile {
    name: Option<TempPath>,
    pub file: File,
}

impl DraftFile {
    pub fn new_in(folder: &Path) -> io::Result<Self> {
        let mut options = File::options();
        options.read(true).write(true).mode(0o600).custom_flags(OFlag::O_TMPFILE.bits());
        match options.open(folder) {
            Ok(file) => Ok(Self { name: None, file }),
            Err(_) => Self::named_in(folder),
        }
    }

    fn named_in(folder: &Path) -> io::Result<Self> {
        sweep(folder);
        loop {
            let (file, name) = namer().tempfile_in(folder)?.into_parts();
            if hold(&file)? {
                return Ok(Self { name: Some(name), file });
            }
        }
    }

    /// Syncs the draft, and puts it in the place of `path`, which must be in the draft's folder.
    pub fn replace(mut self, path: &Path) -> io::Result<()> {
        let folder = folder_of(path);
        self.file.sync_all()?;
        match self.name.take().map_or_else(|| self.link_into(folder), Ok) {
            Ok(name) => name.persist(path)?,
            // `/proc` may not be mounted, and a security module may forbid the link.
            Err(_) => return self.named_copy_in(folder)?.replace(path),
        }
        File::open(folder)?.sync_all()
    }

    /// A link cannot replace a file, so the draft has a name of its own for a moment.
    fn link_into(&self, folder: &Path) -> io::Result<TempPath> {
        let _ = self.file.lock();
        let source = format!("/proc/self/fd/{}", self.file.as_raw_fd());
        let follow = AtFlags::AT_SYMLINK_FOLLOW;
        let link =
            |name: &Path| Ok(nix::unistd::linkat(AT_FDCWD, &*source, AT_FDCWD, name, follow)?);
        Ok(namer().make_in(folder, link)?.into_temp_path())
    }

    fn named_copy_in(&mut self, folder: &Path) -> io::Result<Self> {
        let mut copy = Self::named_in(folder)?;
        self.file.rewind()?;
        io::copy(&mut self.file, &mut copy.file)?;
        let model = self.file.metadata()?;
        fchown(&copy.file, Some(model.uid()), Some(model.gid()))?;
        copy.file.set_permissions(model.permissions())?;
        Ok(copy)
    }
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// A private folder that is removed when it is dropped, or else by a later sweep.
pub struct DraftFolder {
    folder: TempDir,
    _in_use: File,
}

impl DraftFolder {
    pub fn new_in(parent: &Path) -> io::Result<Self> {
        sweep(parent);
        loop {
            let folder = namer().permissions(Permissions::from_mode(0o700)).tempdir_in(parent)?;
            match File::open(&folder) {
                Ok(in_use) if hold(&in_use)? => return Ok(Self { folder, _in_use: in_use }),
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }
}

/// Removes the drafts in `folder` whose writers have died, as far as this user may.
pub fn sweep(folder: &Path) {
    remove_unlocked(folder, is_draft);
}

/// Does as [`sweep`], and also removes what the first release left, under names such as
/// `.tmpa1B2c3`. Other programs use such names too, so only Rigboot may write to `folder`.
pub fn sweep_own(folder: &Path) {
    let is_random = |rest: &str| rest.len() == 6 && rest.chars().all(|c| c.is_ascii_alphanumeric());
    remove_unlocked(folder, |name| {
        is_draft(name) || name.to_string_lossy().strip_prefix(".tmp").is_some_and(is_random)
    });
}

fn remove_unlocked(folder: &Path, is_chosen: impl Fn(&OsStr) -> bool) {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    for path in entries.filter(|entry| is_chosen(&entry.file_name())).map(|entry| entry.path()) {
        // In a shared folder, someone else may have given this name to a link or a pipe.
        let flags = OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK;
        if let Ok(draft) = File::options().read(true).custom_flags(flags.bits()).open(&path)
            && draft.try_lock_shared().is_ok()
        {
            let _ = fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn names(folder: &TempDir) -> Vec<String> {
        let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name());
        let mut names = Vec::from_iter(entries.map(|name| name.into_string().unwrap()));
        names.sort();
        names
    }

    #[test]
    fn each_kind_of_draft_replaces_its_file_with_its_contents_and_mode() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        for kind in ["usual", "named", "copied"] {
            let open = if kind == "named" { DraftFile::named_in } else { DraftFile::new_in };
            let mut draft = open(folder.path()).unwrap();
            draft.file.write_all(kind.as_bytes()).unwrap();
            draft.file.set_permissions(Permissions::from_mode(0o440)).unwrap();
            if kind == "copied" {
                draft = draft.named_copy_in(folder.path()).unwrap();
            }
            draft.replace(&path).unwrap();
            assert_eq!(fs::read_to_string(&path).unwrap(), kind);
            assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o440);
            assert_eq!(names(&folder), ["file"]);
        }
    }

    #[test]
    fn a_sweep_removes_the_drafts_of_dead_writers_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let live = (DraftFile::named_in(folder.path()), DraftFolder::new_in(folder.path()));
        for name in [".tmpa1B2c3", ".tmpfiles"] {
            fs::write(folder.path().join(name), "").unwrap();
        }
        let before = names(&folder);
        assert_eq!(before.len(), 4);
        fs::write(folder.path().join(".rigboot-draft-file"), "").unwrap();
        fs::create_dir_all(folder.path().join(".rigboot-draft-folder/state")).unwrap();
        sweep(folder.path());
        assert_eq!(names(&folder), before);
        drop(live);
        sweep_own(folder.path());
        assert_eq!(names(&folder), [".tmpfiles"]);
    }
}
