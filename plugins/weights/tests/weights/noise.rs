//! Tests the handshake and the encryption of the control connections.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use anyhow::Result;
use rigboot_weights::control::noise::ConnectionRole::{Caller, Listener};
use rigboot_weights::control::noise::{
    ConnectionRole, JobKey, MessageReader, MessageWriter, RECORD_BYTES, handshake,
};

use crate::{assert_refused, mangled};

type End = Result<(MessageWriter, MessageReader)>;

/// Keeps a copy of what is written.
struct Recorder<'a>(&'a UnixStream, &'a mut Vec<u8>);

impl Write for Recorder<'_> {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.1.extend(bytes);
        self.0.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

fn shake(from: &mut impl Read, to: &mut impl Write, key: &str, role: ConnectionRole) -> End {
    handshake(from, to, &JobKey::new(&key.repeat(16))?, role)
}

/// Returns the caller's end, the listener's end, and what the caller sent. The listener's key is `a`.
fn connect(callers_key: &str) -> (End, End, Vec<u8>) {
    let (near, far) = UnixStream::pair().unwrap();
    let listener = std::thread::spawn(move || shake(&mut &far, &mut &far, "a", Listener));
    let mut sent = Vec::new();
    let caller = shake(&mut &near, &mut Recorder(&near, &mut sent), callers_key, Caller);
    drop(near);
    (caller, listener.join().unwrap(), sent)
}

#[test]
fn only_a_live_holder_of_the_key_gets_through_the_handshake() {
    let (caller, listener, _) = connect("b");
    assert_refused(caller, "it has another key");
    assert_refused(listener, "it has another key");

    let listen = |mut bytes: &[u8]| shake(&mut bytes, &mut Vec::new(), "a", Listener);
    let (caller, listener, sent) = connect("a");
    assert!(caller.is_ok() && listener.is_ok());
    assert_refused(listen(&sent), "not authentic");
    assert_refused(listen(b"RGBW\x01\0\0\0"), "it speaks protocol 1, and this is 2");
    assert_refused(listen(b"GET / HTTP/1.1"), "it is not rigboot-weights");
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..20 {
        assert!(listen(&mangled(&mut random, &sent)).is_err());
    }
}

#[test]
fn messages_of_any_length_arrive_and_cannot_be_read_on_the_way() {
    let (caller, listener, _) = connect("a");
    let (mut writer, mut reader) = (caller.unwrap().0, listener.unwrap().1);
    for length in [0, 1, RECORD_BYTES - 1, RECORD_BYTES, RECORD_BYTES + 1, 3 * RECORD_BYTES] {
        let message = vec![b'x'; length];
        let mut wire = Vec::new();
        writer.write(&mut wire, &message).unwrap();
        assert!(!wire.windows(8).any(|bytes| bytes == b"xxxxxxxx"));
        let mut unread = &wire[..];
        assert!(reader.read(&mut unread, length).unwrap() == message && unread.is_empty());
    }
    let mut wire = Vec::new();
    writer.write(&mut wire, b"hello").unwrap();
    assert_refused(reader.read(&mut &wire[..], 4).map_err(Into::into), "too long");
}

#[test]
fn a_message_that_is_altered_replayed_or_reflected_is_refused() {
    let (caller, listener, _) = connect("a");
    let ((mut writer, own_reader), (_, mut reader)) = (caller.unwrap(), listener.unwrap());
    let mut wire = Vec::new();
    writer.write(&mut wire, b"hello").unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    for bytes in (0..2000).map(|_| mangled(&mut random, &wire)).filter(|bytes| *bytes != wire) {
        assert!(reader.read(&mut &bytes[..], 9).is_err());
    }
    assert_eq!(reader.read(&mut &wire[..], 9).unwrap(), b"hello");
    for mut wrong in [reader, own_reader, connect("a").1.unwrap().1] {
        assert_refused(wrong.read(&mut &wire[..], 9).map_err(Into::into), "not authentic");
    }
}
