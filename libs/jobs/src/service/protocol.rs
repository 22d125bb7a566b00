//! What a listed user's process and the job service say to each other.
//!
//! A connection carries one [`Request`]. The service then sends [`Reply`] messages until one is
//! final. Each message is a line of JSON, and the bytes of a file follow the line that gives their
//! count. Both sides are the same program, so this is no format that must last.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, ensure};
use rigboot_formats::{Blob, Hex};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::admission::Offer;
use crate::logs::LogQuery;
use crate::submitter::{Step, copy_exactly};

/// This has room for a job file and its list of inputs.
const MAX_REQUEST_BYTES: u64 = 8 << 20;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Submit(Box<Offer>),
    List,
    View(u32),
    Cancel(u32),
    Logs(u32, LogQuery),
    /// Asks for the results of the job with this number and this ID.
    Fetch(u32, Hex<16>),
    /// Asks for the output of a plain Slurm job.
    Output(u32),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply<T> {
    /// The caller takes the step, and then sends `null`.
    Take(Step),
    /// The caller sends the bytes of this input.
    Send(Blob),
    /// The caller saves the bytes that follow, and then sends `null`.
    Append(OutputPart),
    Done(T),
    Failed(String),
}

/// Bytes from a file that a plain Slurm job has written.
#[derive(Serialize, Deserialize)]
pub struct OutputPart {
    pub name: String,
    pub job: u32,
    pub offset: u64,
    pub size: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Submitted {
    pub number: u32,
    pub is_resumed: bool,
}

pub struct Connection(pub BufReader<UnixStream>);

impl Connection {
    pub fn new(stream: UnixStream) -> Self {
        Self(BufReader::with_capacity(1 << 16, stream))
    }

    pub fn send(&mut self, message: &impl Serialize) -> Result<()> {
        Ok(self.0.get_mut().write_all((serde_json::to_string(message)? + "\n").as_bytes())?)
    }

    pub fn send_bytes(&mut self, bytes: &mut dyn Read, size: u64) -> Result<()> {
        copy_exactly(bytes, size, self.0.get_mut())
    }

    pub fn receive_from_user<T: DeserializeOwned>(&mut self) -> Result<T> {
        self.receive(MAX_REQUEST_BYTES)
    }

    pub fn receive<T: DeserializeOwned>(&mut self, most_bytes: u64) -> Result<T> {
        let mut line = Vec::new();
        let count = (&mut self.0).take(most_bytes).read_until(b'\n', &mut line)? as u64;
        ensure!(
            count < most_bytes,
            "the job file and its list of inputs are over {} MiB",
            most_bytes >> 20
        );
        ensure!(line.ends_with(b"\n"), "the connection to the job service broke off");
        serde_json::from_slice(&line).context("the message cannot be read")
    }
}
