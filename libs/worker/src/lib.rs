//! What both proof workers do alike: talk to the validator, keep other work out of a proof, and run
//! each device in a process of its own.

mod busy;
pub mod conversation;
pub mod crew;
pub mod responder;

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;

/// Unlike `println!`, it does not panic when the reader is gone.
pub fn print(text: impl std::fmt::Display) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "{text}")?)
}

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
