//! What moves between the head and a node: blobs by hash, which are stored, fetched and verified,
//! and the connections that carry them and the node's reports.

pub mod client;
pub mod download;
pub mod drafts;
pub mod files;
pub mod journal;
pub mod link;
pub mod operator_files;
pub mod peers;
pub mod pinned_tls;
pub mod ranges;
pub mod retry;
pub mod store;
pub mod user_socket;
