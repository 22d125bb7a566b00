//! Files that are either whole or absent, whenever the power fails.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;

use crate::drafts::{DraftFile, folder_of};

/// Replaces `path` with what `fill` writes, creating its directory if need be.
pub fn replace_with(
    path: &Path,
    mode: u32,
    fill: impl FnOnce(&mut File) -> Result<()>,
) -> Result<()> {
    let write = || -> Result<()> {
        fs::create_dir_all(folder_of(path))?;
        let mut draft = DraftFile::new_in(folder_of(path))?;
        fill(&mut draft.file)?;
        draft.file.set_permissions(Permissions::from_mode(mode))?;
        Ok(draft.replace(path)?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

pub fn replace(path: impl AsRef<Path>, mode: u32, contents: impl AsRef<[u8]>) -> Result<()> {
    replace_with(path.as_ref(), mode, |file| Ok(file.write_all(contents.as_ref())?))
}

/// The file by which a folder is locked.
pub const LOCK_NAME: &str = ".lock";

/// Opens a folder's lock file. A lock on the folder itself could be held by anyone who can list it.
pub fn lock_file_in(folder: &Path) -> std::io::Result<File> {
    File::options().create(true).append(true).mode(0o600).open(folder.join(LOCK_NAME))
}

pub fn read_json<T: DeserializeOwned>(path: impl AsRef<Path>) -> Result<T> {
    let read = || -> Result<T> { Ok(serde_json::from_slice(&fs::read(&path)?)?) };
    read().with_context(|| format!("cannot read {}", path.as_ref().display()))
}
