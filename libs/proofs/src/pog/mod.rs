//! Proof of GPU, protocol `pog/1`, as `docs/proof-of-gpu.md` defines it.

pub mod messages;
pub mod reference;
pub mod round;
pub mod sizing;
pub mod table;
pub mod task;
pub mod trial;
pub mod vram;

/// The name under which the worker connects to the agent, and of its plugin.
pub const WORKER_NAME: &str = "pog-miner";
/// The device that every node is expected to have.
pub const CPU_DEVICE: &str = "cpu";
