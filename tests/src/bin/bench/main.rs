//! `make bench NAME=…`: one benchmark beside its peers.

#![allow(clippy::unwrap_used, reason = "a failure here is a failed benchmark")]

mod boot;
mod config;
mod fleet;
mod fleet_node;
mod head;
mod jobs;
mod pog;
mod pos;
mod storm;
mod table;
mod transfer;
mod usage;
mod volumes;
mod weights;

use std::process::ExitCode;

fn main() -> ExitCode {
    let name = std::env::args().nth(1).unwrap_or_default();
    let cases = Vec::from_iter(std::env::args().skip(2));
    let table = match name.as_str() {
        "boot" => boot::run(),
        "config" => config::run(),
        "fleet" => fleet::run(cases),
        "head" => head::run(),
        "jobs" => jobs::run(cases),
        "pog" => pog::run(),
        "pos" => pos::run(),
        "gpu" => pog::run_on_gpus(),
        "storm" => storm::run(cases),
        "transfer" => transfer::run(),
        "volumes" => volumes::run(cases),
        "weights" => weights::run(cases),
        _ => {
            eprintln!(
                "usage: make bench NAME=boot|config|fleet|head|jobs|storm|transfer|pog|pos|gpu|volumes|weights"
            );
            return ExitCode::from(2);
        }
    };
    table.publish(&name);
    ExitCode::SUCCESS
}
