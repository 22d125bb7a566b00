//! The boot plan: the release and the settings that one boot was given.

use anyhow::{Result, ensure};
use rigboot_api::Staleness;
use rigboot_formats::image::RootMode;
use rigboot_formats::wire::NodeInterface;
use rigboot_formats::{Blob, Hash, Name};
use serde::{Deserialize, Serialize};

/// A boot gets its plan when its loader asks what to boot. After that only `node apply` changes
/// the plan, and it changes only the settings.
///
/// Stored plans are compared with `==`. A new field must have the same value in a stored plan as
/// in a new one, or else an upgrade marks every node as stale.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BootPlan {
    pub group: Name,
    pub release: u32,
    /// The node should have had this release, but could not boot it.
    pub failed_release: Option<u32>,
    pub root: RootMode,
    pub zram_percent: Option<u8>,
    pub kernel_args: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vlan: Option<u16>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub interfaces: Vec<NodeInterface>,
    #[serde(flatten)]
    pub settings: PlannedSettings,
}

/// The part of a plan that can change without a reboot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlannedSettings {
    pub name: Name,
    pub authorized_keys: Vec<String>,
    pub environment: Blob,
    /// A secret gets a new number with each new value, so the plan holds no value.
    pub secrets: Vec<i64>,
    /// This is the hash of the node's private files, if it gets any.
    #[serde(default)]
    pub private_files: Option<Hash>,
}

impl BootPlan {
    /// Returns the plan that `node apply` makes of this one. A node's plugins are those of the
    /// group in which it booted, so it never gets the settings of another group.
    pub fn with_settings_of(self, wanted: Self) -> Result<Self> {
        ensure!(
            self.group == wanted.group,
            "it has moved from the group {} to {}, and nothing is applied; run `rigboot node reboot`",
            self.group,
            wanted.group
        );
        Ok(Self { settings: wanted.settings, ..self })
    }

    /// Says what it takes to get from this plan to the `wanted` one.
    pub fn staleness(&self, wanted: &Self) -> Option<Staleness> {
        let with_wanted_settings =
            Self { settings: wanted.settings.clone(), failed_release: None, ..self.clone() };
        if with_wanted_settings != *wanted {
            Some(Staleness::Reboot)
        } else {
            (self.settings != wanted.settings).then_some(Staleness::Apply)
        }
    }
}
