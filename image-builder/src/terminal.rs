//! Hands every key of the operator's terminal to a shell in a container.

use std::io::stdin;
use std::process::{Command, Stdio};

use anyhow::Result;
use nix::sys::termios::{SetArg, Termios, cfmakeraw, tcgetattr, tcsetattr};
use rigboot_formats::command::output_of;

/// Holds the settings that dropping it restores.
pub struct RawTerminal(Termios);

impl RawTerminal {
    pub fn enter() -> Result<Self> {
        let before = tcgetattr(stdin())?;
        let mut raw = before.clone();
        cfmakeraw(&mut raw);
        tcsetattr(stdin(), SetArg::TCSANOW, &raw)?;
        Ok(Self(before))
    }

    pub fn rows_and_columns(&self) -> Option<(i32, i32)> {
        let size = output_of(Command::new("stty").arg("size").stdin(Stdio::inherit())).ok()?;
        let (rows, columns) = size.trim().split_once(' ')?;
        Some((rows.parse().ok()?, columns.parse().ok()?))
    }
}

impl Drop for RawTerminal {
    fn drop(&mut self) {
        let _ = tcsetattr(stdin(), SetArg::TCSANOW, &self.0);
    }
}
