//! Garbage collection, which drops old releases, and deletes the blobs and the versions of volumes
//! that nothing needs any more.
//!
//! It runs in the command's process, because the head may have the artifacts read-only.

use std::collections::BTreeSet;
use std::fs;

use anyhow::Result;
use rigboot_api::{Pruned, VolumesInUse};
use rigboot_delivery::store::Artifacts;
use rigboot_formats::volume::VersionId;
use rigboot_formats::{DataDir, Hash};
use rigboot_volumes::store::VolumeStore;
use serde::Serialize;

use crate::backup;

/// What a collection has removed, or would remove if it were not a dry run.
#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct CollectedGarbage {
    pub freed_bytes: u64,
    /// These are the numbers of the releases.
    pub removed: Vec<u32>,
}

/// Waits for any backup to end, has `prune_releases` ask the head to drop its old releases, and
/// deletes every blob that neither a remaining release nor the last build of anything needs.
///
/// The caller must hold the image builder's lock. A build writes its blobs before their manifest,
/// so the blobs of a build under way would look like garbage.
pub async fn collect(
    data: &DataDir,
    dry_run: bool,
    prune_releases: impl AsyncFnOnce() -> Result<Pruned>,
) -> Result<CollectedGarbage> {
    let _excludes_backups = backup::lock_artifacts(data, true)?;
    let Pruned { removed, mut blobs_in_use } = prune_releases().await?;
    let last_built = Artifacts::in_data_dir(data).blobs_of_last_builds()?;
    blobs_in_use.extend(last_built.iter().map(|blob| blob.hash));
    let mut freed_bytes = 0;
    for entry in fs::read_dir(data.blobs()).into_iter().flatten() {
        let entry = entry?;
        // A file that is not named by a hash is not a blob, and stays.
        let hash = entry.file_name().to_string_lossy().parse::<Hash>();
        if hash.is_ok_and(|hash| !blobs_in_use.contains(&hash)) {
            freed_bytes += entry.metadata()?.len();
            if !dry_run {
                fs::remove_file(entry.path())?;
            }
        }
    }
    Ok(CollectedGarbage { freed_bytes, removed })
}

/// The versions of volumes that a collection has deleted, or would delete.
#[derive(Debug, Serialize)]
pub struct CollectedVolumes {
    pub freed_bytes: u64,
    pub removed: Vec<VersionId>,
}

/// Waits for any backup to end, and deletes the versions that are neither current nor in use. It
/// leaves alone those that `is_wanted` turns down.
pub async fn collect_volumes(
    data: &DataDir,
    is_wanted: impl Fn(&VersionId) -> bool,
    dry_run: bool,
    ask_head: impl AsyncFnOnce() -> Result<VolumesInUse>,
) -> Result<CollectedVolumes> {
    let _excludes_backups = backup::lock_artifacts(data, true)?;
    let store = VolumeStore::in_data_dir(data);
    // A version that is replaced after the head has answered may have come into use meanwhile.
    let were_current = BTreeSet::from_iter(store.list()?.iter().map(|version| version.id()));
    let in_use = ask_head().await?;
    let is_spared =
        |id: &VersionId| !is_wanted(id) || were_current.contains(id) || in_use.contains(id);
    let (removed, sizes): (_, Vec<u64>) = store.collect(is_spared, dry_run)?.into_iter().unzip();
    Ok(CollectedVolumes { freed_bytes: sizes.iter().sum(), removed })
}

#[cfg(test)]
mod tests {
    use std::fs::TryLockError;

    use anyhow::bail;
    use rigboot_delivery::files;
    use rigboot_formats::Blob;
    use serde_json::json;
    use tempfile::TempDir;

    use super::*;

    const OF_BUILDS: [&str; 6] = ["kernel", "stage1", "core", "root", "plugin", "part"];
    const OF_A_RELEASE: &str = "old kernel";
    const GARBAGE: &str = "garbage";

    fn blob(contents: &str) -> Blob {
        Blob::of(contents.as_bytes())
    }

    /// Makes a data directory with an image, a plugin that has a part, and all the blobs above.
    fn filled_data_dir() -> (TempDir, DataDir) {
        let directory = tempfile::tempdir().unwrap();
        let data = DataDir::new(directory.path());
        let artifacts = Artifacts::in_data_dir(&data);
        for contents in OF_BUILDS.into_iter().chain([OF_A_RELEASE, GARBAGE]) {
            files::replace(artifacts.blob_path(blob(contents).hash), 0o444, contents).unwrap();
        }
        let image = json!({
            "format": 1, "name": "default", "kernel_release": "1", "base": blob("").hash,
            "root_mode": "overlay", "kernel": blob("kernel"), "stage1": blob("stage1"),
            "stage1_core": blob("core"), "nic_drivers": [], "root": blob("root"),
            "root_unpacked_size": 0, "loaders": {}, "packages": {},
        });
        artifacts.put_image(&serde_json::from_value(image).unwrap()).unwrap();
        let plugin = |name: &str| {
            json!({
                "format": 1, "name": name, "version": "1", "description": "",
                "needs": {"plugins": {}}, "depends": [], "pci": [], "supports": [],
                "unsigned_modules": [], "packages": {}, "unpacked_size": 0, "archive": blob(name),
            })
        };
        let mut built = plugin("plugin");
        built["parts"] = json!([plugin("part")]);
        built["origin"] = json!(rigboot_formats::plugin::PluginOrigin::default());
        artifacts.put_plugin(&serde_json::from_value(built).unwrap()).unwrap();
        (directory, data)
    }

    async fn drop_release_one() -> Result<Pruned> {
        Ok(Pruned { removed: vec![1], blobs_in_use: [blob(OF_A_RELEASE).hash].into() })
    }

    fn has_blob(data: &DataDir, contents: &str) -> bool {
        Artifacts::in_data_dir(data).verify(blob(contents)).is_ok()
    }

    #[tokio::test]
    async fn only_blobs_that_no_release_and_no_last_build_needs_are_deleted() {
        let (_directory, data) = filled_data_dir();
        let notes = data.blobs().join("notes.txt");
        fs::write(&notes, "not a blob").unwrap();
        let collected = collect(&data, false, drop_release_one).await.unwrap();
        assert_eq!(collected, CollectedGarbage { freed_bytes: 7, removed: vec![1] });
        assert!(!has_blob(&data, GARBAGE));
        for contents in OF_BUILDS.into_iter().chain([OF_A_RELEASE]) {
            assert!(has_blob(&data, contents), "{contents}");
        }
        assert!(notes.exists());
    }

    #[tokio::test]
    async fn a_dry_run_counts_the_garbage_and_deletes_nothing() {
        let (_directory, data) = filled_data_dir();
        let collected = collect(&data, true, drop_release_one).await.unwrap();
        assert_eq!(collected, CollectedGarbage { freed_bytes: 7, removed: vec![1] });
        assert!(has_blob(&data, GARBAGE));
    }

    #[tokio::test]
    async fn nothing_is_deleted_if_the_head_does_not_say_what_is_in_use() {
        let (_directory, data) = filled_data_dir();
        let error = collect(&data, false, async || bail!("the head is down")).await.unwrap_err();
        assert_eq!(error.to_string(), "the head is down");
        assert!(has_blob(&data, GARBAGE));
    }

    #[tokio::test]
    async fn nothing_is_deleted_if_a_manifest_cannot_be_read() {
        let (_directory, data) = filled_data_dir();
        fs::write(data.plugin_manifests().join("plugin.json"), "{").unwrap();
        let error = collect(&data, false, drop_release_one).await.unwrap_err();
        assert!(format!("{error:#}").contains("plugin.json"), "{error:#}");
        assert!(has_blob(&data, "plugin") && has_blob(&data, GARBAGE));
    }

    #[tokio::test]
    async fn no_backup_can_start_while_releases_are_dropped() {
        let (_directory, data) = filled_data_dir();
        let prune_releases = async || {
            let as_a_backup =
                rigboot_delivery::files::lock_file_in(&data.artifacts())?.try_lock_shared();
            assert!(matches!(as_a_backup, Err(TryLockError::WouldBlock)));
            drop_release_one().await
        };
        assert_eq!(collect(&data, false, prune_releases).await.unwrap().removed, [1]);
    }
}
