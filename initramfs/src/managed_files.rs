//! Writes the operator's files over those of the image and the plugins, and keeps the originals. So
//! settings can be applied again, and a file that is withdrawn leaves no trace.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rigboot_delivery::files;
use serde::{Deserialize, Serialize};

const ORIGINALS: &str = "/run/rigboot/originals.json";

#[derive(Serialize, Deserialize)]
enum Original {
    Absent,
    File { mode: u32, contents: Vec<u8> },
    Link(PathBuf),
}

pub struct ManagedFiles {
    root: PathBuf,
    originals: BTreeMap<String, Original>,
    written: BTreeSet<String>,
}

impl ManagedFiles {
    pub fn begin(root: impl AsRef<Path>) -> Result<Self> {
        let mut managed = Self {
            root: root.as_ref().into(),
            originals: BTreeMap::new(),
            written: BTreeSet::new(),
        };
        if managed.real_path(ORIGINALS).exists() {
            managed.originals = files::read_json(managed.real_path(ORIGINALS))?;
        }
        Ok(managed)
    }

    fn real_path(&self, path: &str) -> PathBuf {
        self.root.join(path.trim_start_matches('/'))
    }

    fn remember(&self) -> Result<()> {
        files::replace(self.real_path(ORIGINALS), 0o600, serde_json::to_vec(&self.originals)?)
    }

    /// Reads the file at `path`, without whatever an earlier run of the settings put there.
    pub fn read(&self, path: &str) -> Vec<u8> {
        match self.originals.get(path).filter(|_| !self.written.contains(path)) {
            None => fs::read(self.real_path(path)).unwrap_or_default(),
            Some(Original::File { contents, .. }) => contents.clone(),
            Some(Original::Link(target)) => {
                fs::read(self.real_path(path).with_file_name(target)).unwrap_or_default()
            }
            Some(Original::Absent) => Vec::new(),
        }
    }

    /// Keeps the original, and returns the path to write to.
    fn take_over(&mut self, path: &str) -> Result<PathBuf> {
        let place = self.real_path(path);
        if !self.originals.contains_key(path) {
            let original = original_at(&place).with_context(|| format!("cannot replace {path}"))?;
            self.originals.insert(path.into(), original);
            self.remember()?;
        }
        self.written.insert(path.into());
        Ok(place)
    }

    pub fn write(&mut self, path: &str, mode: u32, contents: impl AsRef<[u8]>) -> Result<()> {
        files::replace(self.take_over(path)?, mode, contents)
    }

    pub fn link(&mut self, path: &str, target: &str) -> Result<()> {
        let place = self.take_over(path)?;
        let folder = place.parent().context("a link needs a folder")?;
        fs::create_dir_all(folder)?;
        let draft = tempfile::Builder::new().make_in(folder, |draft| symlink(target, draft))?;
        draft.persist(&place).with_context(|| format!("cannot link {path}"))
    }

    pub fn append(&mut self, path: &str, mode: u32, lines: &str) -> Result<()> {
        let mut text = self.read(path);
        if text.last().is_some_and(|&last| last != b'\n') {
            text.push(b'\n');
        }
        text.extend(lines.as_bytes());
        self.write(path, mode, text)
    }

    /// Restores the originals of the files that an earlier run wrote and this run did not.
    pub fn finish(mut self) -> Result<()> {
        let (kept, withdrawn): (_, BTreeMap<_, _>) = std::mem::take(&mut self.originals)
            .into_iter()
            .partition(|(path, _)| self.written.contains(path));
        for (path, original) in withdrawn {
            let place = self.real_path(&path);
            // Someone on the node may have removed it already.
            let _ = fs::remove_file(&place);
            match original {
                Original::Absent => {}
                Original::File { mode, contents } => files::replace(place, mode, contents)?,
                Original::Link(target) => symlink(target, place)?,
            }
        }
        self.originals = kept;
        self.remember()
    }
}

fn original_at(place: &Path) -> std::io::Result<Original> {
    match fs::symlink_metadata(place) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Original::Absent),
        Ok(status) if status.is_symlink() => fs::read_link(place).map(Original::Link),
        status => {
            Ok(Original::File { mode: status?.permissions().mode(), contents: fs::read(place)? })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_second_run_starts_from_the_originals_and_withdraws_the_rest() {
        let root = tempfile::tempdir().unwrap();
        let text = |name| fs::read_to_string(root.path().join(name)).ok();
        fs::write(root.path().join("keys"), "image").unwrap();
        symlink("keys", root.path().join("link")).unwrap();

        let mut first = ManagedFiles::begin(root.path()).unwrap();
        first.append("/keys", 0o600, "old\n").unwrap();
        first.write("/link", 0o644, "covered").unwrap();
        first.write("/etc/new", 0o644, "new").unwrap();
        first.link("/etc/wants/unit", "../new").unwrap();
        first.finish().unwrap();
        assert_eq!(text("etc/wants/unit").unwrap(), "new");
        assert_eq!(
            [text("keys"), text("link")],
            [Some("image\nold\n".into()), Some("covered".into())]
        );

        let mut second = ManagedFiles::begin(root.path()).unwrap();
        second.append("/keys", 0o600, "new\n").unwrap();
        second.finish().unwrap();
        assert_eq!([text("link"), text("etc/new")], [Some("image\nnew\n".into()), None]);
        assert!(!root.path().join("etc/wants/unit").is_symlink());
    }
}
