use std::ffi::OsStr;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rigboot_formats::text::printable;

const TAIL_LINES: usize = 40;

/// Drops the colours and cursor moves with which a console is full.
fn without_styles(line: &str) -> String {
    let mut parts = line.split("\x1b[");
    let first = parts.next().unwrap_or_default();
    let rest = parts.filter_map(|part| Some(part.split_once(|c: char| c.is_ascii_alphabetic())?.1));
    std::iter::once(first).chain(rest).collect()
}

/// A command that the kernel kills when this thread ends.
pub fn killed_with_this_thread(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig", "KILL"]).arg(program);
    command
}

/// A background process whose output goes to a log. Dropping it kills it.
pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    pub fn start(command: &mut Command, log: &Path) -> Result<Self> {
        Self::start_with_input(command, Stdio::piped(), log)
    }

    pub fn start_with_input(command: &mut Command, input: Stdio, log: &Path) -> Result<Self> {
        let file = File::create(log).with_context(|| format!("cannot write {}", log.display()))?;
        // The child gets a process group of its own, so that Ctrl-C reaches only this program,
        // which then chooses the order of the shutdown.
        std::os::unix::process::CommandExt::process_group(command, 0);
        let child = command.stdin(input).stdout(file.try_clone()?).stderr(file).spawn();
        Ok(Self {
            child: child.with_context(|| format!("cannot run {command:?}"))?,
            log: log.into(),
        })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    /// The end of the log, safe to print.
    pub fn tail(&self) -> String {
        let log = self.log();
        let lines =
            Vec::from_iter(log.lines().map(|line| printable(without_styles(line).trim_end(), 200)));
        format!(
            "the end of {}:\n  | {}",
            self.log.display(),
            lines[lines.len().saturating_sub(TAIL_LINES)..].join("\n  | ")
        )
    }

    pub fn require_running(&mut self) -> Result<()> {
        match self.child.try_wait()? {
            None => Ok(()),
            Some(status) => anyhow::bail!("a process ended ({status}); {}", self.tail()),
        }
    }

    pub fn type_line(&mut self, line: &str) -> Result<()> {
        Ok(writeln!(self.child.stdin.as_mut().context("its input is closed")?, "{line}")?)
    }

    /// Sends SIGTERM, and waits.
    pub fn stop(&mut self) -> Result<ExitStatus> {
        if self.child.try_wait()?.is_none() {
            kill(Pid::from_raw(self.id().try_into()?), Signal::SIGTERM)?;
        }
        Ok(self.child.wait()?)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_console_line_loses_its_colours() {
        let line = "[\x1b[0;32m  OK  \x1b[0m] Started \x1b[0;1;39mssh\x1b[0m\x1b[3";
        assert_eq!(super::without_styles(line), "[  OK  ] Started ssh");
    }
}
