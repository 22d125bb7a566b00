//! The one decision of what a node boots. DHCP, TFTP and HTTP only render it.

use std::sync::Arc;

use anyhow::{Context, Result};
use rigboot_formats::environment::Environment;
use rigboot_formats::image::{RootMode, SHIM, UEFI_LOADER, UEFI_LOADER_WITH_DRIVERS};
use rigboot_formats::{Blob, Mac, Name};
use serde::{Deserialize, Serialize};

use crate::Head;
use crate::config::{BootSettings, Config, Loader};
use crate::fleet::Standing;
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

/// The part of the plan that DHCP renders. It holds with any release.
pub struct Loaders {
    pub uefi: &'static str,
    /// Whether a BIOS whose NIC has an iPXE of its own must load ours all the same.
    pub replace_ipxe_rom: bool,
    pub reason: String,
}

/// From the widest to the narrowest, each with its name for people.
fn layers(mac: Mac, config: &Config) -> [(&'static str, BootSettings); 3] {
    [
        ("[boot]", config.boot.clone()),
        ("its group", config.nodes.group_of(mac).1.map(|group| group.boot()).unwrap_or_default()),
        ("its [[node]] entry", config.nodes.get(mac).map(|node| node.boot()).unwrap_or_default()),
    ]
}

fn release_for(group: &Name, catalog: &Catalog) -> Result<(Arc<StoredRelease>, Name)> {
    catalog.current_for(group).context(
        "no release is promoted; build an image, then run `rigboot release create --promote`",
    )
}

pub fn choose_loaders(mac: Mac, config: &Config, standing: Standing) -> Loaders {
    let set = layers(mac, config)
        .into_iter()
        .rev()
        .find_map(|(source, settings)| Some((settings.loader?, source)));
    let (loader, source) = set.unwrap_or((Loader::Auto, "default"));
    let (uefi, why) = match loader {
        // Secure Boot looks like any UEFI in DHCP. It fetches iPXE, and refuses to start it.
        Loader::Auto if standing.ipxe_pending => {
            (SHIM, "it once fetched iPXE and never started it".into())
        }
        Loader::Auto | Loader::Undionly => (UEFI_LOADER, "the usual one".into()),
        Loader::Snponly => (UEFI_LOADER, format!("set by {source}")),
        Loader::Ipxe => (UEFI_LOADER_WITH_DRIVERS, format!("set by {source}")),
        Loader::Shim => (SHIM, format!("set by {source}")),
    };
    // Once ours is fetched, the iPXE that asks next is ours. So this cannot loop.
    let replace_ipxe_rom = loader == Loader::Undionly && !standing.ipxe_pending;
    Loaders { uefi, replace_ipxe_rom, reason: format!("loader under UEFI is {uefi}: {why}") }
}

pub fn decide(mac: Mac, config: &Config, catalog: &Catalog) -> Result<Decision> {
    let (group, _, why_group) = config.nodes.group_of(mac);
    let (release, owner) = release_for(&group, catalog)?;
    let layers = layers(mac, config);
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
    pub fn loaders_for(&self, mac: Mac) -> Loaders {
        choose_loaders(mac, &self.config(), self.roster.standing(mac))
    }

    pub fn require_release(&self, mac: Mac) -> Result<()> {
        self.release_for(mac).map(drop)
    }

    pub fn release_for(&self, mac: Mac) -> Result<Arc<StoredRelease>> {
        Ok(release_for(&self.config().nodes.group_of(mac).0, &self.releases.catalog())?.0)
    }

    /// What the node would boot now.
    pub fn decide(&self, mac: Mac) -> Result<Decision> {
        decide(mac, &self.config(), &self.releases.catalog())
    }
}
