//! The head: one process that leases addresses, serves boots, registers nodes and judges proofs.
//!
//! The modules form layers, and each module uses only the layers below its own.
//! `tests/layers.rs` lists the layers and enforces that rule.

pub mod backup;
mod booter;
mod clock;
pub mod config;
mod control;
pub mod doctor;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
pub mod gc;
mod model;
mod net;
mod serve;
mod state;
mod status;
mod store;
#[cfg(test)]
mod tests;
mod throttle;

pub use serve::serve;
pub use state::groups::faults_of_config;
pub use status::volumes::describe_stored as describe_stored_volume;

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..Default::default()
    }
}
