//! The bodies of `/api/v1`, which `--json` also prints. Fields are only ever added.

use std::net::Ipv4Addr;

use rigboot_formats::image::RootMode;
use rigboot_formats::wire::{Event, Stage};
use rigboot_formats::{Hash, Mac, Name};
pub use rigboot_proofs::pog::round::Verdict;
use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    /// Why the files on disk are not the configuration in force.
    pub config_fault: Option<String>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeSummary {
    pub name: Name,
    pub mac: Mac,
    pub group: Name,
    pub address: Option<Ipv4Addr>,
    /// Whether its agent is connected.
    pub online: bool,
    pub release: Option<u32>,
    /// The last one reached.
    pub stage: Option<Stage>,
    /// Why the next is not.
    pub problem: Option<String>,
    /// The likely cause, if the boot has fallen silent.
    pub stalled: Option<String>,
    /// Whether it is listed in the configuration, or approved.
    pub known: bool,
    pub updated_ms: Option<u64>,
    pub gpus: Vec<Gpu>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    pub address: String,
    pub vendor: String,
    /// `VENDOR:DEVICE`.
    pub id: String,
    pub driver: Option<String>,
    /// udev has finished, and no driver took it.
    pub without_driver: bool,
    /// Why not, where that is known.
    pub cause: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct NodeDetail {
    #[serde(flatten)]
    pub summary: NodeSummary,
    pub cpu: Option<String>,
    pub memory_bytes: Option<u64>,
    pub root: Option<RootMode>,
    pub ssh_host_key: Option<String>,
    /// Of the boot that the summary describes, as are the proofs.
    pub events: Vec<TimedEvent>,
    pub proofs: Vec<ProofAttempt>,
    /// Newest first.
    pub other_boots: Vec<BootSummary>,
    /// What it would boot now, and why, in sentences.
    pub next_boot: Vec<String>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct LogPage {
    pub lines: Vec<String>,
    /// Pass it as `after` to get what follows.
    pub cursor: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct BootSummary {
    pub started_ms: u64,
    pub release: Option<u32>,
    pub stage: Option<Stage>,
    pub problem: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct TimedEvent {
    /// When the head learnt of it.
    pub at_ms: u64,
    #[serde(flatten)]
    pub event: Event,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ProofAttempt {
    pub at_ms: u64,
    pub device: String,
    pub verdict: Verdict,
    pub cause: Option<String>,
    pub size: u32,
    pub seconds: Option<f64>,
    /// `None` where no rate was expected.
    pub deadline_seconds: Option<f64>,
    /// Only for a correct result.
    pub operations_per_second: Option<f64>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewRelease {
    #[serde(default)]
    pub image: Name,
    /// `None` means all that are built.
    pub plugins: Option<Vec<PluginChoice>>,
    #[serde(default)]
    pub note: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PluginChoice {
    pub name: Name,
    /// Empty means every group.
    #[serde(default)]
    pub groups: Vec<Name>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ReleaseSummary {
    pub number: u32,
    pub id: Hash,
    pub created_ms: u64,
    pub note: String,
    pub image: Name,
    pub kernel_release: String,
    pub plugins: Vec<PluginChoice>,
    pub current_for: Vec<Name>,
    pub previous_for: Vec<Name>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Promotion {
    pub release: u32,
}
