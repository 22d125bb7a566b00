//! Fills an empty data directory from a backup.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::Read;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rigboot_api::RolloutState;
use rigboot_delivery::files;
use rigboot_formats::DataDir;
use rusqlite::Connection;
use walkdir::WalkDir;

use super::unpack::{Unpacked, read_manifest, unpack};
use super::{BackupManifest, volumes};
use crate::clock::unix_ms;
use crate::model::rollout::RolloutRecord;
use crate::state::integrity::{self, StoredState};
use crate::store;
use crate::store::integrity::Depth;

/// Checks the whole backup before it moves anything into place. If it is cut off, another call with
/// the same backup finishes its work.
pub fn restore(data: &DataDir, backup: impl Read) -> Result<()> {
    let clear = || {
        for part in data.backed_up_parts() {
            let _ = fs::remove_dir_all(DataDir::staging_in(&part).root());
        }
    };
    let manifest = if data.restore_mark().exists() {
        let begun: BackupManifest = files::read_json(data.restore_mark())?;
        ensure!(
            read_manifest(backup)?.made_ms == begun.made_ms,
            "the restore of another backup was cut off; name that backup, or empty config/, \
             artifacts/ and state/, with their hidden files"
        );
        begun
    } else {
        require_empty(data)?;
        fs::create_dir_all(data.root()).with_context(|| format!("cannot create {data}"))?;
        DirBuilder::new().recursive(true).mode(0o700).create(data.state())?;
        clear();
        prepare(data, backup).inspect_err(|_| clear()).context("nothing is restored")?
    };
    (data.backed_up_parts().iter().try_for_each(|part| publish(part)))
        .context("the restore has not finished; run it again")?;
    clear();
    volumes::warn_of(&manifest.volumes_left_out);
    Ok(())
}

fn require_empty(data: &DataDir) -> Result<()> {
    for part in data.backed_up_parts() {
        let ignored = [DataDir::staging_in(&part).root().into(), part.join(files::LOCK_NAME)];
        let mut entries = fs::read_dir(&part).into_iter().flatten().flatten();
        ensure!(
            entries.all(|entry| ignored.contains(&entry.path())),
            "{} is not empty; restore into a new data directory, or put back only what is lost \
             with `rigboot repair --from BACKUP`",
            part.display()
        );
    }
    Ok(())
}

fn prepare(data: &DataDir, backup: impl Read) -> Result<BackupManifest> {
    let place = |part: &Path, member: &Path| -> Option<PathBuf> {
        Some(DataDir::staging_in(&data.root().join(part)).root().join(member))
    };
    let Unpacked { manifest, has_folders } = unpack(backup, place)?;
    let [config, artifacts, state] = data.backed_up_parts().map(|part| DataDir::staging_in(&part));
    if !has_folders {
        guess_folder_modes(&config.config())?;
    }
    let mut damage = examine_unpacked(&state)?.damaged_artifacts_in(&artifacts);
    damage.extend(integrity::volumes::damaged(&artifacts, u64::MAX));
    damage.iter().for_each(|finding| eprintln!("warning: {finding}"));
    call_off_orders(&state)?;
    for part in data.backed_up_parts().iter().filter(|part| part.exists()) {
        nix::unistd::syncfs(File::open(part)?)?;
    }
    files::replace(data.restore_mark(), 0o600, serde_json::to_vec(&manifest)?)?;
    Ok(manifest)
}

/// Fails unless a head could start with the keys and the database that a backup holds.
pub(super) fn examine_unpacked(unpacked: &DataDir) -> Result<StoredState> {
    let state = StoredState::examine(unpacked, Depth::Thorough)?;
    let losses = state.losses().join(", and ").replace(&format!("{unpacked}/"), "");
    ensure!(losses.is_empty(), "in the backup, {losses}; try an earlier one");
    Ok(state)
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

/// Ends what the head was doing to its nodes when the backup was made.
pub(super) fn call_off_orders(unpacked: &DataDir) -> Result<()> {
    let database = Connection::open(unpacked.database())?;
    end_rollout(&database)?;
    // The operator may have called an order off since the backup, or woken the node again.
    if let count @ 1.. = store::power_orders::remove_all(&database)? {
        eprintln!("warning: {count} waiting reboots, power-offs or power cycles are called off");
    }
    Ok(())
}

/// A restored rollout knows nothing of what its nodes did after the backup, and would reboot them
/// for that.
fn end_rollout(database: &Connection) -> Result<()> {
    if let Some((number, record)) = store::rollouts::unfinished(database)? {
        eprintln!(
            "warning: the rollout of release {} was under way, and is ended; the nodes that it reached are stale",
            record.release
        );
        let cause = Some("the head was restored from a backup, and rebooted no node".into());
        let state = RolloutState::RolledBack;
        let ended_ms = Some(unix_ms());
        store::rollouts::update(
            database,
            number,
            &RolloutRecord { state, cause, ended_ms, ..record },
        )?;
    }
    Ok(())
}

fn publish(part: &Path) -> Result<()> {
    let staged = DataDir::staging_in(part).root().join(part.file_name().unwrap_or_default());
    let Ok(entries) = fs::read_dir(staged) else { return Ok(()) };
    for entry in entries {
        let entry = entry?;
        fs::rename(entry.path(), part.join(entry.file_name()))?;
    }
    Ok(File::open(part)?.sync_all()?)
}
