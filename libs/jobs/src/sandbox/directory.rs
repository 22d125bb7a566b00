//! The files of one command: its working directory, its home and its `/tmp`.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt, lchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};
use rigboot_spool::JobDirectory;
use rigboot_spool::reserve::{NoRoom, require_room};
use rigboot_spool::runs::{FileName, InputFile, InputPack};
use tempfile::TempDir;

use super::RunAs;

/// The command finds these two directories at the paths that they have below the top.
pub(super) const PRIVATE: [&str; 2] = ["/tmp", "/var/tmp"];
pub(super) const WORK: &str = "/var/tmp/job";
pub(super) const HOME: &str = "/var/tmp/home";

/// Dropping this value removes all the files.
pub struct WorkDirectory {
    top: TempDir,
    /// Folders that the command sees read-only, each with its name in the working directory.
    pub(super) attached: Vec<(PathBuf, String)>,
    /// A command that root starts runs as this user, who must own its files.
    pub(super) user: RunAs,
}

impl WorkDirectory {
    pub fn new_in(parent: &Path) -> Result<Self> {
        Self::for_user(parent, RunAs::default())
    }

    pub(super) fn for_user(parent: &Path, user: RunAs) -> Result<Self> {
        let top = tempfile::Builder::new()
            .prefix("rigboot-job-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in(std::path::absolute(parent)?)
            .with_context(|| format!("cannot write to {}", parent.display()))?;
        let directory = Self { top, attached: Vec::new(), user };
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
        let mut folders = path.ancestors().take_while(|folder| *folder != self.top.path());
        folders.try_for_each(|folder| self.give_away(folder))
    }

    fn give_away(&self, path: &Path) -> io::Result<()> {
        match nix::unistd::geteuid().is_root() {
            true => lchown(path, Some(self.user.uid), Some(self.user.gid)),
            false => Ok(()),
        }
    }

    /// Creates a file for the command. Call this only before the first command has run, since that
    /// could leave a symbolic link in the way.
    pub fn create(&self, name: &str, executable: bool) -> Result<File> {
        let path = self.outside(WORK).join(name);
        let mode = if executable { 0o700 } else { 0o600 };
        let mut options = OpenOptions::new();
        options.write(true).create(true).truncate(true).mode(mode);
        let file = options.open(&path).or_else(|_| {
            self.make_folder(path.parent().unwrap_or(self.top.path()))?;
            options.open(&path)
        })?;
        self.give_away(&path)?;
        Ok(file)
    }

    /// Returns a file without a name, on the directory's file system.
    pub fn scratch_file(&self) -> Result<File> {
        Ok(tempfile::tempfile_in(self.top.path())?)
    }

    /// Creates the files of a pack, whose bytes come from `source`. A user has made the pack, so
    /// only plain files with good names pass.
    pub fn unpack(&self, pack: InputPack, source: impl Read) -> Result<()> {
        let mut archive = tar::Archive::new(io::BufReader::with_capacity(1 << 16, source));
        for (entry, place) in archive.entries()?.zip(0..) {
            let mut entry = entry?;
            let name: FileName = str::from_utf8(&entry.path_bytes())?.parse()?;
            let is_plain = entry.header().entry_type() == tar::EntryType::Regular;
            ensure!(is_plain && place < pack.files, "{name} does not belong among the inputs");
            let mut file = self.create(name.as_str(), entry.header().mode()? & 0o100 != 0)?;
            io::copy(&mut entry, &mut file).with_context(|| format!("cannot write {name}"))?;
        }
        Ok(())
    }

    /// Returns the paths of all that the command has left in its directory, but for folders.
    pub(super) fn paths(&self) -> impl Iterator<Item = Result<PathBuf>> {
        let top = self.outside(WORK);
        let entries = walkdir::WalkDir::new(&top).follow_root_links(false).min_depth(1).into_iter();
        // A folder that the command has closed looks empty, as a closed file looks absent.
        (entries.flatten().filter(|entry| !entry.file_type().is_dir()))
            .map(move |entry| Ok(entry.path().strip_prefix(&top)?.into()))
    }

    /// Returns once the directory's disk has less free than its reserve.
    pub(super) async fn cuts_into_reserve(&self) {
        while !require_room(self.top.path(), 0).is_err_and(|error| error.is::<NoRoom>()) {
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
        }
    }

    pub(super) fn has_folder(&self, name: &FileName) -> bool {
        self.open_any(name.as_str()).is_ok_and(|found| found.metadata().is_ok_and(|it| it.is_dir()))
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
        let file = self.open_any(name)?;
        ensure!(file.metadata()?.is_file(), "{name} is not a file");
        Ok(file)
    }

    fn open_any(&self, name: &str) -> Result<File> {
        // Without `O_NONBLOCK`, opening a named pipe would wait for ever.
        let how = OpenHow::new()
            .flags(OFlag::O_RDONLY | OFlag::O_NONBLOCK | OFlag::O_CLOEXEC)
            .resolve(ResolveFlag::RESOLVE_IN_ROOT);
        let file = openat2(File::open(self.top.path())?, format!("{WORK}/{name}").as_str(), how);
        Ok(File::from(file.with_context(|| format!("cannot open {name}"))?))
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
