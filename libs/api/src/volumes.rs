use rigboot_formats::volume::{CudaVersion, Version, VersionId, VolumeKind};
use rigboot_formats::{Hash, Name};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// One version of a volume.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct VolumeVersion {
    #[schema(value_type = String)]
    pub name: Name,
    /// The BLAKE3 hash of its SquashFS.
    #[schema(value_type = String)]
    pub hash: Hash,
    /// files or image.
    #[schema(value_type = String)]
    pub kind: VolumeKind,
    /// Whether nodes that are not approved get it too.
    pub public: bool,
    /// The user who may change it. The operator's volumes have none.
    #[serde(default)]
    pub owner: Option<String>,
    /// Whether only its owner can read its files.
    #[serde(default)]
    pub owner_only: bool,
    pub source: String,
    pub files: u64,
    /// Of its SquashFS.
    pub size_bytes: u64,
    pub unpacked_bytes: u64,
    /// The version of CUDA that its programs need.
    #[schema(value_type = Option<String>)]
    pub cuda: Option<CudaVersion>,
    pub created_ms: u64,
}

impl From<Version> for VolumeVersion {
    fn from(Version { name, squashfs, created_ms, description, .. }: Version) -> Self {
        Self {
            name,
            hash: squashfs.hash,
            kind: description.kind,
            public: description.public,
            owner: description.owner.map(|owner| owner.name),
            owner_only: description.owner_only,
            source: description.source,
            files: description.files,
            size_bytes: squashfs.size,
            unpacked_bytes: description.unpacked_size,
            cuda: description.cuda,
            created_ms,
        }
    }
}

/// The bytes of a volume that nodes have moved since the head started, as they report them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct VolumeTraffic {
    pub from_head_bytes: u64,
    pub from_peers_bytes: u64,
    /// The part of those two that a node had fetched before, and that its cache had lost.
    pub read_twice_bytes: u64,
    pub to_peers_bytes: u64,
}

/// A volume's current version, and how the fleet uses the volume.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct VolumeSummary {
    #[serde(flatten)]
    pub current: VolumeVersion,
    /// The number of nodes that have some version of it mounted.
    pub nodes: usize,
    pub traffic: VolumeTraffic,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct VolumeDetail {
    #[serde(flatten)]
    pub summary: VolumeSummary,
    /// The nodes that have some version of it mounted.
    #[schema(value_type = Vec<String>)]
    pub mounted_on: Vec<Name>,
    /// Those that have not been collected, newest first.
    pub older_versions: Vec<VolumeVersion>,
}

/// How one node uses a volume.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct NodeVolume {
    #[schema(value_type = String)]
    pub name: Name,
    /// The hashes of the versions that it has mounted.
    #[schema(value_type = Vec<String>)]
    pub mounted: Vec<Hash>,
    pub traffic: VolumeTraffic,
}

/// The versions that garbage collection spares, each as `NAME@HASH`.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct VolumesInUse {
    #[schema(value_type = Vec<String>)]
    pub mounted: Vec<VersionId>,
    #[schema(value_type = Vec<String>)]
    pub of_jobs: Vec<VersionId>,
}

impl VolumesInUse {
    pub fn contains(&self, id: &VersionId) -> bool {
        self.mounted.contains(id) || self.of_jobs.contains(id)
    }
}
