//! Running `rigboot-pog` by itself.

use std::process::Command;

use serde_json::Value;

use crate::{outputs_of, program};

/// Runs `check`, and returns its exit code and its result for each device.
pub fn check(mut command: Command, options: &[&str]) -> (Option<i32>, Vec<Value>) {
    let outputs = outputs_of(command.args(["check", "--json", "--duration", "1s"]).args(options));
    let results = serde_json::from_str(&outputs.stdout).unwrap_or_else(|_| panic!("{outputs:?}"));
    (outputs.code, results)
}

pub fn on_host() -> Command {
    Command::new(program("rigboot-pog"))
}
