//! An operator's order that waits for a node's Slurm jobs, as the database stores it.

use rigboot_api::PowerAction;
use serde::{Deserialize, Serialize};

use super::boot::BootNumber;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct StoredOrder {
    pub action: PowerAction,
    pub ordered_ms: u64,
    /// The node was in this boot when the order was given.
    pub boot: BootNumber,
    pub boot_started_ms: u64,
}
