//! Mounts an NFS share, watches it, and unmounts it.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::future::join_all;
use rigboot_delivery::files;
use rigboot_formats::command::{CommandError, CommandFailure, output_of_async};
use rigboot_team::accounts::HOMES;
use rigboot_team::storage::NfsMount;
use serde::{Deserialize, Serialize};
use tokio::process::Command;
use tokio::sync::watch;

use super::{PATIENCE, detach, fault, homes, mount_table, run};
use crate::programs::run_and_log;

const RECORDS: &str = "/run/rigboot/storage/mounts";
const PROBE_PERIOD: Duration = Duration::from_secs(15);
const PATIENCE_AT_SHUTDOWN: Duration = Duration::from_secs(10);

/// This is written before the share is mounted, so the service knows each mount that is its own.
#[derive(Serialize, Deserialize)]
struct Record {
    mount: NfsMount,
    /// The share is mounted on [`homes::WHOLE_SHARE`], and its folders are bound into `/home`.
    is_merged: bool,
    is_ready: bool,
}

fn name_of(path: &Path) -> String {
    format!("mount{}", path.to_string_lossy().replace('/', ":"))
}

impl Record {
    fn file(path: &Path) -> PathBuf {
        Path::new(RECORDS).join(name_of(path))
    }

    fn load(path: &Path) -> Option<Self> {
        files::read_json(Self::file(path)).ok()
    }

    fn all() -> impl Iterator<Item = Self> {
        let entries = fs::read_dir(RECORDS).into_iter().flatten().flatten();
        entries.flat_map(|entry| files::read_json(entry.path()))
    }

    fn save(&self) -> Result<()> {
        files::replace(Self::file(&self.mount.path), 0o600, serde_json::to_vec(self)?)
    }

    fn point(&self) -> &Path {
        if self.is_merged { homes::WHOLE_SHARE.as_ref() } else { &self.mount.path }
    }

    fn is_mounted(&self) -> Result<bool> {
        Ok(mount_table::read()?.iter().any(|one| one.point == self.point() && one.is_nfs()))
    }
}

pub fn recorded_paths() -> impl Iterator<Item = PathBuf> {
    Record::all().map(|record| record.mount.path)
}

pub fn is_ready(mount: &NfsMount) -> bool {
    Record::load(&mount.path).is_some_and(|record| record.mount == *mount && record.is_ready)
}

/// Keeps on `path` the share that is wanted there, or none.
pub async fn keep(path: PathBuf, mounts: watch::Receiver<Vec<NfsMount>>) {
    let name = name_of(&path);
    let step = |mounts: Vec<NfsMount>| {
        let wanted = mounts.into_iter().find(|mount| mount.path == path);
        step(path.clone(), wanted)
    };
    fault::repeat(&name, mounts, step).await;
}

async fn step(path: PathBuf, wanted: Option<NfsMount>) -> Result<Duration> {
    let shown = path.display();
    let mut record = Record::load(&path);
    if let Some(old) = &record
        && (Some(&old.mount) != wanted.as_ref() || !old.is_mounted()?)
    {
        unmount(old).await.with_context(|| format!("it cannot unmount {shown}"))?;
        record = None;
    }
    let Some(wanted) = wanted else { return Ok(PROBE_PERIOD) };
    let share = &wanted.share;
    let mut record = match record {
        Some(record) => record,
        None => mount(&wanted).await.with_context(|| format!("it lacks {shown} from {share}"))?,
    };
    let use_share = async {
        if let Err(error) = probe(record.point(), PATIENCE).await {
            // The server has lost this mount for good, and the next step makes a new one.
            if error.tail().contains("Stale file handle") {
                unmount(&record).await?;
            }
            return Err(in_words(error.into()));
        }
        if record.is_merged { homes::bind_each().await.map_err(in_words) } else { Ok(()) }
    };
    use_share.await.with_context(|| format!("it has lost {shown} from {share}"))?;
    if !std::mem::replace(&mut record.is_ready, true) {
        record.save()?;
        eprintln!("mounted {share} on {shown}");
    }
    Ok(if record.is_merged { homes::PERIOD } else { PROBE_PERIOD })
}

fn in_words(error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref::<CommandError>() {
        Some(CommandError { cause: CommandFailure::TimedOut(_), .. }) => {
            anyhow!("the server does not answer")
        }
        Some(failed) if !failed.tail().is_empty() => anyhow!(failed.tail()),
        _ => error,
    }
}

/// The kernel caches nothing of this, so each call reaches the server.
async fn probe(point: &Path, limit: Duration) -> Result<(), CommandError> {
    let mut stat = Command::new("stat");
    output_of_async(stat.arg("--file-system").arg(point), b"", Some(limit)).await.map(drop)
}

async fn mount(wanted: &NfsMount) -> Result<Record> {
    let path = &wanted.path;
    if let Some(other) = mount_table::at(path)? {
        bail!("something else has mounted a file system of the type {} there", other.kind);
    }
    ensure!(
        run(Command::new("modprobe").arg("nfs")).await.is_ok(),
        "it cannot load the NFS client; the profile needs nfsv3 and nfsv4 in `modules.keep`"
    );
    let is_merged = path == Path::new(HOMES) && homes::has_local_ones();
    let record = Record { mount: wanted.clone(), is_merged, is_ready: false };
    let point = record.point();
    tokio::fs::create_dir_all(point).await?;
    ensure!(tokio::fs::canonicalize(point).await? == point, "that path has a symbolic link in it");
    record.save()?;
    // The caller tries again, and meanwhile reports why the last attempt has failed.
    let options = format!("{},retry=0", wanted.options);
    let mut mount = Command::new("mount.nfs");
    run(mount.arg(&wanted.share).arg(point).args(["-n", "-o", &options]))
        .await
        .map_err(in_words)?;
    Ok(record)
}

async fn unmount(record: &Record) -> Result<()> {
    if record.is_merged {
        homes::unbind_all().await?;
    }
    if record.is_mounted()? {
        detach(record.point()).await?;
    }
    Ok(fs::remove_file(Record::file(&record.mount.path))?)
}

/// As the node shuts down, this cuts it off from each server that is away. The programs that wait
/// for such a server get errors and can end, and systemd can unmount its shares.
pub async fn leave() -> Result<()> {
    if run_and_log("systemctl", &["is-system-running"]).await != "stopping" {
        return Ok(());
    }
    let table = &mount_table::read()?;
    let cut_off_if_away = async |record: Record| {
        let own = table.iter().find(|mount| mount.point == record.point() && mount.is_nfs())?;
        let error = probe(&own.point, PATIENCE_AT_SHUTDOWN).await.err()?;
        matches!(error.cause, CommandFailure::TimedOut(_)).then(|| {
            eprintln!("giving up on {}", record.mount.share);
            // Each of a server's file systems is a mount of its own.
            for mount in table.iter().filter(|mount| mount.is_nfs() && mount.server == own.server) {
                let _ = fs::write(format!("/sys/fs/nfs/{}/shutdown", mount.device), "1");
            }
        })
    };
    join_all(Record::all().map(cut_off_if_away)).await;
    Ok(())
}
