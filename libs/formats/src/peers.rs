//! What nodes and the head say to each other about who fetches from whom.

use std::net::SocketAddrV4;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Hash, Name};

pub const PROGRESS_PATH: &str = "/boot/v1/peers/progress";
pub const HOLDINGS_PATH: &str = "/boot/v1/peers/holdings";

pub const PROGRESS_PERIOD: Duration = Duration::from_secs(1);
pub const HOLDINGS_PERIOD: Duration = Duration::from_secs(20);

/// The hashes of a blob's pieces. Whoever serves the blob serves these too.
pub fn tree_path(hash: impl std::fmt::Display) -> String {
    format!("/boot/v1/trees/{hash}")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BlobSource {
    Head,
    Node(SocketAddrV4),
}

/// A fetching node's whole state, so that a restarted head learns it from one message.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct FetchProgress {
    /// The port on which the node serves other nodes.
    pub port: u16,
    pub blob: Hash,
    /// Every byte before this offset is verified.
    pub offset: u64,
    pub source: Option<BlobSource>,
    /// Whether the source broke off, refused, or sent wrong bytes.
    pub failed: bool,
}

/// The answer to [`FetchProgress`]: where to fetch from now.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProgressReply {
    pub source: BlobSource,
    /// The name of the node at `source`.
    pub name: Option<Name>,
}

/// The blobs that a node has whole.
#[derive(Debug, Serialize, Deserialize)]
pub struct Holdings {
    pub port: u16,
    pub blobs: Vec<Hash>,
}
