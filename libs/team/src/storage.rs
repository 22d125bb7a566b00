//! The writable storage of one node, and the files through which its programs agree on that.

use std::path::{Path, PathBuf};

use rigboot_delivery::files;
use rigboot_formats::node_paths::CREDENTIALS;
use serde::{Deserialize, Serialize};

/// The agent keeps the [`NodeStorage`] that the head wants in this file.
pub const WANTED_FILE: &str = "/run/rigboot/storage/wanted.json";
/// The storage service keeps the last [`NodeStorage`] that it has wholly set up in this file.
pub const READY_FILE: &str = "/run/rigboot/storage/ready.json";
/// The storage service keeps the [`ScratchDisk`] in this file while that disk is set up.
pub const SCRATCH_READY_FILE: &str = "/run/rigboot/storage/scratch.json";
/// The storage service keeps a [`DiskCacheSettings`] in this file while the volumes have a disk.
pub const DISK_CACHE_FILE: &str = "/run/rigboot/storage/disk-cache.json";
/// An image has this file exactly if it has the storage service.
const SERVICE_UNIT: &str = "/usr/lib/systemd/system/rigboot-storage.service";

/// The scratch disk is mounted here.
pub const SCRATCH: &str = "/scratch";
/// Each job has a folder in here while it runs.
pub const JOBS_SCRATCH: &str = "/scratch/jobs";
/// Each user has a lasting folder in here.
pub const USERS_SCRATCH: &str = "/scratch/users";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeStorage {
    /// The node mounts the users' homes from the head.
    pub homes: bool,
    pub mounts: Vec<NfsMount>,
    pub scratch: Option<ScratchDisk>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NfsMount {
    /// This has the form `SERVER:/PATH`.
    pub share: String,
    pub path: PathBuf,
    /// These are separated by commas. A later option overrides an earlier one.
    pub options: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ScratchDisk {
    /// This is a path whose last part may be a shell pattern.
    pub name: String,
    /// The cache of volumes may take this share of the disk.
    pub cache_percent: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskCacheSettings {
    pub folder: PathBuf,
    pub max_bytes: u64,
}

impl NodeStorage {
    /// Returns this node's storage, or `None` while some of it has yet to be set up.
    pub fn if_ready() -> Option<Self> {
        // Without the service, or without a head, the node will never get any storage.
        if ![SERVICE_UNIT, CREDENTIALS].iter().all(|file| Path::new(file).exists()) {
            return Some(Self::default());
        }
        let wanted: Self = files::read_json(WANTED_FILE).ok()?;
        files::read_json::<Self>(READY_FILE).ok().filter(|ready| *ready == wanted)
    }
}
