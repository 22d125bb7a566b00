//! What both proof workers do alike: talk to the validator, keep other work out of a proof, and run
//! each device in a process of its own.

pub mod busy;
pub mod connection;
mod device_process;
mod freeze;
pub mod pool;
pub mod responder;

use std::process::ExitCode;

use anyhow::Result;

/// Prints the error, if there is one, and returns the exit code for `program`.
pub fn exit_code(program: &str, outcome: Result<()>) -> ExitCode {
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{program}: {error:#}");
            ExitCode::FAILURE
        }
    }
}
