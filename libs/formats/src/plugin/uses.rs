//! What an image holds, and which part of that a plugin uses. Together they tell whether a plugin
//! fits another image than the one that it was built on.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::Hash;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ImageContents {
    /// The [`crate::image::Image::base`] of the image that this describes.
    pub base: Hash,
    /// Every path, relative to the root.
    pub files: BTreeMap<String, ImageFile>,
    /// The files that the profile's `[[files]]` and scripts wrote.
    pub from_profile: BTreeSet<String>,
    pub packages: BTreeMap<String, ImagePackage>,
    pub accounts: Vec<Account>,
    /// The ID of the container image that the image was made from.
    pub container: Option<String>,
    /// A hash of the profile's `exclude` and `scripts`, which can take files from any package.
    pub pruning: Option<Hash>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ImageFile {
    /// This covers the kind, the mode and the contents.
    pub digest: Hash,
    pub package: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ImagePackage {
    pub version: String,
    /// This covers the files that the image has of the package, but for those in `/etc`.
    pub files: Hash,
    /// These are written as in dpkg's database, such as `awk` or `mawk (<< 2)`.
    pub provides: Vec<String>,
    pub conflicts: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Account {
    pub kind: AccountKind,
    pub name: String,
    pub id: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AccountKind {
    User,
    Group,
}

/// What must be the same in another image for a plugin to work on it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Uses {
    /// All of the image's packages, since a script can call any program.
    pub packages: BTreeMap<String, UsedPackage>,
    /// The digests of the image's files that the plugin replaces, deletes or may have read.
    pub files: BTreeMap<String, Hash>,
    /// The IDs that the plugin uses and does not bring, each with its name in the image.
    pub ids: Vec<(AccountKind, u32, Option<String>)>,
    /// The plugin's own accounts that must not get another ID.
    pub fixed_accounts: Vec<Account>,
    pub container: Option<String>,
    /// See [`ImageContents::pruning`].
    pub pruning: Option<Hash>,
    /// The kernel's release, if the script asks for it.
    pub kernel: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UsedPackage {
    pub version: String,
    /// See [`ImagePackage::files`].
    pub files: Hash,
    /// One of the plugin's packages or programs depends on it, so no other version will do.
    pub is_dependency: bool,
}
