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
/// It covers the messages and the schedule, which all senders must compute alike.
const PROTOCOL: u32 = 1;
const LEAST_KEY_CHARACTERS: usize = 16;
const MAX_FRAME_BYTES: u32 = 1 << 30;
const HEARTBEAT: Duration = Duration::from_millis(250);
/// For the last messages to arrive.
const LINGER: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Key([u8; 32]);

impl Key {
    pub fn new(text: &str) -> Result<Self> {
        ensure!(
            text.trim().chars().count() >= LEAST_KEY_CHARACTERS,
            "the key needs at least {LEAST_KEY_CHARACTERS} characters; make one with `openssl rand -hex 32`"
        );
        Ok(Self(blake3::derive_key("rigboot-weights job key", text.trim().as_bytes())))
    }
}

#[derive(Clone, Copy)]
pub enum End {
    Caller,
    Listener,
}

/// One direction of a connection.
pub struct Seal {
    key: [u8; 32],
    frames: u64,
}

impl Seal {
    pub fn new(key: &Key, from: End, nonces: [&[u8]; 2]) -> Self {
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
        let (mut length, mut body, mut mac) = ([0; 4], Vec::new(), [0; 32]);
        from.read_exact(&mut length)?;
        if u32::from_le_bytes(length) > max_bytes {
            return invalid("a message is too long");
        }
        from.take(u32::from_le_bytes(length).into()).read_to_end(&mut body)?;
        from.read_exact(&mut mac)?;
        if self.next_mac(&body) == mac { Ok(body) } else { invalid("a message is not authentic") }
    }
}

/// One deadline for all reads, so that a stranger cannot hold a place by sending slowly.
struct Hurried<'a>(&'a TcpStream, Instant);

impl Read for Hurried<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let left = self.1.checked_duration_since(Instant::now()).ok_or(ErrorKind::TimedOut)?;
        self.0.set_read_timeout(Some(left))?;
        self.0.read(buffer)
    }
}

/// Returns the seals for sending and for receiving.
fn handshake(stream: &mut Hurried, key: &Key, end: End) -> Result<(Seal, Seal)> {
    let (ours, mut theirs) = (Hex::<32>::random()?.0, [0; 32]);
    stream.0.write_all(&[&MAGIC[..], &PROTOCOL.to_le_bytes(), &ours].concat())?;
    let (mut magic, mut protocol) = ([0; 4], [0; 4]);
    stream.read_exact(&mut magic).context("it does not answer")?;
    ensure!(magic == MAGIC, "it is not rigboot-weights");
    stream.read_exact(&mut protocol)?;
    stream.read_exact(&mut theirs)?;
    let protocol = u32::from_le_bytes(protocol);
    ensure!(
        protocol == PROTOCOL,
        "it speaks protocol {protocol}, and this is {PROTOCOL}; run one release on all ranks"
    );
    let (other, nonces) = match end {
        End::Caller => (End::Listener, [&ours[..], &theirs]),
        End::Listener => (End::Caller, [&theirs[..], &ours]),
    };
    let (mut outgoing, mut incoming) = (Seal::new(key, end, nonces), Seal::new(key, other, nonces));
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
    /// Until we hang up, and then the time by which the threads should have ended.
    outbox: Result<mpsc::Sender<Encoded>, Instant>,
    /// Disconnects when the reader has ended.
    reader: mpsc::Receiver<()>,
}

/// A connection whose other end has shown the key.
pub struct Greeted(TcpStream, Seal, Seal);

impl Greeted {
    pub fn new(stream: TcpStream, key: &Key, end: End, timeout: Duration) -> Result<Self> {
        stream.set_nodelay(true)?;
        let (outgoing, incoming) =
            handshake(&mut Hurried(&stream, Instant::now() + timeout), key, end)?;
        Ok(Self(stream, outgoing, incoming))
    }

    /// `deliver` gets each message, and last what became of the peer, to follow its name.
    pub fn start<T: DeserializeOwned>(
        self,
        timeout: Duration,
        deliver: impl Fn(Result<T, String>) + Send + 'static,
    ) -> Result<Link> {
        let Self(stream, mut outgoing, mut incoming) = self;
        stream.set_read_timeout(Some(timeout))?;
        let (mut to, mut from) = (stream.try_clone()?, stream.try_clone()?);
        let ((outbox, letters), (alive, reader)) = (mpsc::channel::<Encoded>(), mpsc::channel());
        thread::Builder::new().spawn(move || {
            loop {
                let written = match letters.recv_timeout(HEARTBEAT) {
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
            let fate = loop {
                match incoming.read(&mut from, MAX_FRAME_BYTES) {
                    Ok(body) if body.is_empty() => {}
                    Ok(body) => match serde_json::from_slice(&body) {
                        Ok(message) => deliver(Ok(message)),
                        Err(error) => break format!("sent a faulty message: {error}"),
                    },
                    Err(error) => break fate_of(&error, timeout),
                }
            };
            deliver(Err(fate));
            let _ = from.shutdown(Shutdown::Both);
            drop(alive);
        })?;
        Ok(Link { stream, outbox: Ok(outbox), reader })
    }
}

fn fate_of(error: &io::Error, timeout: Duration) -> String {
    match error.kind() {
        ErrorKind::WouldBlock | ErrorKind::TimedOut => format!("has been silent for {timeout:?}"),
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset => "is gone".into(),
        _ => format!("is cut off: {error}"),
    }
}

impl Link {
    /// A failure shows on the reading side.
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
