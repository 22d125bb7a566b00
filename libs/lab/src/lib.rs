//! Private networks and QEMU machines, for `rigboot demo`, tests and benchmarks.
//!
//! Nothing here has a route out, and nothing outlives the thread that started it.

mod machine;
mod network;
mod process;

pub use machine::{Boot, Machine, MachineSpec, require_qemu};
pub use network::Network;
pub use process::Process;

#[deprecated(note = "rigboot_formats::command::output_of")]
pub fn output_of(command: &mut std::process::Command) -> anyhow::Result<String> {
    rigboot_formats::command::output_of(command).map_err(|error| anyhow::anyhow!("{error:?}"))
}
