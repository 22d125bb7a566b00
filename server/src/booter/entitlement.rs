//! Decides which secrets a node gets.
//!
//! A node can lie about its hardware and its switch port. If such a claim could have changed its
//! group, it gets nothing that is meant for that group alone.

use std::collections::BTreeMap;

use rigboot_formats::Name;
use rigboot_formats::release::Release;
use rigboot_spool::cluster::PLUGIN;

use super::inputs::BootInputs;
use crate::config::GroupMembership;
use crate::model::secret::{Audience, Secret};

const UNKNOWN_NODE: &str = "it gets no secrets until it is listed or approved";
const SELF_REPORTED_GROUP: &str = "it gets none of its group's secrets, since its own word on its hardware or port decides its group; name the group in its [[node]] entry";

/// The operator's secrets that a node gets.
#[derive(Default)]
pub struct Entitlement<'a> {
    pub granted: BTreeMap<&'a Name, &'a Secret>,
    /// This says why the node does not get a secret that is set for it.
    pub withheld: Option<&'static str>,
}

/// Where secrets share a name, the one with the narrowest audience wins.
pub fn operator_secrets<'a>(
    inputs: &'a BootInputs,
    group: &GroupMembership<'_>,
) -> Entitlement<'a> {
    let mut entitlement = Entitlement::default();
    for audience in [Audience::All, Audience::Group(group.name.clone()), Audience::Node(inputs.mac)]
    {
        let secrets = inputs.site.secrets.of(&audience);
        if secrets.is_empty() {
            continue;
        }
        if !inputs.is_known() {
            entitlement.withheld = Some(UNKNOWN_NODE);
        } else if group.depends_on_self_report && matches!(audience, Audience::Group(_)) {
            entitlement.withheld = Some(SELF_REPORTED_GROUP);
        } else {
            entitlement.granted.extend(secrets.iter().map(|secret| (&secret.name, secret)));
        }
    }
    entitlement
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
        && inputs.is_known()
        && (!group.depends_on_self_report || every_group_has_slurm())
}
