//! Jobs whose results are checked.
//!
//! A job's controller runs inside `rigboot job submit`. It requests runs and checks their results.
//! An executor carries the runs out, on this machine or through Slurm. All that either of them must
//! remember is in the job's spool directory.

pub mod arrays;
pub mod compare;
mod controller;
pub mod executor;
mod output;
pub mod process;
mod revision;
pub mod simulation;
pub mod slurm;
pub mod spec;
mod submission;

pub use submission::Submission;

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..Default::default()
    }
}
