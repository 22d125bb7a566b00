//! A TCP connection between holders of the job's key, which notices a peer that has gone silent.
//!
//! Each message is JSON, encrypted by [`noise`](super::noise). An empty message is a heartbeat.

use std::io::{self, ErrorKind, Read};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::noise::{ConnectionRole, JobKey, MessageReader, MessageWriter, handshake};

const MAX_MESSAGE_BYTES: usize = 1 << 30;
const HEARTBEAT: Duration = Duration::from_millis(250);
/// How long a closing link waits for its last messages to arrive.
const LINGER: Duration = Duration::from_secs(1);

/// Applies one deadline to all reads, so that a stranger cannot hold a handshake open by sending
/// slowly.
struct DeadlineReader<'a>(&'a TcpStream, Instant);

impl Read for DeadlineReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let left = self.1.checked_duration_since(Instant::now()).ok_or(ErrorKind::TimedOut)?;
        self.0.set_read_timeout(Some(left))?;
        self.0.read(buffer)
    }
}

/// A message that is ready to be sent to any number of peers.
#[derive(Clone)]
pub struct Encoded(Arc<Vec<u8>>);

impl Encoded {
    pub fn new(message: &impl Serialize) -> Self {
        // Messages hold nothing that JSON cannot.
        Self(Arc::new(serde_json::to_vec(message).unwrap_or_default()))
    }
}

/// A thread reads and another writes, so heartbeats go on while the program is busy.
pub struct Link {
    stream: TcpStream,
    /// The queue to the writer. After we hang up, it is the time by which the threads should have
    /// ended.
    outbox: Result<mpsc::Sender<Encoded>, Instant>,
    /// This channel disconnects when the reader has ended.
    reader: mpsc::Receiver<()>,
}

/// A connection whose other end has shown the key.
pub struct AuthenticatedStream(TcpStream, MessageWriter, MessageReader);

impl AuthenticatedStream {
    pub fn new(
        stream: TcpStream,
        key: &JobKey,
        role: ConnectionRole,
        timeout: Duration,
    ) -> Result<Self> {
        stream.set_nodelay(true)?;
        let mut from = DeadlineReader(&stream, Instant::now() + timeout);
        let (outgoing, incoming) = handshake(&mut from, &mut &stream, key, role)?;
        Ok(Self(stream, outgoing, incoming))
    }

    /// `deliver` gets each message. Last it gets an error that says what became of the peer, in
    /// words that can follow the peer's name.
    pub fn start<T: DeserializeOwned>(
        self,
        timeout: Duration,
        deliver: impl Fn(Result<T, String>) + Send + 'static,
    ) -> Result<Link> {
        let Self(stream, mut outgoing, mut incoming) = self;
        stream.set_read_timeout(Some(timeout))?;
        let mut to = stream.try_clone()?;
        let mut from = stream.try_clone()?;
        let (outbox, queued) = mpsc::channel::<Encoded>();
        let (alive, reader) = mpsc::channel();
        thread::Builder::new().spawn(move || {
            loop {
                let written = match queued.recv_timeout(HEARTBEAT) {
                    Ok(Encoded(body)) => outgoing.write(&mut to, &body),
                    Err(RecvTimeoutError::Timeout) => outgoing.write(&mut to, &[]),
                    Err(RecvTimeoutError::Disconnected) => break,
                };
                if written.is_err() {
                    break;
                }
            }
            let _ = to.shutdown(Shutdown::Write);
        })?;
        thread::Builder::new().spawn(move || {
            let loss = loop {
                match incoming.read(&mut from, MAX_MESSAGE_BYTES) {
                    Ok(body) if body.is_empty() => {}
                    Ok(body) => match serde_json::from_slice(&body) {
                        Ok(message) => deliver(Ok(message)),
                        Err(error) => break format!("sent a faulty message: {error}"),
                    },
                    Err(error) => break describe_loss(&error, timeout),
                }
            };
            deliver(Err(loss));
            let _ = from.shutdown(Shutdown::Both);
            drop(alive);
        })?;
        Ok(Link { stream, outbox: Ok(outbox), reader })
    }
}

fn describe_loss(error: &io::Error, timeout: Duration) -> String {
    match error.kind() {
        ErrorKind::WouldBlock | ErrorKind::TimedOut => format!("has been silent for {timeout:?}"),
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset => "is gone".into(),
        _ => format!("is cut off: {error}"),
    }
}

impl Link {
    /// Queues a message. A failure to send it shows on the reading side.
    pub fn send(&self, message: Encoded) {
        if let Ok(outbox) = &self.outbox {
            let _ = outbox.send(message);
        }
    }

    pub fn hang_up(&mut self) {
        if self.outbox.is_ok() {
            self.outbox = Err(Instant::now() + LINGER);
        }
    }
}

impl Drop for Link {
    /// Closing before the peer has would reset the connection, and could lose the last message.
    fn drop(&mut self) {
        self.hang_up();
        if let Err(deadline) = self.outbox {
            let _ = self.reader.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        }
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}
