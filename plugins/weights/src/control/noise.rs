//! Encrypts a control connection with the Noise protocol, under the job's key.
//!
//! Each end first sends `RGBW` and the protocol's version, which are also Noise's prologue. All that
//! follows is Noise messages, each after its length in two bytes. One of our own messages takes as
//! many Noise messages as it needs, and ends with the first that is not full.

use std::io::{self, ErrorKind, Read, Write};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use snow::resolvers::{DefaultResolver, FallbackResolver, RingResolver};
use snow::{HandshakeState, StatelessTransportState};

/// With `psk0`, a caller that lacks the key gets nothing against which it could test guesses.
const PATTERN: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
const MAGIC: [u8; 4] = *b"RGBW";
/// This version covers the messages and also the schedule, which all ranks must compute alike.
const PROTOCOL: u32 = 2;
const LEAST_KEY_CHARACTERS: usize = 16;
const TAG_BYTES: usize = 16;
/// The most plain text that Noise allows in one of its messages.
pub const RECORD_BYTES: usize = u16::MAX as usize - TAG_BYTES;
/// A handshake message holds a public key and a tag.
const HANDSHAKE_BYTES: usize = 32 + TAG_BYTES;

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

/// One direction of a connection. It counts its Noise messages, because the count is their nonce.
struct Direction {
    transport: Arc<StatelessTransportState>,
    nonce: u64,
}

pub struct MessageWriter(Direction);

impl MessageWriter {
    pub fn write(&mut self, to: &mut impl Write, body: &[u8]) -> io::Result<()> {
        let Direction { transport, nonce } = &mut self.0;
        let end = body.len().is_multiple_of(RECORD_BYTES).then_some(&[][..]);
        for part in body.chunks(RECORD_BYTES).chain(end) {
            let mut record = vec![0; part.len() + TAG_BYTES];
            transport.write_message(*nonce, part, &mut record).map_err(io::Error::other)?;
            *nonce += 1;
            write_record(to, &record)?;
        }
        Ok(())
    }
}

pub struct MessageReader(Direction);

impl MessageReader {
    pub fn read(&mut self, from: &mut impl Read, max_bytes: usize) -> io::Result<Vec<u8>> {
        let Direction { transport, nonce } = &mut self.0;
        let invalid = |cause| io::Error::new(ErrorKind::InvalidData, cause);
        let mut body = Vec::new();
        loop {
            let record = read_record(from)?;
            let start = body.len();
            body.resize(start + record.len(), 0);
            let length = (transport.read_message(*nonce, &record, &mut body[start..]))
                .map_err(|_| invalid("a message is not authentic"))?;
            *nonce += 1;
            body.truncate(start + length);
            if body.len() > max_bytes {
                return Err(invalid("a message is too long"));
            }
            if length < RECORD_BYTES {
                return Ok(body);
            }
        }
    }
}

fn write_record(to: &mut impl Write, record: &[u8]) -> io::Result<()> {
    let length = u16::try_from(record.len()).map_err(io::Error::other)?;
    to.write_all(&[&length.to_be_bytes(), record].concat())
}

fn read_record(from: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut length = [0; 2];
    from.read_exact(&mut length)?;
    let mut record = vec![0; u16::from_be_bytes(length).into()];
    from.read_exact(&mut record).map(|()| record)
}

/// Returns the greeting, once the other end has sent the same.
fn greet(from: &mut impl Read, to: &mut impl Write) -> Result<Vec<u8>> {
    let greeting = [MAGIC, PROTOCOL.to_le_bytes()].concat();
    to.write_all(&greeting)?;
    let mut word = [0; 4];
    from.read_exact(&mut word).context("it does not answer")?;
    ensure!(word == MAGIC, "it is not rigboot-weights");
    from.read_exact(&mut word)?;
    let protocol = u32::from_le_bytes(word);
    ensure!(
        protocol == PROTOCOL,
        "it speaks protocol {protocol}, and this is {PROTOCOL}; run one release on all ranks"
    );
    Ok(greeting)
}

fn write_handshake(state: &mut HandshakeState, to: &mut impl Write) -> Result<()> {
    let mut record = [0; HANDSHAKE_BYTES];
    let length = state.write_message(&[], &mut record)?;
    Ok(write_record(to, &record[..length])?)
}

/// Returns once the other end has shown that it has the key.
pub fn handshake(
    from: &mut impl Read,
    to: &mut impl Write,
    key: &JobKey,
    role: ConnectionRole,
) -> Result<(MessageWriter, MessageReader)> {
    let greeting = greet(from, to)?;
    // ring has the cipher and the hash, but no X25519 in a form that snow can use.
    let resolver = FallbackResolver::new(Box::new(RingResolver), Box::new(DefaultResolver));
    let builder = snow::Builder::with_resolver(PATTERN.parse()?, Box::new(resolver));
    let builder = builder.prologue(&greeting)?.psk(0, &key.0)?;
    let state = match role {
        ConnectionRole::Caller => {
            let mut state = builder.build_initiator()?;
            write_handshake(&mut state, to)?;
            let answer = state.read_message(&read_record(from)?, &mut []);
            answer.map_err(|_| anyhow!("it has another key"))?;
            state
        }
        ConnectionRole::Listener => {
            let mut state = builder.build_responder()?;
            if state.read_message(&read_record(from)?, &mut []).is_err() {
                // An empty answer lets the caller tell a wrong key from a broken connection.
                write_record(to, &[])?;
                bail!("it has another key");
            }
            write_handshake(&mut state, to)?;
            state
        }
    };
    let transport = Arc::new(state.into_stateless_transport_mode()?);
    let mut writer = MessageWriter(Direction { transport: transport.clone(), nonce: 0 });
    let mut reader = MessageReader(Direction { transport, nonce: 0 });
    // Anybody can replay a caller's handshake message, so only its next message proves the key.
    match role {
        ConnectionRole::Caller => writer.write(to, &[])?,
        ConnectionRole::Listener => drop(reader.read(from, 0)?),
    }
    Ok((writer, reader))
}
