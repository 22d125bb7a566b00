//! Sends the output of plain `sbatch` jobs to the head, since a node's files end with its next boot.
//!
//! Slurm's controller points a job's output into [`NODE_DIRECTORY`]. The prolog makes the job's
//! folder there, a service sends what is new while the job runs, and the epilog sends the rest.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use hyper::{Method, StatusCode};
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};
use nix::mount::{MntFlags, umount2};
use rigboot_delivery::client::{Endpoint, Refused};
use rigboot_delivery::files;
use rigboot_delivery::retry::Delays;
use rigboot_formats::{Hash, Hex, node_paths};
use rigboot_jobs::slurm::batch_output::can_write;
use rigboot_jobs::slurm::submitted_as;
use rigboot_spool::batch_output::{
    MAX_CHUNK_BYTES, MAX_FILE_BYTES, NODE_DIRECTORY, OUTPUT_PATH, OutputChunk, OutputFile,
    free_start, token_from,
};
use rigboot_spool::cluster::MUNGE_SECRET;
use serde::{Deserialize, Serialize};

use crate::{HEAD_FILE, HeadContact, SETTINGS, containment};

/// Each sending costs the head a TLS handshake and a write to its disk.
const PERIOD: Duration = Duration::from_secs(5);
/// A job has two such files, unless it puts more there itself.
const MAX_FILES: usize = 16;
const TAIL_BYTES: u64 = 256;
const SHARED_FILE_SYSTEMS: [&str; 11] =
    ["nfs", "nfs4", "cifs", "smb3", "ceph", "lustre", "gpfs", "beegfs", "9p", "virtiofs", "fuse"];

/// This lies beside the job's folder, where the job cannot change it.
#[derive(Serialize, Deserialize)]
struct JobRecord {
    uid: u32,
    submitted_as: u32,
}

/// How far a file has been sent. A job's list of these lies beside its record.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Sent {
    start: Hex<16>,
    length: u64,
    /// The hash of the last bytes. They change if the job truncates the file and writes anew, as
    /// `echo >/dev/stderr` does.
    tail: Hash,
}

fn tail_of(data: &File, length: u64) -> Option<Hash> {
    let mut bytes = vec![0; length.min(TAIL_BYTES) as usize];
    data.read_exact_at(&mut bytes, length.saturating_sub(TAIL_BYTES)).ok()?;
    Some(Hash::of(&bytes))
}

fn folder_of(job: u32) -> PathBuf {
    Path::new(NODE_DIRECTORY).join(job.to_string())
}

fn number_in(variable: &str) -> Result<u32> {
    Ok(std::env::var(variable).with_context(|| format!("Slurm has not set {variable}"))?.parse()?)
}

/// Returns whether `path` lies on a file server. `mounts` has the form of `/proc/mounts`.
fn is_on_shared_storage(path: &Path, mounts: &str) -> bool {
    let kind_if_above = |line: &str| {
        let [_, point, kind, ..] = Vec::from_iter(line.split(' '))[..] else { return None };
        let point = point.replace("\\040", " ");
        let kind = kind.split('.').next().unwrap_or(kind);
        path.starts_with(&point).then(|| (point.len(), SHARED_FILE_SYSTEMS.contains(&kind)))
    };
    mounts
        .lines()
        .filter_map(kind_if_above)
        .max_by_key(|mount| mount.0)
        .is_some_and(|mount| mount.1)
}

/// Returns the path that the submitter asked for, if Slurm's controller has redirected it.
fn original_of(redirected: &Path) -> Option<PathBuf> {
    let mut parts = redirected.strip_prefix(NODE_DIRECTORY).ok()?.components();
    parts.next()?;
    Some(Path::new("/").join(parts))
}

pub async fn prolog() -> Result<()> {
    let (job, uid) = (number_in("SLURM_JOB_ID")?, number_in("SLURM_JOB_UID")?);
    containment::prepare_storage(job, uid, number_in("SLURM_JOB_GID")?).await;
    let streams = ["SLURM_JOB_STDOUT", "SLURM_JOB_STDERR"].into_iter().filter_map(std::env::var_os);
    let wanted = Vec::from_iter(streams.filter_map(|path| original_of(path.as_ref())));
    if wanted.is_empty() {
        return Ok(());
    }
    let folder = folder_of(job);
    remove(job);
    let is_shared = |path: &PathBuf| {
        // Looking into a folder also mounts it, if it is mounted on demand. A file server lets root
        // find a private home, but not look into it.
        let resolve = |part: &Path| part.join(".").canonicalize().or_else(|_| part.canonicalize());
        let existing = path.ancestors().find_map(|part| resolve(part).ok());
        let mounts = fs::read_to_string("/proc/self/mounts").unwrap_or_default();
        existing.is_some_and(|existing| is_on_shared_storage(&existing, &mounts))
    };
    let gid = number_in("SLURM_JOB_GID")?;
    if wanted.iter().all(|path| can_write(uid, gid, path) && is_shared(path)) {
        // Slurm then writes to the very files that the submitter named.
        return Ok(symlink("/", folder)?);
    }
    DirBuilder::new().mode(0o700).create(&folder)?;
    // The output counts towards the job's memory until it is sent. So it can fill neither the root
    // nor the room that other jobs' output needs.
    containment::mount_tmpfs(&folder, &format!("size=50%,mode=700,uid={uid}"))?;
    let submitted_as = submitted_as(SETTINGS.as_ref(), job).await.unwrap_or(job);
    let record = JobRecord { uid, submitted_as };
    files::replace(folder.with_extension("json"), 0o600, serde_json::to_vec(&record)?)
}

/// Waits until the head has all of the output. Slurm shows the job as `COMPLETING` meanwhile, and
/// so the node is not rebooted.
pub async fn epilog() -> Result<()> {
    let job = number_in("SLURM_JOB_ID")?;
    let mut delays = Delays::default();
    while folder_of(job).with_extension("json").exists() && send_job(job).await.is_err() {
        delays.wait().await;
    }
    remove(job);
    containment::remove_scratch(job);
    Ok(())
}

/// A symbolic link is removed, and not followed.
fn remove(job: u32) {
    let _ = fs::remove_file(folder_of(job).with_extension("json"));
    let _ = fs::remove_file(folder_of(job).with_extension("sent"));
    let _ = umount2(&folder_of(job), MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW);
    let _ = fs::remove_dir_all(folder_of(job));
}

pub async fn forward() -> Result<()> {
    loop {
        tokio::time::sleep(PERIOD).await;
        let entries = fs::read_dir(NODE_DIRECTORY).into_iter().flatten().flatten();
        let job_of =
            |entry: fs::DirEntry| entry.file_name().to_str()?.strip_suffix(".json")?.parse().ok();
        for job in Vec::from_iter(entries.filter_map(job_of)) {
            // The next round tries again, and so does the epilog.
            let _ = send_job(job).await;
        }
    }
}

async fn send_job(job: u32) -> Result<()> {
    let folder = folder_of(job);
    let record = File::open(folder.with_extension("json"))?;
    // The service and the epilog must not free bytes that the other is about to read.
    record.lock()?;
    let JobRecord { uid, submitted_as } = serde_json::from_reader(&record)?;
    let HeadContact { address, pin } = files::read_json(HEAD_FILE)?;
    let token = token_from(&fs::read(Path::new(node_paths::SECRETS).join(MUNGE_SECRET))?);
    let head = Endpoint::Pinned { address, pin, token: Some(token) };
    let list = folder.with_extension("sent");
    let mut all_sent: BTreeMap<PathBuf, Sent> = files::read_json(&list).unwrap_or_default();
    let entries = walkdir::WalkDir::new(&folder).into_iter().flatten();
    for entry in entries.filter(|entry| entry.file_type().is_file()).take(MAX_FILES) {
        let name = entry.path().strip_prefix(&folder)?;
        let Some(data) = open_if_owned(&folder, name, uid) else { continue };
        let path = Path::new("/").join(&*name.to_string_lossy());
        let size = data.metadata()?.len();
        let earlier =
            all_sent.get(&path).filter(|sent| tail_of(&data, sent.length) == Some(sent.tail));
        let mut sent = match earlier {
            Some(sent) if sent.length >= size => continue,
            Some(sent) => *sent,
            None => Sent { start: Hex::random()?, length: 0, tail: Hash::of(b"") },
        };
        // The first note keeps the start the same if an answer is lost and the chunk is sent again.
        let mut note = |sent: Sent| {
            all_sent.insert(path.clone(), sent);
            files::replace(&list, 0o600, serde_json::to_vec(&all_sent)?)
        };
        let file = OutputFile { start: sent.start, job, submitted_as, uid, path: path.clone() };
        if size > 0 {
            note(sent)?;
        }
        // An empty file is sent too.
        loop {
            // The head drops all that is past its limit, so that part is only freed.
            let is_cut = sent.length > MAX_FILE_BYTES;
            let wanted = if is_cut { 0 } else { (size - sent.length).min(MAX_CHUNK_BYTES as u64) };
            let mut bytes = vec![0; wanted as usize];
            data.read_exact_at(&mut bytes, sent.length)?;
            let length = if is_cut { size } else { sent.length + wanted };
            let tail = tail_of(&data, length).context("the file has shrunk")?;
            if !is_cut {
                let chunk = OutputChunk { file: file.clone(), offset: sent.length };
                send_chunk(&head, chunk, bytes).await?;
            }
            sent = Sent { length, tail, ..sent };
            note(sent)?;
            if tail_of(&data, length) == Some(tail) {
                let _ = free_start(&data, length.saturating_sub(TAIL_BYTES));
            }
            if length >= size {
                break;
            }
        }
    }
    Ok(())
}

/// The folder is the job's, which could put a link to a file of root's there.
fn open_if_owned(folder: &Path, name: &Path, uid: u32) -> Option<File> {
    let how = OpenHow::new()
        .flags(OFlag::O_RDWR | OFlag::O_NONBLOCK | OFlag::O_CLOEXEC)
        .resolve(ResolveFlag::RESOLVE_BENEATH | ResolveFlag::RESOLVE_NO_SYMLINKS);
    let file = File::from(openat2(File::open(folder).ok()?, name, how).ok()?);
    file.metadata().is_ok_and(|found| found.is_file() && found.uid() == uid).then_some(file)
}

async fn send_chunk(head: &Endpoint, chunk: OutputChunk, bytes: Vec<u8>) -> Result<()> {
    let body = [serde_json::to_vec(&chunk)?, vec![b'\n'], bytes].concat();
    let is_final = |no: &Refused| no.status == StatusCode::BAD_REQUEST;
    match head.send(head.request(Method::POST, OUTPUT_PATH), body).await {
        // The head would refuse this chunk for ever, and the job would never end.
        Err(error) if error.downcast_ref().is_some_and(is_final) => Ok(()),
        outcome => outcome.map(drop),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_path_on_a_file_server_counts_as_shared() {
        let mounts = "overlay / overlay rw 0 0\nauto /home autofs rw 0 0\nfiler:/h /home nfs4 rw 0 0
tmpfs /home/fast tmpfs rw 0 0\nme@x: /mnt/my\\040data fuse.sshfs rw 0 0\n/dev/nvme0n1 /scratch ext4 rw 0 0";
        for (path, is_shared) in [
            ("/home/ml", true),
            ("/mnt/my data/x", true),
            ("/home/fast/x", false),
            ("/homework", false),
            ("/scratch", false),
        ] {
            assert_eq!(is_on_shared_storage(path.as_ref(), mounts), is_shared, "{path}");
        }
    }

    #[test]
    fn a_redirected_path_names_its_original() {
        let redirected = Path::new(NODE_DIRECTORY).join("%j/home/ml/slurm-%j.out");
        assert_eq!(original_of(&redirected), Some("/home/ml/slurm-%j.out".into()));
        assert_eq!(original_of("/dev/null".as_ref()), None);
    }
}
