//! What both proof workers do alike: talk to the validator, keep other work out of a proof, and run
//! each device in a process of its own.

mod busy;
pub mod conversation;
pub mod crew;
pub mod responder;

use std::process::ExitCode;

use anyhow::Result;

/// Reports how `program` ended.
pub fn exit_code(program: &str, outcome: Result<()>) -> ExitCode {
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{program}: {error:#}");
            ExitCode::FAILURE
        }
    }
}
