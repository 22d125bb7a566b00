//! The end-to-end tier: real images, containers, firmware, kernels and third-party programs.
//!
//! These tests need root, a container engine and a Debian mirror.

#![allow(clippy::unwrap_used, reason = "a failure here is a failed test")]

#[path = "../common/browser.rs"]
pub mod browser;

mod accounting;
mod admin_tools;
mod back_ends;
mod boots;
mod builders;
mod bytecode;
mod chia;
mod coinboot;
mod compose;
mod composition;
mod container_images;
mod drivers;
mod failed_boots;
mod gpu_faults;
mod gpu_memory;
mod guest_network;
mod guest_storage;
mod guest_users;
mod homes;
mod job_safety;
mod jobs;
mod jobs_in_images;
mod logins;
mod manual;
mod matrix;
mod ml_jobs;
mod nvidia_helpers;
mod nvidia_installer;
mod packages;
mod peers;
mod podman;
mod pytorch;
mod racks;
mod registry;
mod rollouts;
mod slurm;
mod team;
mod third_parties;
mod user_jobs;
mod volume_sources;
mod weights;
