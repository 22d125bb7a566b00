//! Works out what a plugin uses of the image that it is built on.
//!
//! Nothing shows what a script has read, or what its files will call on a node. So the record
//! allows an image to gain almost anything, and to lose or alter little.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use rigboot_formats::plugin::uses::{Account, AccountKind, ImageContents, UsedPackage, Uses};
use rigboot_formats::plugin::{ArchiveMember, Folders, PluginManifest, Subtrees};

use super::contents::{ACCOUNT_FILES, accounts, directory_digest};
use super::packages::{self, Package};
use super::place_of;
use crate::records;

/// `useradd --system` takes whichever of these IDs is free.
const DYNAMIC_IDS: std::ops::Range<u32> = 100..1000;
/// Its version stands for Debian's release too.
const C_LIBRARY: &str = "libc6";

/// What a recipe's script has made.
pub struct Build<'a> {
    pub manifest: &'a PluginManifest,
    pub members: &'a [ArchiveMember],
    /// The names of the libraries that its programs load.
    pub libraries: BTreeSet<&'a str>,
    pub script: &'a str,
    /// Rigboot's own recipes are known to take nothing from a site's files.
    pub is_built_in: bool,
    pub kernel_release: &'a str,
}

impl Build<'_> {
    /// Returns `None` if the script has removed or replaced one of the image's packages. Any other
    /// package may depend on that one, so the plugin fits this image alone.
    pub fn uses(&self, image: &ImageContents) -> Option<Uses> {
        let own = Vec::from_iter(self.manifest.dpkg.installed.iter().map(|text| Package::of(text)));
        let replaces = |package: &Package<'_>| {
            (image.packages.get(package.name()))
                .is_some_and(|had| !package.is_installed() || had.version != package.version())
        };
        if !self.manifest.dpkg.removed.is_empty() || own.iter().any(replaces) {
            return None;
        }
        let asks_for_kernel = ["KERNEL_RELEASE", "uname"].iter().any(|word| self.mentions(word));
        let brought = self.brought_accounts();
        let is_fixed = |account: &Account| {
            !DYNAMIC_IDS.contains(&account.id) || self.mentions(&account.id.to_string())
        };
        Some(Uses {
            packages: self.packages(&own, image),
            files: (self.paths(image).into_iter())
                .filter_map(|path| Some((path.clone(), image.files.get(&path)?.digest)))
                .filter(|(_, digest)| *digest != directory_digest())
                .collect(),
            ids: self.foreign_ids(&brought, image),
            fixed_accounts: brought.into_iter().filter(is_fixed).collect(),
            container: image.container.clone().filter(|_| !self.is_built_in),
            pruning: image.pruning,
            kernel: asks_for_kernel.then(|| self.kernel_release.into()),
        })
    }

    fn mentions(&self, word: &str) -> bool {
        self.script.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').any(|own| own == word)
    }

    fn packages(
        &self,
        own: &[Package<'_>],
        image: &ImageContents,
    ) -> BTreeMap<String, UsedPackage> {
        let is_loaded =
            |path: &str| self.libraries.contains(path.rsplit('/').next().unwrap_or(path));
        let libraries = image.files.iter().filter(|(path, _)| is_loaded(path));
        let linked = BTreeSet::from_iter(libraries.filter_map(|(_, file)| file.package.as_ref()));
        let relations = BTreeSet::from_iter(own.iter().flat_map(Package::depends));
        let used = image.packages.iter().map(|(name, package)| {
            let is_named = |relation: &String| {
                packages::matches(relation, name, &package.version, &package.provides)
            };
            let is_dependency =
                name == C_LIBRARY || linked.contains(name) || relations.iter().any(is_named);
            let version = package.version.clone();
            (name.clone(), UsedPackage { version, files: package.files, is_dependency })
        });
        used.collect()
    }

    /// Returns the paths at which the image must stay as it is.
    fn paths(&self, image: &ImageContents) -> BTreeSet<String> {
        let members = || self.members.iter().filter(|member| !member.is_module_index());
        let mut folders = Folders::default();
        let mut paths =
            BTreeSet::from_iter(members().flat_map(|own| folders.enter(&own.path)).map(place_of));
        let deleted = Subtrees::of(&self.manifest.deletions);
        let is_deleted = |path: &str| deleted.contains(Path::new(path));
        // A module may depend on any of the image's.
        let has_modules = self.members.iter().any(|member| member.kernel_release().is_some());
        let is_module = |path: &str| path.starts_with("usr/lib/modules/") && path.contains(".ko");
        let others =
            image.files.keys().filter(|path| is_deleted(path) || (has_modules && is_module(path)));
        paths.extend(others.cloned());
        paths.extend(image.from_profile.iter().filter(|_| !self.is_built_in).cloned());
        paths
    }

    fn records(&self, path: &str) -> impl Iterator<Item = &str> {
        let changes = self.manifest.records.get(path);
        changes.into_iter().flat_map(|changes| &changes.set).map(String::as_str)
    }

    fn brought_accounts(&self) -> Vec<Account> {
        ACCOUNT_FILES
            .into_iter()
            .flat_map(|(kind, path)| accounts(kind, self.records(path)))
            .collect()
    }

    /// A node corrects the IDs of the accounts that a plugin brings, and no others.
    fn foreign_ids(
        &self,
        brought: &[Account],
        image: &ImageContents,
    ) -> Vec<(AccountKind, u32, Option<String>)> {
        use AccountKind::{Group, User};
        let owners =
            self.members.iter().flat_map(|member| [(User, member.uid), (Group, member.gid)]);
        let primary_group = |record: &str| Some((Group, record.split(':').nth(3)?.parse().ok()?));
        let ids = BTreeSet::from_iter(
            owners.chain(self.records(records::PASSWD).filter_map(primary_group)),
        );
        let foreign = ids.into_iter().filter(|&(kind, id)| name_of(brought, kind, id).is_none());
        foreign.map(|(kind, id)| (kind, id, name_of(&image.accounts, kind, id).cloned())).collect()
    }
}

pub(super) fn name_of(accounts: &[Account], kind: AccountKind, id: u32) -> Option<&String> {
    let account = accounts.iter().find(|account| account.kind == kind && account.id == id)?;
    Some(&account.name)
}
