//! A TCP connection between holders of the job's key, which notices a peer that has gone silent.
//!
//! Each end sends `RGBW`, the protocol's version and a nonce. All that follows is frames: a length,
//! JSON, and a BLAKE3 MAC over the frame's number and the JSON, under a key for that direction of
//! that connection. An empty frame is a heartbeat, and the first one proves the key.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rigboot_formats::Hex;
use serde::Serialize;
use serde::de::DeserializeOwned;

const MAGIC: [u8; 4] = *b"RGBW";
/// This version covers the messages and also the schedule, which all senders must compute alike.
const PROTOCOL: u32 = 1;
const LEAST_KEY_CHARACTERS: usize = 16;
const MAX_FRAME_BYTES: u32 = 1 << 30;
const HEARTBEAT: Duration = Duration::from_millis(250);
/// How long a closing link waits for its last messages to arrive.
const LINGER: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct JobKey([u8; 32]);

impl JobKey {
    pub fn new(text: &str) -> Result<Self> {
        ensure!(
            text.trim().chars().count() >= LEAST_KEY_CHARACTERS,
            "the key needs at least {LEAST_KEY_CHARACTERS} characters; make one with `openssl rand -hex 32`"
        );
        Ok(Self(blake3::derive_key("rigboot-weights job key", text.trim().as_bytes())))
    }
}

#[derive(Clone, Copy)]
pub enum ConnectionRole {
    Caller,
    Listener,
}

/// Writes or checks the frames in one direction of a connection.
pub struct FrameAuthenticator {
    key: [u8; 32],
    frames: u64,
}

impl FrameAuthenticator {
    pub fn new(key: &JobKey, from: ConnectionRole, nonces: [&[u8]; 2]) -> Self {
        let mut hasher = blake3::Hasher::new_keyed(&key.0);
        hasher.update(&[from as u8]).update(nonces[0]).update(nonces[1]);
        Self { key: hasher.finalize().into(), frames: 0 }
    }

    fn next_mac(&mut self, body: &[u8]) -> blake3::Hash {
        self.frames += 1;
        let mut hasher = blake3::Hasher::new_keyed(&self.key);
        hasher.update(&self.frames.to_le_bytes()).update(body).finalize()
    }

    pub fn write(&mut self, to: &mut impl Write, body: &[u8]) -> io::Result<()> {
        let length = u32::try_from(body.len()).unwrap_or(u32::MAX).to_le_bytes();
        to.write_all(&[&length, body, self.next_mac(body).as_bytes()].concat())
    }

    pub fn read(&mut self, from: &mut impl Read, max_bytes: u32) -> io::Result<Vec<u8>> {
        let invalid = |cause| Err(io::Error::new(ErrorKind::InvalidData, cause));
        let mut length = [0; 4];
        from.read_exact(&mut length)?;
        if u32::from_le_bytes(length) > max_bytes {
            return invalid("a message is too long");
        }
        let mut body = Vec::new();
        from.take(u32::from_le_bytes(length).into()).read_to_end(&mut body)?;
        let mut mac = [0; 32];
        from.read_exact(&mut mac)?;
        if self.next_mac(&body) == mac { Ok(body) } else { invalid("a message is not authentic") }
    }
}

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

/// Returns the authenticators for sending and for receiving.
fn handshake(
    stream: &mut DeadlineReader,
    key: &JobKey,
    role: ConnectionRole,
) -> Result<(FrameAuthenticator, FrameAuthenticator)> {
    let ours = Hex::<32>::random()?.0;
    stream.0.write_all(&[&MAGIC[..], &PROTOCOL.to_le_bytes(), &ours].concat())?;
    let mut magic = [0; 4];
    stream.read_exact(&mut magic).context("it does not answer")?;
    ensure!(magic == MAGIC, "it is not rigboot-weights");
    let mut protocol = [0; 4];
    stream.read_exact(&mut protocol)?;
    let mut theirs = [0; 32];
    stream.read_exact(&mut theirs)?;
    let protocol = u32::from_le_bytes(protocol);
    ensure!(
        protocol == PROTOCOL,
        "it speaks protocol {protocol}, and this is {PROTOCOL}; run one release on all ranks"
    );
    let (other, nonces) = match role {
        ConnectionRole::Caller => (ConnectionRole::Listener, [&ours[..], &theirs]),
        ConnectionRole::Listener => (ConnectionRole::Caller, [&theirs[..], &ours]),
    };
    let mut outgoing = FrameAuthenticator::new(key, role, nonces);
    let mut incoming = FrameAuthenticator::new(key, other, nonces);
    outgoing.write(&mut stream.0, &[])?;
    match incoming.read(stream, 0) {
        Err(error) if error.kind() == ErrorKind::InvalidData => bail!("it has another key"),
        proof => Ok(proof.map(|_| (outgoing, incoming))?),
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
pub struct AuthenticatedStream(TcpStream, FrameAuthenticator, FrameAuthenticator);

impl AuthenticatedStream {
    pub fn new(
        stream: TcpStream,
        key: &JobKey,
        role: ConnectionRole,
        timeout: Duration,
    ) -> Result<Self> {
        stream.set_nodelay(true)?;
        let (outgoing, incoming) =
            handshake(&mut DeadlineReader(&stream, Instant::now() + timeout), key, role)?;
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
                match incoming.read(&mut from, MAX_FRAME_BYTES) {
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
