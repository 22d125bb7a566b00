//! The writable storage of one node.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeStorage {
    /// The node mounts the users' homes from the head.
    pub homes: bool,
}
