//! Decides which accounts and which storage a node gets.

use rigboot_team::accounts::Accounts;
use rigboot_team::node::TeamSettings;
use rigboot_team::storage::NodeStorage;

use super::BootInputs;
use super::entitlement::gets_accounts;

pub fn storage(inputs: &BootInputs) -> NodeStorage {
    inputs.site.config.storage_for(&inputs.group(), gets_accounts(inputs))
}

pub fn settings(inputs: &BootInputs, accounts: &Accounts) -> TeamSettings {
    let accounts = if gets_accounts(inputs) { accounts.clone() } else { Accounts::default() };
    TeamSettings { accounts, storage: storage(inputs) }
}
