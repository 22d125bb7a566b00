//! Compares the stored versions of volumes with their records.

use std::fs::File;
use std::io::Read;

use anyhow::Result;
use rigboot_formats::DataDir;
use rigboot_formats::volume::Version;
use rigboot_volumes::index::{self, Layout};
use rigboot_volumes::store::VolumeStore;

use crate::state::blob_checks::{FileDamage, compare};

/// Returns the versions whose records can be read, and says what is wrong with the other records.
pub fn all_versions(store: &VolumeStore) -> (Vec<Version>, Vec<String>) {
    let (mut versions, mut faults) = (Vec::new(), Vec::new());
    let mut note = |error| faults.push(format!("{error:#}; create that volume again"));
    for name in store.names().map_err(&mut note).unwrap_or_default() {
        let own = store.current(&name).and_then(|_| store.versions(&name));
        versions.extend(own.map_err(&mut note).unwrap_or_default());
    }
    (versions, faults)
}

/// Describes the version's damage. `contents` gets its SquashFS, and returns a reader of all of it,
/// or `None` if checking its size is enough.
pub fn describe<R: Read>(
    store: &VolumeStore,
    version: &Version,
    contents: impl FnOnce(File) -> Option<R>,
) -> Option<String> {
    let id = version.id();
    let check_squashfs = || {
        let file = File::open(store.squashfs_path(&id))?;
        if file.metadata()?.len() != version.squashfs.size {
            return Err(FileDamage::Altered);
        }
        contents(file).map_or(Ok(()), |reader| compare(reader, version.squashfs))
    };
    let check_index = || -> Result<(), FileDamage> {
        let layout = Layout { size: version.squashfs.size };
        let file = File::open(store.index_path(&id))?;
        index::is_whole(&file, layout, version.index_root)?.then_some(()).ok_or(FileDamage::Altered)
    };
    let (part, how) = match check_squashfs() {
        Err(how) => ("SquashFS", how),
        Ok(()) => ("index", check_index().err()?),
    };
    // Garbage collection may have deleted the version meanwhile.
    store.record_path(&id).exists().then(|| {
        let id = id.short();
        format!("volume {id} cannot be used: its {part} {how}; create it again with --refresh")
    })
}

/// Describes each damaged version. Of a SquashFS above `most_bytes`, only the size is checked.
pub fn damaged(data: &DataDir, most_bytes: u64) -> Vec<String> {
    let store = VolumeStore::in_data_dir(data);
    let (versions, mut faults) = all_versions(&store);
    faults.extend(versions.iter().filter_map(|version| {
        describe(&store, version, |file| (version.squashfs.size <= most_bytes).then_some(file))
    }));
    faults
}
