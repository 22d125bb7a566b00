//! Private networks and QEMU machines, for `rigboot demo`, tests and benchmarks.
//!
//! Nothing here has a route out, and nothing outlives the thread that started it.

mod machine;
mod network;
mod process;
mod tpm;

pub use machine::{Boot, Machine, MachineSpec, require_qemu};
pub use network::Network;
pub use process::{Process, killed_with_this_thread};
pub use tpm::SoftwareTpm;
