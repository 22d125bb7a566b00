//! Decides which secrets and private files a node gets.
//!
//! A node can lie about its hardware and its switch port. If such a claim could have changed its
//! group, it gets nothing that is meant for that group alone.

use std::collections::BTreeMap;

use anyhow::Result;
use rigboot_formats::Name;
use rigboot_formats::environment::PlacedFile;
use rigboot_formats::release::Release;
use rigboot_spool::cluster::PLUGIN;

use super::inputs::BootInputs;
use crate::config::GroupMembership;
use crate::model::secret::{Audience, Secret};

const UNKNOWN_NODE: &str = "it gets no secrets until it is listed or approved";
const NO_IDENTITY: &str =
    "it gets no secrets, since it has shown no TPM and no usable serial numbers";
const SELF_REPORTED_GROUP: &str = "it gets none of its group's secrets, since its own word on its hardware or port decides its group; name the group in its [[node]] entry";

/// The operator's secrets that a node gets.
#[derive(Default)]
pub struct Entitlement<'a> {
    pub granted: BTreeMap<&'a Name, &'a Secret>,
    /// This says why the node does not get a secret that is set for it.
    pub withheld: Option<&'static str>,
}

/// The private files that a node gets.
pub struct PrivateFiles {
    pub granted: Vec<PlacedFile>,
    /// This says why the node does not get a private file that is meant for it.
    pub withheld: Option<&'static str>,
}

/// Says why the node gets nothing private, if that is so.
fn bar_to_all(inputs: &BootInputs) -> Option<&'static str> {
    if inputs.is_known() {
        inputs.lacks_identity().then_some(NO_IDENTITY)
    } else {
        Some(UNKNOWN_NODE)
    }
}

pub fn gets_private_volumes(inputs: &BootInputs) -> bool {
    bar_to_all(inputs).is_none()
}

/// The users' accounts and their homes go where secrets go.
pub fn gets_accounts(inputs: &BootInputs) -> bool {
    bar_to_all(inputs).is_none()
}

fn audiences(inputs: &BootInputs, group: &GroupMembership<'_>) -> [Audience; 3] {
    [Audience::All, Audience::Group(group.name.clone()), Audience::Node(inputs.mac)]
}

/// Where secrets share a name, the one with the narrowest audience wins.
pub fn operator_secrets<'a>(
    inputs: &'a BootInputs,
    group: &GroupMembership<'_>,
) -> Entitlement<'a> {
    let mut entitlement = Entitlement::default();
    for audience in audiences(inputs, group) {
        let secrets = inputs.site.secrets.of(&audience);
        if secrets.is_empty() {
            continue;
        }
        if let Some(bar) = bar_to_all(inputs) {
            entitlement.withheld = Some(bar);
        } else if group.depends_on_self_report && matches!(audience, Audience::Group(_)) {
            entitlement.withheld = Some(SELF_REPORTED_GROUP);
        } else {
            entitlement.granted.extend(secrets.iter().map(|secret| (&secret.name, secret)));
        }
    }
    entitlement
}

/// Private files go where secrets go.
pub fn private_files(inputs: &BootInputs, group: &GroupMembership<'_>) -> Result<PrivateFiles> {
    let config = &inputs.site.config;
    let node = inputs.for_templates(group);
    let due = config.private_files_for(&node, true)?;
    let (granted, bar) = match bar_to_all(inputs) {
        Some(bar) => (Vec::new(), bar),
        None if group.depends_on_self_report => {
            (config.private_files_for(&node, false)?, SELF_REPORTED_GROUP)
        }
        None => return Ok(PrivateFiles { granted: due, withheld: None }),
    };
    Ok(PrivateFiles { withheld: (granted != due).then_some(bar), granted })
}

/// Says whether a secret, a private file, a home or the munge key is meant for the node.
pub fn is_due_anything_private(inputs: &BootInputs, release: &Release) -> bool {
    let group = inputs.group();
    let files = || inputs.site.config.private_files_for(&inputs.for_templates(&group), true);
    audiences(inputs, &group).iter().any(|audience| !inputs.site.secrets.of(audience).is_empty())
        || files().is_ok_and(|files| !files.is_empty())
        || inputs.site.config.serves_homes()
        || has_slurm_plugin(release, &group.name)
}

pub fn has_slurm_plugin(release: &Release, group: &Name) -> bool {
    release.select(group, &[]).iter().any(|(plugin, _)| plugin.info.name.as_str() == PLUGIN)
}

/// The munge key makes its holder root on every Slurm member. A node whose claims chose its group
/// gets the key only if it would get the key in every group.
pub fn gets_munge_key(inputs: &BootInputs, group: &GroupMembership<'_>, release: &Release) -> bool {
    let every_group_has_slurm =
        || inputs.site.config.nodes.group_names().all(|any| has_slurm_plugin(release, &any));
    has_slurm_plugin(release, &group.name)
        && bar_to_all(inputs).is_none()
        && (!group.depends_on_self_report || every_group_has_slurm())
}
