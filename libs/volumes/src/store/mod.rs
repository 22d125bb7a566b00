//! The head's `artifacts/volumes/` directory.
//!
//! A volume's folder holds three files for each version, `HASH.squashfs`, `HASH.index` and
//! `HASH.json`, and a copy of the current version's record as `current.json`. A record is written
//! after its files, so a build that dies leaves the version before in place.

mod access;

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rigboot_delivery::files;
use rigboot_formats::version::V1;
use rigboot_formats::volume::{Description, MAX_VOLUME_BYTES, MAX_VOLUMES, Version, VersionId};
use rigboot_formats::{DataDir, Name, megabytes};
use tempfile::TempDir;

use crate::index;

const CURRENT: &str = "current.json";
/// No volume's name starts with a dot.
const DRAFT_PREFIX: &str = ".draft-";
const SQUASHFS: &str = "squashfs";
const INDEX: &str = "index";
const RECORD: &str = "json";

#[derive(Clone, Debug)]
pub struct VolumeStore {
    root: PathBuf,
    data: DataDir,
    /// The UID of the user whose volumes alone this store may change.
    user: Option<u32>,
}

#[derive(Debug, thiserror::Error)]
#[error("volume {name} belongs to {owner}, and only its owner or an admin may change it")]
pub struct NotOwner {
    name: Name,
    owner: String,
}

/// A folder in which a build works. It is removed when it is dropped, or else by the next build or
/// collection.
pub struct Draft {
    folder: TempDir,
    _in_use: File,
}

impl Draft {
    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// The build writes its SquashFS here.
    pub fn squashfs(&self) -> PathBuf {
        self.path().join(SQUASHFS)
    }
}

impl VolumeStore {
    pub fn in_data_dir(data: impl Into<DataDir>) -> Self {
        let data = data.into();
        Self { root: data.volumes(), data, user: None }
    }

    /// Returns a store that fails with [`NotOwner`] to replace or remove anybody else's volume.
    pub fn for_user(self, uid: u32) -> Self {
        Self { user: Some(uid), ..self }
    }

    pub fn may_change(&self, version: &Version) -> bool {
        self.user.is_none() || self.user == owners_uid(version)
    }

    /// A build calls this before its long work. Each change checks again, under the lock.
    pub fn require_right_to(&self, name: &Name) -> Result<()> {
        // The operator may replace even a damaged record.
        let current = if self.user.is_some() { self.current(name)? } else { None };
        let Some(foreign) = current.filter(|version| !self.may_change(version)) else {
            return Ok(());
        };
        let owner = foreign.description.owner.map_or("the operator".into(), |owner| owner.name);
        Err(NotOwner { name: name.clone(), owner }.into())
    }

    fn path(&self, id: &VersionId, extension: &str) -> PathBuf {
        self.root.join(id.name.as_str()).join(format!("{}.{extension}", id.hash))
    }

    pub fn squashfs_path(&self, id: &VersionId) -> PathBuf {
        self.path(id, SQUASHFS)
    }

    pub fn index_path(&self, id: &VersionId) -> PathBuf {
        self.path(id, INDEX)
    }

    pub fn record_path(&self, id: &VersionId) -> PathBuf {
        self.path(id, RECORD)
    }

    pub fn current_path(&self, name: &Name) -> PathBuf {
        self.root.join(name.as_str()).join(CURRENT)
    }

    /// Returns the version that the name stands for, if the volume exists.
    pub fn current(&self, name: &Name) -> Result<Option<Version>> {
        read_if_there(&self.current_path(name))
    }

    pub fn require_current(&self, name: &Name) -> Result<Version> {
        self.current(name)?
            .with_context(|| format!("there is no volume named {name}; see `rigboot volume list`"))
    }

    /// Returns a version, also an old one or one of a removed volume, until it is collected.
    pub fn version(&self, id: &VersionId) -> Result<Option<Version>> {
        read_if_there(&self.path(id, RECORD))
    }

    /// Keeps a version from being collected for as long as the returned file is open.
    pub fn hold(&self, id: &VersionId) -> Result<File> {
        let path = self.squashfs_path(id);
        let file = File::open(&path).or_else(|error| {
            if error.kind() == ErrorKind::PermissionDenied {
                // The process's own entry in /proc has its UID.
                let uid = fs::metadata("/proc/self")?.uid();
                self.version(id)?.iter().try_for_each(|version| version.require_reader(uid))?;
            }
            Err(error).with_context(|| format!("cannot read {}", path.display()))
        })?;
        file.lock_shared()?;
        ensure!(self.version(id)?.is_some(), "version {} is no longer stored", id.short());
        Ok(file)
    }

    /// Returns the names that have a folder. A removed volume keeps its folder until it is
    /// collected.
    pub fn names(&self) -> Result<BTreeSet<Name>> {
        Ok(entries(&self.root)?.iter().filter_map(|entry| entry.parse().ok()).collect())
    }

    /// Returns the current version of each volume, by name.
    pub fn list(&self) -> Result<Vec<Version>> {
        self.names()?.iter().filter_map(|name| self.current(name).transpose()).collect()
    }

    /// Returns all stored versions of a volume, the newest first.
    pub fn versions(&self, name: &Name) -> Result<Vec<Version>> {
        let ids = self.stored_ids(name)?;
        let versions = ids.iter().filter_map(|id| self.version(id).transpose());
        let mut versions = versions.collect::<Result<Vec<_>>>()?;
        versions.sort_by_key(|version| std::cmp::Reverse(version.created_ms));
        Ok(versions)
    }

    /// Returns all stored versions that belong to a user.
    pub fn versions_of(&self, uid: u32) -> Result<Vec<Version>> {
        Ok(self
            .readable_versions()?
            .into_iter()
            .filter(|own| owners_uid(own) == Some(uid))
            .collect())
    }

    /// One damaged record must not stop the work on all other volumes.
    fn readable_versions(&self) -> Result<Vec<Version>> {
        let ids = self.names()?.into_iter().flat_map(|name| self.stored_ids(&name)).flatten();
        Ok(ids.filter_map(|id| self.version(&id).ok()?).collect())
    }

    /// Gives the files of private volumes their owner and their ACL again. A restore keeps neither.
    pub fn mend_access(&self) -> Result<()> {
        for version in self.readable_versions()?.iter().filter(|own| own.description.owner_only) {
            for path in [SQUASHFS, INDEX].map(|part| self.path(&version.id(), part)) {
                let Ok(file) = File::open(&path) else { continue };
                access::set(&file, &version.description, self.head_uid())
                    .with_context(|| format!("cannot set who may read {}", path.display()))?;
            }
        }
        Ok(())
    }

    fn head_uid(&self) -> Option<u32> {
        Some(fs::metadata(self.data.services()).ok()?.uid())
    }

    /// Returns the versions of which any file is stored.
    fn stored_ids(&self, name: &Name) -> Result<BTreeSet<VersionId>> {
        let entries = entries(&self.root.join(name.as_str()))?;
        let hashes = entries.iter().filter_map(|entry| entry.split('.').next()?.parse().ok());
        Ok(hashes.map(|hash| VersionId { name: name.clone(), hash }).collect())
    }

    /// Keeps other writers out. They all hold it only for a moment.
    fn lock(&self) -> Result<File> {
        let lock = fs::create_dir_all(&self.root).and_then(|()| files::lock_file_in(&self.root));
        let lock = lock.with_context(|| format!("cannot write to {}", self.root.display()))?;
        lock.lock()?;
        Ok(lock)
    }

    /// Starts a build, and removes what killed builds have left.
    pub fn draft(&self) -> Result<Draft> {
        let _lock = self.lock()?;
        self.remove_dead_drafts()?;
        let folder = (tempfile::Builder::new().prefix(DRAFT_PREFIX))
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in(&self.root)
            .with_context(|| format!("cannot write to {}", self.root.display()))?;
        let in_use = File::open(folder.path())?;
        in_use.lock()?;
        Ok(Draft { folder, _in_use: in_use })
    }

    /// Removes what killed builds have left.
    pub fn sweep(&self) -> Result<()> {
        let _lock = self.lock()?;
        self.remove_dead_drafts()
    }

    fn remove_dead_drafts(&self) -> Result<()> {
        for name in entries(&self.root)?.iter().filter(|name| name.starts_with(DRAFT_PREFIX)) {
            let path = self.root.join(name);
            // Another user's draft may be closed to this one.
            if File::open(&path).is_ok_and(|folder| folder.try_lock().is_ok()) {
                let _ = fs::remove_dir_all(path);
            }
        }
        Ok(())
    }

    /// Refuses a name for which there is no room. A build calls this before its long work.
    pub fn require_room_for(&self, name: &Name) -> Result<()> {
        let others = self.names()?.into_iter().filter(|other| other != name);
        ensure!(
            others.filter(|other| self.current_path(other).exists()).count() < MAX_VOLUMES,
            "a head holds at most {MAX_VOLUMES} volumes; remove one with `rigboot volume remove`"
        );
        Ok(())
    }

    /// Indexes the draft's SquashFS, and makes it the current version of `name`. Publishing the
    /// same contents again mends damaged files.
    pub fn publish(
        &self,
        draft: Draft,
        name: &Name,
        description: Description,
        created_ms: u64,
    ) -> Result<Version> {
        let contents = File::open(draft.squashfs())?;
        let size = contents.metadata()?.len();
        ensure!(
            size <= MAX_VOLUME_BYTES,
            "the volume takes {}, and the limit is {}",
            megabytes(size),
            megabytes(MAX_VOLUME_BYTES)
        );
        // Others may be able to pass through the draft's folder.
        let mut options = File::options();
        let options = options.read(true).write(true).create_new(true).mode(0o600);
        let index = options.open(draft.path().join(INDEX))?;
        let (squashfs, index_root) =
            index::write(&contents, &index).context("cannot write the volume's index")?;
        for file in [contents, index] {
            access::set(&file, &description, self.head_uid())?;
            file.sync_all()?;
        }
        let name = name.clone();
        let version = Version { format: V1, name, squashfs, index_root, created_ms, description };
        let _lock = self.lock()?;
        self.require_right_to(&version.name)?;
        let folder = self.root.join(version.name.as_str());
        if fs::create_dir(&folder).is_ok() {
            // The head runs as another user, whatever the builder's umask is.
            fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
        }
        for part in [SQUASHFS, INDEX] {
            fs::rename(draft.path().join(part), self.path(&version.id(), part))?;
        }
        self.write_records(&version)?;
        Ok(version)
    }

    /// Makes a stored version the current one, with this record.
    pub fn make_current(&self, version: &Version) -> Result<()> {
        let _lock = self.lock()?;
        self.require_right_to(&version.name)?;
        let id = version.id();
        ensure!(self.version(&id)?.is_some(), "version {} is no longer stored", id.short());
        self.write_records(version)
    }

    fn write_records(&self, version: &Version) -> Result<()> {
        self.require_room_for(&version.name)?;
        let record = serde_json::to_vec_pretty(version)?;
        files::replace(self.path(&version.id(), RECORD), 0o644, &record)?;
        files::replace(self.current_path(&version.name), 0o644, &record)
    }

    /// Takes the name away. The versions stay until they are collected, since jobs may use them.
    pub fn remove(&self, name: &Name) -> Result<()> {
        let _lock = self.lock()?;
        self.require_right_to(name)?;
        let path = self.current_path(name);
        ensure!(path.exists(), "there is no volume named {name}; see `rigboot volume list`");
        fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))
    }

    /// Deletes each version that is not current, spared or held. Returns those versions, each with
    /// the bytes that it took.
    pub fn collect(
        &self,
        is_spared: impl Fn(&VersionId) -> bool,
        dry_run: bool,
    ) -> Result<Vec<(VersionId, u64)>> {
        let mut removed = Vec::new();
        if !self.root.exists() {
            return Ok(removed);
        }
        let _lock = self.lock()?;
        for name in self.names()? {
            let current = self.current(&name)?.map(|version| version.id());
            for id in self.stored_ids(&name)? {
                if current.as_ref() == Some(&id) || is_spared(&id) {
                    continue;
                }
                let squashfs = File::open(self.squashfs_path(&id));
                let is_held =
                    |file: &File| matches!(file.try_lock(), Err(TryLockError::WouldBlock));
                if squashfs.as_ref().is_ok_and(is_held) {
                    continue;
                }
                let mut bytes = 0;
                // The record goes first, so that no record is ever without its files.
                for path in [RECORD, INDEX, SQUASHFS].map(|part| self.path(&id, part)) {
                    let Ok(found) = fs::metadata(&path) else { continue };
                    bytes += found.len();
                    if !dry_run {
                        fs::remove_file(&path)
                            .with_context(|| format!("cannot remove {}", path.display()))?;
                    }
                }
                removed.push((id, bytes));
            }
            if !dry_run {
                // This succeeds only if the folder is empty.
                let _ = fs::remove_dir(self.root.join(name.as_str()));
            }
        }
        if !dry_run {
            self.remove_dead_drafts()?;
        }
        Ok(removed)
    }
}

fn owners_uid(version: &Version) -> Option<u32> {
    version.description.owner.as_ref().map(|owner| owner.uid)
}

fn read_if_there(path: &Path) -> Result<Option<Version>> {
    match files::read_json(path) {
        Err(error)
            if error.downcast_ref().map(std::io::Error::kind) == Some(ErrorKind::NotFound) =>
        {
            Ok(None)
        }
        version => version.map(Some),
    }
}

fn entries(folder: &Path) -> Result<Vec<String>> {
    let listing = match fs::read_dir(folder) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(Vec::new());
        }
        listing => listing.with_context(|| format!("cannot list {}", folder.display()))?,
    };
    listing.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn publish(store: &VolumeStore, name: &Name, contents: &str, at_ms: u64) -> Version {
        let draft = store.draft().unwrap();
        fs::write(draft.squashfs(), contents).unwrap();
        store.publish(draft, name, Description::default(), at_ms).unwrap()
    }

    #[test]
    fn old_and_removed_versions_stay_until_they_are_collected_unless_spared() {
        let data = tempfile::tempdir().unwrap();
        let store = VolumeStore::in_data_dir(data.path());
        let name = Name::default();
        let [first, second, third] =
            [("a", 1), ("b", 2), ("c", 3)].map(|(text, at)| publish(&store, &name, text, at));
        assert_eq!(store.list().unwrap(), std::slice::from_ref(&third));

        let spared = |id: &VersionId| *id == first.id();
        assert_eq!(store.collect(spared, true).unwrap()[0].0, second.id());
        assert_eq!(store.versions(&name).unwrap().len(), 3);
        store.collect(spared, false).unwrap();
        assert_eq!(store.versions(&name).unwrap(), [third, first.clone()]);

        store.remove(&name).unwrap();
        assert_eq!(store.list().unwrap(), []);
        let hold = store.hold(&first.id()).unwrap();
        store.collect(|_| false, false).unwrap();
        assert_eq!(store.version(&first.id()).unwrap(), Some(first));
        drop(hold);
        store.collect(|_| false, false).unwrap();
        assert_eq!(entries(&store.root).unwrap(), [files::LOCK_NAME]);
    }

    #[test]
    fn a_name_that_another_user_takes_during_a_build_stays_theirs() {
        let data = tempfile::tempdir().unwrap();
        let store = VolumeStore::in_data_dir(data.path());
        let (name, users) = (Name::default(), store.clone().for_user(1000));
        users.require_right_to(&name).unwrap();
        let draft = users.draft().unwrap();
        fs::write(draft.squashfs(), "late").unwrap();
        let first = publish(&store, &name, "first", 1);
        let refusal = users.publish(draft, &name, Description::default(), 2).unwrap_err();
        assert!(refusal.is::<NotOwner>());
        assert_eq!(store.versions(&name).unwrap(), [first]);
    }

    #[test]
    fn a_new_build_removes_the_drafts_of_dead_builds_and_of_no_others() {
        let data = tempfile::tempdir().unwrap();
        let store = VolumeStore::in_data_dir(data.path());
        let running = store.draft().unwrap();
        let killed = store.draft().unwrap().folder.keep();
        assert!(killed.exists());
        store.draft().unwrap();
        assert!(running.path().exists() && !killed.exists());
    }
}
