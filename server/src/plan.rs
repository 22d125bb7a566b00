//! The one decision of what a node boots. DHCP, TFTP and HTTP only render it.

use std::sync::Arc;

use anyhow::{Context, Result};
use rigboot_formats::environment::Environment;
use rigboot_formats::image::RootMode;
use rigboot_formats::{Blob, Mac, Name};
use serde::{Deserialize, Serialize};

use crate::Head;
use crate::config::{BootSettings, Config};
use crate::releases::{Catalog, StoredRelease};

/// The init's messages show, and the kernel's chatter does not. The last console gets the shell.
const USUAL_KERNEL_ARGS: [&str; 2] = ["console=tty0", "loglevel=6"];

/// The snapshot that a boot takes, and keeps.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plan {
    pub name: Name,
    pub group: Name,
    pub release: u32,
    pub root: RootMode,
    pub zram_percent: Option<u8>,
    pub kernel_args: Vec<String>,
    pub authorized_keys: Vec<String>,
    pub environment: Blob,
}

pub struct Decision {
    pub plan: Plan,
    pub release: Arc<StoredRelease>,
    /// What `plan.environment` names.
    pub environment: Vec<u8>,
    pub reasons: Vec<String>,
}

pub fn decide(mac: Mac, config: &Config, catalog: &Catalog) -> Result<Decision> {
    let (group, group_entry, why_group) = config.nodes.group_of(mac);
    let (release, owner) = catalog.current_for(&group).context(
        "no release is promoted; build an image, then run `rigboot release create --promote`",
    )?;
    let layers: [(&str, BootSettings); 3] = [
        ("[boot]", config.boot.clone()),
        ("its group", group_entry.map(|group| group.boot()).unwrap_or_default()),
        ("its [[node]] entry", config.nodes.get(mac).map(|node| node.boot()).unwrap_or_default()),
    ];
    let chosen_root =
        layers.iter().rev().find_map(|(source, settings)| Some((settings.root?, *source)));
    let (root, root_source) =
        chosen_root.unwrap_or((release.contents.image.root_mode, "the image"));
    let extra_args = layers
        .iter()
        .flat_map(|(_, settings)| &settings.kernel_args)
        .flat_map(|args| args.0.clone());
    let files: Environment = config.environments.for_node(mac, &group);
    let environment = serde_json::to_vec(&files)?;

    let mut reasons = vec![
        format!("group {group}: {why_group}"),
        format!("release {}: current for group {owner}", release.number),
        format!("{root} root: set by {root_source}"),
    ];
    reasons.extend(files.files.iter().map(|file| format!("environment from {}", file.name)));
    let plan = Plan {
        name: config.nodes.name_of(mac),
        group,
        release: release.number,
        root,
        zram_percent: layers.iter().rev().find_map(|(_, settings)| Some(settings.zram_percent?.0)),
        kernel_args: USUAL_KERNEL_ARGS.map(String::from).into_iter().chain(extra_args).collect(),
        authorized_keys: config.authorized_keys.clone(),
        environment: Blob::of(&environment),
    };
    Ok(Decision { plan, release, environment, reasons })
}

impl Head {
    /// What the node would boot now.
    pub fn decide(&self, mac: Mac) -> Result<Decision> {
        decide(mac, &self.config(), &self.releases.catalog())
    }
}
