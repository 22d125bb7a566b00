//! The types that all layers share. Nothing here does I/O.
//!
//! The database stores many of these types as JSON, under the names of their fields and variants.
//! A renamed field would lose its stored data without an error, so those names never change.

pub mod account;
pub mod binding;
pub mod boot;
pub mod card;
pub mod event;
pub mod fingerprint;
pub mod gpu_health;
pub mod group_use;
pub mod hardware;
pub mod history;
pub mod lease;
pub mod node;
pub mod plan;
pub mod power_order;
pub mod proof;
pub mod release;
pub mod reputation;
pub mod rollout;
pub mod secret;
pub mod serials;
pub mod standing;
pub mod start;
pub mod tuning;
