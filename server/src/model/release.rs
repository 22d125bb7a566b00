//! Signed releases, and which of them each group boots.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::{Context, Result};
use rigboot_formats::image::Image;
use rigboot_formats::release::{Release, SignedRelease};
use rigboot_formats::signature::PublicKey;
use rigboot_formats::{Blob, Hash, Name};

pub struct StoredRelease {
    pub number: u32,
    pub id: Hash,
    pub signed: SignedRelease,
    pub contents: Release,
    pub note: String,
    pub created_ms: u64,
}

impl StoredRelease {
    pub fn is_signed_with(&self, key: &PublicKey) -> bool {
        self.signed.verify(key, self.id).is_ok()
    }
}

/// The release that a group boots, and the one that a rollback returns to.
#[derive(Clone, Copy)]
pub struct ReleasePointer {
    pub current: u32,
    pub previous: Option<u32>,
}

/// An immutable snapshot of all releases and pointers.
#[derive(Default)]
pub struct Catalog {
    pub releases: BTreeMap<u32, Arc<StoredRelease>>,
    /// A group without a pointer follows the pointer of the default group.
    pub pointers: BTreeMap<Name, ReleasePointer>,
    /// The head serves only these blobs, so a build alone publishes nothing.
    published: HashMap<Hash, Blob>,
}

impl Catalog {
    pub fn new(releases: Vec<StoredRelease>, pointers: BTreeMap<Name, ReleasePointer>) -> Self {
        let blobs = releases.iter().flat_map(|release| release.contents.blobs());
        let published = blobs.map(|blob| (blob.hash, blob)).collect();
        let releases = releases.into_iter().map(|release| (release.number, Arc::new(release)));
        Self { releases: releases.collect(), pointers, published }
    }

    /// Returns the group's release, and the name of the group whose pointer chose it.
    pub fn current_for(&self, group: &Name) -> Option<(Arc<StoredRelease>, Name)> {
        let (owner, pointer) = self
            .pointers
            .get_key_value(group)
            .or_else(|| self.pointers.get_key_value(&Name::default()))?;
        Some((self.releases.get(&pointer.current)?.clone(), owner.clone()))
    }

    /// Returns the release that the group would boot after a rollback, if it can be rolled back.
    pub fn after_rollback(&self, group: &Name) -> Option<u32> {
        let followed = self.pointers.get(&Name::default()).filter(|_| *group != Name::default());
        self.pointers.get(group)?.previous.or(followed.map(|pointer| pointer.current))
    }

    /// Says whether the nodes of `group` boot what is promoted for `leader`.
    pub fn follows(&self, group: &Name, leader: &Name) -> bool {
        group == leader || (*leader == Name::default() && !self.pointers.contains_key(group))
    }

    /// Says whether this is the group's release, or the one that a rollback returns to.
    pub fn was_promoted(&self, contents: &Release, group: &Name) -> bool {
        let pointer = self.pointers.get(group).into_iter();
        let numbers =
            pointer.flat_map(|pointer| pointer.previous.into_iter().chain([pointer.current]));
        numbers.filter_map(|number| self.releases.get(&number)).any(|own| own.contents == *contents)
    }

    pub fn get(&self, number: u32) -> Result<&Arc<StoredRelease>> {
        self.releases
            .get(&number)
            .with_context(|| format!("there is no release {number}; see `rigboot release list`"))
    }

    pub fn by_id(&self, id: Hash) -> Option<&StoredRelease> {
        self.releases.values().map(Arc::as_ref).find(|release| release.id == id)
    }

    pub fn images(&self) -> impl Iterator<Item = &Image> {
        self.releases.values().map(|release| &release.contents.image)
    }

    pub fn published(&self, hash: Hash) -> Option<Blob> {
        self.published.get(&hash).copied()
    }
}
