//! What a user's process and the volume service say to each other.
//!
//! Each message is one line of JSON, and a file's contents follow its line. A connection carries
//! one request. Each answer is a `Result`, whose error is text for the user.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use rigboot_formats::Name;
use rigboot_formats::plugin::{ArchiveMember, MemberKind};
use rigboot_formats::volume::CudaVersion;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::volume::pack::{LATEST_TIME, Plan};
use crate::volume::{Details, Readers};

/// This holds two of the longest paths, or the versions that a removal has kept.
const MAX_LINE_BYTES: u64 = 1 << 18;
const MAX_TARGET_BYTES: usize = 4095;
const BUFFER_BYTES: usize = 1 << 18;
/// The sticky bit stays, for `/tmp`. The setuid and setgid bits do not.
const MODE_BITS: u32 = 0o1777;

#[derive(Serialize, Deserialize)]
pub enum Message {
    /// Makes a stored version current if it has these inputs. The answer is an `Option<Created>`.
    Reuse(Target, Details),
    /// The first answer is empty, and asks for the [`Frame`]s. The second is a `Created`.
    Upload(Target, Plan),
    Remove(Name),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Target {
    pub name: Name,
    pub readers: Readers,
}

#[derive(Serialize, Deserialize)]
pub enum Frame {
    Member(SentMember),
    /// Without this frame nothing is published, so a user's process may end at any time.
    End(Summary),
}

#[derive(Serialize, Deserialize)]
pub struct Summary {
    pub details: Details,
    pub cuda_found: Option<CudaVersion>,
}

/// This has no room for an owner, an extended attribute or a device. Paths are in Base64, since they
/// need not be UTF-8.
#[derive(Serialize, Deserialize)]
pub struct SentMember {
    path: String,
    kind: SentKind,
    mode: u32,
    mtime: u64,
}

#[derive(Serialize, Deserialize)]
enum SentKind {
    Directory,
    File(u64),
    Symlink(String),
    HardLink(String),
}

impl From<&ArchiveMember> for SentMember {
    fn from(member: &ArchiveMember) -> Self {
        let encode = |path: &Path| BASE64_STANDARD.encode(path.as_os_str().as_bytes());
        let kind = match &member.kind {
            MemberKind::Directory => SentKind::Directory,
            MemberKind::File { size } => SentKind::File(*size),
            MemberKind::Symlink { target } => SentKind::Symlink(encode(target)),
            MemberKind::HardLink { target } => SentKind::HardLink(encode(target)),
        };
        Self { path: encode(&member.path), kind, mode: member.mode, mtime: member.mtime }
    }
}

fn decode(text: &str) -> Result<PathBuf> {
    let bytes = BASE64_STANDARD.decode(text).context("a path is not in Base64")?;
    ensure!(
        (1..=MAX_TARGET_BYTES).contains(&bytes.len()) && !bytes.contains(&0),
        "a path is empty, is over {MAX_TARGET_BYTES} bytes long, or holds a null byte"
    );
    Ok(OsString::from_vec(bytes).into())
}

/// No path may name the root, whose mode keeps other users out.
fn decode_plain(text: &str) -> Result<PathBuf> {
    let path = decode(text)?;
    let mut names = path.as_os_str().as_bytes().split(|&byte| byte == b'/');
    ensure!(
        names.all(|name| !matches!(name, b"" | b"." | b"..")),
        "the path {path:?} is not made of plain names"
    );
    Ok(path)
}

impl TryFrom<SentMember> for ArchiveMember {
    type Error = anyhow::Error;

    fn try_from(SentMember { path, kind, mode, mtime }: SentMember) -> Result<Self> {
        let kind = match kind {
            SentKind::Directory => MemberKind::Directory,
            SentKind::File(size) => MemberKind::File { size },
            SentKind::Symlink(target) => MemberKind::Symlink { target: decode(&target)? },
            SentKind::HardLink(target) => MemberKind::HardLink { target: decode_plain(&target)? },
        };
        let member = Self::new(decode_plain(&path)?, kind, mode & MODE_BITS);
        Ok(Self { mtime: mtime.min(LATEST_TIME), ..member })
    }
}

pub struct Connection {
    pub(super) reader: BufReader<UnixStream>,
    writer: BufWriter<UnixStream>,
}

impl Connection {
    pub fn new(stream: UnixStream) -> io::Result<Self> {
        Ok(Self {
            reader: BufReader::with_capacity(BUFFER_BYTES, stream.try_clone()?),
            writer: BufWriter::with_capacity(BUFFER_BYTES, stream),
        })
    }

    /// A read or a write fails if the other side does nothing for this long.
    pub fn set_patience(&self, limit: Duration) -> io::Result<()> {
        let stream = self.reader.get_ref();
        stream.set_read_timeout(Some(limit)).and(stream.set_write_timeout(Some(limit)))
    }

    fn write(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.writer.write_all(&serde_json::to_vec(message)?)?;
        self.writer.write_all(b"\n")
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut line = Vec::new();
        self.reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)?;
        ensure!(line.ends_with(b"\n"), "a message was cut short, or is too long");
        serde_json::from_slice(&line).context("a message cannot be read")
    }

    pub fn answer<T: Serialize>(&mut self, outcome: &Result<T>) -> io::Result<()> {
        self.write(&outcome.as_ref().map_err(|error| format!("{error:#}")))?;
        self.writer.flush()
    }

    pub(in crate::volume) fn ask<T: DeserializeOwned>(
        &mut self,
        message: &impl Serialize,
    ) -> Result<T> {
        // A service that refuses hangs up, and its answer then says more than the failed write.
        let _ = self.write(message).and_then(|()| self.writer.flush());
        self.await_answer()
    }

    fn await_answer<T: DeserializeOwned>(&mut self) -> Result<T> {
        let answer: Result<T, String> =
            self.receive().context("the volume service has ended; try again")?;
        answer.map_err(|text| anyhow!(text))
    }

    pub(in crate::volume) fn send_member(
        &mut self,
        member: &ArchiveMember,
        data: &mut dyn Read,
    ) -> Result<()> {
        let size = if let MemberKind::File { size } = member.kind { size } else { 0 };
        let sent = self.write(&Frame::Member(member.into()));
        match sent.and_then(|()| io::copy(&mut data.take(size), &mut self.writer)) {
            Ok(count) => {
                ensure!(count == size, "{:?} shrank while it was being packed", member.path)
            }
            Err(error) if has_hung_up(&error) => {
                self.await_answer::<()>().and(Err(error.into()))?
            }
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }
}

fn has_hung_up(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset)
}

#[cfg(test)]
mod tests {
    use std::path::Component;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_member_arrives_below_the_root_and_without_privilege(path in "[a./\0]{0,6}", mode: u32) {
            let xattrs = vec![("security.capability".into(), vec![1])];
            let sent = ArchiveMember { uid: 5, xattrs, ..ArchiveMember::new(&path, MemberKind::Directory, mode) };
            match ArchiveMember::try_from(SentMember::from(&sent)) {
                Ok(got) => {
                    prop_assert_eq!(got.path.to_str(), Some(path.as_str()));
                    prop_assert!(got.path.file_name().is_some() && !path.contains('\0'));
                    prop_assert!(got.path.components().all(|part| matches!(part, Component::Normal(_))));
                    prop_assert_eq!((got.mode & !0o1777, got.uid, got.xattrs.len()), (0, 0, 0));
                }
                Err(_) => prop_assert!(path.is_empty() || path.contains(['.', '/', '\0'])),
            }
        }
    }
}
