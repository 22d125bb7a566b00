//! The node's writable storage.

use anyhow::Result;
use rigboot_delivery::files;
use rigboot_team::storage::NodeStorage;

const SETTINGS: &str = "/run/rigboot/storage.json";

/// Takes note of what the head wants. This never waits for a file server or a disk.
pub async fn apply(storage: NodeStorage) -> Result<()> {
    files::replace(SETTINGS, 0o600, serde_json::to_vec(&storage)?)
}
