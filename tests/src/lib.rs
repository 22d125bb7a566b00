//! The bench that end-to-end tests and benchmarks stand on: a real head in a private network.

#![allow(clippy::unwrap_used, reason = "a failure here is a failed test")]

pub mod agent;
pub mod browser;
mod builds;
pub mod cards;
pub mod chia;
pub mod cluster;
pub mod crowd;
pub mod peers;
mod site;
pub mod stand_in;
pub mod swarm;
pub mod weights;

use std::time::{Duration, Instant};

pub use builds::{Data, driver_builds, program, project_file, shared_builds, test_data};
pub use site::{HEAD_ADDRESS, Site};

/// Only stops a hung test. No test measures time.
pub const PATIENCE: Duration = Duration::from_secs(600);

/// Polls until `look` finds something, or gives up with `None`.
pub fn eventually<T>(patience: Duration, mut look: impl FnMut() -> Option<T>) -> Option<T> {
    let started = Instant::now();
    loop {
        let found = look();
        if found.is_some() || started.elapsed() > patience {
            return found;
        }
        std::thread::sleep(Duration::from_millis(400));
    }
}

/// It stays on the calling thread, and so in that one's network.
pub fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

#[track_caller]
pub fn assert_contains(text: &str, wanted: &str) {
    assert!(text.contains(wanted), "expected {wanted:?} in:\n{text}");
}
