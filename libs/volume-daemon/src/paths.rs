//! The daemon's places in the node's file system.

use std::path::{Path, PathBuf};

use rigboot_formats::node_paths::{CREDENTIALS, VOLUMES_RUN_DIR, VOLUMES_SOCKET};
use rigboot_formats::volume::{VOLUMES, VersionId};
use rigboot_team::storage::DISK_CACHE_FILE;

pub const SQUASHFS_SUFFIX: &str = ".squashfs";

/// All paths lie below one root, so that many simulated nodes can share a machine.
#[derive(Clone)]
pub struct Paths(pub PathBuf);

impl Paths {
    fn below(&self, path: &str) -> PathBuf {
        self.0.join(path.trim_start_matches('/'))
    }

    pub fn credentials(&self) -> PathBuf {
        self.below(CREDENTIALS)
    }

    pub fn disk_cache_settings(&self) -> PathBuf {
        self.below(DISK_CACHE_FILE)
    }

    pub fn socket(&self) -> PathBuf {
        self.below(VOLUMES_SOCKET)
    }

    /// The FUSE file system is mounted here.
    pub fn volumes(&self) -> PathBuf {
        self.below(VOLUMES)
    }

    pub fn squashfs(&self, id: &VersionId) -> PathBuf {
        self.volumes().join(format!("{id}{SQUASHFS_SUFFIX}"))
    }

    /// Returns the version of which this is the SquashFS.
    pub fn version_of(&self, squashfs: &Path) -> Option<VersionId> {
        let name = squashfs.strip_prefix(self.volumes()).ok()?.to_str()?;
        name.split_once(SQUASHFS_SUFFIX)?.0.parse().ok()
    }

    pub fn mount(&self, id: &VersionId) -> PathBuf {
        self.below(VOLUMES_RUN_DIR).join("mounts").join(id.to_string())
    }

    /// The signed records of the known versions lie here, for a daemon that takes over.
    pub fn records(&self) -> PathBuf {
        self.below(VOLUMES_RUN_DIR).join("records")
    }
}
