//! Sends the output of plain `sbatch` jobs to the head, since a node's files end with its next boot.
//!
//! Slurm's controller points a job's output into [`NODE_DIRECTORY`]. The prolog makes the job's
//! folder there, a service sends what is new while the job runs, and the epilog sends the rest.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, chown, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use hyper::{Method, StatusCode};
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};
use nix::unistd::{Whence, lseek};
use rigboot_delivery::client::{Endpoint, Refused};
use rigboot_delivery::files;
use rigboot_delivery::retry::Delays;
use rigboot_formats::{Hex, node_paths};
use rigboot_jobs::slurm::submitted_as;
use rigboot_spool::batch_output::{
    MAX_CHUNK_BYTES, NODE_DIRECTORY, OUTPUT_PATH, OutputChunk, OutputFile, free_start, token_from,
};
use rigboot_spool::cluster::MUNGE_SECRET;
use serde::{Deserialize, Serialize};

use crate::{HEAD_FILE, HeadContact, SETTINGS};

/// Each sending costs the head a TLS handshake and a write to its disk.
const PERIOD: Duration = Duration::from_secs(5);
/// A job has two such files, unless it puts more there itself.
const MAX_FILES: usize = 16;
const SHARED_FILE_SYSTEMS: [&str; 11] =
    ["nfs", "nfs4", "cifs", "smb3", "ceph", "lustre", "gpfs", "beegfs", "9p", "virtiofs", "fuse"];

/// This lies beside the job's folder, where the job cannot change it.
#[derive(Serialize, Deserialize)]
struct JobRecord {
    start: Hex<16>,
    uid: u32,
    submitted_as: u32,
}

/// How far each file of each start of a job has been sent.
type SentBytes = HashMap<(Hex<16>, PathBuf), u64>;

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
    let streams = ["SLURM_JOB_STDOUT", "SLURM_JOB_STDERR"].into_iter().filter_map(std::env::var_os);
    let wanted = Vec::from_iter(streams.filter_map(|path| original_of(path.as_ref())));
    if wanted.is_empty() {
        return Ok(());
    }
    let (job, uid) = (number_in("SLURM_JOB_ID")?, number_in("SLURM_JOB_UID")?);
    let folder = folder_of(job);
    remove(job);
    let is_shared = |path: &PathBuf| {
        // Looking into the folder also mounts it, if it is mounted on demand.
        let existing = path.ancestors().find_map(|part| part.join(".").canonicalize().ok());
        let mounts = fs::read_to_string("/proc/self/mounts").unwrap_or_default();
        existing.is_some_and(|existing| is_on_shared_storage(&existing, &mounts))
    };
    if wanted.iter().all(is_shared) {
        // Slurm then writes to the very files that the submitter named.
        return Ok(symlink("/", folder)?);
    }
    DirBuilder::new().mode(0o700).create(&folder)?;
    chown(&folder, Some(uid), None)?;
    let submitted_as = submitted_as(SETTINGS.as_ref(), job).await.unwrap_or(job);
    let record = JobRecord { start: Hex::random()?, uid, submitted_as };
    files::replace(folder.with_extension("json"), 0o600, serde_json::to_vec(&record)?)
}

/// Waits until the head has all of the output. Slurm shows the job as `COMPLETING` meanwhile, and
/// so the node is not rebooted.
pub async fn epilog() -> Result<()> {
    let job = number_in("SLURM_JOB_ID")?;
    let mut delays = Delays::default();
    let mut sent = SentBytes::new();
    while folder_of(job).with_extension("json").exists() && send_job(job, &mut sent).await.is_err()
    {
        delays.wait().await;
    }
    remove(job);
    Ok(())
}

/// A symbolic link is removed, and not followed.
fn remove(job: u32) {
    let _ = fs::remove_file(folder_of(job).with_extension("json"));
    let _ = fs::remove_dir_all(folder_of(job));
}

pub async fn forward() -> Result<()> {
    let mut sent = SentBytes::new();
    loop {
        tokio::time::sleep(PERIOD).await;
        let entries = fs::read_dir(NODE_DIRECTORY).into_iter().flatten().flatten();
        let job_of =
            |entry: fs::DirEntry| entry.file_name().to_str()?.strip_suffix(".json")?.parse().ok();
        for job in Vec::from_iter(entries.filter_map(job_of)) {
            // The next round tries again, and so does the epilog.
            let _ = send_job(job, &mut sent).await;
        }
        sent.retain(|(_, path), _| path.exists());
    }
}

async fn send_job(job: u32, sent: &mut SentBytes) -> Result<()> {
    let folder = folder_of(job);
    let record = File::open(folder.with_extension("json"))?;
    // The service and the epilog must not free bytes that the other is about to read.
    record.lock()?;
    let JobRecord { start, uid, submitted_as } = serde_json::from_reader(&record)?;
    let HeadContact { address, pin } = files::read_json(HEAD_FILE)?;
    let token = token_from(&fs::read(Path::new(node_paths::SECRETS).join(MUNGE_SECRET))?);
    let head = Endpoint::Pinned { address, pin, token: Some(token) };
    let entries = walkdir::WalkDir::new(&folder).into_iter().flatten();
    for entry in entries.filter(|entry| entry.file_type().is_file()).take(MAX_FILES) {
        let name = entry.path().strip_prefix(&folder)?;
        let Some(data) = open_if_owned(&folder, name, uid) else { continue };
        let path = Path::new("/").join(&*name.to_string_lossy());
        let file = OutputFile { start, job, submitted_as, uid, path };
        let key = (start, entry.into_path());
        // All that lies before the first data has been sent and freed.
        let size = data.metadata()?.len();
        let first = lseek(&data, 0, Whence::SeekData).map_or(size, |offset| offset as u64);
        if sent.get(&key).is_none_or(|&sent| sent < size) {
            let from = sent.get(&key).map_or(first, |&sent| sent.max(first));
            send_file(&head, file, &data, from..size).await?;
            sent.insert(key, size);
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

/// Sends at least one chunk, so that an empty file arrives too.
async fn send_file(
    head: &Endpoint,
    file: OutputFile,
    data: &File,
    range: std::ops::Range<u64>,
) -> Result<()> {
    let mut chunk = OutputChunk { file, offset: range.start };
    loop {
        let mut bytes = vec![0; (range.end - chunk.offset).min(MAX_CHUNK_BYTES as u64) as usize];
        data.read_exact_at(&mut bytes, chunk.offset)?;
        let body = [serde_json::to_vec(&chunk)?, vec![b'\n'], bytes.clone()].concat();
        match head.send(head.request(Method::POST, OUTPUT_PATH), body).await {
            // The head would refuse this file for ever.
            Err(error)
                if error
                    .downcast_ref()
                    .is_some_and(|no: &Refused| no.status == StatusCode::BAD_REQUEST) =>
            {
                return Ok(());
            }
            outcome => outcome?,
        };
        chunk.offset += bytes.len() as u64;
        let _ = free_start(data, chunk.offset);
        if chunk.offset >= range.end {
            return Ok(());
        }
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
