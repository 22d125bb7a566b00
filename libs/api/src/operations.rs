use rigboot_formats::{Mac, Name};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{NodeId, words};

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Status {
    pub version: String,
    /// Why the files on disk are not the configuration in force.
    pub config_fault: Option<String>,
    /// What keeps the head from serving as it should, such as a full disk or a missing interface.
    #[serde(default)]
    pub faults: Vec<String>,
    pub warnings: Vec<String>,
    /// Whether the caller may change things.
    pub admin: bool,
}

/// What the head presents over TLS for the API and the dashboard.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Certificate {
    /// Without its key, and without any chain.
    pub pem: String,
    /// The fingerprint that a browser shows, in hexadecimal.
    pub sha256: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Page<T> {
    pub items: Vec<T>,
    /// Pass it as `after` to get the next page. It is null on the last.
    pub next: Option<String>,
}

words!(PowerAction {
    Reboot = "reboot",
    PowerOff = "poweroff",
    Cycle = "cycle",
});

/// The answer to an order to reboot, power off or cycle a node.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct OrderReceipt {
    #[serde(flatten)]
    pub node: NodeId,
    /// What the order waits for. It is null if the head has carried the order out.
    pub waits_for: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct WaitingOrder {
    #[schema(value_type = String)]
    pub name: Name,
    #[schema(value_type = String)]
    pub mac: Mac,
    pub action: PowerAction,
    pub ordered_ms: u64,
    pub waits_for: String,
}

words!(EventKind {
    Boot = "boot",
    State = "state",
    Power = "power",
    Rollout = "rollout",
    /// Something is amiss with the fleet as a whole.
    Alert = "alert",
});

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct FleetEvent {
    /// Ids follow each other without a gap.
    pub id: u64,
    pub at_ms: u64,
    pub kind: EventKind,
    #[schema(value_type = Option<String>)]
    pub node: Option<Name>,
    #[schema(value_type = Option<String>)]
    pub mac: Option<Mac>,
    /// By kind: a stage or `note`; the node's new state; the action; the rollout's state; the alert.
    pub what: String,
    pub detail: String,
    pub failure: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct TokenSummary {
    #[schema(value_type = String)]
    pub name: Name,
    pub admin: bool,
    pub created_ms: u64,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewToken {
    #[schema(value_type = String)]
    pub name: Name,
    #[serde(default)]
    pub admin: bool,
}

/// The head keeps only the token's hash, so this is the one time that it shows.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct IssuedToken {
    #[serde(flatten)]
    pub summary: TokenSummary,
    pub token: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct AuditEntry {
    pub id: u64,
    pub at_ms: u64,
    /// `socket`, `user NAME`, or a token's name and where it called from.
    pub actor: String,
    pub request: String,
    pub status: u16,
}

/// No route gives a secret's value.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct SecretSummary {
    #[schema(value_type = String)]
    pub name: Name,
    /// `all`, `group:NAME` or `node:NAME`.
    pub audience: String,
    pub set_ms: u64,
}

/// The body of every refusal.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Refusal {
    pub error: String,
}
