//! `rigboot-pog` with pretend cards. The JSON file that `FAULTS` names has each one's fault, and
//! without it the CPU skips rows.

use std::collections::HashMap;
use std::process::ExitCode;

use anyhow::Result;
use rigboot_pog_miner::device::{self, Device};
use rigboot_proofs::pog::CPU_DEVICE;
use rigboot_tests::cards::{Card, Fault};

fn open(id: &str) -> Result<Box<dyn Device>> {
    let Some(path) = std::env::var_os("FAULTS") else { return Card::with(Fault::SkipsHalfTheRows) };
    let faults: HashMap<String, Fault> = rigboot_delivery::files::read_json(path)?;
    if id == CPU_DEVICE && !faults.contains_key(id) {
        return device::open(id);
    }
    Card::with(faults.get(id).copied().unwrap_or_default())
}

fn main() -> ExitCode {
    rigboot_pog_miner::main(open)
}
