//! The writable storage that the configuration gives to nodes.

use rigboot_team::storage::NodeStorage;

use super::{Config, GroupMembership};

impl Config {
    /// Says whether the head serves the users' homes.
    pub fn serves_homes(&self) -> bool {
        !self.users.is_empty()
    }

    /// A node gets the homes only if it `gets_accounts`.
    pub fn storage_for(&self, _group: &GroupMembership<'_>, gets_accounts: bool) -> NodeStorage {
        NodeStorage { homes: gets_accounts && self.serves_homes() }
    }
}
