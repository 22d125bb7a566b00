//! Jobs whose results are checked.
//!
//! A job's referee, in `rigboot job submit`, asks for runs and judges them. An executor has them
//! run, here or through Slurm. All that either must remember lies in the job's spool directory.

pub mod arrays;
pub mod compare;
pub mod executor;
mod output;
pub mod process;
mod referee;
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
