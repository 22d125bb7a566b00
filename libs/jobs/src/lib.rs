//! Jobs whose results are checked.
//!
//! A job's controller requests runs and checks their results. It runs under the job service of
//! `rigboot slurm`, or inside `rigboot job submit --local`. An executor carries the runs out, through
//! Slurm or on this machine. All that either of them must remember is in the job's spool directory.

mod admission;
pub mod arrays;
pub mod compare;
mod controller;
mod delivery;
pub mod executor;
mod inputs;
pub mod logs;
mod output;
pub mod rendezvous;
mod revision;
pub mod sandbox;
pub mod service;
pub mod simulation;
pub mod slurm;
pub mod spec;
mod submission;
mod submitter;
mod suspect_marks;
mod volumes;

pub use inputs::Inputs;
pub use submission::Submission;

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..Default::default()
    }
}
