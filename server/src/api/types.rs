//! The bodies of `/api/v1`, which `--json` also prints. Fields are only ever added.

use std::net::Ipv4Addr;

use rigboot_formats::image::RootMode;
use rigboot_formats::wire::{Event, Stage};
use rigboot_formats::{Hash, Mac, Name};
use rigboot_proofs::pog::messages::Work;
use rigboot_proofs::pog::round::Judgement;
pub use rigboot_proofs::pog::round::{Verdict, operations};
pub use rigboot_proofs::pog::table::Reported;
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
    /// Whether a proof has been asked for, and has given no verdict yet.
    pub proof_requested: bool,
    /// Why the last proof gave none.
    pub proof_put_off: Option<String>,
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
    /// The operator has taken it out of the proofs.
    pub disabled: bool,
    pub product: Option<RoundResult>,
    pub memory: Option<RoundResult>,
    /// What is amiss and does not fail it, such as a rate far below its model's.
    pub warning: Option<String>,
    /// These four are the node's word.
    pub name: Option<String>,
    pub backend: Option<String>,
    pub memory_bytes: Option<u64>,
    pub reported: Option<Reported>,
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
    /// From 0 to 1, by the figures that the node reports.
    pub score: f64,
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
    /// `cpu`, or a PCI address.
    pub device: String,
    #[serde(flatten)]
    pub result: RoundResult,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RoundResult {
    pub verdict: Verdict,
    pub cause: Option<String>,
    /// N, for a product.
    pub size: Option<u32>,
    /// For a memory round.
    pub memory_bytes: Option<u64>,
    pub seconds: Option<f64>,
    /// `None` where no rate was expected.
    pub deadline_seconds: Option<f64>,
    /// Multiplications and additions, or reads of memory. Only for a correct result.
    pub operations_per_second: Option<f64>,
}

impl From<Judgement> for RoundResult {
    fn from(judgement: Judgement) -> Self {
        let (size, memory_bytes) = match judgement.workload.work {
            Work::Product { size } => (Some(size.get()), None),
            Work::Memory { mebibytes, .. } => (None, Some(u64::from(mebibytes.get()) << 20)),
        };
        Self {
            operations_per_second: judgement.rate(),
            verdict: judgement.verdict,
            cause: judgement.cause,
            size,
            memory_bytes,
            seconds: judgement.took.map(|took| took.as_secs_f64()),
            deadline_seconds: judgement.workload.deadline.map(|deadline| deadline.as_secs_f64()),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ProofRequest {
    /// With long rounds and no deadline, to learn what the hardware can do.
    pub calibrate: bool,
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
