//! Says which releases and builds have damaged files, and how to mend them.

use std::collections::HashMap;
use std::fs::File;
use std::time::Duration;

use anyhow::{Result, bail};
use rigboot_delivery::store::Artifacts;
use rigboot_formats::signature::PublicKey;
use rigboot_formats::{Blob, Hash};

use crate::model::release::StoredRelease;
use crate::state::blob_checks::{BlobChecks, FileDamage, compare};
use crate::store::Store;
use crate::store::integrity::Depth;

/// A promotion relies on a read this recent, so that a request which timed out can be repeated.
const RECENT: Duration = Duration::from_secs(300);
const REMEDY: &str = "put it back with `rigboot repair --from BACKUP`, or build it again";

/// Names the first of these blobs that is damaged, and counts the others.
fn describe_blobs(
    artifacts: &Artifacts,
    blobs: impl Iterator<Item = Blob>,
    damage: &HashMap<Hash, FileDamage>,
) -> Option<(Hash, String)> {
    let mut hashes =
        Vec::from_iter(blobs.map(|blob| blob.hash).filter(|own| damage.contains_key(own)));
    hashes.sort();
    hashes.dedup();
    let (first, others) = hashes.split_first()?;
    let path = artifacts.blob_path(*first);
    let more = match others.len() {
        0 => String::new(),
        count => format!(" (and {count} more)"),
    };
    Some((*first, format!("{} {}{more}", path.display(), damage.get(first)?)))
}

/// Says why nodes cannot boot the release, if they cannot. Without `key`, its signature is not checked.
pub fn describe_release(
    release: &StoredRelease,
    key: Option<&PublicKey>,
    artifacts: &Artifacts,
    damage: &HashMap<Hash, FileDamage>,
) -> Option<String> {
    let number = release.number;
    let or_drop = "or drop the release with `rigboot release gc`";
    if key.is_some_and(|key| !release.is_signed_with(key)) {
        return Some(format!(
            "release {number} is not signed with the head's key; create it again, {or_drop}"
        ));
    }
    let (hash, file) = describe_blobs(artifacts, release.contents.blobs(), damage)?;
    let mut plugins = release.contents.plugins.iter().map(|entry| &entry.plugin);
    let owner = match plugins.find(|plugin| plugin.archive.hash == hash) {
        Some(plugin) => format!("plugin {}", plugin.info.name),
        None => format!("image {}", release.contents.image.name),
    };
    Some(format!("release {number} cannot boot: in {owner}, {file}; {REMEDY}, {or_drop}"))
}

pub async fn require_whole_release(
    release: &StoredRelease,
    key: &PublicKey,
    checks: &BlobChecks,
    store: &Store,
) -> Result<()> {
    let mut damage = HashMap::new();
    for blob in release.contents.blobs() {
        damage.extend(checks.open(blob, RECENT).await.err().map(|how| (blob.hash, how)));
    }
    if let Some(fault) = describe_release(release, Some(key), &checks.artifacts, &damage) {
        bail!(fault);
    }
    if let Some(fault) = store.examine(Depth::Quick).await?.fault() {
        bail!("the head's database {fault}; `rigboot doctor` says what to do");
    }
    Ok(())
}

pub(super) fn damaged(
    artifacts: &Artifacts,
    releases: &[StoredRelease],
    key: Option<PublicKey>,
) -> Vec<String> {
    let mut findings = Vec::new();
    let mut built = artifacts.blobs_of_last_builds().unwrap_or_else(|error| {
        findings.push(format!("{error:#}; build it again"));
        Vec::new()
    });
    let released = releases.iter().flat_map(|release| release.contents.blobs());
    let released = HashMap::<_, _>::from_iter(released.map(|blob| (blob.hash, blob)));
    built.retain(|blob| !released.contains_key(&blob.hash));
    let damage = HashMap::from_iter(released.values().chain(&built).filter_map(|&blob| {
        let file = File::open(artifacts.blob_path(blob.hash)).map_err(FileDamage::from);
        Some((blob.hash, file.and_then(|file| compare(file, blob)).err()?))
    }));
    let describe = |release| describe_release(release, key.as_ref(), artifacts, &damage);
    findings.extend(releases.iter().filter_map(describe));
    if let Some((_, file)) = describe_blobs(artifacts, built.into_iter(), &damage) {
        findings.push(format!("in the last build of an image or a plugin, {file}; {REMEDY}"));
    }
    findings
}
