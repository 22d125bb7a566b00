//! `rigboot-pog`, the worker that answers the head's Proof-of-GPU challenges.

pub mod cpu;
pub mod worker;

use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;
use rigboot_formats::{Hash, node_paths};
use rigboot_proofs::pog::messages::Openings;
use rigboot_proofs::pog::task::{Cell, Task};

/// Something that can be proved. Every back end offers its devices through this.
pub trait Device: Send {
    /// The name by which the validator asks for it.
    fn id(&self) -> &str;
    /// Computes the whole product, and returns the root of its tree.
    fn commit(&mut self, task: &Task) -> Result<Hash>;
    /// Opens cells of the product that was last committed to.
    fn open(&mut self, cells: &[Cell]) -> Result<Openings>;
}

/// Proves this machine's hardware.
#[derive(Parser)]
#[command(name = "rigboot-pog", version)]
enum Command {
    /// Answer the head's challenges, through this node's agent
    Worker {
        /// The agent's socket
        #[arg(long, default_value = node_paths::WORKER_SOCKET)]
        socket: PathBuf,
    },
}

pub fn main() -> ! {
    let Command::Worker { socket } = Command::parse();
    worker::run(&socket, vec![Box::new(cpu::Cpu::default())])
}
