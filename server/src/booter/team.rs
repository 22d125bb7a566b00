//! Decides which accounts and which storage a node gets.

use rigboot_formats::Name;
use rigboot_formats::image::FOLLOWS_TEAM;
use rigboot_team::accounts::Accounts;
use rigboot_team::node::TeamSettings;
use rigboot_team::storage::NodeStorage;

use super::BootInputs;
use super::entitlement::gets_accounts;

/// A node that was moved keeps the storage of the group that it booted in, until it reboots.
pub fn storage(inputs: &BootInputs, booted_group: Option<&Name>) -> NodeStorage {
    let config = &inputs.site.config;
    let mut group = inputs.group();
    if let Some(name) = booted_group {
        (group.name, group.entry) = (name.clone(), config.nodes.group(name));
    }
    config.storage_for(&group, gets_accounts(inputs))
}

pub fn settings(
    inputs: &BootInputs,
    booted_group: Option<&Name>,
    accounts: &Accounts,
) -> TeamSettings {
    let accounts = if gets_accounts(inputs) { accounts.clone() } else { Accounts::default() };
    TeamSettings { accounts, storage: storage(inputs, booted_group) }
}

/// Says whether the agent of this release takes users and storage.
pub fn is_followed_by(inputs: &BootInputs, release: Option<u32>) -> bool {
    let release = release.and_then(|number| inputs.site.catalog.releases.get(&number));
    release.is_some_and(|own| own.contents.image.features.iter().any(|one| one == FOLLOWS_TEAM))
}
