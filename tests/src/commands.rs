//! Commands whose exit code or standard error a test checks. All others go through `output_of`.

use std::fs::File;
use std::io::{Seek, Write};
use std::process::Command;

#[derive(Debug)]
pub struct Outputs {
    /// A command that a signal ended has no code.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outputs {
    /// Returns the standard output, followed by the standard error.
    pub fn both(&self) -> String {
        format!("{}{}", self.stdout, self.stderr)
    }
}

/// Runs a command that may succeed or fail.
#[track_caller]
pub fn outputs_of(command: &mut Command) -> Outputs {
    let output = command.output().unwrap();
    Outputs {
        code: output.status.code(),
        stdout: String::from_utf8_lossy(&output.stdout).into(),
        stderr: String::from_utf8_lossy(&output.stderr).into(),
    }
}

/// Returns both outputs of a command that must fail.
#[track_caller]
pub fn failure_of(command: &mut Command) -> String {
    let outputs = outputs_of(command);
    assert_ne!(outputs.code, Some(0), "{command:?} succeeded:\n{}", outputs.both());
    outputs.both()
}

/// Returns a file with this text, to be a command's standard input.
pub fn input(text: &str) -> File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(text.as_bytes()).unwrap();
    file.rewind().unwrap();
    file
}
