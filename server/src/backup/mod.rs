//! A head's data directory as one `.tar.zst`, written while it serves, and read back.

mod volumes;

use std::collections::HashSet;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rigboot_api::RolloutState;
use rigboot_delivery::files;
use rigboot_delivery::store::Artifacts;
use rigboot_formats::DataDir;
use rigboot_formats::version::V1;
use rusqlite::backup::Backup;
use rusqlite::{Connection, OpenFlags};
use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

use crate::clock::unix_ms;
use crate::model::rollout::RolloutRecord;
use crate::store;

const MANIFEST: &str = "backup.json";
const MAX_MANIFEST_BYTES: u64 = 2_000_000;
/// A restore unpacks each part into a folder of this name inside the part, since under Compose each
/// part is a file system of its own.
const STAGING: &str = ".restoring";

/// Returns the parts of a data directory that a backup holds. The state comes last, so that a
/// restore which is cut off leaves nothing that a head would serve from.
fn parts(data: &DataDir) -> [PathBuf; 3] {
    [data.config(), data.artifacts(), data.state()]
}

/// Returns the data directory in whose layout one `part` is unpacked.
fn staging_of(part: &Path) -> DataDir {
    DataDir::new(part.join(STAGING))
}

#[derive(Serialize, Deserialize)]
struct BackupManifest {
    format: V1,
    version: String,
    made_ms: u64,
    #[serde(default)]
    volumes_left_out: Vec<volumes::LeftOut>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Volumes {
    Included,
    LeftOut,
}

fn open_to_read(database: &Path) -> Result<Connection> {
    let open = || -> Result<Connection> {
        let database = Connection::open_with_flags(database, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
        store::known_version(&database)?;
        Ok(database)
    };
    open().with_context(|| format!("cannot read {}", database.display()))
}

/// Garbage collection takes this lock exclusively, so that it deletes nothing during a backup.
pub fn lock_artifacts(data: &DataDir, exclusively: bool) -> Result<Option<File>> {
    let Ok(lock) = files::lock_file_in(&data.artifacts()) else { return Ok(None) };
    if exclusively { lock.lock() } else { lock.lock_shared() }?;
    Ok(Some(lock))
}

/// Copies the database into memory, since a backup is most needed when the head's disk is full.
fn snapshot(database: &Connection) -> Result<Connection> {
    let mut copy = Connection::open_in_memory()?;
    // One step copies one moment's state, however much the head writes meanwhile.
    Backup::new(database, &mut copy)?.run_to_completion(
        i32::MAX,
        Duration::from_millis(10),
        None,
    )?;
    // Free pages may still hold secrets that were deleted.
    copy.execute_batch("PRAGMA temp_store = MEMORY; VACUUM")?;
    Ok(copy)
}

pub fn write(data: &DataDir, volumes: Volumes, out: impl Write) -> Result<()> {
    ensure!(data.database().exists(), "no head has served from {data}; set --data");
    let _lock = lock_artifacts(data, false)?;
    let mut snapshot =
        snapshot(&open_to_read(&data.database())?).context("cannot copy the database")?;

    let mut encoder = zstd::Encoder::new(out, 1)?;
    encoder.include_checksum(true)?;
    let mut archive = tar::Builder::new(encoder);
    let manifest = BackupManifest {
        format: V1,
        version: env!("CARGO_PKG_VERSION").into(),
        made_ms: unix_ms(),
        volumes_left_out: match volumes {
            Volumes::Included => Vec::new(),
            Volumes::LeftOut => volumes::left_out(data)?,
        },
    };
    let mut add_bytes = |name: &Path, bytes: &[u8]| {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        header.set_mode(0o644);
        header.set_mtime(manifest.made_ms / 1000);
        archive.append_data(&mut header, name, bytes)
    };
    add_bytes(Path::new(MANIFEST), &serde_json::to_vec(&manifest)?)?;
    add_bytes(&DataDir::relative().database(), &snapshot.serialize(rusqlite::MAIN_DB)?)?;
    drop(snapshot);
    let mut done = HashSet::new();
    // Manifests come before blobs, so that a build which ends meanwhile leaves no manifest without
    // its blobs.
    let folders = [
        data.config(),
        data.keys(),
        data.logs(),
        data.image_manifests(),
        data.plugin_manifests(),
        data.artifacts(),
    ];
    let walk = |folder| {
        let entries = WalkDir::new(folder).follow_links(true).into_iter();
        let left_out = [data.volumes(), data.artifacts().join(files::LOCK_NAME)];
        entries.filter_entry(move |entry| !left_out.iter().any(|path| path == entry.path()))
    };
    for entry in folders.iter().flat_map(walk) {
        let added = entry.map_err(std::io::Error::from).and_then(|entry| {
            let path = entry.path();
            if entry.file_type().is_dir() && entry.depth() > 0 && path.starts_with(data.config()) {
                // Whether a closed file counts as a secret depends on the mode of its folder.
                archive.append_dir(path.strip_prefix(data.root()).unwrap_or(path), path)
            } else if entry.file_type().is_file() && done.insert(path.to_owned()) {
                add_file(&mut archive, data, path)
            } else {
                Ok(())
            }
        });
        // Logs and temporary files may vanish while the backup is written.
        added.or_else(ignore_if_gone)?;
    }
    if volumes == Volumes::Included {
        volumes::add(&mut archive, data)?;
    }
    Ok(archive.into_inner()?.finish()?.flush()?)
}

fn ignore_if_gone(error: std::io::Error) -> std::io::Result<()> {
    if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) }
}

fn add_file(
    archive: &mut tar::Builder<impl Write>,
    data: &DataDir,
    path: &Path,
) -> std::io::Result<()> {
    let file = File::open(path).map_err(|error| {
        std::io::Error::new(error.kind(), format!("{}: {error}", path.display()))
    })?;
    let metadata = file.metadata()?;
    let mut header = tar::Header::new_gnu();
    header.set_metadata(&metadata);
    // A log may grow or shrink while it is read, and the header's size must hold.
    let contents = file.chain(std::io::repeat(b'\n')).take(metadata.len());
    archive.append_data(&mut header, path.strip_prefix(data.root()).unwrap_or(path), contents)
}

/// Checks the whole backup before it moves anything into place.
pub fn restore(data: &DataDir, backup: impl Read) -> Result<()> {
    for part in parts(data) {
        let mut others =
            fs::read_dir(&part).into_iter().flatten().flatten().filter(|entry| {
                entry.file_name() != STAGING && entry.file_name() != files::LOCK_NAME
            });
        ensure!(
            others.next().is_none(),
            "{} is not empty; restore into a new data directory",
            part.display()
        );
    }
    fs::create_dir_all(data.root()).with_context(|| format!("cannot create {data}"))?;
    DirBuilder::new().recursive(true).mode(0o700).create(data.state())?;
    let clear = || {
        for part in parts(data) {
            let _ = fs::remove_dir_all(staging_of(&part).root());
        }
    };
    clear();
    let prepare = || -> Result<BackupManifest> {
        let manifest = unpack(data, backup)?;
        check(data)?;
        end_rollout(data)?;
        drop_power_orders(data)?;
        Ok(manifest)
    };
    let outcome = prepare().context("nothing is restored").and_then(|manifest| {
        parts(data).iter().try_for_each(|part| publish(part))?;
        volumes::warn_of(&manifest.volumes_left_out);
        Ok(())
    });
    clear();
    outcome
}

/// Returns where a member of the archive is unpacked, or `None` if no backup holds such a path.
fn staged_path(data: &DataDir, member: &Path) -> Option<PathBuf> {
    let part = parts(&DataDir::relative()).into_iter().find(|part| member.starts_with(part))?;
    let is_plain = member.components().all(|part| matches!(part, std::path::Component::Normal(_)));
    is_plain.then(|| staging_of(&data.root().join(part)).root().join(member))
}

fn unpack(data: &DataDir, backup: impl Read) -> Result<BackupManifest> {
    let damaged = "the backup is cut short or damaged";
    let mut archive = tar::Archive::new(zstd::Decoder::new(backup)?);
    let mut entries = archive.entries()?;
    let first = entries
        .next()
        .and_then(Result::ok)
        .filter(|entry| *entry.path_bytes() == *MANIFEST.as_bytes());
    let manifest = serde_json::from_reader(
        first.context("this is no backup of Rigboot's")?.take(MAX_MANIFEST_BYTES),
    )?;
    let mut has_folders = false;
    for entry in entries {
        let mut entry = entry.context(damaged)?;
        let path = entry.path()?.into_owned();
        let kind = entry.header().entry_type();
        let Some(place) = staged_path(data, &path).filter(|_| kind.is_file() || kind.is_dir())
        else {
            bail!("the backup holds {path:?}, which no backup should");
        };
        if kind.is_dir() {
            has_folders = true;
            fs::create_dir_all(&place)?;
            let mode = entry.header().mode().context(damaged)? & 0o777 | 0o700;
            fs::set_permissions(&place, Permissions::from_mode(mode))?;
            continue;
        }
        fs::create_dir_all(place.parent().unwrap_or(data.root()))?;
        entry.unpack(&place).map_err(|error| match error.kind() {
            ErrorKind::InvalidData | ErrorKind::UnexpectedEof => anyhow!("{damaged}, in {path:?}"),
            _ => anyhow!(error).context(format!("cannot unpack {path:?}")),
        })?;
    }
    // The checksum lies past the archive's end.
    std::io::copy(&mut archive.into_inner(), &mut std::io::sink()).context(damaged)?;
    if !has_folders {
        guess_folder_modes(&staging_of(&data.config()).config())?;
    }
    Ok(manifest)
}

/// The first release's backups hold no folders. If every file of the configuration is closed to
/// others, it was made under umask 077, and so were its folders.
fn guess_folder_modes(config: &Path) -> Result<()> {
    let (folders, files): (Vec<_>, Vec<_>) =
        WalkDir::new(config).into_iter().flatten().partition(|entry| entry.file_type().is_dir());
    if files.iter().all(|file| file.metadata().is_ok_and(|own| own.permissions().mode() & 0o7 == 0))
    {
        for folder in folders {
            fs::set_permissions(folder.path(), Permissions::from_mode(0o700))?;
        }
    }
    Ok(())
}

fn check(data: &DataDir) -> Result<()> {
    let staged = staging_of(&data.state());
    let database = open_to_read(&staged.database())?;
    let verdict: String = database.query_one("PRAGMA quick_check(1)", [], |row| row.get(0))?;
    ensure!(verdict == "ok", "its database is damaged: {verdict}");
    ensure!(staged.signing_key().exists() && staged.tls_key().exists(), "it lacks the head's keys");
    let artifacts = Artifacts::in_data_dir(staging_of(&data.artifacts()));
    for release in store::releases::all(&database)? {
        if let Some(error) = release.contents.blobs().find_map(|blob| artifacts.verify(blob).err())
        {
            eprintln!("warning: release {} cannot boot: {error:#}", release.number);
        }
    }
    volumes::check(&staging_of(&data.artifacts()))
}

/// A restored rollout knows nothing of what its nodes did after the backup, and would reboot them
/// for that.
fn end_rollout(data: &DataDir) -> Result<()> {
    let database = Connection::open(staging_of(&data.state()).database())?;
    if let Some((number, record)) = store::rollouts::unfinished(&database)? {
        eprintln!(
            "warning: the rollout of release {} was under way, and is ended; the nodes that it reached are stale",
            record.release
        );
        let cause = Some("the head was restored from a backup, and rebooted no node".into());
        let state = RolloutState::RolledBack;
        let ended_ms = Some(unix_ms());
        store::rollouts::update(
            &database,
            number,
            &RolloutRecord { state, cause, ended_ms, ..record },
        )?;
    }
    Ok(())
}

/// The operator may have called an order off since the backup, or woken the node again.
fn drop_power_orders(data: &DataDir) -> Result<()> {
    let database = Connection::open(staging_of(&data.state()).database())?;
    if let count @ 1.. = store::power_orders::remove_all(&database)? {
        eprintln!("warning: {count} waiting reboots, power-offs or power cycles are called off");
    }
    Ok(())
}

fn publish(part: &Path) -> Result<()> {
    let staged = staging_of(part).root().join(part.file_name().unwrap_or_default());
    nix::unistd::syncfs(File::open(part).or_else(|_| File::open("."))?)?;
    for entry in fs::read_dir(staged).into_iter().flatten() {
        let entry = entry?;
        fs::rename(entry.path(), part.join(entry.file_name()))?;
    }
    Ok(())
}
