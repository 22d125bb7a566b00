//! The files of one command: its working directory, its home and its `/tmp`.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt, lchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};
use rigboot_spool::JobDirectory;
use rigboot_spool::runs::{FileName, InputFile};
use tempfile::TempDir;

use super::NOBODY;

/// The command finds these two directories at the paths that they have below the top.
pub(super) const PRIVATE: [&str; 2] = ["/tmp", "/var/tmp"];
pub(super) const WORK: &str = "/var/tmp/job";
pub(super) const HOME: &str = "/var/tmp/home";

/// Dropping this value removes all the files.
pub struct WorkDirectory {
    top: TempDir,
    /// Folders that the command sees read-only, each with its name in the working directory.
    pub(super) attached: Vec<(PathBuf, String)>,
}

impl WorkDirectory {
    pub fn new_in(parent: &Path) -> Result<Self> {
        let top = tempfile::Builder::new()
            .prefix("rigboot-job-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in(std::path::absolute(parent)?)
            .with_context(|| format!("cannot write to {}", parent.display()))?;
        let directory = Self { top, attached: Vec::new() };
        for path in PRIVATE.into_iter().chain([WORK, HOME]) {
            directory.make_folder(&directory.outside(path))?;
        }
        Ok(directory)
    }

    /// Returns where a path that the command sees lies for everyone else.
    pub(super) fn outside(&self, inside: &str) -> PathBuf {
        self.top.path().join(inside.trim_start_matches('/'))
    }

    fn make_folder(&self, path: &Path) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        path.ancestors().take_while(|folder| *folder != self.top.path()).try_for_each(give_away)
    }

    /// Creates a file for the command. Call this only before the first command has run, since that
    /// could leave a symbolic link in the way.
    pub fn create(&self, name: &str, executable: bool) -> Result<File> {
        let path = self.outside(WORK).join(name);
        self.make_folder(path.parent().unwrap_or(self.top.path()))?;
        let mode = if executable { 0o700 } else { 0o600 };
        let file =
            OpenOptions::new().write(true).create(true).truncate(true).mode(mode).open(&path)?;
        give_away(&path)?;
        Ok(file)
    }

    /// Copies files from the spool. With links, a command could change what the spool holds.
    pub fn fill<'a>(
        &self,
        job: &JobDirectory,
        folder: &str,
        files: impl IntoIterator<Item = (&'a FileName, InputFile)>,
    ) -> Result<()> {
        for (name, InputFile { blob, executable }) in files {
            let mut copy = self.create(&format!("{folder}/{name}"), executable)?;
            io::copy(&mut job.open_file(blob.hash)?, &mut copy)?;
        }
        Ok(())
    }

    /// Lets the command read `folder` under this name, without a copy.
    pub fn attach(&mut self, folder: PathBuf, name: &str) -> Result<()> {
        self.make_folder(&self.outside(WORK).join(name))?;
        self.attached.push((std::path::absolute(folder)?, name.into()));
        Ok(())
    }

    /// Opens a file that the command wrote. A symbolic link leads only to the command's own files,
    /// since the caller may read what the command may not.
    pub fn open(&self, name: &str) -> Result<File> {
        // Without `O_NONBLOCK`, opening a named pipe would wait for ever.
        let how = OpenHow::new()
            .flags(OFlag::O_RDONLY | OFlag::O_NONBLOCK | OFlag::O_CLOEXEC)
            .resolve(ResolveFlag::RESOLVE_IN_ROOT);
        let file = openat2(File::open(self.top.path())?, format!("{WORK}/{name}").as_str(), how);
        let file = File::from(file.with_context(|| format!("cannot open {name}"))?);
        ensure!(file.metadata()?.is_file(), "{name} is not a file");
        Ok(file)
    }
}

/// Root's commands run as `nobody`, who must own their files.
fn give_away(path: &Path) -> io::Result<()> {
    match nix::unistd::geteuid().is_root() {
        true => lchown(path, Some(NOBODY), Some(NOBODY)),
        false => Ok(()),
    }
}

impl Drop for WorkDirectory {
    /// A command may leave read-only folders, as Go's module cache does, and their owner could not
    /// empty them.
    fn drop(&mut self) {
        let folders = walkdir::WalkDir::new(self.top.path()).into_iter().flatten();
        if !nix::unistd::geteuid().is_root() {
            for folder in folders.filter(|entry| entry.file_type().is_dir()) {
                let _ = fs::set_permissions(folder.path(), Permissions::from_mode(0o700));
            }
        }
    }
}
