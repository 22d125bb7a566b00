//! Blobs by hash: the store that holds them, and the client that fetches and verifies them.

pub mod client;
pub mod download;
pub mod files;
pub mod pinned_tls;
pub mod retry;
pub mod store;
