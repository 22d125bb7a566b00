//! The conversation with the validator, through the agent's socket.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use rigboot_proofs::Worker;
use rigboot_proofs::messages::{FromWorker, ToWorker};
use rigboot_proofs::timeouts::LONGEST_STEP;

use crate::crew::{Crew, Outbox};

/// Longer than any step of a proof. After it, the operator's work goes on whatever the head does.
const MAX_SILENCE: Duration = LONGEST_STEP.saturating_add(Duration::from_secs(60));

/// The agent hangs up whenever it loses the head, so a lost connection is no failure.
pub fn run(worker: Worker, socket: &Path, crew: fn(Outbox) -> Crew) -> ! {
    let mut last_complaint = None;
    loop {
        let complaint = converse(worker, socket, crew).err().map(|error| format!("{error:#}"));
        if let Some(new) = complaint.as_ref().filter(|_| complaint != last_complaint) {
            eprintln!("{new}; trying again");
        }
        last_complaint = complaint;
        std::thread::sleep(Duration::from_secs(1));
    }
}

fn converse(worker: Worker, socket: &Path, crew: fn(Outbox) -> Crew) -> Result<()> {
    let stream = UnixStream::connect(socket)
        .with_context(|| format!("cannot reach the agent at {}", socket.display()))?;
    stream.set_read_timeout(Some(MAX_SILENCE))?;
    let out = Mutex::new(stream.try_clone()?);
    // A failed write also ends the reading, which is where it is reported.
    let send = Arc::new(move |message: FromWorker| {
        let line = serde_json::to_string(&message).unwrap_or_default() + "\n";
        let _ = out.lock().unwrap_or_else(PoisonError::into_inner).write_all(line.as_bytes());
    });
    writeln!(&stream, "{}", worker.name())?;
    send(FromWorker::Ready);
    let mut crew = crew(send);
    for line in BufReader::new(&stream).lines() {
        crew.handle(&match line {
            Err(error) if error.kind() == ErrorKind::WouldBlock => ToWorker::Finish,
            line => serde_json::from_str(&line?).context("the head's message is malformed")?,
        })?;
    }
    Ok(())
}
