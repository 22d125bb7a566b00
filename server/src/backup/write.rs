//! Writes a backup, also while the head serves.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rigboot_delivery::{drafts, files};
use rigboot_formats::DataDir;
use rigboot_formats::version::V1;
use rigboot_formats::volume::Version;
use rigboot_volumes::store::VolumeStore;
use rusqlite::Connection;
use rusqlite::backup::Backup;
use walkdir::WalkDir;

use super::{BackupManifest, MANIFEST, depth_in_nodes_root, lock_artifacts, volumes};
use crate::clock::unix_ms;
use crate::config::tree::{self, EntryKind};
use crate::state::integrity::{self, StoredState};
use crate::store::integrity::{Depth, open_existing};

#[derive(Clone, Copy, PartialEq)]
pub enum Volumes {
    Included,
    LeftOut,
}

/// Says what a backup does if a file of a release, of a build or of a volume is damaged.
#[derive(Clone, Copy, PartialEq)]
pub enum IfDamaged {
    Refuse,
    Warn,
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

/// A backup of damaged files must not take the place of the one that could mend them.
fn check(data: &DataDir, volumes: Volumes, if_damaged: IfDamaged) -> Result<()> {
    let state = StoredState::examine(data, Depth::Thorough)?;
    ensure!(!state.is_new(), "no head has served from {data}; set --data");
    state.require_whole()?;
    let mut damage = state.damaged_artifacts();
    if integrity::has_lost_settings(data) {
        damage.push(format!(
            "{} is missing or empty; put it back with `rigboot repair --from BACKUP`, or from {}",
            data.settings_file().display(),
            data.last_good_config().display()
        ));
    }
    if volumes == Volumes::Included {
        damage.extend(integrity::volumes::damaged(data, u64::MAX));
    }
    damage.iter().for_each(|finding| eprintln!("warning: {finding}"));
    ensure!(
        damage.is_empty() || if_damaged == IfDamaged::Warn,
        "some files are damaged; mend them, or give --allow-damaged and keep your earlier backups"
    );
    Ok(())
}

pub fn write(
    data: &DataDir,
    volumes: Volumes,
    if_damaged: IfDamaged,
    out: impl Write,
) -> Result<()> {
    let _lock = lock_artifacts(data, false)?;
    check(data, volumes, if_damaged).context("no backup is written")?;
    let mut snapshot = (open_existing(&data.database()).and_then(|database| snapshot(&database)))
        .context("cannot copy the database")?;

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
    let nodes_files = tree::list(&data.config())?.into_iter().map(|own| (own.path, own.kind));
    add_config(&mut archive, data, &nodes_files.collect(), &data.config(), true)?;
    let mut done = HashSet::new();
    // Manifests come before blobs, so that a build which ends meanwhile leaves no manifest without
    // its blobs.
    let folders = [
        data.keys(),
        data.logs(),
        data.image_manifests(),
        data.plugin_manifests(),
        data.artifacts(),
    ];
    let left_out = [data.volumes(), data.artifacts().join(files::LOCK_NAME)];
    let walk = |folder| {
        let entries = WalkDir::new(folder).follow_links(true).into_iter();
        entries.filter_entry(|entry| {
            !left_out.iter().any(|path| path == entry.path()) && !is_unfinished(entry.path())
        })
    };
    for entry in folders.iter().flat_map(walk) {
        let added = entry.map_err(io::Error::from).and_then(|entry| {
            if entry.file_type().is_file() && done.insert(entry.path().to_owned()) {
                add_file(&mut archive, data, entry.path())?;
            }
            Ok(())
        });
        // Logs may vanish while the backup is written.
        added.or_else(ignore_if_gone)?;
    }
    if volumes == Volumes::Included {
        add_volumes(&mut archive, data)?;
    }
    Ok(archive.into_inner()?.finish()?.flush()?)
}

fn is_unfinished(path: &Path) -> bool {
    path.file_name().is_some_and(drafts::is_draft)
        || path.parent().is_some_and(|part| DataDir::staging_in(part).root() == path)
}

/// Adds what lies below `top`. A link that goes to the nodes is stored as a link. Any other leads to
/// a part of the configuration, which is stored in its place. Pipes and devices are left out.
fn add_config(
    archive: &mut tar::Builder<impl Write>,
    data: &DataDir,
    nodes_files: &HashMap<PathBuf, EntryKind>,
    top: &Path,
    follow_links: bool,
) -> io::Result<()> {
    let entries = WalkDir::new(top).min_depth(1).follow_links(follow_links).into_iter();
    let mut entries = entries.filter_entry(|entry| !is_unfinished(entry.path()));
    while let Some(entry) = entries.next() {
        let added = entry.map_err(io::Error::from).and_then(|entry| {
            let (path, kind) = (entry.path(), entry.file_type());
            let member = path.strip_prefix(data.root()).unwrap_or(path);
            let for_nodes = nodes_files.get(path);
            if kind.is_dir() {
                // Whether a closed file counts as a secret depends on the mode of its folder.
                archive.append_dir(member, path)?;
                if depth_in_nodes_root(member) == Some(0) {
                    entries.skip_current_dir();
                    add_config(archive, data, nodes_files, path, false)?;
                }
            } else if let Some(EntryKind::Folder(_)) = for_nodes {
                archive.append_dir(member, path)?;
                add_config(archive, data, nodes_files, path, false)?;
            } else if kind.is_file() || matches!(for_nodes, Some(EntryKind::File(_))) {
                add_file(archive, data, path)?;
            } else if kind.is_symlink() {
                let target = match for_nodes {
                    Some(EntryKind::Link(target)) => target.clone(),
                    _ => fs::read_link(path)?,
                };
                let mut header = tar::Header::new_gnu();
                header.set_metadata(&entry.metadata()?);
                archive.append_link(&mut header, member, target)?;
            }
            Ok(())
        });
        added.or_else(ignore_if_gone)?;
    }
    Ok(())
}

fn ignore_if_gone(error: io::Error) -> io::Result<()> {
    if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) }
}

fn add_file(archive: &mut tar::Builder<impl Write>, data: &DataDir, path: &Path) -> io::Result<()> {
    let file = File::open(path)
        .map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))?;
    let metadata = file.metadata()?;
    let mut header = tar::Header::new_gnu();
    header.set_metadata(&metadata);
    // A log may grow or shrink while it is read, and the header's size must hold.
    let contents = file.chain(io::repeat(b'\n')).take(metadata.len());
    archive.append_data(&mut header, path.strip_prefix(data.root()).unwrap_or(path), contents)
}

/// Goes by the records and not by the folders, so that it takes no draft and no half of a version.
/// The caller keeps garbage collection away, and nothing else deletes a version.
fn add_volumes(archive: &mut tar::Builder<impl Write>, data: &DataDir) -> Result<()> {
    let store = VolumeStore::in_data_dir(data);
    let member = |path: &Path| path.strip_prefix(data.root()).unwrap_or(path).to_owned();
    for (position, name) in store.names()?.into_iter().enumerate() {
        let current_path = store.current_path(&name);
        // The folders' modes say which other users may read the volumes.
        let folders = current_path.ancestors().skip(1).take(if position == 0 { 2 } else { 1 });
        for folder in folders {
            archive.append_dir(member(folder), folder)?;
        }
        // A version's record is older than the name that points to it, so the list below has it.
        add_file(archive, data, &current_path).or_else(ignore_if_gone)?;
        for id in store.versions(&name)?.iter().map(Version::id) {
            for path in [store.record_path(&id), store.index_path(&id), store.squashfs_path(&id)] {
                // The check before the backup has reported a file that is missing.
                add_file(archive, data, &path).or_else(ignore_if_gone)?;
            }
        }
    }
    Ok(())
}
