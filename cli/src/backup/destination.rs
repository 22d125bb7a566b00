//! Where a backup goes. A file is replaced once the backup is whole, and all else is written to.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{BufWriter, ErrorKind, IsTerminal, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rigboot_delivery::{drafts, files};
use rigboot_formats::DataDir;

pub enum Destination {
    /// This path has no links in it.
    File(PathBuf),
    Stream(File),
}

/// Returns where `path` leads, also if the end of it does not exist yet. It must have no loop.
fn resolve(path: &Path) -> std::io::Result<PathBuf> {
    let folder = drafts::folder_of(path);
    match (fs::canonicalize(path), path.file_name()) {
        (Err(error), Some(name)) if error.kind() == ErrorKind::NotFound => {
            match fs::read_link(path) {
                Ok(target) => resolve(&folder.join(target)),
                Err(_) => Ok(resolve(folder)?.join(name)),
            }
        }
        (outcome, _) => outcome,
    }
}

impl Destination {
    pub fn open(path: &Path, data: &DataDir, is_encrypted: bool) -> Result<Self> {
        let output = File::from(std::io::stdout().as_fd().try_clone_to_owned()?);
        if path == "-" {
            return Self::stream(output, is_encrypted);
        }
        let cannot_write = || format!("cannot write {}", path.display());
        // The kernel follows the links here, and refuses a loop or a stranger's link in `/tmp`.
        let existing = match fs::metadata(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            existing => Some(existing.with_context(cannot_write)?),
        };
        let identity = |own: &Metadata| (own.dev(), own.ino());
        if existing.as_ref().map(identity) == Some(identity(&output.metadata()?)) {
            return Self::stream(output, is_encrypted);
        }
        // A file that has been deleted can still be named, as `/dev/fd/3` for example.
        if existing.is_some_and(|own| !own.is_file() || own.nlink() == 0) {
            // With `create`, the kernel refuses a stranger's pipe in `/tmp` too.
            let opened =
                File::options().write(true).create(true).truncate(true).mode(0o600).open(path);
            return Self::stream(opened.with_context(cannot_write)?, is_encrypted);
        }
        let file = resolve(path).with_context(cannot_write)?;
        let mut parts = data.backed_up_parts().into_iter().filter_map(|part| resolve(&part).ok());
        ensure!(
            !parts.any(|part| file.starts_with(part)),
            "a backup would hold itself there; choose another place"
        );
        Ok(Self::File(file))
    }

    fn stream(out: File, is_encrypted: bool) -> Result<Self> {
        ensure!(!out.is_terminal(), "a backup is no text; send it to a file or a pipe");
        ensure!(
            close_to_others(&out)? || is_encrypted,
            "others can open the output file, and its mode cannot be changed; \
             set `umask 077` first, or give --recipient"
        );
        Ok(Self::Stream(out))
    }

    pub fn write(self, fill: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
        match self {
            Self::File(path) => {
                drafts::sweep(drafts::folder_of(&path));
                files::replace_with(&path, 0o600, |out| fill(out))
            }
            Self::Stream(out) => {
                fill(&mut BufWriter::new(&out))?;
                let kind = out.metadata()?.file_type();
                if kind.is_file() || kind.is_block_device() {
                    out.sync_all()?;
                }
                Ok(())
            }
        }
    }
}

/// The shell makes the file of `backup - >FILE` under its own umask. Returns false if `out` is a
/// file that stays open to others.
fn close_to_others(out: &File) -> Result<bool> {
    let is_open =
        || out.metadata().map(|own| own.is_file() && own.permissions().mode() & 0o077 != 0);
    if is_open()? {
        // Some file systems report success and change nothing, so only the new mode counts.
        let _ = out.set_permissions(Permissions::from_mode(0o600));
    }
    Ok(!is_open()?)
}
