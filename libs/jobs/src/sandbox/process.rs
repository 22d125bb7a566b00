//! Watches a sandboxed command until it ends: its output, its time and its memory.

use std::collections::VecDeque;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result};
use nix::sys::signal::Signal;
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;
use rigboot_spool::runs::{MAX_LOG_BYTES, RunExit};
use serde::Deserialize;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::unix::pipe;

use super::launch::STARTED;
use super::limits;

/// How long to read on after the command ends. A process that is stuck in a driver outlives it.
const DRAIN_TIME: Duration = Duration::from_secs(1);
const MEMORY_PERIOD: Duration = Duration::from_millis(20);

/// Gets what a command prints, as it prints it.
pub type OnOutput<'a> = &'a (dyn Fn(&[u8]) + Sync);

#[derive(Debug, PartialEq)]
pub enum Termination {
    Exited,
    /// A signal ended the command, or it ran out of time or memory.
    Killed,
    NeverStarted,
}

/// Dropping this value kills bubblewrap, and with it every process in the sandbox.
struct Bubblewrap(Child);

impl Bubblewrap {
    fn id(&self) -> Pid {
        Pid::from_raw(self.0.id() as i32)
    }

    /// Returns the CPU time of the command and of the children that it waited for. bubblewrap must
    /// have ended, and must not have been reaped.
    fn cpu_seconds(&self) -> f64 {
        let status = fs::read_to_string(format!("/proc/{}/stat", self.id())).unwrap_or_default();
        let fields = status.rsplit(')').next().unwrap_or_default().split_whitespace();
        fields.skip(11).take(4).flat_map(str::parse::<f64>).sum::<f64>() / 100.0
    }
}

impl Drop for Bubblewrap {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[derive(Deserialize)]
struct SandboxInfo {
    #[serde(rename = "child-pid")]
    init: u32,
}

/// Waits until the command starts. Returns `None` if it never does.
async fn wait_for_start(reports: pipe::Receiver) -> Option<SandboxInfo> {
    let mut lines = BufReader::new(reports).lines();
    let mut info = String::new();
    loop {
        match lines.next_line().await.ok()?? {
            line if line == STARTED => return serde_json::from_str(&info).ok(),
            line => info += &line,
        }
    }
}

pub(super) async fn supervise(
    mut command: Command,
    program: &str,
    seconds: u64,
    memory_bytes: Option<u64>,
    on_output: OnOutput<'_>,
) -> Result<(RunExit, Termination)> {
    let (output, writer) = io::pipe()?;
    let (reports, reporter) = io::pipe()?;
    command.process_group(0).stdin(reporter).stdout(writer.try_clone()?).stderr(writer);
    let mut bubblewrap = Bubblewrap(command.spawn().context("cannot start the sandbox")?);
    // The command holds the pipes' other ends.
    drop(command);
    let mut output = pipe::Receiver::from_owned_fd(output.into())?;
    let mut tail = VecDeque::new();
    let mut listen = Box::pin(futures_util::future::maybe_done(async {
        let mut chunk = vec![0; MAX_LOG_BYTES];
        while let Ok(count @ 1..) = output.read(&mut chunk).await {
            on_output(&chunk[..count]);
            tail.extend(&chunk[..count]);
            tail.drain(..tail.len().saturating_sub(MAX_LOG_BYTES));
        }
    }));
    let reports = pipe::Receiver::from_owned_fd(reports.into())?;
    let id = bubblewrap.id();
    let mut has_started = false;
    let watch = async {
        let info = wait_for_start(reports).await;
        has_started = info.is_some();
        let end = move || waitid(Id::Pid(id), WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT);
        tokio::select! {
            _ = tokio::task::spawn_blocking(end) => None,
            Some(excess) = watch_memory(info, memory_bytes) => Some(excess),
        }
    };
    let excess = tokio::select! {
        excess = watch => excess,
        () = tokio::time::sleep(Duration::from_secs(seconds)) => {
            Some(format!("it took over {} min; see resources.minutes", seconds / 60))
        }
        never = async { listen.as_mut().await; std::future::pending().await } => never,
    };
    let cpu_seconds = bubblewrap.cpu_seconds();
    bubblewrap.0.kill()?;
    let _ = tokio::time::timeout(DRAIN_TIME, listen).await;
    let code = bubblewrap.0.wait()?.code();
    let log = String::from_utf8_lossy(tail.make_contiguous()).into_owned();
    let (failure, termination) = match excess {
        Some(excess) => (Some(excess), Termination::Killed),
        None if has_started => ending_of(program, code),
        None => (Some(why_not_started(program, &log)), Termination::NeverStarted),
    };
    Ok((RunExit { failure, log, cpu_seconds }, termination))
}

/// Returns a complaint once the sandbox is over its limit, and `None` if there is nothing to watch.
async fn watch_memory(info: Option<SandboxInfo>, limit: Option<u64>) -> Option<String> {
    let (SandboxInfo { init }, limit) = info.zip(limit)?;
    loop {
        tokio::time::sleep(MEMORY_PERIOD).await;
        if tokio::task::spawn_blocking(move || limits::is_over(init, limit)).await.ok()? {
            let megabytes = limit >> 20;
            return Some(format!("it used over {megabytes} MB of memory; see resources.memory_mb"));
        }
    }
}

/// A shell reports a death by signal N as the exit code 128 + N.
fn ending_of(program: &str, code: Option<i32>) -> (Option<String>, Termination) {
    let signal = code.map_or(Ok(Signal::SIGKILL), |code| Signal::try_from(code - 128));
    let failure = match (code, signal) {
        (_, Ok(Signal::SIGKILL)) => {
            format!("{program} was killed, most likely for lack of memory; see resources.memory_mb")
        }
        (_, Ok(signal)) => format!("{program} failed (signal: {signal})"),
        (Some(code @ 1..), _) => format!("{program} failed (exit status: {code})"),
        _ => return (None, Termination::Exited),
    };
    (Some(failure), if signal.is_ok() { Termination::Killed } else { Termination::Exited })
}

pub(super) fn why_not_started(program: &str, log: &str) -> String {
    let said = log.trim_end().lines().last().unwrap_or("the sandbox did not start");
    let remedy = match said.contains("bwrap") {
        true => "; jobs need the package bubblewrap, and the right to create namespaces",
        false => "",
    };
    format!("cannot run {program}: {said}{remedy}")
}
