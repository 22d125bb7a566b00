//! The harness of the tests and benchmarks that run Rigboot's programs in private networks.

#![allow(clippy::unwrap_used, reason = "a failure here is a failed test")]

pub mod agent;
mod builds;
mod checks;
pub mod chia;
pub mod cluster;
mod commands;
pub mod containers;
mod data;
pub mod debian;
pub mod filler;
pub mod help;
mod images;
pub mod lavapipe;
pub mod load;
pub mod node;
mod paths;
pub mod plugins;
pub mod pog;
pub mod pos;
pub mod rollouts;
pub mod routers;
pub mod simulated_gpu;
pub mod simulated_monitor;
mod site;
pub mod swarm;
pub mod switch_port;
pub mod users;
pub mod volume_builds;
pub mod volumes;
mod wait;
pub mod weights;
pub mod worn_memory;

pub use builds::{driver_builds, shared_builds, torch_builds};
pub use checks::{Checks, assert_contains};
pub use commands::{Outputs, failure_of, input, outputs_of};
pub use data::Data;
pub use paths::{program, programs_directory, project_file, target_path, test_data};
pub use site::{HEAD_ADDRESS, Site};
pub use wait::{TIMEOUT, eventually, eventually_slowly, wait_for_text, wait_until};

/// The runtime stays on the calling thread, and so in that thread's network namespace.
pub fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}
