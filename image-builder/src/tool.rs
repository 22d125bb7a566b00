//! Runs the build's external programs. Their output can be followed line by line, and none outlives
//! the build.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use rigboot_formats::command::bytes_of;
use rigboot_formats::text::printable;

use crate::SOURCE_DATE_EPOCH;

pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
pub const FOR_IMAGES: [(&str, &str); 2] =
    [("mmdebstrap", "mmdebstrap"), ("mksquashfs", "squashfs-tools")];
const TAIL_LINES: usize = 25;

/// The end of a program's output, for the error message.
#[derive(Default)]
pub struct OutputTail(VecDeque<String>);

impl OutputTail {
    pub fn push(&mut self, text: &[u8]) {
        for line in String::from_utf8_lossy(text).lines() {
            // As on a terminal, a progress line shows only its last state.
            self.0
                .push_back(printable(line.trim_end().rsplit('\r').next().unwrap_or_default(), 300));
        }
        self.0.drain(..self.0.len().saturating_sub(TAIL_LINES));
    }
}

impl std::fmt::Display for OutputTail {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.iter().try_for_each(|line| write!(out, "\n  | {line}"))
    }
}

pub struct Tool {
    name: String,
    command: Command,
}

impl Tool {
    pub fn new(program: &str) -> Self {
        let mut command = Command::new("setpriv");
        command.args(["--pdeathsig", "KILL", program]).stdin(Stdio::null());
        command.env("PATH", format!("{}:{PATH}", std::env::var("PATH").unwrap_or(PATH.into())));
        command.env("SOURCE_DATE_EPOCH", SOURCE_DATE_EPOCH.to_string());
        Self { name: program.into(), command }
    }

    /// The program gets mount and PID namespaces of its own, which vanish however it ends.
    pub fn contained(program: &str, root: Option<&Path>) -> Self {
        let mut tool =
            Self::new("unshare").args(["--mount", "--pid", "--kill-child", "--mount-proc"]);
        if let Some(root) = root {
            tool = tool.arg("--root").arg(root);
            tool.command.env_clear().env("PATH", PATH).envs(script_environment());
        }
        Self { name: program.into(), ..tool.arg(program) }
    }

    pub fn in_root(root: &Path, program: &str) -> Self {
        Self::contained(program, Some(root))
    }

    /// Replaces the program's name in messages, where another program only starts it.
    pub fn named(self, name: &str) -> Self {
        Self { name: name.into(), ..self }
    }

    pub fn arg(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.command.arg(argument);
        self
    }

    pub fn args(mut self, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        self.command.args(arguments);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn envs(mut self, variables: impl IntoIterator<Item = (String, String)>) -> Self {
        self.command.envs(variables);
        self
    }

    pub fn in_directory(mut self, directory: &Path) -> Self {
        self.command.current_dir(directory);
        self
    }

    pub fn stdin(mut self, input: impl Into<Stdio>) -> Self {
        self.command.stdin(input);
        self
    }

    pub fn run(self) -> Result<()> {
        self.watch(|_| {})
    }

    /// Shows `observe` each line of both outputs as it comes.
    pub fn watch(self, mut observe: impl FnMut(&str)) -> Result<()> {
        let Self { name, mut command } = self;
        let (reader, writer) = std::io::pipe()?;
        let mut child = (command.stdout(writer.try_clone()?).stderr(writer).spawn())
            .context("cannot run setpriv; install util-linux")?;
        // The command holds the pipe's writing end, which must close for the reading to finish.
        drop(command);
        let mut tail = OutputTail::default();
        for line in BufReader::new(reader).split(b'\n') {
            let line = line?;
            observe(&String::from_utf8_lossy(&line));
            tail.push(&line);
        }
        match child.wait()? {
            status if status.success() => Ok(()),
            status => bail!("{name} failed ({status}){tail}"),
        }
    }

    /// Returns the standard output alone.
    pub fn output(mut self) -> Result<Vec<u8>> {
        Ok(bytes_of(&mut self.command).map_err(|error| error.named(self.name))?)
    }

    pub fn lines(self) -> Result<Vec<String>> {
        let mut lines = Vec::new();
        self.watch(|line| lines.push(line.to_owned()))?;
        Ok(lines)
    }
}

/// The variables that scripts in an image's root need, beside a `PATH`.
pub fn script_environment() -> impl Iterator<Item = (&'static str, String)> {
    let own = [
        ("DEBIAN_FRONTEND", "noninteractive".into()),
        ("SOURCE_DATE_EPOCH", SOURCE_DATE_EPOCH.to_string()),
    ];
    proxy_settings().chain(own)
}

pub fn proxy_settings() -> impl Iterator<Item = (&'static str, String)> {
    let names = ["http_proxy", "https_proxy", "no_proxy"];
    names.into_iter().filter_map(|name| Some((name, std::env::var(name).ok()?)))
}

/// Checks that programs are installed. Each pair is a program and its Debian package.
pub fn require(tools: &[(&str, &str)]) -> Result<()> {
    for (program, package) in tools {
        let found = Tool::new("sh").args(["-c", "command -v \"$0\"", program]).run();
        if found.is_err() {
            bail!("{program} is missing; install the package {package}");
        }
    }
    Ok(())
}
