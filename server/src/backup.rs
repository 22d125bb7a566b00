//! A head's data directory as one `.tar.zst`, written while it serves, and read back.

use std::collections::HashSet;
use std::fs::{self, DirBuilder, File};
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rigboot_delivery::store::Artifacts;
use rigboot_formats::version::V1;
use rusqlite::{Connection, OpenFlags};
use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

use crate::api::types::RolloutState;
use crate::rollout::Course;
use crate::store;

const MANIFEST: &str = "backup.json";
const DATABASE: &str = "state/rigboot.db";
/// Manifests come before blobs, so that a build which ends meanwhile leaves none without its blobs.
const FOLDERS: [&str; 6] =
    ["config", "state/keys", "state/logs", "artifacts/images", "artifacts/plugins", "artifacts"];
/// With the state last, a restore that is cut off leaves nothing that a head would serve from.
const PARTS: [&str; 3] = ["config", "artifacts", "state"];
const DRAFT: &str = ".restoring";

#[derive(Serialize, Deserialize)]
struct Manifest {
    format: V1,
    version: String,
    made_ms: u64,
}

fn open_to_read(database: &Path) -> Result<Connection> {
    let open = || -> Result<Connection> {
        let database = Connection::open_with_flags(database, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
        store::known_version(&database)?;
        Ok(database)
    };
    open().with_context(|| format!("cannot read {}", database.display()))
}

/// Garbage collection takes this lock for itself.
pub fn lock_artifacts(data: &Path, exclusively: bool) -> Result<Option<File>> {
    let Ok(directory) = File::open(data.join("artifacts")) else { return Ok(None) };
    if exclusively { directory.lock() } else { directory.lock_shared() }?;
    Ok(Some(directory))
}

pub fn write(data: &Path, out: impl Write) -> Result<()> {
    ensure!(data.join(DATABASE).exists(), "no head has served from {}; set --data", data.display());
    let _lock = lock_artifacts(data, false)?;
    let scratch = tempfile::tempdir_in(data.join("state"))?;
    let snapshot = scratch.path().join("snapshot.db");
    let name = snapshot.to_str().context("the data directory's name is not UTF-8")?;
    open_to_read(&data.join(DATABASE))?
        .execute("VACUUM INTO ?", [name])
        .context("cannot copy the database")?;

    let mut encoder = zstd::Encoder::new(out, 1)?;
    encoder.include_checksum(true)?;
    let mut archive = tar::Builder::new(encoder);
    let manifest = Manifest {
        format: V1,
        version: env!("CARGO_PKG_VERSION").into(),
        made_ms: crate::unix_ms(),
    };
    fs::write(scratch.path().join(MANIFEST), serde_json::to_vec(&manifest)?)?;
    archive.append_path_with_name(scratch.path().join(MANIFEST), MANIFEST)?;
    archive.append_path_with_name(&snapshot, DATABASE)?;
    let mut done = HashSet::new();
    let folders = FOLDERS.map(|folder| data.join(folder));
    for entry in folders.iter().flat_map(|folder| WalkDir::new(folder).follow_links(true)) {
        let added = entry.map_err(std::io::Error::from).and_then(|entry| {
            let is_new = entry.file_type().is_file() && done.insert(entry.path().to_owned());
            if is_new { add_file(&mut archive, data, entry.path()) } else { Ok(()) }
        });
        // Logs and drafts come and go.
        added.or_else(
            |error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) },
        )?;
    }
    Ok(archive.into_inner()?.finish()?.flush()?)
}

fn add_file(
    archive: &mut tar::Builder<impl Write>,
    data: &Path,
    path: &Path,
) -> std::io::Result<()> {
    let file = File::open(path).map_err(|error| {
        std::io::Error::new(error.kind(), format!("{}: {error}", path.display()))
    })?;
    let (metadata, mut header) = (file.metadata()?, tar::Header::new_gnu());
    header.set_metadata(&metadata);
    // A log may grow or shrink while it is read, and the header's size must hold.
    let contents = file.chain(std::io::repeat(b'\n')).take(metadata.len());
    archive.append_data(&mut header, path.strip_prefix(data).unwrap_or(path), contents)
}

/// Each part is drafted inside itself, since under Compose each is a file system of its own.
pub fn restore(data: &Path, backup: impl Read) -> Result<()> {
    for part in PARTS.map(|part| data.join(part)) {
        let mut others = fs::read_dir(&part)
            .into_iter()
            .flatten()
            .flatten()
            .filter(|entry| entry.file_name() != DRAFT);
        ensure!(
            others.next().is_none(),
            "{} is not empty; restore into a new data directory",
            part.display()
        );
    }
    fs::create_dir_all(data).with_context(|| format!("cannot create {}", data.display()))?;
    DirBuilder::new().recursive(true).mode(0o700).create(data.join("state"))?;
    let drafts = PARTS.map(|part| data.join(part).join(DRAFT));
    let clear = || drafts.iter().for_each(|draft| drop(fs::remove_dir_all(draft)));
    clear();
    let outcome = unpack(data, backup)
        .and_then(|()| check(data))
        .and_then(|()| end_rollout(data))
        .context("nothing is restored");
    let outcome = outcome.and_then(|()| drafts.iter().try_for_each(|draft| publish(draft)));
    clear();
    outcome
}

fn drafted(data: &Path, path: &Path) -> Option<PathBuf> {
    let part = PARTS.into_iter().find(|part| path.starts_with(part))?;
    let is_plain = path.components().all(|part| matches!(part, std::path::Component::Normal(_)));
    is_plain.then(|| data.join(part).join(DRAFT).join(path))
}

fn unpack(data: &Path, backup: impl Read) -> Result<()> {
    let damaged = "the backup is cut short or damaged";
    let mut archive = tar::Archive::new(zstd::Decoder::new(backup)?);
    let mut entries = archive.entries()?;
    let first = entries
        .next()
        .and_then(Result::ok)
        .filter(|entry| *entry.path_bytes() == *MANIFEST.as_bytes());
    serde_json::from_reader::<_, Manifest>(
        first.context("this is no backup of Rigboot's")?.take(1 << 16),
    )?;
    for entry in entries {
        let mut entry = entry.context(damaged)?;
        let path = entry.path()?.into_owned();
        let Some(place) = drafted(data, &path).filter(|_| entry.header().entry_type().is_file())
        else {
            bail!("the backup holds {path:?}, which no backup should");
        };
        fs::create_dir_all(place.parent().unwrap_or(data))?;
        entry.unpack(&place).with_context(|| format!("cannot unpack {path:?}"))?;
    }
    // The checksum lies past the archive's end.
    std::io::copy(&mut archive.into_inner(), &mut std::io::sink()).context(damaged).map(drop)
}

fn check(data: &Path) -> Result<()> {
    let place = |path: &str| drafted(data, Path::new(path)).context("no such part");
    let database = open_to_read(&place(DATABASE)?)?;
    let verdict: String = database.query_one("PRAGMA quick_check(1)", [], |row| row.get(0))?;
    ensure!(verdict == "ok", "its database is damaged: {verdict}");
    ensure!(
        place("state/keys/signing.key")?.exists() && place("state/keys/tls.key")?.exists(),
        "it lacks the head's keys"
    );
    let artifacts = Artifacts::in_data_dir(&data.join("artifacts").join(DRAFT));
    for release in store::releases::all(&database)? {
        if let Some(error) = release.contents.blobs().find_map(|blob| artifacts.verify(blob).err())
        {
            eprintln!("warning: release {} cannot boot: {error:#}", release.number);
        }
    }
    Ok(())
}

/// It knows nothing of what its nodes did after the backup, and would reboot them for that.
fn end_rollout(data: &Path) -> Result<()> {
    let database = Connection::open(drafted(data, Path::new(DATABASE)).context("no such part")?)?;
    let mut rollouts = store::rollouts::all(&database)?;
    rollouts.retain(|(_, course)| course.ended_ms.is_none());
    for (number, course) in rollouts {
        eprintln!(
            "warning: the rollout of release {} was under way, and is ended; the nodes that it reached are stale",
            course.release
        );
        let cause = Some("the head was restored from a backup, and rebooted no node".into());
        let (state, ended_ms) = (RolloutState::RolledBack, Some(crate::unix_ms()));
        store::rollouts::update(&database, number, &Course { state, cause, ended_ms, ..course })?;
    }
    Ok(())
}

fn publish(draft: &Path) -> Result<()> {
    let part = draft.parent().context("no parent")?;
    nix::unistd::syncfs(File::open(part).or_else(|_| File::open("."))?)?;
    for entry in
        fs::read_dir(draft.join(part.file_name().unwrap_or_default())).into_iter().flatten()
    {
        let entry = entry?;
        fs::rename(entry.path(), part.join(entry.file_name()))?;
    }
    Ok(())
}
