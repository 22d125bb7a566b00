//! Streams a volume's files to mksquashfs, or to the volume service, which runs it for a user.

use std::io::{self, BufWriter, ErrorKind, Read};
use std::time::Instant;

use anyhow::{Result, anyhow};
use rigboot_formats::megabytes;
use rigboot_formats::plugin::{ArchiveMember, MemberKind};
use rigboot_formats::volume::CudaVersion;
use serde::{Deserialize, Serialize};

use super::cuda::CudaSigns;
use super::limits::Tally;
use super::service::{Connection, Message};
use super::workplace::{REPORT_EVERY, Workplace};
use crate::tool::Tool;

/// SquashFS stores a time as 32 bits without a sign.
pub const LATEST_TIME: u64 = u32::MAX as u64;
const MAX_VERSION_FILE_BYTES: u64 = 1 << 16;

/// This takes one member and its contents.
pub type Sink<'a> = dyn FnMut(&ArchiveMember, &mut dyn Read) -> Result<()> + 'a;

pub struct Packed {
    pub files: u64,
    pub bytes: u64,
    pub cuda: Option<CudaVersion>,
    /// The volume service has the files, and waits on this connection to hear what they are.
    pub upload: Option<Connection>,
}

impl Packed {
    pub fn of(tally: &Tally, cuda: Option<CudaVersion>) -> Self {
        Self { files: tally.files, bytes: tally.bytes, cuda, upload: None }
    }
}

/// What mksquashfs must know before the first file.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Plan {
    newest: u64,
    pub(super) searches_for_duplicates: bool,
}

pub struct Packer<'a, 'b> {
    sink: &'a mut Sink<'b>,
    progress: Progress<'a>,
    pub cuda: CudaSigns,
}

/// Writes the draft's SquashFS. `fill` must add exactly the members that `tally` has counted, and
/// the target of a hard link before the link.
pub fn pack(
    tally: &Tally,
    workplace: &Workplace,
    fill: impl FnOnce(&mut Packer<'_, '_>) -> Result<()> + Send,
) -> Result<Packed> {
    workplace.say(format!("compressing {} files, {}", tally.files, megabytes(tally.bytes)));
    let plan =
        Plan { newest: tally.newest, searches_for_duplicates: tally.can_search_for_duplicates() };
    let feed = |sink: &mut Sink<'_>| {
        let progress = Progress { workplace, done: 0, total: tally.bytes, told: Instant::now() };
        let mut packer = Packer { sink, progress, cuda: CudaSigns::default() };
        fill(&mut packer)?;
        Ok(Packed::of(tally, packer.cuda.version()))
    };
    if let Some((client, target)) = &workplace.service {
        let ((), mut connection) = client.ask(&Message::Upload(target.clone(), plan))?;
        let packed = feed(&mut |member, data| connection.send_member(member, data))?;
        return Ok(Packed { upload: Some(connection), ..packed });
    }
    // Version 4.5 ignores -root-uid for a tar stream, which does no harm in a read-only file system.
    let mksquashfs = Tool::new("mksquashfs").arg("-").arg(workplace.draft.squashfs());
    compress(mksquashfs.args(["-root-mode", "755", "-root-uid", "0"]), plan, feed)
}

/// `mksquashfs` already names its output, and the root's mode and owner.
pub fn compress<T: Send>(
    mksquashfs: Tool,
    plan: Plan,
    feed: impl FnOnce(&mut Sink<'_>) -> Result<T> + Send,
) -> Result<T> {
    let (reader, writer) = io::pipe()?;
    // mksquashfs dates no file later than SOURCE_DATE_EPOCH, and an earlier date would void
    // Python's bytecode. The variable must still be set, since version 4.5 ignores -root-time for
    // a tar stream and would date the root now.
    let newest = plan.newest.min(LATEST_TIME).to_string();
    let mksquashfs = mksquashfs
        .args(["-tar", "-noappend", "-quiet", "-no-progress", "-exit-on-error", "-mem", "512M"])
        .args(["-comp", "zstd", "-Xcompression-level", "3", "-b", "128K", "-no-tailends"])
        .args(["-root-gid", "0", "-root-time", &newest])
        .args((!plan.searches_for_duplicates).then_some("-no-duplicates"))
        .env("SOURCE_DATE_EPOCH", &newest)
        .stdin(reader);
    let feed = move || {
        let mut tar = tar::Builder::new(BufWriter::with_capacity(1 << 18, writer));
        let outcome = feed(&mut |member, data| member.append_to(&mut tar, data))?;
        io::Write::flush(&mut tar.into_inner()?)?;
        Ok(outcome)
    };
    let (compressed, fed) = std::thread::scope(|threads| {
        let feeder = threads.spawn(feed);
        (mksquashfs.run(), feeder.join().unwrap_or_else(|_| Err(anyhow!("the packer crashed"))))
    });
    // Whichever side fails first makes the other one fail too.
    match (compressed, fed) {
        (Err(cause), Err(effect)) if is_broken_pipe(&effect) => Err(cause),
        (_, Err(cause)) | (Err(cause), _) => Err(cause),
        (Ok(()), Ok(outcome)) => Ok(outcome),
    }
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref().map(io::Error::kind) == Some(ErrorKind::BrokenPipe)
}

impl Packer<'_, '_> {
    pub fn add(&mut self, member: &ArchiveMember, mut data: impl Read) -> Result<()> {
        self.cuda.see_path(&member.path);
        let mut start = Vec::new();
        if matches!(member.kind, MemberKind::File { .. })
            && CudaSigns::is_torch_version(&member.path)
        {
            data.by_ref().take(MAX_VERSION_FILE_BYTES).read_to_end(&mut start)?;
            self.cuda.see_torch_version(&String::from_utf8_lossy(&start));
        }
        let mut data = Counted { data: start.chain(data), progress: &mut self.progress };
        (self.sink)(member, &mut data)
    }
}

struct Progress<'a> {
    workplace: &'a Workplace,
    done: u64,
    total: u64,
    told: Instant,
}

/// Reports progress while it is read, since one file may be most of a volume.
struct Counted<'a, 'b, R> {
    data: R,
    progress: &'a mut Progress<'b>,
}

impl<R: Read> Read for Counted<'_, '_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.data.read(buffer)?;
        let Progress { workplace, done, total, told } = self.progress;
        *done += count as u64;
        if told.elapsed() >= REPORT_EVERY {
            *told = Instant::now();
            workplace.say(format!("  {} of {}", megabytes(*done), megabytes(*total)));
        }
        Ok(count)
    }
}
