//! The child process that serves one device, as the pool sees it.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use parking_lot::{Condvar, Mutex};
use rigboot_proofs::messages::{Answer, Facts, FromWorker, RoundId};

use crate::pool::Outbox;

const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(50);

struct ChildState {
    child: Child,
    /// The round under way, and the device's index in that round.
    assignment: Option<(RoundId, u32)>,
    /// Once the process has ended, this says how.
    exit: Option<String>,
}

impl ChildState {
    /// Answers for a process that has ended and still has a part in a round.
    fn report_exit(&self, outbox: &Outbox) {
        if let Some(((round, index), exit)) = self.assignment.zip(self.exit.clone()) {
            outbox(FromWorker::Answer { round, index, answer: Answer::Error(exit) });
        }
    }
}

/// The part of a process that the pool shares with the thread that reads its output.
pub struct ChildMonitor {
    state: Mutex<ChildState>,
    exited: Condvar,
    outbox: Outbox,
}

impl ChildMonitor {
    /// Forwards the child's lines until its output closes, and then reports how it ended.
    fn watch(&self, output: ChildStdout, started: &mpsc::Sender<Result<Facts, String>>) {
        // Drivers print here too, so a line of any other form is skipped.
        for line in BufReader::new(output).split(b'\n').map_while(Result::ok) {
            if let Ok(answer) = serde_json::from_slice(&line) {
                (self.outbox)(answer);
            } else if let Ok(facts) = serde_json::from_slice(&line) {
                let _ = started.send(facts);
            }
        }
        let exit = format!("its process ended ({})", self.poll_for_status());
        let mut state = self.state.lock();
        let _ = started.send(Err(exit.clone()));
        state.exit = Some(exit);
        state.report_exit(&self.outbox);
        self.exited.notify_all();
    }

    /// `Child::wait` would hold the lock for as long as a driver holds the process, so this polls.
    fn poll_for_status(&self) -> String {
        loop {
            let status = self.state.lock().child.try_wait();
            match status {
                Ok(Some(status)) => return status.to_string(),
                Ok(None) => std::thread::sleep(EXIT_POLL_INTERVAL),
                Err(error) => return error.to_string(),
            }
        }
    }

    pub fn wait_for_exit(&self, deadline: Instant) {
        let mut state = self.state.lock();
        self.exited.wait_while_until(&mut state, |state| state.exit.is_none(), deadline);
    }
}

/// Dropping this value kills the process.
pub struct DeviceProcess {
    pub id: String,
    input: ChildStdin,
    monitor: Arc<ChildMonitor>,
    started: mpsc::Receiver<Result<Facts, String>>,
}

impl DeviceProcess {
    pub fn spawn(id: &str, mut command: Command, outbox: Outbox) -> Result<Self> {
        command.args(["device", "--", id]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn()?;
        let (input, output) = child.stdin.take().zip(child.stdout.take()).context("no pipes")?;
        let monitor = Arc::new(ChildMonitor {
            state: Mutex::new(ChildState { child, assignment: None, exit: None }),
            exited: Condvar::new(),
            outbox,
        });
        let (announce, started) = mpsc::channel();
        let watcher = monitor.clone();
        std::thread::spawn(move || watcher.watch(output, &announce));
        Ok(Self { id: id.into(), input, monitor, started })
    }

    /// Returns the device's facts or the reason why it did not start, or `None` at the deadline.
    pub fn wait_for_start(&self, deadline: Instant) -> Option<Result<Facts, String>> {
        self.started.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok()
    }

    /// Notes the device's part in a new round. If the process has ended, the round is told so.
    pub fn assign(&self, assignment: Option<(RoundId, u32)>) {
        let mut state = self.monitor.state.lock();
        state.assignment = assignment;
        state.report_exit(&self.monitor.outbox);
    }

    pub fn send(&mut self, line: &str) {
        // The write fails only if the process has ended, and the monitor reports that.
        let _ = self.input.write_all(line.as_bytes());
    }

    /// Kills the process, and returns the means to wait for its end.
    pub fn kill(self) -> Arc<ChildMonitor> {
        self.monitor.clone()
    }
}

impl Drop for DeviceProcess {
    fn drop(&mut self) {
        let mut state = self.monitor.state.lock();
        state.assignment = None;
        let _ = state.child.kill();
    }
}
