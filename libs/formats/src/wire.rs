//! The messages of `/boot/v1` and `/node/v1`, and of the agent's socket for workers.
//!
//! Old releases keep booting from newer heads, so fields are only ever added, with defaults.

mod interfaces;
mod network;

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;

pub use interfaces::{BOOT_INTERFACE, BondMode, InterfaceKind, InterfaceName, NodeInterface};
pub use network::{
    Domain, MAX_DOMAIN_BYTES, MAX_ROUTES, MAX_SEARCH_DOMAINS, MTU, NetworkSettings, Route,
};
use serde::{Deserialize, Serialize};

use crate::environment::Environment;
use crate::image::CpuSignature;
use crate::pci::PciDevice;
use crate::signature::PublicKey;
use crate::{BootId, Hash, Hex, Mac, Name, Token};

pub const MAX_EVENTS_PER_BOOT: usize = 100;
pub const MAX_DETAIL_CHARS: usize = 500;
/// The limit for one message on the agent's link or the workers' socket.
pub const MAX_MESSAGE_BYTES: usize = 1 << 20;
/// The head pings each agent this often. Either side gives up after three silent periods.
pub const HEARTBEAT: std::time::Duration = std::time::Duration::from_secs(20);

pub const TPM_CHALLENGE_PATH: &str = "/node/v1/tpm-challenge";
pub const REGISTER_PATH: &str = "/node/v1/register";
pub const REPORT_PATH: &str = "/node/v1/report";
pub const SETTINGS_PATH: &str = "/node/v1/settings";
pub const LINK_PATH: &str = "/node/v1/link";

pub fn blob_path(hash: impl fmt::Display) -> String {
    format!("/boot/v1/blobs/{hash}")
}

pub fn release_path(id: impl fmt::Display) -> String {
    format!("/boot/v1/releases/{id}")
}

/// This path takes reports until the boot has registered. From then on reports need the token.
pub fn early_report_path(boot: impl fmt::Display) -> String {
    format!("/boot/v1/boots/{boot}/report")
}

/// The body of every refusal.
#[derive(Debug, Serialize, Deserialize)]
pub struct Refusal {
    pub error: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    Dhcp,
    Loader,
    Kernel,
    Root,
    Plugins,
    Ready,
    Proved,
}

impl fmt::Display for Stage {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StageOutcome {
    Reached,
    /// Something worth knowing happened on the way to the stage.
    Note,
    /// The stage cannot be reached, at least for now.
    Failed,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BootEvent {
    pub stage: Stage,
    pub outcome: StageOutcome,
    pub detail: String,
    /// The time since the kernel started, for events that the node reports.
    pub uptime_ms: Option<u64>,
}

impl BootEvent {
    pub fn new(stage: Stage, outcome: StageOutcome, detail: impl Into<String>) -> Self {
        Self { stage, outcome, detail: detail.into(), uptime_ms: None }
    }
}

/// All of a node's events in this boot. Sending it twice, or late, does no harm.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BootReport {
    pub events: Vec<BootEvent>,
    /// The node has just got further with a long step, although it may have no new event.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_progressing: bool,
}

impl BootReport {
    /// The stage that the node is working towards.
    pub fn awaited_stage(&self) -> Stage {
        let reached = self.events.iter().filter(|event| event.outcome == StageOutcome::Reached);
        match reached.map(|event| event.stage).max() {
            None | Some(Stage::Dhcp | Stage::Loader) => Stage::Kernel,
            Some(Stage::Kernel) => Stage::Root,
            Some(Stage::Root) => Stage::Plugins,
            Some(Stage::Plugins) => Stage::Ready,
            Some(Stage::Ready | Stage::Proved) => Stage::Proved,
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ReportReply {
    /// A new boot would get another release or configuration, so a stuck node should reboot.
    pub superseded: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inventory {
    pub cpu: String,
    pub memory_bytes: u64,
    /// The speed of the link that it booted from, if the driver tells.
    pub nic_mbps: Option<u32>,
    pub pci: Vec<PciDevice>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpu_signature: Option<CpuSignature>,
    /// The head adds this once the agent has reported it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub machine: Option<MachineState>,
}

/// What the agent finds of the machine's watchdog, ports and buses.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MachineState {
    /// The name of the watchdog that is armed.
    pub watchdog: Option<String>,
    /// The NIC that it booted from listens for a magic packet.
    pub wake_on_lan: bool,
    /// These faults do not keep the node from working, such as a bond's port without a link.
    pub warnings: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Registration {
    pub boot: BootId,
    pub mac: Mac,
    pub inventory: Inventory,
    /// An image sends this if it has the feature [`crate::image::SHOWS_IDENTITY`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub evidence: Option<Evidence>,
}

/// What shows which machine is registering. A forger needs just this, hence no `Debug`.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Evidence {
    pub tpm: Option<TpmAnswer>,
    /// The serial numbers of the system and of its mainboard.
    pub board_serials: Vec<String>,
    /// The serial numbers of the processors, the memory modules and the GPUs.
    pub part_serials: Vec<String>,
    /// The system's UUID is public. It tells the head which serial numbers are public too.
    pub uuid: Option<Hex<16>>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct TpmKeys {
    /// The two coordinates of a point on the curve P-256.
    pub endorsement_key: Hex<64>,
    /// The TPM's name for a second key, which the credential is made out to.
    pub attestation_key_name: Hex<34>,
}

#[derive(Serialize, Deserialize)]
pub struct TpmChallengeRequest {
    pub boot: BootId,
    pub keys: TpmKeys,
}

/// The two parameters of `TPM2_ActivateCredential`.
#[derive(Serialize, Deserialize)]
pub struct TpmCredential {
    pub blob: Hex<68>,
    pub encrypted_seed: Hex<68>,
}

#[derive(Serialize, Deserialize)]
pub struct TpmChallenge {
    pub credential: TpmCredential,
    pub issued_ms: u64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct TpmAnswer {
    pub endorsement_key: Hex<64>,
    /// This repeats the challenge's time.
    pub issued_ms: u64,
    /// The TPM found this in the credential.
    pub secret: Hex<32>,
}

/// The answer to a registration. It holds secrets, hence no `Debug`.
#[derive(Serialize, Deserialize)]
pub struct RegistrationReply {
    pub token: Token,
    pub name: Name,
    pub group: Name,
    pub machine_id: Hex<16>,
    /// A private key in OpenSSH's format.
    pub ssh_host_key: String,
    pub unix_time_ms: u64,
}

/// The operator's settings, which a node applies as it boots and again when the head says so.
#[derive(Serialize, Deserialize)]
pub struct NodeSettings {
    pub name: Name,
    pub group: Name,
    pub authorized_keys: Vec<String>,
    pub environment: Environment,
    pub secrets: BTreeMap<Name, Vec<u8>>,
    #[serde(default)]
    pub network: Option<NetworkSettings>,
    /// A node sets these up only as it boots.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub interfaces: Vec<NodeInterface>,
}

/// A systemd unit of Rigboot's or of the operator's work.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unit {
    pub name: String,
    /// systemd's `SubState`, such as `running`.
    pub state: String,
    pub restarts: u32,
    /// Whether the unit has failed for good, or has restarted several times of late.
    pub crash_looping: bool,
}

/// What a device's sensors say.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reading {
    /// `cpu`, or a PCI address.
    pub device: String,
    pub celsius: Option<f32>,
    pub watts: Option<f32>,
}

/// What stage 2 leaves for the agent.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Credentials {
    pub head: SocketAddr,
    pub tls_pin: Hash,
    pub signing_key: PublicKey,
    pub token: Token,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum FromAgent {
    Report(BootReport),
    /// The PCI devices once udev has finished, so that a missing driver means something.
    Devices {
        pci: Vec<PciDevice>,
    },
    Machine(MachineState),
    Worker {
        worker: Name,
        line: String,
    },
    WorkerGone {
        worker: Name,
    },
    /// Lines of the systemd journal.
    Log {
        text: String,
    },
    Units {
        units: Vec<Unit>,
    },
    Readings {
        readings: Vec<Reading>,
    },
    /// All that keeps the node from running jobs well, such as a lost mount.
    Problems {
        problems: Vec<String>,
    },
    /// Answers [`ToAgent::Apply`].
    Applied {
        error: Option<String>,
    },
    #[serde(other)]
    Unknown,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ToAgent {
    Worker {
        worker: Name,
        line: String,
    },
    /// The node's proof has passed.
    StartWork,
    /// The node's proof has failed.
    StopWork,
    /// Fetch the settings anew, and then restart these units.
    Apply {
        restart: Vec<String>,
    },
    /// The users or the storage have changed, so fetch them anew.
    TeamChanged,
    Reboot,
    PowerOff,
    #[serde(other)]
    Unknown,
}
