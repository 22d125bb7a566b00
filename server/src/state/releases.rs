//! Creates, promotes and prunes releases, and opens their files.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use parking_lot::{Mutex, RwLock};
use rigboot_api::{NewRelease, PluginChoice, Pruned, Pruning};
use rigboot_delivery::store::Artifacts;
use rigboot_formats::image::Image;
use rigboot_formats::release::{Release, ReleasedPlugin, SignedRelease};
use rigboot_formats::text::printable;
use rigboot_formats::{Hash, Mac, Name};
use rigboot_plugins::{conflicts, fit};
use rusqlite::Connection;
use tracing::info;

use super::blob_checks::BlobChecks;
use super::blob_maps::BlobMaps;
use super::changes::ChangedNodes;
use super::integrity;
use super::keys::Keys;
use super::live_config::LiveConfig;
use crate::clock::unix_ms;
use crate::model::release::{Catalog, ReleasePointer};
use crate::store::{self, Store};

pub struct Releases {
    config: Arc<LiveConfig>,
    store: Store,
    changed: Arc<ChangedNodes>,
    artifacts: Artifacts,
    blob_maps: BlobMaps,
    pub blob_checks: BlobChecks,
    keys: Arc<Keys>,
    catalog: RwLock<Arc<Catalog>>,
    /// This lock keeps two changes from publishing their catalogs in the wrong order.
    pub(super) changing: tokio::sync::Mutex<()>,
    /// A pinned node boots this release, whatever its group's pointer says.
    pins: Mutex<HashMap<Mac, u32>>,
}

impl Releases {
    pub async fn load(
        config: Arc<LiveConfig>,
        store: Store,
        changed: Arc<ChangedNodes>,
        artifacts: Artifacts,
        keys: Arc<Keys>,
    ) -> Result<Self> {
        Ok(Self {
            catalog: Arc::new(store.run(store::releases::catalog).await?).into(),
            changing: Default::default(),
            pins: Mutex::default(),
            blob_maps: BlobMaps::default(),
            blob_checks: BlobChecks::new(artifacts.clone()),
            config,
            store,
            changed,
            artifacts,
            keys,
        })
    }

    pub fn catalog(&self) -> Arc<Catalog> {
        self.catalog.read().clone()
    }

    /// Returns the path of a blob only if some release has that blob.
    pub fn released_path(&self, hash: Hash) -> Option<PathBuf> {
        self.catalog().published(hash).map(|_| self.artifacts.blob_path(hash))
    }

    /// Returns `None` if no release has the blob, and fails if its file is missing or damaged.
    pub async fn open_released(&self, hash: Hash) -> Result<Option<File>> {
        let Some(blob) = self.catalog().published(hash) else { return Ok(None) };
        let file = self.blob_checks.open(blob, Duration::MAX).await;
        file.map(Some).map_err(|how| anyhow!("the head's file {} {how}", hash.short()))
    }

    /// Does as [`Self::open_released`], and maps the file.
    pub async fn map_released(&self, hash: Hash) -> Result<Option<Bytes>> {
        let file = self.open_released(hash).await?;
        Ok(file.map(|file| self.blob_maps.map(hash, &file)).transpose()?)
    }

    /// Fails unless the release, its files and the database that holds it are whole.
    pub async fn require_whole(&self, number: u32) -> Result<()> {
        let release = self.catalog().get(number)?.clone();
        let key = self.keys.public_key();
        integrity::require_whole_release(&release, &key, &self.blob_checks, &self.store).await
    }

    /// Pins are not stored. A rollout sets them again when the head restarts.
    pub fn pin(&self, mac: Mac, release: u32) {
        self.pins.lock().insert(mac, release);
    }

    pub fn pinned(&self, mac: Mac) -> Option<u32> {
        self.pins.lock().get(&mac).copied()
    }

    pub fn unpin_all(&self) {
        let pins = std::mem::take(&mut *self.pins.lock());
        pins.into_keys().for_each(|mac| self.changed.mark(mac));
    }

    pub(super) fn publish(&self, catalog: Catalog) {
        *self.catalog.write() = Arc::new(catalog);
    }

    async fn change<T: Send + 'static>(
        self: &Arc<Self>,
        job: impl FnOnce(&Connection, &Catalog) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let this = self.clone();
        // This runs as its own task, so that a client who hangs up cannot leave the catalog
        // different from the disk.
        tokio::spawn(async move {
            let _changing = this.changing.lock().await;
            let before = this.catalog();
            let change = move |database: &_| {
                Ok((job(database, &before)?, store::releases::catalog(database)?))
            };
            let (result, after) = this.store.run(change).await?;
            this.publish(after);
            Ok(result)
        })
        .await?
    }

    /// Returns the release's number. The same contents always make the same release.
    pub async fn create(self: &Arc<Self>, request: NewRelease) -> Result<u32> {
        let this = self.clone();
        let note = printable(&request.note, 200);
        let release =
            tokio::task::spawn_blocking(move || this.assemble_and_check(&request)).await??;
        let signed = SignedRelease::sign(&release, &self.keys.signing)?;
        self.change(move |database, _| store::releases::insert(database, &signed, &note, unix_ms()))
            .await
    }

    fn assemble_and_check(&self, request: &NewRelease) -> Result<Release> {
        let (image, plugins) = self.choose_parts(request)?;
        let release = fit::Target::new(&self.artifacts, &image).release(plugins)?;
        release.blobs().try_for_each(|blob| self.artifacts.verify(blob))?;
        conflicts::check(&release.plugins, |plugin| self.artifacts.open(plugin.archive))?;
        Ok(release)
    }

    /// Returns what [`Self::create`] would sign if the plugins' archives pass its checks. It reads
    /// only manifests, so it is quick.
    pub fn assemble(&self, request: &NewRelease) -> Result<Release> {
        let (image, mut plugins) = self.choose_parts(request)?;
        plugins.iter_mut().for_each(|entry| entry.plugin = entry.plugin.moved_to(image.base));
        Release::assemble(image, plugins)
    }

    fn choose_parts(&self, request: &NewRelease) -> Result<(Image, Vec<ReleasedPlugin>)> {
        let image = self.artifacts.image(&request.image)?;
        let choose = |PluginChoice { name, groups }| {
            groups.iter().try_for_each(|group| self.config.require_group(group))?;
            Ok((self.artifacts.plugin(&name)?, groups))
        };
        let chosen: Vec<_> = match request.plugins.clone() {
            Some(choices) => choices.into_iter().map(choose).collect::<Result<_>>()?,
            None => {
                self.artifacts.plugins()?.into_iter().map(|built| (built, Vec::new())).collect()
            }
        };
        let plugins = Vec::from_iter(chosen.iter().flat_map(|(built, groups)| {
            built
                .all()
                .map(|plugin| ReleasedPlugin { plugin: plugin.clone(), groups: groups.clone() })
        }));
        Ok((image, plugins))
    }

    pub async fn promote(self: &Arc<Self>, group: Name, number: u32) -> Result<()> {
        self.config.require_group(&group)?;
        self.require_whole(number).await?;
        self.change(move |database, catalog| {
            catalog.get(number)?;
            let previous = match catalog.pointers.get(&group) {
                Some(pointer) if pointer.current == number => pointer.previous,
                pointer => pointer.map(|pointer| pointer.current),
            };
            let pointer = ReleasePointer { current: number, previous };
            store::releases::point(database, &group, Some(pointer))
        })
        .await
    }

    /// Forgets the release that it leaves, so that a second rollback never returns to a bad one.
    /// Returns that release's number.
    pub async fn roll_back(self: &Arc<Self>, group: Name) -> Result<u32> {
        if let Some(number) = self.catalog().after_rollback(&group) {
            self.require_whole(number).await?;
        }
        self.change(move |database, catalog| {
            let pointer = catalog
                .pointers
                .get(&group)
                .with_context(|| format!("group {group} has no release of its own"))?;
            let next = pointer.previous.map(|current| ReleasePointer { current, previous: None });
            if next.is_none() && group == Name::default() {
                bail!(
                    "there is no release to go back to; choose one with `rigboot release promote`"
                );
            }
            store::releases::point(database, &group, next)?;
            Ok(pointer.current)
        })
        .await
    }

    /// Drops the releases that nothing uses, except for the newest `keep`. Returns the numbers of
    /// the dropped releases, and the blobs of all others.
    pub async fn prune(self: &Arc<Self>, Pruning { keep, dry_run }: Pruning) -> Result<Pruned> {
        let pruned = self.change(move |database, catalog| {
            let mut in_use = HashSet::<u32>::from_iter(store::releases::held_by_nodes(database)?);
            in_use.extend(catalog.releases.keys().rev().take(keep as usize));
            for pointer in catalog.pointers.values() {
                in_use.insert(pointer.current);
                in_use.extend(pointer.previous);
            }
            in_use.extend(store::rollouts::unfinished(database)?.map(|(_, record)| record.release));
            let (kept, removed): (Vec<_>, Vec<_>) =
                catalog.releases.values().partition(|release| in_use.contains(&release.number));
            for release in removed.iter().filter(|_| !dry_run) {
                store::releases::remove(database, release.number)?;
            }
            let blobs = kept.iter().flat_map(|release| release.contents.blobs());
            Ok(Pruned {
                removed: removed.iter().map(|release| release.number).collect(),
                blobs_in_use: blobs.map(|blob| blob.hash).collect(),
            })
        });
        let pruned = pruned.await?;
        // A mapping would keep the space of a deleted file in use.
        self.blob_maps.clear();
        Ok(pruned)
    }

    /// Makes a release from all that is built and promotes it, unless there has been one already.
    pub async fn ensure_first(self: &Arc<Self>) -> Result<()> {
        if self.store.run(store::releases::any_was_made).await? {
            ensure!(
                !self.catalog().pointers.is_empty(),
                "no release is promoted; check `rigboot plugin list`"
            );
            return Ok(());
        }
        let image = match self.artifacts.images()?.as_slice() {
            [only] => only.name.clone(),
            _ => Name::default(),
        };
        let number = self
            .create(NewRelease { image, note: "the first".into(), ..Default::default() })
            .await?;
        self.promote(Name::default(), number).await?;
        info!("made release {number} from the artifacts found");
        Ok(())
    }
}
