//! How plugins apply to a root, and to each other. Nodes and builders share this code, so a
//! recipe sees its dependencies just as a node will.

mod accounts;
pub mod conflicts;
pub mod fit;
pub mod nvidia;
pub mod records;
mod resolve;
mod unpack;

pub use unpack::{Applied, apply, set_attributes};

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..Default::default()
    }
}
