//! How a node shows which machine it is. The init reads the serial numbers and drives the TPM, and
//! the head makes the TPM's challenge. `docs/concepts/node-identity.md` explains the whole.

pub mod serials;
pub mod tpm;

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..Default::default()
    }
}
