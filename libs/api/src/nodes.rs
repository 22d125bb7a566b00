use std::net::Ipv4Addr;

use rigboot_formats::image::RootMode;
use rigboot_formats::wire::{Stage, StageOutcome, Unit};
use rigboot_formats::{Mac, Name};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{CardHistory, Gpu, NodeVolume, ProofAttempt, words};

/// What `unapplied` is while the node is at it.
pub const APPLYING: &str = "it has not answered";

words!(NodeState {
    Up = "up",
    /// Proved, with a warning.
    Degraded = "degraded",
    Proving = "proving",
    Booting = "booting",
    Rebooting = "rebooting",
    Failed = "failed",
    Stalled = "stalled",
    Offline = "offline",
    Refused = "refused",
    /// By the operator's order.
    Off = "off",
    Unseen = "unseen",
});

impl NodeState {
    pub fn is_failure(self) -> bool {
        matches!(self, Self::Degraded | Self::Failed | Self::Stalled | Self::Offline)
    }
}

words!(
    /// What a machine must show to register as the node.
    IdentityKind {
        /// Its TPM's endorsement key.
        Tpm = "tpm",
        /// Its serial numbers.
        Serials = "serials",
        /// It has nothing to show, and the operator trusts its MAC.
        Mac = "mac",
        /// It has nothing to show, and so gets no secrets.
        Nothing = "none",
        /// It has booted no image that can show an identity.
        Unbound = "unbound",
    }
);

words!(Staleness {
    Apply = "apply",
    Reboot = "reboot",
});

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct NodeSummary {
    #[schema(value_type = String)]
    pub name: Name,
    #[schema(value_type = String)]
    pub mac: Mac,
    #[schema(value_type = String)]
    pub group: Name,
    /// The group that it still runs in, if it has moved to `group` and has not rebooted since.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub booted_group: Option<Name>,
    pub state: NodeState,
    #[schema(value_type = Option<String>)]
    pub address: Option<Ipv4Addr>,
    /// Whether its agent is connected.
    pub online: bool,
    pub release: Option<u32>,
    /// What it would take for a running node to be as the head would boot it now.
    pub stale: Option<Staleness>,
    /// The last one reached: dhcp, loader, kernel, root, plugins, ready or proved.
    #[schema(value_type = Option<String>)]
    pub stage: Option<Stage>,
    /// Why the next is not.
    pub problem: Option<String>,
    /// The likely cause, if the boot has fallen silent.
    pub stalled: Option<String>,
    /// What is amiss, and does not fail it.
    pub warnings: Vec<String>,
    /// Why it takes no new jobs, if a GPU fault or the site's check is the cause.
    pub drain: Option<String>,
    /// Whether it is listed in the configuration, or approved.
    pub known: bool,
    pub identity: IdentityKind,
    pub updated_ms: Option<u64>,
    pub cpu: Option<String>,
    pub memory_bytes: Option<u64>,
    pub nic_mbps: Option<u32>,
    /// The name of the watchdog that is armed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub watchdog: Option<String>,
    /// Whether its boot NIC listens for a magic packet. It is absent, as `watchdog` is, until the node has said.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wake_on_lan: Option<bool>,
    pub gpus: Vec<Gpu>,
    pub workers: Vec<Worker>,
    /// Whether a proof has been asked for, and has given no verdict yet.
    pub proof_requested: bool,
    /// Whether that proof is a burn-in.
    #[serde(default)]
    pub burn_in_requested: bool,
    /// Why the last proof gave none.
    pub proof_put_off: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct NodeDetail {
    #[serde(flatten)]
    pub summary: NodeSummary,
    pub switch: Option<String>,
    pub relay_port: Option<String>,
    pub outlet: Option<String>,
    /// Why the last `node apply` did not take.
    pub unapplied: Option<String>,
    #[schema(value_type = Option<String>)]
    pub root: Option<RootMode>,
    pub ssh_host_key: Option<String>,
    /// What the node is bound to, in words.
    pub binding: String,
    /// Of the boot that the summary describes, as are the proofs.
    pub events: Vec<TimedEvent>,
    pub proofs: Vec<ProofAttempt>,
    /// From 0 to 1, by the names of its cards.
    pub score: f64,
    /// Those that it has mounted, or has fetched from since the head started.
    pub volumes: Vec<NodeVolume>,
    /// Newest first.
    pub other_boots: Vec<BootSummary>,
    /// What it would boot now, and why, in sentences.
    pub next_boot: Vec<String>,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct LogPage {
    pub lines: Vec<String>,
    /// Pass it as `after` to get what follows.
    pub cursor: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct BootSummary {
    pub started_ms: u64,
    pub release: Option<u32>,
    #[schema(value_type = Option<String>)]
    pub stage: Option<Stage>,
    pub problem: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct TimedEvent {
    /// When the head learnt of it.
    pub at_ms: u64,
    #[schema(value_type = String)]
    pub stage: Stage,
    /// reached, note or failed.
    #[schema(value_type = String)]
    pub outcome: StageOutcome,
    pub detail: String,
    /// The time since the kernel started, for events that the node reports.
    pub uptime_ms: Option<u64>,
}

impl NodeSummary {
    /// All that is amiss, in one line.
    pub fn causes(&self) -> String {
        let put_off = self.proof_put_off.iter().filter(|why| self.problem.as_ref() != Some(why));
        let own = self.problem.iter().chain(&self.stalled).chain(&self.warnings).cloned();
        Vec::from_iter(own.chain(put_off.map(|why| format!("proof put off: {why}")))).join("; ")
    }
}

/// As much of a node as the map shows.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct MapCell {
    #[schema(value_type = String)]
    pub name: Name,
    #[schema(value_type = String)]
    pub group: Name,
    pub state: NodeState,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stale: Option<Staleness>,
}

/// A systemd unit of Rigboot's, or of `rigboot-work.target`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Worker {
    pub unit: String,
    /// systemd's `SubState`, such as `running`.
    pub state: String,
    pub restarts: u32,
    pub crash_looping: bool,
}

impl From<Unit> for Worker {
    fn from(Unit { name, state, restarts, crash_looping }: Unit) -> Self {
        Self { unit: name, state, restarts, crash_looping }
    }
}

impl Worker {
    pub fn describe_loop(&self) -> String {
        format!(
            "{} {}",
            self.unit,
            if self.state == "failed" { "has failed" } else { "is crash-looping" }
        )
    }
}

/// What the plots show, oldest first, and the histories of the node's cards.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct NodeHistory {
    /// Of all its boots on record.
    pub proofs: Vec<ProofAttempt>,
    /// Of the last day, five minutes apart, and then the latest.
    pub readings: Vec<TimedReading>,
    /// Of the cards in its slots.
    pub cards: Vec<CardHistory>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct TimedReading {
    pub at_ms: u64,
    /// `cpu`, or a PCI address.
    pub device: String,
    pub celsius: Option<f32>,
    pub watts: Option<f32>,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Application {
    /// Units to restart afterwards.
    pub restart: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Succession {
    /// The new mainboard's MAC.
    #[schema(value_type = String)]
    pub successor: Mac,
}

/// The node that a request has acted on.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct NodeId {
    #[schema(value_type = String)]
    pub name: Name,
    #[schema(value_type = String)]
    pub mac: Mac,
}
