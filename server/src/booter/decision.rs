//! The one decision of what a node boots. It is a pure function, which DHCP, TFTP and HTTP render.

use std::sync::Arc;

use anyhow::{Context, Result};
use rigboot_formats::image::{Image, RootMode};
use rigboot_formats::release::Release;
use rigboot_formats::wire::Inventory;
use rigboot_formats::{Blob, Hash, Name};

use super::entitlement;
use super::inputs::BootInputs;
use super::room::{self, Shortfall, Target};
use crate::config::{BootSettings, GroupMembership, USUAL_LINK_MBIT};
use crate::model::history::BootHistory;
use crate::model::plan::{BootPlan, PlannedSettings};
use crate::model::release::StoredRelease;

const USUAL_KERNEL_ARGS: [&str; 4] = [
    // The init's messages show, and the kernel's chatter does not. The last console gets the shell.
    "console=tty0",
    "loglevel=6",
    // Nobody is there to press reset.
    "panic=10",
    "systemd.watchdog_sec=60",
];
/// The numbers of the operator's secrets start at 1, so this one is free.
const MUNGE_KEY_NUMBER: i64 = 0;

pub struct Decision {
    pub plan: BootPlan,
    pub release: Arc<StoredRelease>,
    /// These are the bytes whose hash `plan.settings.environment` holds.
    pub environment: Vec<u8>,
    /// These lines explain the decision in `rigboot node show`.
    pub reasons: Vec<String>,
}

/// The boot settings of the site, the group and the node, each with a name for messages.
pub(super) struct SettingsByScope([(&'static str, BootSettings); 3]);

impl SettingsByScope {
    pub fn of(inputs: &BootInputs, group: &GroupMembership<'_>) -> Self {
        let config = &inputs.site.config;
        let node = config.nodes.get(inputs.mac);
        Self([
            ("[boot]", config.boot.clone()),
            ("its group", group.entry.map(|group| group.boot()).unwrap_or_default()),
            ("its [[node]] entry", node.map(|node| node.boot()).unwrap_or_default()),
        ])
    }

    /// Returns the value from the narrowest scope that sets one, and that scope's name.
    pub fn narrowest<T>(&self, value: fn(&BootSettings) -> Option<T>) -> Option<(T, &'static str)> {
        self.0.iter().rev().find_map(|(scope, settings)| Some((value(settings)?, *scope)))
    }

    fn root(&self, image: &Image) -> (RootMode, &'static str) {
        self.narrowest(|own| own.root).unwrap_or((image.root_mode, "the image"))
    }

    fn zram_percent(&self) -> Option<u8> {
        self.narrowest(|own| own.zram_percent).map(|(percent, _)| percent.0)
    }

    /// The kernel arguments of all scopes add up.
    fn kernel_args(&self) -> Vec<String> {
        let extra = self.0.iter().flat_map(|(_, settings)| &settings.kernel_args);
        let usual = USUAL_KERNEL_ARGS.into_iter().map(String::from);
        usual.chain(extra.flat_map(|args| args.0.clone())).collect()
    }
}

/// Returns the speed below which the node's link is faulty.
pub fn normal_link_mbit(inputs: &BootInputs) -> u32 {
    let settings = SettingsByScope::of(inputs, &inputs.group());
    settings.narrowest(|own| own.link_mbit).map_or(USUAL_LINK_MBIT, |(speed, _)| speed.0)
}

/// Returns why the node would have no room for this release's plugins.
pub fn shortfall(
    inputs: &BootInputs,
    inventory: &Inventory,
    release: &Release,
) -> Option<Shortfall> {
    let group = inputs.group();
    let settings = SettingsByScope::of(inputs, &group);
    let node = Target {
        name: inputs.name(),
        group: &group.name,
        root: settings.root(&release.image).0,
        zram_percent: settings.zram_percent(),
        inventory,
    };
    room::shortfall(release, node)
}

/// Returns the release that the node should run, whatever became of its earlier boots.
pub fn wanted_release(inputs: &BootInputs) -> Result<Arc<StoredRelease>> {
    Ok(release_and_reason(inputs, &inputs.group().name)?.0)
}

fn release_and_reason(inputs: &BootInputs, group: &Name) -> Result<(Arc<StoredRelease>, String)> {
    let catalog = &inputs.site.catalog;
    if let Some(release) = inputs.pinned_release.and_then(|number| catalog.releases.get(&number)) {
        return Ok((release.clone(), "a rollout has reached this node".into()));
    }
    let (release, owner) = catalog.current_for(group).context(
        "no release is promoted; build an image, then run `rigboot release create --promote`",
    )?;
    Ok((release, format!("current for group {owner}")))
}

/// Decides what the node boots after the boots in `history`. With an empty history, the result is
/// what the node should be running.
pub fn decide(inputs: &BootInputs, history: &BootHistory) -> Result<Decision> {
    let config = &inputs.site.config;
    let group = inputs.group();

    let (mut release, mut why_release) = release_and_reason(inputs, &group.name)?;
    let mut failed_release = None;
    let fallback = history.fallback_from(release.number);
    if let Some(fallback) = fallback.and_then(|number| inputs.site.catalog.releases.get(&number)) {
        failed_release = Some(release.number);
        why_release = format!("its last good one, since release {} did not boot", release.number);
        release = fallback.clone();
    }

    let settings = SettingsByScope::of(inputs, &group);
    let (root, root_scope) = settings.root(&release.contents.image);

    let identity = inputs.for_templates(&group);
    let files = config.environment_for(&identity)?;
    let environment = serde_json::to_vec(&files)?;

    let secrets = entitlement::operator_secrets(inputs, &group);
    let private = entitlement::private_files(inputs, &group)?;
    let private_files = match private.granted.as_slice() {
        [] => None,
        files => Some(Hash::of(&serde_json::to_vec(files)?)),
    };
    let munge_key = entitlement::gets_munge_key(inputs, &group, &release.contents);
    let secret_numbers = secrets.granted.values().map(|secret| secret.number);

    let mut reasons = vec![
        format!("group {}: {}", group.name, group.reason),
        format!("release {}: {why_release}", release.number),
        format!("{root} root: set by {root_scope}"),
    ];
    reasons.extend(files.files.iter().map(|file| format!("environment from {}", file.name)));
    // A node takes a file whose values use variables in several parts.
    reasons.dedup();
    reasons.extend(files.placed.iter().map(|file| format!("file {}", file.path)));
    reasons.extend(files.links.iter().map(|link| format!("link {} to {}", link.path, link.target)));
    reasons.extend(private.granted.iter().map(|file| format!("private file {}", file.path)));
    reasons.extend(secrets.granted.keys().map(|name| format!("secret {name}")));
    reasons.extend(munge_key.then(|| "Slurm's munge key, as a secret".into()));
    reasons.extend(secrets.withheld.or(private.withheld).map(String::from));

    let plan = BootPlan {
        group: identity.group,
        release: release.number,
        failed_release,
        root,
        zram_percent: settings.zram_percent(),
        kernel_args: settings.kernel_args(),
        vlan: settings
            .narrowest(|own| own.vlan)
            .and_then(|(id, _)| id.0.try_into().ok())
            .filter(|&id| id > 0),
        interfaces: config.nodes.interfaces_of(inputs.mac, &group)?,
        settings: PlannedSettings {
            name: identity.name,
            authorized_keys: config.authorized_keys.clone(),
            environment: Blob::of(&environment),
            secrets: secret_numbers.chain(munge_key.then_some(MUNGE_KEY_NUMBER)).collect(),
            private_files,
        },
    };
    reasons.extend(plan.vlan.map(|id| format!("boot network on VLAN {id}")));
    reasons.extend(plan.interfaces.iter().map(|own| format!("interface {}", own.name)));
    Ok(Decision { plan, release, environment, reasons })
}
