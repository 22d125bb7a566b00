//! Signed releases, and which one each group boots.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use rigboot_formats::release::{Release, ReleasedPlugin, SignedRelease};
use rigboot_formats::text::printable;
use rigboot_formats::{Hash, Name};
use rigboot_plugins::conflicts;
use rusqlite::Connection;
use tokio::sync::{Mutex, watch};
use tracing::info;

use crate::api::types::{NewRelease, PluginChoice, Pruned, Pruning};
use crate::store::{self, Store};
use crate::{Head, unix_ms};

pub struct StoredRelease {
    pub number: u32,
    pub id: Hash,
    pub signed: SignedRelease,
    pub contents: Release,
    pub note: String,
    pub created_ms: u64,
}

#[derive(Clone, Copy)]
pub struct Pointer {
    pub current: u32,
    pub previous: Option<u32>,
}

#[derive(Default)]
pub struct Catalog {
    pub releases: BTreeMap<u32, Arc<StoredRelease>>,
    /// A group without a pointer follows the default group's.
    pub pointers: BTreeMap<Name, Pointer>,
    /// All that the head serves. A build alone publishes nothing.
    published: HashSet<Hash>,
}

impl Catalog {
    fn read(database: &Connection) -> Result<Self> {
        let releases = store::releases::all(database)?;
        Ok(Self {
            published: releases
                .iter()
                .flat_map(|release| release.contents.blobs())
                .map(|blob| blob.hash)
                .collect(),
            releases: releases
                .into_iter()
                .map(|release| (release.number, Arc::new(release)))
                .collect(),
            pointers: store::releases::pointers(database)?,
        })
    }

    /// Also names the group whose pointer decided.
    pub fn current_for(&self, group: &Name) -> Option<(Arc<StoredRelease>, Name)> {
        let (owner, pointer) = self
            .pointers
            .get_key_value(group)
            .or_else(|| self.pointers.get_key_value(&Name::default()))?;
        Some((self.releases.get(&pointer.current)?.clone(), owner.clone()))
    }

    pub fn get(&self, number: u32) -> Result<&Arc<StoredRelease>> {
        self.releases
            .get(&number)
            .with_context(|| format!("there is no release {number}; see `rigboot release list`"))
    }

    pub fn by_id(&self, id: Hash) -> Option<&StoredRelease> {
        self.releases.values().map(Arc::as_ref).find(|release| release.id == id)
    }

    pub fn publishes(&self, hash: Hash) -> bool {
        self.published.contains(&hash)
    }
}

pub struct Releases {
    catalog: watch::Sender<Arc<Catalog>>,
    /// Keeps two changes from publishing their catalogs in the wrong order.
    changing: Mutex<()>,
}

impl Releases {
    pub async fn load(store: &Store) -> Result<Self> {
        Ok(Self {
            catalog: watch::Sender::new(Arc::new(store.run(Catalog::read).await?)),
            changing: Mutex::new(()),
        })
    }

    pub fn catalog(&self) -> Arc<Catalog> {
        self.catalog.borrow().clone()
    }
}

impl Head {
    async fn change_releases<T: Send + 'static>(
        self: &Arc<Self>,
        change: impl FnOnce(&Connection, &Catalog) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let head = self.clone();
        // A task of its own, so that a client who hangs up cannot part the catalog from the disk.
        tokio::spawn(async move {
            let _turn = head.releases.changing.lock().await;
            let before = head.releases.catalog();
            let (result, after) = head
                .store
                .run(move |database| Ok((change(database, &before)?, Catalog::read(database)?)))
                .await?;
            head.releases.catalog.send_replace(Arc::new(after));
            Ok(result)
        })
        .await?
    }

    /// The same contents are always the same release.
    pub async fn create_release(self: &Arc<Self>, request: NewRelease) -> Result<u32> {
        let head = self.clone();
        let note = printable(&request.note, 200);
        let release = tokio::task::spawn_blocking(move || head.gather(request)).await??;
        let signed = SignedRelease::sign(&release, &self.keys.signing)?;
        self.change_releases(move |database, _| {
            store::releases::insert(database, &signed, &note, unix_ms())
        })
        .await
    }

    fn gather(&self, request: NewRelease) -> Result<Release> {
        let image = self.artifacts.image(&request.image)?;
        let choose = |PluginChoice { name, groups }| {
            groups.iter().try_for_each(|group| self.require_group(group))?;
            Ok((self.artifacts.plugin(&name)?, groups))
        };
        let chosen: Vec<_> = match request.plugins {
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
        let release = Release::assemble(image, plugins)?;
        release.blobs().try_for_each(|blob| self.artifacts.verify(blob))?;
        conflicts::check(&release.plugins, |plugin| self.artifacts.open(plugin.archive))?;
        Ok(release)
    }

    pub fn require_group(&self, group: &Name) -> Result<()> {
        ensure!(
            self.config().nodes.has_group(group),
            "rigboot.toml has no [[group]] named {group}"
        );
        Ok(())
    }

    pub async fn promote(self: &Arc<Self>, group: Name, number: u32) -> Result<()> {
        self.require_group(&group)?;
        self.change_releases(move |database, catalog| {
            catalog.get(number)?;
            let previous = match catalog.pointers.get(&group) {
                Some(pointer) if pointer.current == number => pointer.previous,
                pointer => pointer.map(|pointer| pointer.current),
            };
            store::releases::point(database, &group, Some(Pointer { current: number, previous }))
        })
        .await
    }

    /// Forgets the release that it leaves, so a second rollback never returns to a bad one.
    pub async fn roll_back(self: &Arc<Self>, group: Name) -> Result<()> {
        self.change_releases(move |database, catalog| {
            let pointer = catalog
                .pointers
                .get(&group)
                .with_context(|| format!("group {group} has no release of its own"))?;
            let next = pointer.previous.map(|current| Pointer { current, previous: None });
            if next.is_none() && group == Name::default() {
                bail!(
                    "there is no release to go back to; choose one with `rigboot release promote`"
                );
            }
            store::releases::point(database, &group, next)
        })
        .await
    }

    /// Drops the releases that nothing uses, but for the newest `keep`. Returns their numbers, and
    /// the blobs of all others.
    pub async fn prune_releases(
        self: &Arc<Self>,
        Pruning { keep, dry_run }: Pruning,
    ) -> Result<Pruned> {
        self.change_releases(move |database, catalog| {
            let mut spared = HashSet::<u32>::from_iter(store::releases::held_by_nodes(database)?);
            spared.extend(catalog.releases.keys().rev().take(keep as usize));
            spared.extend(
                catalog
                    .pointers
                    .values()
                    .flat_map(|pointer| pointer.previous.into_iter().chain([pointer.current])),
            );
            let rollouts = store::rollouts::all(database)?;
            spared.extend(
                rollouts
                    .iter()
                    .filter(|(_, course)| course.ended_ms.is_none())
                    .map(|(_, course)| course.release),
            );
            let (kept, removed): (Vec<_>, Vec<_>) =
                catalog.releases.values().partition(|release| spared.contains(&release.number));
            for release in removed.iter().filter(|_| !dry_run) {
                store::releases::remove(database, release.number)?;
            }
            Ok(Pruned {
                removed: removed.iter().map(|release| release.number).collect(),
                blobs_in_use: kept
                    .iter()
                    .flat_map(|release| release.contents.blobs())
                    .map(|blob| blob.hash)
                    .collect(),
            })
        })
        .await
    }

    pub async fn ensure_first_release(self: &Arc<Self>) -> Result<()> {
        if !self.releases.catalog().releases.is_empty() {
            return Ok(());
        }
        let image = match self.artifacts.images()?.as_slice() {
            [only] => only.name.clone(),
            _ => Name::default(),
        };
        let number = self
            .create_release(NewRelease { image, plugins: None, note: "the first".into() })
            .await?;
        self.promote(Name::default(), number).await?;
        info!("made release {number} from the artifacts found");
        Ok(())
    }
}
