//! What the head and Slurm's keeper tell each other about nodes.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use rigboot_formats::Name;
use rigboot_formats::version::V1;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The plugin that makes a node a member.
pub const PLUGIN: &str = "slurm";
pub const MUNGE_SECRET: &str = "munge-key";
/// Gives a node the PCI addresses of the GPUs that it may offer, once its drivers are in place.
pub const GPUS_PATH: &str = "/node/v1/gpus";
/// A report that is older says nothing of now.
const REPORT_LASTS_MS: u64 = 60_000;

/// The head writes it there before its first roll. No referee needs that directory.
pub fn munge_key_path(data: &Path) -> PathBuf {
    data.join("slurm/munge.key")
}

/// A node that has the plugin.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = Member)]
pub struct ClusterMember {
    #[schema(value_type = String)]
    pub name: Name,
    /// Why it takes no job for now.
    pub hold: Option<String>,
    /// It is proved and not caught, so a hold will pass by itself.
    pub sound: bool,
    /// It is on its way up, and will be sound or failed within minutes.
    pub expected: bool,
    /// It has returned a wrong result, and is not pardoned.
    pub caught: bool,
    pub trusted: bool,
    /// From 0 to 1.
    pub reputation: f64,
    pub checks_passed: u64,
    /// Those that are not disabled.
    pub gpus: usize,
}

/// The head writes this.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Membership {
    pub format: V1,
    pub written_ms: u64,
    /// Where nodes reach Slurm.
    pub address: Ipv4Addr,
    pub members: Vec<ClusterMember>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Occupancy {
    pub cpus: u32,
    pub memory_mb: u32,
    /// Slurm's default has a `*` behind its name.
    pub partitions: Vec<String>,
    pub busy: bool,
    /// Slurm starts no job on it.
    pub drained: bool,
    /// It is down, or drained and not by Rigboot, so that may last.
    pub set_aside: bool,
}

/// Slurm's keeper writes this.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SlurmReport {
    pub format: V1,
    pub written_ms: u64,
    /// Of the last roll that it has acted on.
    pub roll_ms: u64,
    pub nodes: BTreeMap<String, Occupancy>,
}

impl SlurmReport {
    pub fn is_fresh(&self, now_ms: u64) -> bool {
        now_ms < self.written_ms + REPORT_LASTS_MS
    }
}

#[deprecated(note = "ClusterMember")]
pub type Member = ClusterMember;
#[deprecated(note = "Membership")]
pub type Roll = Membership;
