//! A head's data directory as one `.tar.zst`, written while it serves, and read back.

pub mod repair;
mod restore;
mod unpack;
mod volumes;
mod write;

use std::fs::File;
use std::path::Path;

use anyhow::Result;
pub use restore::restore;
use rigboot_delivery::files;
use rigboot_formats::DataDir;
use rigboot_formats::version::V1;
use serde::{Deserialize, Serialize};
pub use write::{IfDamaged, Volumes, write};

const MANIFEST: &str = "backup.json";

#[derive(Serialize, Deserialize)]
struct BackupManifest {
    format: V1,
    version: String,
    made_ms: u64,
    #[serde(default)]
    volumes_left_out: Vec<volumes::LeftOut>,
}

/// Garbage collection takes this lock exclusively, so that it deletes nothing during a backup.
pub fn lock_artifacts(data: &DataDir, exclusively: bool) -> Result<Option<File>> {
    let Ok(lock) = files::lock_file_in(&data.artifacts()) else { return Ok(None) };
    if exclusively { lock.lock() } else { lock.lock_shared() }?;
    Ok(Some(lock))
}

/// A folder such as `config/files/groups/GROUP` stands for a node's root, and has the depth 0.
/// Returns `None` for a member of a backup that lies in no such folder.
fn depth_in_nodes_root(member: &Path) -> Option<usize> {
    let mut names = member.strip_prefix(DataDir::relative().config().join("files")).ok()?.iter();
    if ["groups", "nodes"].contains(&names.next()?.to_str()?) {
        names.next()?;
    }
    Some(names.count())
}
