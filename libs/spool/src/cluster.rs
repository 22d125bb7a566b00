//! What the head and the Slurm supervisor tell each other about nodes and jobs.

pub mod owners;
pub mod queue;

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use rigboot_formats::Name;
use rigboot_formats::version::V1;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The plugin that makes a node a member.
pub const PLUGIN: &str = "slurm";
pub const MUNGE_SECRET: &str = "munge-key";
/// This route gives a node the PCI addresses of the GPUs that it may offer, once it has drivers.
pub const GPUS_PATH: &str = "/node/v1/gpus";
/// An older report says nothing about the present.
const REPORT_LASTS_MS: u64 = 60_000;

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

/// The list of the cluster's members, which the head writes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Membership {
    pub format: V1,
    pub written_ms: u64,
    /// The address at which nodes reach Slurm.
    pub address: Ipv4Addr,
    pub members: Vec<ClusterMember>,
    /// The address of each member that is running. It shows which of Slurm's nodes are renamed.
    #[serde(default)]
    pub addresses: BTreeMap<Name, Ipv4Addr>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Occupancy {
    pub cpus: u32,
    pub memory_mb: u32,
    /// Slurm's default partition has a `*` after its name.
    pub partitions: Vec<String>,
    #[serde(default)]
    pub features: Vec<String>,
    pub busy: bool,
    /// Slurm starts no job on the node.
    pub drained: bool,
    /// The node is down or drained, and not by Rigboot, so it may stay that way.
    pub set_aside: bool,
    /// The node has been renamed to this, and Slurm still has it under its old name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub renamed_to: Option<Name>,
}

/// The state of Slurm's nodes, which the Slurm supervisor writes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SlurmReport {
    pub format: V1,
    pub written_ms: u64,
    /// When the head wrote the last membership list that the supervisor has acted on.
    pub roll_ms: u64,
    pub nodes: BTreeMap<String, Occupancy>,
}

impl SlurmReport {
    /// Lists each renamed node under its new name, so that the head finds its running jobs.
    pub fn under_new_names(mut self) -> Self {
        let renamed =
            Vec::from_iter(self.nodes.extract_if(.., |_, node| node.renamed_to.is_some()));
        for (_, node) in renamed {
            self.nodes.extend(node.renamed_to.clone().map(|name| (name.to_string(), node)));
        }
        self
    }

    pub fn is_fresh(&self, now_ms: u64) -> bool {
        rigboot_formats::clock::is_recent(self.written_ms, REPORT_LASTS_MS, now_ms)
    }
}
