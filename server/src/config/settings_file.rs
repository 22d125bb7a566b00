//! The layout of `rigboot.toml`.
//!
//! The doc comments of this struct and of the tables below it are the text of
//! `docs/reference/configuration.md`, so they are written for operators. In a `schemars`
//! attribute, `x-default` and `x-limits` put into words what no single value can say.

use rigboot_formats::version::V1;
use schemars::JsonSchema;
use serde::Deserialize;
use toml::Spanned;

use super::boot::BootSettings;
use super::health::HealthSettings;
use super::network::NetworkEntry;
use super::node_entries::{GroupEntry, NodeEntry};
use super::peers::PeerSettings;
use super::ports::{ApiSettings, Ports};
use super::power::PowerSettings;
use super::proof::ProofTable;
use super::storage::MountEntry;
use super::users::UserEntry;
use super::volumes::VolumeSettings;

/// Keys at the top level must come before the first table of the file.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SettingsFile {
    /// This is the version of the file's format. The head refuses a format that it does not know.
    #[serde(default, rename = "format")]
    #[schemars(with = "u32", extend("enum" = [u32::from(V1)]))]
    _format: V1,
    #[serde(default)]
    pub ports: Ports,
    #[serde(default)]
    pub boot: BootSettings,
    #[serde(default)]
    pub peers: PeerSettings,
    #[serde(default)]
    pub volumes: VolumeSettings,
    #[serde(default)]
    pub proof: ProofTable,
    #[serde(default)]
    pub health: HealthSettings,
    #[serde(default)]
    pub power: PowerSettings,
    #[serde(default)]
    pub api: ApiSettings,
    #[serde(default)]
    #[schemars(with = "Vec<NetworkEntry>")]
    pub network: Vec<Spanned<NetworkEntry>>,
    #[serde(default)]
    #[schemars(with = "Vec<GroupEntry>")]
    pub group: Vec<Spanned<GroupEntry>>,
    #[serde(default)]
    #[schemars(with = "Vec<NodeEntry>")]
    pub node: Vec<Spanned<NodeEntry>>,
    #[serde(default)]
    #[schemars(with = "Vec<UserEntry>")]
    pub user: Vec<Spanned<UserEntry>>,
    #[serde(default)]
    #[schemars(with = "Vec<MountEntry>")]
    pub mount: Vec<Spanned<MountEntry>>,
}
