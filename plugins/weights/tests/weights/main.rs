//! The library's tests. Those of the command and of the Python package are in `tests/tests`.

#![allow(clippy::unwrap_used)]

mod conversions;
mod coordination;
mod copies;
mod files;
mod launchers;
mod layouts;
mod noise;
mod random_jobs;
mod seals;
mod simulation;
mod transports;

use std::path::Path;

use rigboot_formats::text::TextFile;
use rigboot_weights::layout::Layout;
use rigboot_weights::tensor::Tensor;

fn parse_layout(text: &str) -> anyhow::Result<Layout> {
    TextFile::decode(Path::new("layout.toml"), text.as_bytes())?.toml()
}

fn tensor(name: &str, dtype: &str, shape: &[u64]) -> Tensor {
    Tensor { name: name.into(), dtype: dtype.parse().unwrap(), shape: shape.into() }
}

#[track_caller]
fn assert_refused<T>(outcome: anyhow::Result<T>, wanted: &str) {
    let error = format!("{:#}", outcome.err().unwrap_or_else(|| panic!("no {wanted:?}")));
    assert!(error.contains(wanted), "expected {wanted:?} in: {error}");
}

/// Overwrites, drops or cuts off a few bytes.
fn mangled(random: &mut fastrand::Rng, bytes: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for _ in 0..random.usize(1..3) {
        let at = random.usize(..bytes.len());
        match random.u8(..8) {
            0 => bytes.truncate(at + 1),
            1 if bytes.len() > 1 => {
                bytes.remove(at);
            }
            2 => bytes[at] = random.u8(..),
            _ => bytes[at] = random.choice(*b"0123456789*-").unwrap(),
        }
    }
    bytes
}
