//! The layout of the head's data directory, which `docs/reference/formats.md` describes.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// The one place that knows where each part of a data directory lies. A clone is cheap.
///
/// The files inside `config/`, `cache/` and `jobs/` are named by the code that owns that folder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DataDir(Arc<Path>);

impl DataDir {
    pub fn new(root: impl AsRef<Path>) -> Self {
        Self(root.as_ref().into())
    }

    /// Gives paths without a root, such as `state/rigboot.db`. A backup names its members so.
    pub fn relative() -> Self {
        Self::new("")
    }

    /// The same directory, for use by a program that has another working directory.
    pub fn absolute(&self) -> std::io::Result<Self> {
        std::path::absolute(self.root()).map(Self::new)
    }

    pub fn root(&self) -> &Path {
        &self.0
    }

    /// The operator's configuration.
    pub fn config(&self) -> PathBuf {
        self.0.join("config")
    }

    /// The main configuration file.
    pub fn settings_file(&self) -> PathBuf {
        self.config().join("rigboot.toml")
    }

    /// Says whether the main configuration file is missing or empty.
    pub fn lacks_settings(&self) -> bool {
        !self.settings_file().metadata().is_ok_and(|file| file.len() > 0)
    }

    pub fn authorized_keys(&self) -> PathBuf {
        self.config().join("authorized_keys")
    }

    /// The operator's own lines for Slurm's configuration.
    pub fn site_slurm_conf(&self) -> PathBuf {
        self.config().join("slurm.conf")
    }

    /// What the builders have made.
    pub fn artifacts(&self) -> PathBuf {
        self.0.join("artifacts")
    }

    pub fn blobs(&self) -> PathBuf {
        self.artifacts().join("blobs")
    }

    pub fn image_manifests(&self) -> PathBuf {
        self.artifacts().join("images")
    }

    pub fn plugin_manifests(&self) -> PathBuf {
        self.artifacts().join("plugins")
    }

    /// The records of the profile from which each image was built.
    pub fn image_origins(&self) -> PathBuf {
        self.artifacts().join("origins")
    }

    /// The volumes, each in a folder of its name.
    pub fn volumes(&self) -> PathBuf {
        self.artifacts().join("volumes")
    }

    /// The builders' cache, which is safe to delete.
    pub fn cache(&self) -> PathBuf {
        self.0.join("cache")
    }

    /// The parts that a backup holds. A restore moves them into place in this order, so that it
    /// leaves nothing that a head would serve from if it is cut off.
    pub fn backed_up_parts(&self) -> [PathBuf; 3] {
        [self.config(), self.artifacts(), self.state()]
    }

    /// A restore unpacks each part into a data directory inside that `part`, since under Compose
    /// each part is a file system of its own.
    pub fn staging_in(part: &Path) -> Self {
        Self::new(part.join(".restoring"))
    }

    /// This file exists while a restore moves the parts into place. It names the backup.
    pub fn restore_mark(&self) -> PathBuf {
        Self::staging_in(&self.state()).0.join("checked")
    }

    /// What only the running head writes.
    pub fn state(&self) -> PathBuf {
        self.0.join("state")
    }

    pub fn database(&self) -> PathBuf {
        self.state().join("rigboot.db")
    }

    /// SQLite's write-ahead log, which holds the database's newest changes.
    pub fn database_log(&self) -> PathBuf {
        self.state().join("rigboot.db-wal")
    }

    /// SQLite's index of that log.
    pub fn database_log_index(&self) -> PathBuf {
        self.state().join("rigboot.db-shm")
    }

    /// A running head holds a lock on this file.
    pub fn head_lock(&self) -> PathBuf {
        self.state().join("lock")
    }

    pub fn keys(&self) -> PathBuf {
        self.state().join("keys")
    }

    pub fn signing_key(&self) -> PathBuf {
        self.keys().join("signing.key")
    }

    pub fn tls_key(&self) -> PathBuf {
        self.keys().join("tls.key")
    }

    /// The head's own certificate for the API, with its key.
    pub fn api_certificate(&self) -> PathBuf {
        self.keys().join("api.pem")
    }

    pub fn api_socket(&self) -> PathBuf {
        self.state().join("api.sock")
    }

    /// A tar of the last configuration that the head accepted.
    pub fn last_good_config(&self) -> PathBuf {
        self.state().join("last-good-config.tar")
    }

    /// The nodes' logs.
    pub fn logs(&self) -> PathBuf {
        self.state().join("logs")
    }

    /// The records of what jobs have read from volumes. They are safe to delete.
    pub fn traces(&self) -> PathBuf {
        self.state().join("traces")
    }

    /// The versions of volumes that nodes had mounted when the head last looked.
    pub fn mounted_volumes(&self) -> PathBuf {
        self.state().join("mounted-volumes.json")
    }

    /// The job spool.
    pub fn jobs(&self) -> PathBuf {
        self.0.join("jobs")
    }

    /// The private files of Slurm and munge.
    pub fn slurm(&self) -> PathBuf {
        self.0.join("slurm")
    }

    pub fn slurm_state(&self) -> PathBuf {
        self.slurm().join("state")
    }

    pub fn munge_key(&self) -> PathBuf {
        self.slurm().join("munge.key")
    }

    /// What the head tells its services that run as root. The head writes it anew as it starts.
    pub fn services(&self) -> PathBuf {
        self.0.join("services")
    }

    /// A head leaves this file outside `state/`, so that it notices the loss of that whole folder.
    pub fn served_mark(&self) -> PathBuf {
        self.services().join("has-served")
    }

    /// Listed users reach the API here.
    pub fn user_socket(&self) -> PathBuf {
        self.services().join("api.sock")
    }

    /// The private files of `rigboot login`.
    pub fn login(&self) -> PathBuf {
        self.0.join("login")
    }

    /// The private files of `rigboot nfs`.
    pub fn nfs(&self) -> PathBuf {
        self.0.join("nfs")
    }

    /// The consoles' logs and the SSH key of `rigboot demo`.
    pub fn demo(&self) -> PathBuf {
        self.0.join("demo")
    }
}

impl fmt::Display for DataDir {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.display().fmt(out)
    }
}

impl From<&Path> for DataDir {
    fn from(root: &Path) -> Self {
        Self::new(root)
    }
}

impl From<&PathBuf> for DataDir {
    fn from(root: &PathBuf) -> Self {
        Self::new(root)
    }
}

impl From<&DataDir> for DataDir {
    fn from(data: &DataDir) -> Self {
        data.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Users' data lies under these names, so none of them may change.
    #[test]
    fn the_layout_is_the_stored_one() {
        let data = DataDir::relative();
        for (path, stored) in [
            (data.settings_file(), "config/rigboot.toml"),
            (data.authorized_keys(), "config/authorized_keys"),
            (data.site_slurm_conf(), "config/slurm.conf"),
            (data.blobs(), "artifacts/blobs"),
            (data.image_manifests(), "artifacts/images"),
            (data.plugin_manifests(), "artifacts/plugins"),
            (data.image_origins(), "artifacts/origins"),
            (data.volumes(), "artifacts/volumes"),
            (data.cache(), "cache"),
            (data.database(), "state/rigboot.db"),
            (data.signing_key(), "state/keys/signing.key"),
            (data.tls_key(), "state/keys/tls.key"),
            (data.api_certificate(), "state/keys/api.pem"),
            (data.api_socket(), "state/api.sock"),
            (data.logs(), "state/logs"),
            (data.jobs(), "jobs"),
            (data.slurm_state(), "slurm/state"),
            (data.munge_key(), "slurm/munge.key"),
            (data.demo(), "demo"),
        ] {
            assert_eq!(path.to_str(), Some(stored));
        }
        assert_eq!(DataDir::new("/srv/site").jobs(), Path::new("/srv/site/jobs"));
    }
}
