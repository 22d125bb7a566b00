//! Compares what a plugin uses and brings with an image that it was not built on.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use rigboot_formats::Hash;
use rigboot_formats::plugin::uses::{AccountKind, ImageContents, Uses};
use rigboot_formats::plugin::{
    Folders, MemberKind, OTHER_IMAGE, PluginManifest, Subtrees, archive,
};
use rigboot_formats::text::printable;

use super::contents::{digest, directory_digest};
use super::packages::{self, Package};
use super::place_of;
use super::record::name_of;

/// Fails with the first reason why the plugin in this archive would not work on the image.
pub fn check(compressed: impl Read, image: &ImageContents, kernel_release: &str) -> Result<()> {
    let mut brought = BTreeMap::new();
    let mut folders = Folders::default();
    let manifest = archive::read(compressed, |member, data| {
        for parent in folders.above(&member.path) {
            brought.entry(place_of(parent)).or_insert_with(directory_digest);
        }
        let own = match &member.kind {
            // The node makes the index again.
            _ if member.is_module_index() => return Ok(()),
            MemberKind::HardLink { target } => {
                *brought.get(&place_of(target)).context("a hard link has no target")?
            }
            _ => digest(&member, data)?,
        };
        brought.insert(place_of(&member.path), own);
        Ok(())
    })?;
    let uses = manifest.uses.as_ref().context(OTHER_IMAGE)?;
    if let Some(kernel) = uses.kernel.as_ref().filter(|kernel| *kernel != kernel_release) {
        bail!("it was built for kernel {kernel}, not {kernel_release}");
    }
    ensure!(
        uses.container.is_none() || uses.container == image.container,
        "its script may use anything in the container image, which has changed"
    );
    check_used_packages(uses, image)?;
    check_own_packages(&manifest, uses, image)?;
    check_accounts(uses, image)?;
    check_files(&manifest, uses, &brought, image)
}

fn check_used_packages(uses: &Uses, image: &ImageContents) -> Result<()> {
    for (name, used) in &uses.packages {
        let now = image.packages.get(name);
        let now =
            now.with_context(|| format!("it may use {name}, which the image no longer has"))?;
        if now.version == used.version {
            ensure!(
                now.files == used.files,
                "it may use {name}, whose files the image has changed or left out"
            );
        } else if used.is_dependency {
            bail!("it depends on {name} {}, and the image has {}", used.version, now.version);
        } else {
            // Two versions differ in their files anyway, which would hide a loss.
            ensure!(
                uses.pruning == image.pruning,
                "it may use {name}, which has another version, while the profile's `exclude` or `scripts` have changed too"
            );
        }
    }
    Ok(())
}

fn check_own_packages(manifest: &PluginManifest, uses: &Uses, image: &ImageContents) -> Result<()> {
    let all = manifest.dpkg.installed.iter().map(|stanza| Package::of(stanza));
    for own in all.filter(Package::is_installed) {
        let (name, version) = (own.name(), own.version());
        if let Some(theirs) = image.packages.get(name) {
            let other = &theirs.version;
            ensure!(other == version, "it installs {name} {version}, and the image has {other}");
            continue;
        }
        let (provides, conflicts) = (own.provides(), own.conflicts());
        for (other, theirs) in &image.packages {
            let was_there =
                uses.packages.get(other).is_some_and(|used| used.version == theirs.version);
            let names_theirs = |relation: &String| {
                packages::matches(relation, other, &theirs.version, &theirs.provides)
            };
            let names_own =
                |relation: &String| packages::matches(relation, name, version, &provides);
            ensure!(
                was_there
                    || !(conflicts.iter().any(names_theirs)
                        || theirs.conflicts.iter().any(names_own)),
                "it installs {name}, which conflicts with the image's {other}"
            );
        }
    }
    Ok(())
}

fn check_accounts(uses: &Uses, image: &ImageContents) -> Result<()> {
    let word = |kind| if kind == AccountKind::User { "UID" } else { "GID" };
    for (kind, id, name) in &uses.ids {
        let now = name_of(&image.accounts, *kind, *id);
        let [before, after] =
            [name.as_ref(), now].map(|name| name.map_or("no account", String::as_str));
        ensure!(
            now == name.as_ref(),
            "it uses {} {id}, which belonged to {before} and now belongs to {after}",
            word(*kind)
        );
    }
    for own in &uses.fixed_accounts {
        let same_kind = image.accounts.iter().filter(|other| other.kind == own.kind);
        let mut clashes =
            same_kind.filter(|other| (other.id == own.id) != (other.name == own.name));
        if let Some(other) = clashes.next() {
            let word = word(own.kind);
            bail!(
                "it gives {} the {word} {}, and the image gives {} the {word} {}",
                own.name,
                own.id,
                other.name,
                other.id
            );
        }
    }
    Ok(())
}

fn check_files(
    manifest: &PluginManifest,
    uses: &Uses,
    brought: &BTreeMap<String, Hash>,
    image: &ImageContents,
) -> Result<()> {
    let deleted = Subtrees::of(&manifest.deletions);
    let is_deleted = |path: &str| deleted.contains(Path::new(path));
    for (path, before) in &uses.files {
        let (now, shown) = (image.files.get(path), printable(path, 200));
        let does = match brought.contains_key(path) {
            true => "replaces",
            false if is_deleted(path) => "deletes",
            false => "may use",
        };
        let now =
            now.with_context(|| format!("it {does} /{shown}, which the image no longer has"))?;
        ensure!(now.digest == *before, "it {does} /{shown}, which has changed in the image");
    }
    for (path, file) in image.files.iter().filter(|(path, _)| !uses.files.contains_key(*path)) {
        let is_directory = file.digest == directory_digest();
        let does = match brought.get(path) {
            _ if is_deleted(path) && is_directory => continue,
            Some(own) if *own != file.digest => "replace",
            None if is_deleted(path) => "delete",
            _ => continue,
        };
        bail!("it would {does} /{}, which is new in the image", printable(path, 200));
    }
    Ok(())
}
