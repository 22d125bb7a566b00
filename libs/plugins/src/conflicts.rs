//! Finds plugins that would undo each other on a node.
//!
//! Any two cards can share a rig, so only groups keep plugins apart. A plugin may replace what
//! it depends on: that is how the operator says which wins.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use rigboot_formats::plugin::{Folders, MemberKind, Plugin, PluginManifest, Subtrees, archive};
use rigboot_formats::release::ReleasedPlugin;
use rigboot_formats::{Hash, Name};

use crate::nvidia;

#[derive(Clone, Copy, PartialEq)]
enum Claim {
    Directory,
    Records,
    Contents(Hash),
}

/// What a plugin does to the root.
pub struct Claims {
    manifest: PluginManifest,
    paths: BTreeMap<PathBuf, Claim>,
    driver: nvidia::DriverVersions,
}

impl Claims {
    pub fn read(compressed: impl Read) -> Result<Self> {
        let mut paths = BTreeMap::new();
        let mut driver = nvidia::DriverVersions::default();
        let mut folders = Folders::default();
        let manifest = archive::read(compressed, |member, data| {
            let above = folders.above(&member.path).into_iter();
            paths.extend(above.map(|parent| (parent.into(), Claim::Directory)));
            driver.add_file(&member.path);
            let claim = match &member.kind {
                // The node builds one module index for all plugins.
                _ if member.is_module_index() => return Ok(()),
                MemberKind::Directory => Claim::Directory,
                MemberKind::HardLink { target } => {
                    *paths.get(target).context("a hard link has no target")?
                }
                kind => {
                    let mut hasher = blake3::Hasher::new();
                    write!(hasher, "{kind:?} {} {:?}", member.mode, member.xattrs)?;
                    io::copy(data, &mut hasher)?;
                    Claim::Contents(hasher.finalize().into())
                }
            };
            paths.insert(member.path, claim);
            Ok(())
        })?;
        paths.extend(manifest.records.keys().map(|path| (path.into(), Claim::Records)));
        manifest.info.packages.iter().for_each(|(name, version)| driver.add_package(name, version));
        Ok(Self { manifest, paths, driver })
    }

    pub fn check_against(&self, other: &Self) -> Result<()> {
        let theirs = other.manifest.dpkg.versions();
        for (package, version) in self.manifest.dpkg.versions() {
            if let Some(their) = theirs.get(&package).filter(|their| **their != version) {
                bail!("they install {package} {version} and {package} {their}");
            }
        }
        let differs = |(path, claim): &(&PathBuf, &Claim)| {
            other.paths.get(*path).is_some_and(|their| their != *claim)
        };
        let mut clashes = self.paths.iter().filter(differs);
        if let Some((path, _)) = clashes.next() {
            match clashes.count() {
                0 => bail!("they differ on /{}", path.display()),
                more => bail!("they differ on /{} and {more} more", path.display()),
            }
        }
        self.check_deletions(other)?;
        other.check_deletions(self)
    }

    fn check_deletions(&self, other: &Self) -> Result<()> {
        for deleted in Subtrees::of(&self.manifest.deletions).tops() {
            let below = other.paths.range(deleted.to_owned()..).map(|(path, _)| path);
            let mut below = below.take_while(|path| path.starts_with(deleted));
            if let Some(path) = below.find(|path| !self.paths.contains_key(*path)) {
                bail!(
                    "{} deletes /{}, which the other brings",
                    self.manifest.info.name,
                    path.display()
                );
            }
        }
        Ok(())
    }
}

/// Maps each plugin to itself and all that it needs, however indirectly.
fn closures(plugins: &[ReleasedPlugin]) -> BTreeMap<&Name, BTreeSet<&Name>> {
    let mut closures: BTreeMap<&Name, BTreeSet<&Name>> = BTreeMap::new();
    for info in plugins.iter().map(|entry| &entry.plugin.info) {
        let needed = info.depends.iter().filter_map(|name| closures.get(name)).flatten().copied();
        closures.insert(&info.name, needed.chain([&info.name]).collect());
    }
    closures
}

/// `plugins` are in a release's order. `open` gives a plugin's archive.
pub fn check<R: Read>(
    plugins: &[ReleasedPlugin],
    open: impl Fn(&Plugin) -> Result<R>,
) -> Result<()> {
    let closures = closures(plugins);
    let needs =
        |plugin: &Name, other: &Name| closures.get(plugin).is_some_and(|all| all.contains(other));
    // A dependency goes wherever its dependents go. An empty list is every group.
    let group_lists = |name: &Name| {
        let dependents = plugins.iter().filter(|entry| needs(&entry.plugin.info.name, name));
        BTreeSet::from_iter(dependents.map(|entry| &entry.groups))
    };
    let overlap = |these: &Vec<Name>, those: &Vec<Name>| {
        these.is_empty() || those.is_empty() || these.iter().any(|group| those.contains(group))
    };
    let mut earlier: Vec<(&Name, Claims)> = Vec::new();
    for plugin in plugins.iter().map(|entry| &entry.plugin) {
        let name = &plugin.info.name;
        let claims = Claims::read(open(plugin)?).with_context(|| format!("plugin {name}"))?;
        let own = group_lists(name);
        let meets = |other: &Name| {
            group_lists(other).iter().any(|those| own.iter().any(|these| overlap(these, those)))
        };
        for (other, theirs) in earlier.iter().filter(|(other, _)| meets(other)) {
            if !needs(name, other)
                && let Err(why) = theirs.check_against(&claims)
            {
                bail!(
                    "plugins {other} and {name} conflict: {why}; give them to different groups, \
                     or have the one that should win depend on the other"
                );
            }
            let mut driver = theirs.driver.clone();
            driver.extend(&claims.driver);
            driver.check().with_context(|| format!("plugins {other} and {name} conflict"))?;
        }
        earlier.push((name, claims));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use rigboot_formats::Blob;
    use rigboot_formats::plugin::{ArchiveMember, PluginInfo};

    use super::*;

    /// A plugin is words: `PATH=TEXT`, `-DELETION`, `+DEPENDENCY`, `@GROUP` and `PACKAGE:VERSION`.
    fn verdict(plugins: &[&str]) -> String {
        let mut released = Vec::new();
        let mut archives = BTreeMap::new();
        for (name, words) in ["a", "b", "c"].iter().zip(plugins) {
            let with = |sign| words.split(' ').filter_map(move |word| word.strip_prefix(sign));
            let pairs = |sign| words.split(' ').filter_map(move |word| word.split_once(sign));
            let mut manifest = PluginManifest::from(PluginInfo::new(name.parse().unwrap(), "1"));
            manifest.info.depends = with('+').map(|name| name.parse().unwrap()).collect();
            manifest.info.unpacked_size = 4096 * pairs('=').count() as u64;
            manifest.deletions = with('-').map(String::from).collect();
            manifest.dpkg.installed = pairs(':')
                .map(|(name, version)| format!("Package: {name}\nVersion: {version}"))
                .collect();
            let mut writer = archive::Writer::new(Vec::new(), &manifest).unwrap();
            for (path, text) in pairs('=') {
                writer
                    .append(
                        &ArchiveMember::new(
                            path,
                            MemberKind::File { size: text.len() as u64 },
                            0o644,
                        ),
                        text.as_bytes(),
                    )
                    .unwrap();
            }
            let bytes = writer.finish().unwrap();
            let plugin = Plugin { info: manifest.info, archive: Blob::of(&bytes) };
            archives.insert(plugin.archive.hash, bytes);
            released.push(ReleasedPlugin {
                plugin,
                groups: with('@').map(|name| name.parse().unwrap()).collect(),
            });
        }
        check(&released, |plugin| Ok(&archives[&plugin.archive.hash][..]))
            .map_or_else(|error| format!("{error:#}"), |()| "fine".into())
    }

    #[test]
    fn plugins_conflict_only_where_they_meet_differ_and_have_no_order() {
        for (plugins, expected) in [
            (&["etc/x=1", "etc/x=2"][..], "plugins a and b conflict: they differ on /etc/x;"),
            (&["etc/x=1", "etc/x=1 etc/y=2"], "fine"),
            (&["etc/x=1", "+a", "etc/x=2 +b"], "fine"),
            (&["etc/x=1 @one", "etc/x=2 @two"], "fine"),
            (&["etc/x=1 @one", "etc/x=2 @two", "+a @two"], "a and b conflict"),
            (&["opt/x=1", "opt/x/y=1"], "they differ on /opt/x;"),
            (&["opt/x/y=1", "-opt/x"], "b deletes /opt/x, which the other brings"),
            (&["-opt/x", "opt/xy=1 -opt/x"], "fine"),
            (&["libz:1", "libz:2"], "they install libz 1 and libz 2"),
            (&["usr/lib/modules/6/modules.dep=1", "usr/lib/modules/6/modules.dep=2"], "fine"),
            (
                &["libcuda.so.390.12=", "libnvidia-ml.so.390.25= +a"],
                "is 390.12 and /libnvidia-ml.so.390.25 is 390.25",
            ),
        ] {
            assert!(verdict(plugins).contains(expected), "{plugins:?}: {}", verdict(plugins));
        }
    }
}
