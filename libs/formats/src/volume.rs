//! A volume: users' software or data as one read-only SquashFS, which nodes fetch as they read it.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::version::V1;
use crate::{Blob, Hash, Name};

/// A node has each volume in this folder, under its name.
pub const VOLUMES: &str = "/volumes";
/// A container image keeps its [`ContainerSettings`] in this file of its root, so that the volume's
/// hash covers them.
pub const CONTAINER_SETTINGS: &str = ".rigboot-image.json";

/// The largest SquashFS that a volume may be.
pub const MAX_VOLUME_BYTES: u64 = 16_000_000_000_000;
/// Every node gets the list of all volumes.
pub const MAX_VOLUMES: usize = 1000;

/// One version of a volume, written as `NAME@HASH`. The hash is that of the SquashFS.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct VersionId {
    pub name: Name,
    pub hash: Hash,
}

impl VersionId {
    /// The name and the start of the hash, for people to read.
    pub fn short(&self) -> String {
        format!("{}@{}", self.name, self.hash.short())
    }
}

impl fmt::Display for VersionId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}@{}", self.name, self.hash)
    }
}

impl FromStr for VersionId {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, hash) = text.split_once('@').context("expected NAME@HASH")?;
        Ok(Self { name: name.parse()?, hash: hash.parse()? })
    }
}

crate::serde_as_string!(VersionId);

/// The record of one version.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version {
    pub format: V1,
    pub name: Name,
    pub squashfs: Blob,
    /// The hash at the top of the index, which vouches for every piece of the SquashFS.
    pub index_root: Hash,
    pub created_ms: u64,
    #[serde(flatten)]
    pub description: Description,
}

impl Version {
    pub fn id(&self) -> VersionId {
        VersionId { name: self.name.clone(), hash: self.squashfs.hash }
    }

    /// Fails if a process with this UID could not enter the mounted volume.
    pub fn require_reader(&self, uid: u32) -> Result<()> {
        match &self.description.owner {
            Some(owner) if self.description.owner_only && ![0, owner.uid].contains(&uid) => {
                anyhow::bail!(
                    "volume {} is private to {}, who can share it with `rigboot volume create --shared`",
                    self.name,
                    owner.name
                )
            }
            _ => Ok(()),
        }
    }
}

/// What the builder says about a version.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Description {
    pub kind: VolumeKind,
    /// Nodes that are not approved get the volume too.
    pub public: bool,
    /// What the volume was made from, for people to read. It holds no credentials.
    pub source: String,
    pub files: u64,
    pub unpacked_size: u64,
    /// The CUDA runtime that the volume's programs were built for.
    pub cuda: Option<CudaVersion>,
    pub build: Option<Box<BuildRecord>>,
    /// A volume without an owner is the operator's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owner: Option<Owner>,
    /// The root of the SquashFS is closed to all but the owner.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub owner_only: bool,
}

/// The listed user who has created a volume. The UID counts, and the name is for people to read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    pub name: String,
    pub uid: u32,
}

/// Lets a later build with the same inputs use this version again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BuildRecord {
    pub inputs: Hash,
    /// The CUDA version that the files name, even if the user gave another.
    pub cuda_found: Option<CudaVersion>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum VolumeKind {
    /// A folder of files.
    #[default]
    Files,
    /// The root file system of a container.
    Image,
}

impl fmt::Display for VolumeKind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&format!("{self:?}").to_lowercase())
    }
}

/// A version of CUDA, written as `13.0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CudaVersion {
    pub major: u32,
    pub minor: u32,
}

impl fmt::Display for CudaVersion {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}.{}", self.major, self.minor)
    }
}

impl FromStr for CudaVersion {
    type Err = anyhow::Error;

    /// Anything after the minor version is ignored, as in `12.4.127`.
    fn from_str(text: &str) -> Result<Self> {
        let mut numbers = text.split('.').map(str::parse);
        let version = numbers.next().zip(numbers.next().or(Some(Ok(0))));
        match version {
            Some((Ok(major), Ok(minor))) => Ok(Self { major, minor }),
            _ => anyhow::bail!("{text:?} is no version of CUDA; write it as in 12.4"),
        }
    }
}

crate::serde_as_string!(CudaVersion);

/// The parts of an OCI image's configuration that hold when a command runs in it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ContainerSettings {
    pub format: V1,
    pub environment: BTreeMap<String, String>,
    pub working_directory: Option<String>,
    pub entrypoint: Vec<String>,
    pub command: Vec<String>,
}
