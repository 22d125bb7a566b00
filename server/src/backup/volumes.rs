//! The volumes that a backup leaves out.

use anyhow::Result;
use rigboot_formats::text::printable;
use rigboot_formats::volume::Version;
use rigboot_formats::{DataDir, Name};
use rigboot_volumes::store::VolumeStore;
use serde::{Deserialize, Serialize};

/// A volume that the operator must create again after a restore.
#[derive(Serialize, Deserialize)]
pub struct LeftOut {
    name: Name,
    source: String,
}

pub fn left_out(data: &DataDir) -> Result<Vec<LeftOut>> {
    let versions = VolumeStore::in_data_dir(data).list()?.into_iter();
    let note = |version: Version| LeftOut {
        name: version.name,
        source: printable(&version.description.source, 200),
    };
    Ok(versions.map(note).collect())
}

pub fn warn_of(left_out: &[LeftOut]) {
    if !left_out.is_empty() {
        eprintln!(
            "warning: the backup left these volumes out; run `rigboot volume create` for each:"
        );
    }
    for LeftOut { name, source } in left_out {
        eprintln!("  {name}, from {}", printable(source, 200));
    }
}
