//! The middle tier: the real programs in network namespaces, with a filler release.
//!
//! These tests need root. They build no image, boot no guest, use no container and download nothing.

#![allow(clippy::unwrap_used, reason = "a failure here is a failed test")]

#[path = "../common/browser.rs"]
pub mod browser;

mod addresses;
mod api;
mod backups;
mod cards;
mod configuration;
mod containers;
mod damage;
mod dashboard;
mod diagnosis;
mod entrypoint;
mod gateway;
mod gpus;
mod head_faults;
mod identity;
mod interfaces;
mod inventory;
mod names;
mod networks;
mod peers;
mod plugins;
mod pog;
mod pos;
mod power;
mod protocols;
mod registration;
mod releases;
mod rollouts;
mod storage;
mod stored;
mod storms;
mod tls;
mod user_volumes;
mod users;
mod volume_builds;
mod volume_delivery;
mod webhook;
mod weights;
