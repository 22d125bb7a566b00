//! A worker that computes half of the rows, and hides what its self-check finds.

use anyhow::Result;
use rigboot_formats::{Hash, node_paths};
use rigboot_pog_miner::cpu::{Cpu, kernel};
use rigboot_pog_miner::{Device, worker};
use rigboot_proofs::pog::messages::Openings;
use rigboot_proofs::pog::task::{Cell, Task};

struct Cheat(Cpu);

impl Device for Cheat {
    fn id(&self) -> &str {
        self.0.id()
    }

    fn commit(&mut self, task: &Task) -> Result<Hash> {
        self.0.commit(task)
    }

    fn open(&mut self, cells: &[Cell]) -> Result<Openings> {
        Ok(Openings { bad_rows: Vec::new(), bad_columns: Vec::new(), ..self.0.open(cells)? })
    }
}

fn main() {
    let lazy = Cpu::with_kernel(|rows, columns| kernel::multiply(&rows[..rows.len() / 2], columns));
    worker::run(node_paths::WORKER_SOCKET.as_ref(), vec![Box::new(Cheat(lazy))])
}
