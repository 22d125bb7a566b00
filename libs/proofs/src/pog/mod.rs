//! Proof of GPU, protocol `pog/1`, as `docs/proof-of-gpu.md` defines it.

pub mod reference;
pub mod table;
pub mod task;
pub mod vram;

/// The device that every node is expected to have.
pub const CPU_DEVICE: &str = "cpu";
