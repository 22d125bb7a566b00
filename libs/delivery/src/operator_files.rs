//! Commands edit the operator's configuration one at a time, and leave it the operator's.

use std::fs::{self, File, Metadata, Permissions, TryLockError};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rigboot_formats::megabytes;
use rigboot_formats::text::MAX_TEXT_BYTES;

use crate::files::{self, LOCK_NAME};

/// The right to edit a configuration directory. Take it before reading what will be changed.
pub struct EditLock {
    path: PathBuf,
    _file: File,
}

impl EditLock {
    /// Waits for any other edit to end.
    pub fn take(directory: &Path) -> Result<Self> {
        let path = directory.join(LOCK_NAME);
        let mut has_waited = false;
        let mut take = || -> Result<File> {
            let owner = create_folders(directory)?;
            loop {
                let file = files::lock_file_in(directory)?;
                let _ = fchown(&file, Some(owner.uid()), Some(owner.gid()));
                match file.try_lock() {
                    Err(TryLockError::WouldBlock) => {
                        if !std::mem::replace(&mut has_waited, true) {
                            eprintln!("waiting for another edit of {}", directory.display());
                        }
                        file.lock()?;
                    }
                    outcome => outcome?,
                }
                // The holder before this one has removed the file that it had locked.
                if file.metadata()?.nlink() > 0 {
                    return Ok(file);
                }
            }
        };
        let file = take().with_context(|| format!("cannot edit {}", directory.display()))?;
        Ok(Self { path, _file: file })
    }

    /// Replaces a file, or the file that a link leads to. The command may run under sudo, so a file
    /// keeps its owner and mode, and a new one takes the owner of its folder.
    pub fn write(&self, path: &Path, usual_mode: u32, contents: &[u8]) -> Result<()> {
        ensure!(
            contents.len() as u64 <= MAX_TEXT_BYTES,
            "{} would be larger than the limit of {}",
            path.display(),
            megabytes(MAX_TEXT_BYTES)
        );
        let path = fs::canonicalize(path).unwrap_or(path.into());
        let (mode, owner) = match fs::metadata(&path) {
            Ok(before) => (before.mode() & 0o777, before),
            Err(_) => (usual_mode, create_folders(path.parent().context("it has no folder")?)?),
        };
        files::replace_with(&path, mode, |draft| {
            // Only root may give files away, and for others they are theirs already.
            let _ = fchown(&*draft, Some(owner.uid()), Some(owner.gid()));
            Ok(std::io::Write::write_all(draft, contents)?)
        })
    }
}

/// The file goes before its lock does, so that version control never sees it.
impl Drop for EditLock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// The head runs as another user, so new folders are open to all whatever the umask says.
fn create_folders(folder: &Path) -> Result<Metadata> {
    let new = Vec::from_iter(folder.ancestors().take_while(|part| !part.exists()));
    let owner = fs::metadata(folder.ancestors().nth(new.len()).context("the path has no root")?)?;
    fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
    for part in new {
        fs::set_permissions(part, Permissions::from_mode(0o755))?;
        let _ = chown(part, Some(owner.uid()), Some(owner.gid()));
    }
    Ok(owner)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn edits_at_the_same_time_all_last_and_leave_no_lock_file() {
        let data = tempfile::tempdir().unwrap();
        let directory = data.path().join("config");
        let path = directory.join("count");
        let add_one = || {
            let lock = EditLock::take(&directory).unwrap();
            let before = fs::read_to_string(&path).unwrap_or_default();
            lock.write(&path, 0o644, format!("{before}1").as_bytes()).unwrap();
        };
        std::thread::scope(|scope| (0..16).for_each(|_| drop(scope.spawn(add_one))));
        assert_eq!(fs::read_to_string(&path).unwrap().len(), 16);
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 1);
    }

    #[test]
    fn a_link_and_a_mode_are_kept_and_a_file_that_is_too_large_is_not_written() {
        let directory = tempfile::tempdir().unwrap();
        let (link, real) = (directory.path().join("link"), directory.path().join("real"));
        files::replace(&real, 0o640, "old").unwrap();
        symlink("real", &link).unwrap();
        let lock = EditLock::take(directory.path()).unwrap();
        lock.write(&link, 0o644, b"new").unwrap();
        assert!(lock.write(&link, 0o644, &vec![0; MAX_TEXT_BYTES as usize + 1]).is_err());
        assert_eq!(fs::read_to_string(&real).unwrap(), "new");
        assert_eq!(real.metadata().unwrap().mode() & 0o777, 0o640);
    }
}
