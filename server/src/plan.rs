//! The one decision of what a node boots. DHCP, TFTP and HTTP only render it.

use std::sync::Arc;

use anyhow::{Context, Result};
use rigboot_formats::image::{RootMode, SHIM, UEFI_LOADER, UEFI_LOADER_WITH_DRIVERS};
use rigboot_formats::{Blob, Mac, Name};
use serde::{Deserialize, Serialize};

use crate::Head;
use crate::api::types::Staleness;
use crate::config::{BootSettings, Config, Loader, Membership, Subject};
use crate::fleet::{History, Standing};
use crate::releases::{Catalog, StoredRelease};

const USUAL_KERNEL_ARGS: [&str; 4] = [
    // The init's messages show, and the kernel's chatter does not. The last console gets the shell.
    "console=tty0",
    "loglevel=6",
    // Nobody is there to press reset.
    "panic=10",
    "systemd.watchdog_sec=60",
];

/// The numbers of the operator's secrets start at 1.
const MUNGE_KEY_NUMBER: i64 = 0;

/// The snapshot that a boot takes. Only `node apply` changes it, and only its settings.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plan {
    pub group: Name,
    pub release: u32,
    /// The release that it should have had, and could not boot.
    pub failed_release: Option<u32>,
    pub root: RootMode,
    pub zram_percent: Option<u8>,
    pub kernel_args: Vec<String>,
    #[serde(flatten)]
    pub settings: PlannedSettings,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlannedSettings {
    pub name: Name,
    pub authorized_keys: Vec<String>,
    pub environment: Blob,
    /// Their numbers, which change with their values.
    pub secrets: Vec<i64>,
}

impl Plan {
    /// What it takes to get from this plan to the one that is `wanted`.
    pub fn staleness(&self, wanted: &Self) -> Option<Staleness> {
        let but_for_settings =
            Self { settings: wanted.settings.clone(), failed_release: None, ..self.clone() };
        if but_for_settings != *wanted {
            Some(Staleness::Reboot)
        } else {
            (self.settings != wanted.settings).then_some(Staleness::Apply)
        }
    }
}

pub struct Decision {
    pub plan: Plan,
    pub release: Arc<StoredRelease>,
    /// What `plan.settings.environment` names.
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
fn layers(mac: Mac, config: &Config, group: &Membership<'_>) -> [(&'static str, BootSettings); 3] {
    [
        ("[boot]", config.boot.clone()),
        ("its group", group.entry.map(|group| group.boot()).unwrap_or_default()),
        ("its [[node]] entry", config.nodes.get(mac).map(|node| node.boot()).unwrap_or_default()),
    ]
}

fn choose_loaders(layers: [(&'static str, BootSettings); 3], standing: Standing) -> Loaders {
    let set =
        layers.into_iter().rev().find_map(|(source, settings)| Some((settings.loader?, source)));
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

impl Head {
    pub fn loaders_for(&self, mac: Mac) -> Loaders {
        let config = self.config();
        let group = config.nodes.group_of(mac, &self.roster.traits(mac));
        choose_loaders(layers(mac, &config, &group), self.roster.standing(mac))
    }

    pub fn require_release(&self, mac: Mac) -> Result<()> {
        self.release_for(mac).map(drop)
    }

    pub fn group_of(&self, mac: Mac) -> Name {
        self.config().nodes.group_of(mac, &self.roster.traits(mac)).name
    }

    pub fn release_for(&self, mac: Mac) -> Result<Arc<StoredRelease>> {
        Ok(self.wanted_release(mac, &self.group_of(mac), &self.releases.catalog())?.0)
    }

    fn wanted_release(
        &self,
        mac: Mac,
        group: &Name,
        catalog: &Catalog,
    ) -> Result<(Arc<StoredRelease>, String)> {
        if let Some(release) =
            self.rollouts.release_for(mac).and_then(|number| catalog.releases.get(&number))
        {
            return Ok((release.clone(), "a rollout has reached this node".into()));
        }
        let (release, owner) = catalog.current_for(group).context(
            "no release is promoted; build an image, then run `rigboot release create --promote`",
        )?;
        Ok((release, format!("current for group {owner}")))
    }

    /// What the node would boot now, after these boots. With none, it is what the node should run.
    pub fn decide(&self, mac: Mac, history: &History) -> Result<Decision> {
        let (config, catalog, traits) =
            (self.config(), self.releases.catalog(), self.roster.traits(mac));
        let group = config.nodes.group_of(mac, &traits);
        let (mut release, mut why_release) = self.wanted_release(mac, &group.name, &catalog)?;
        let fallback =
            history.fallback_from(release.number).and_then(|number| catalog.releases.get(&number));
        let failed_release =
            fallback.map(|fallback| std::mem::replace(&mut release, fallback.clone()).number);
        if let Some(failed) = failed_release {
            why_release = format!("its last good one, since release {failed} did not boot");
        }
        let layers = layers(mac, &config, &group);
        let chosen_root =
            layers.iter().rev().find_map(|(source, settings)| Some((settings.root?, *source)));
        let (root, root_source) =
            chosen_root.unwrap_or((release.contents.image.root_mode, "the image"));
        let extra_args = layers
            .iter()
            .flat_map(|(_, settings)| &settings.kernel_args)
            .flat_map(|args| args.0.clone());
        let subject = Subject {
            mac,
            name: config.nodes.name_of(mac),
            group: group.name.clone(),
            address: traits.address,
        };
        let files = config.environment_for(&subject)?;
        let environment = serde_json::to_vec(&files)?;
        let vault = self.secrets.vault();
        let share = vault.share_of(mac, self.is_known(mac), &group);

        let mut reasons = vec![
            format!("group {}: {}", group.name, group.reason),
            format!("release {}: {why_release}", release.number),
            format!("{root} root: set by {root_source}"),
        ];
        reasons.extend(files.files.iter().map(|file| format!("environment from {}", file.name)));
        reasons.extend(files.placed.iter().map(|file| format!("file {}", file.path)));
        reasons.extend(share.granted.keys().map(|name| format!("secret {name}")));
        let munge_key =
            self.is_owed_munge_key(mac, &release.contents, &group).then_some(MUNGE_KEY_NUMBER);
        reasons.extend(munge_key.map(|_| "Slurm's munge key, as a secret".into()));
        reasons.extend(share.withheld.map(String::from));
        let plan = Plan {
            group: subject.group,
            release: release.number,
            failed_release,
            root,
            zram_percent: layers
                .iter()
                .rev()
                .find_map(|(_, settings)| Some(settings.zram_percent?.0)),
            kernel_args: USUAL_KERNEL_ARGS
                .map(String::from)
                .into_iter()
                .chain(extra_args)
                .collect(),
            settings: PlannedSettings {
                name: subject.name,
                authorized_keys: config.authorized_keys.clone(),
                environment: Blob::of(&environment),
                secrets: share
                    .granted
                    .values()
                    .map(|secret| secret.number)
                    .chain(munge_key)
                    .collect(),
            },
        };
        Ok(Decision { plan, release, environment, reasons })
    }
}
