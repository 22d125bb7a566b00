//! `rigboot plugin import`: finished archives, Rigboot's own or plain ones.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rigboot_formats::image::Image;
use rigboot_formats::plugin::budget::{Budget, Limits};
use rigboot_formats::plugin::{
    self, BuiltPlugin, Plugin, PluginInfo, PluginManifest, PluginOrigin, archive,
};
use rigboot_formats::text::printable;
use rigboot_formats::{Name, dpkg};
use rigboot_plugins::conflicts::Claims;
use rigboot_plugins::fit;

use super::pack::{self, Members};
use super::plain_archive::PlainArchive;
use super::scan::{self, ContentScan};
use crate::build_context::{BuildContext, short_list};
use crate::diagnosis::explain;
use crate::image::listing::ImageListing;
use crate::{PendingBuild, compression, plugin::coinboot};

pub struct Imported {
    pub plugin: BuiltPlugin,
    /// Files that the archive has and the plugin lacks, for a message.
    pub dropped: Option<String>,
    /// What was done to owners that mean nothing on a node, for a message.
    pub new_owners: Option<String>,
}

/// Checks the archive against the limits, and the options, and only then waits for the lock.
pub fn prepare(pending: PendingBuild, origin: &PluginOrigin) -> Result<BuildContext> {
    let check = || {
        pending.require_image(&origin.image)?;
        if is_rigboots_own(&origin.source)? {
            let info = archive::check(BufReader::new(File::open(&origin.source)?))?.info;
            refuse_overrides(origin, &info)?;
            return pending.require_dependencies(&info.name, &info.depends).map(|()| info.name);
        }
        let mut budget = Budget::new(Limits::IMPORTED_PLUGIN);
        plugin::each_entry(compression::open(&origin.source)?, Some(&mut budget), |_, _| Ok(()))?;
        name_of_plain(origin)
    };
    let name = check().with_context(|| format!("cannot import {}", origin.source.display()))?;
    pending.lock(Some(format!("plugin {name}")), false)
}

fn name_of_plain(origin: &PluginOrigin) -> Result<Name> {
    origin.name.clone().map_or_else(|| Ok(name_and_version(&origin.source)?.0), Ok)
}

fn refuse_overrides(origin: &PluginOrigin, own: &PluginInfo) -> Result<()> {
    ensure!(
        origin.depends.is_none() && origin.name.as_ref().is_none_or(|name| *name == own.name),
        "its manifest names it {}, and says what it needs; drop --name and --depends",
        own.name
    );
    Ok(())
}

pub fn one(context: &BuildContext, origin: PluginOrigin) -> Result<BuiltPlugin> {
    let path = origin.source.clone();
    let outcome = Importer::new(context, &origin.image, Vec::new())?.all(vec![origin]).remove(0);
    let Imported { plugin, dropped, new_owners } =
        outcome.with_context(|| format!("cannot import {}", path.display()))?;
    if let Some(files) = dropped {
        context.say(format!("warning: plugin {} leaves out {files}", plugin.name()));
    }
    if let Some(changes) = new_owners {
        context.say(format!("plugin {}: {changes}", plugin.name()));
    }
    Ok(plugin)
}

/// Imports archives that every node gets, where later files win. One that would conflict with a
/// plugin built here is refused, since no release could hold both.
pub fn for_every_node(
    context: &BuildContext,
    image: &Name,
    origins: Vec<PluginOrigin>,
) -> Result<Vec<Result<Imported>>> {
    let built = context.artifacts.plugins()?;
    let own = built.iter().filter(|built| !built.origin.imported).flat_map(BuiltPlugin::all);
    let built_here = own.map(|plugin| {
        Ok((plugin.info.name.clone(), Claims::read(context.artifacts.open(plugin.archive)?)?))
    });
    Ok(Importer::new(context, image, built_here.collect::<Result<_>>()?)?.all(origins))
}

/// The name and version in `coinboot_NAME_VERSION_YYYYMMDD.HHMM.tar.gz`, or else the file's name.
pub fn name_and_version(path: &Path) -> Result<(Name, String)> {
    let file = path.file_name().unwrap_or_default().to_string_lossy();
    let end = [".tar", ".tgz"].iter().find_map(|ending| file.to_ascii_lowercase().rfind(ending));
    let stem = &file[..end.unwrap_or(file.len())];
    let is_stamp = |text: &str| {
        text.len() == 13 && text.bytes().all(|byte| byte == b'.' || byte.is_ascii_digit())
    };
    let (name, version) = match stem
        .strip_prefix("coinboot_")
        .map(|rest| Vec::from_iter(rest.rsplitn(3, '_')))
        .as_deref()
    {
        Some([stamp, version, name]) if is_stamp(stamp) => (*name, *version),
        _ => (stem, "0"),
    };
    Ok((coinboot::plugin_name(name).context("choose a name with --name")?, version.into()))
}

fn is_library(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    path.starts_with("usr") && (name.ends_with(".so") || name.contains(".so."))
}

fn file_names<'a>(paths: impl IntoIterator<Item = &'a Path>) -> impl Iterator<Item = OsString> {
    paths.into_iter().filter_map(Path::file_name).map(OsString::from)
}

/// Reads only the first entry. So this quickly refuses a file that is no archive at all.
fn is_rigboots_own(path: &Path) -> Result<bool> {
    let (mut is_own, mut budget) = (None, Budget::new(Limits::IMPORTED_PLUGIN));
    let outcome = plugin::each_entry(compression::open(path)?, Some(&mut budget), |entry, _| {
        is_own = Some(
            matches!(entry, plugin::TarEntry::Member(member) if member.path == Path::new(archive::MANIFEST_PATH)),
        );
        Err(anyhow!("the first entry tells"))
    });
    is_own.map_or_else(|| outcome.and_then(|_| Err(anyhow!("the archive is empty"))), Ok)
}

/// A plain archive that suits the image.
struct Candidate {
    plain: PlainArchive,
    manifest: PluginManifest,
    scan: ContentScan,
    paths: BTreeSet<PathBuf>,
    new_owners: Option<String>,
}

struct Importer<'a> {
    context: &'a BuildContext,
    image: Image,
    listing: ImageListing,
    built_here: Vec<(Name, Claims)>,
    /// The files of each plugin that has been imported so far.
    earlier: Vec<(Name, BTreeSet<PathBuf>)>,
}

impl<'a> Importer<'a> {
    fn new(
        context: &'a BuildContext,
        image: &Name,
        built_here: Vec<(Name, Claims)>,
    ) -> Result<Self> {
        let image = context.artifacts.image(image)?;
        Ok(Self {
            context,
            listing: ImageListing::of(&image, context)?,
            image,
            built_here,
            earlier: Vec::new(),
        })
    }

    fn all(mut self, origins: Vec<PluginOrigin>) -> Vec<Result<Imported>> {
        let mut opened = Vec::from_iter(origins.iter().map(|origin| self.open(origin)));
        // An archive that is refused takes its libraries with it, which another may have needed.
        while let Some((index, error)) = self.first_without_libraries(&opened) {
            opened[index] = Err(error);
        }
        let import = |(mut origin, opened): (PluginOrigin, Result<Option<Candidate>>)| {
            origin.imported = true;
            origin.source = std::path::absolute(&origin.source)?;
            let candidate = opened?;
            let dropped = candidate
                .as_ref()
                .map(|candidate| &candidate.plain.dropped)
                .filter(|files| !files.is_empty())
                .map(short_list);
            let new_owners = candidate.as_ref().and_then(|candidate| candidate.new_owners.clone());
            let plugin = match candidate {
                Some(candidate) => self.pack(candidate),
                None => self.adopt(&origin),
            };
            let plugin = plugin.map_err(|error| explain(error, &self.context.data))?;
            Ok(Imported {
                plugin: super::store(vec![plugin], origin, self.context)?,
                dropped,
                new_owners,
            })
        };
        origins.into_iter().zip(opened).map(import).collect()
    }

    fn first_without_libraries(
        &self,
        opened: &[Result<Option<Candidate>>],
    ) -> Option<(usize, anyhow::Error)> {
        let candidates = || {
            opened
                .iter()
                .enumerate()
                .filter_map(|(index, one)| Some((index, one.as_ref().ok()?.as_ref()?)))
        };
        let paths = candidates().flat_map(|(_, candidate)| &candidate.paths).map(PathBuf::as_path);
        let present = file_names(paths.chain(self.listing.paths())).collect();
        candidates().find_map(|(index, candidate)| {
            Some((index, self.require_libraries(candidate, &present).err()?))
        })
    }

    /// Returns `None` for an archive of Rigboot's own.
    fn open(&self, origin: &PluginOrigin) -> Result<Option<Candidate>> {
        (!is_rigboots_own(&origin.source)?)
            .then(|| self.check_plain(PlainArchive::read(&origin.source, &self.listing)?, origin))
            .transpose()
    }

    /// Stores one of Rigboot's own archives unchanged, so that plugins which were built on it still
    /// fit.
    fn adopt(&self, origin: &PluginOrigin) -> Result<Plugin> {
        let open = || File::open(&origin.source).map(BufReader::new);
        let manifest = archive::check(open()?)?;
        refuse_overrides(origin, &manifest.info)?;
        let target = fit::Target::new(&self.context.artifacts, &self.image);
        target.check(&manifest.info, || Ok(File::open(&origin.source)?))?;
        let dependencies = super::dependencies(
            &manifest.info.name,
            &manifest.info.depends,
            &self.image,
            self.context,
        )?;
        let members: &Members<'_> =
            &|visit| archive::read(open()?, |member, data| visit(&member, data)).map(drop);
        ContentScan::of(members, self.context)?.check(
            &manifest,
            &self.image,
            &dependencies,
            self.context,
        )?;
        Ok(Plugin {
            info: manifest.info,
            archive: self.context.artifacts.add_file(&origin.source)?,
        })
    }

    fn check_plain(&self, mut plain: PlainArchive, origin: &PluginOrigin) -> Result<Candidate> {
        let version = name_and_version(&origin.source).map_or("0".into(), |(_, version)| version);
        let name = name_of_plain(origin)?;
        let paths = BTreeSet::from_iter(plain.paths().map(Path::to_owned));
        let new_owners =
            if origin.keep_owners { None } else { plain.correct_owners(&self.listing) };
        self.refuse_base_packages(&paths, &plain.dpkg)?;
        plain.dpkg.retain_packages(|package| !self.image.packages.contains_key(package));

        let mut manifest = PluginManifest {
            dpkg: plain.dpkg.changes_since(&dpkg::Status::default()),
            records: std::mem::take(&mut plain.records),
            ..PluginInfo::new(name, &version).into()
        };
        manifest.info.depends = origin.depends.clone().unwrap_or_default();
        manifest.info.packages = manifest.dpkg.versions();
        manifest.info.description =
            format!("Imported from {}", origin.source.file_name().unwrap_or_default().display());

        let scan = ContentScan::of(&|visit| plain.each_member(visit), self.context)?;
        scan.check(&manifest, &self.image, &[], self.context)?;
        Ok(Candidate { plain, manifest, scan, paths, new_owners })
    }

    fn pack(
        &mut self,
        Candidate { plain, mut manifest, scan, paths, .. }: Candidate,
    ) -> Result<Plugin> {
        let overlapped = self.earlier.iter().filter(|(_, theirs)| !theirs.is_disjoint(&paths));
        manifest.info.depends.extend(overlapped.map(|(name, _)| name.clone()));
        let members: &Members<'_> = &|visit| plain.each_member(visit);
        let plugin =
            pack::in_parts(manifest, &[], members, &scan, self.context, &self.context.scratch()?)?
                .remove(0);
        let claims = Claims::read(self.context.artifacts.open(plugin.archive)?)?;
        for (other, theirs) in &self.built_here {
            if let Err(why) = theirs.check_against(&claims) {
                bail!(
                    "it conflicts with plugin {other}: {why}; for it to win, run `plugin import --depends {other}` on it"
                );
            }
        }
        self.earlier.push((plugin.info.name.clone(), paths));
        Ok(plugin)
    }

    /// Coinboot's root is Ubuntu, and a recipe that upgraded a part of it packed that part.
    fn refuse_base_packages(&self, paths: &BTreeSet<PathBuf>, status: &dpkg::Status) -> Result<()> {
        let replaces = |path: &&PathBuf| is_library(path) && self.listing.get(path).is_some();
        let libraries = BTreeSet::from_iter(
            paths.iter().filter(replaces).map(|path| format!("/{}", path.display())),
        );
        if !libraries.is_empty() {
            bail!(
                "it would replace Debian's own libraries: {}; build it from its recipe",
                short_list(&libraries)
            );
        }
        for (package, version) in status.versions() {
            let lists = ["", ":amd64"]
                .map(|arch| PathBuf::from(format!("var/lib/dpkg/info/{package}{arch}.list")));
            let ours = self.image.packages.get(&package).filter(|ours| **ours != version);
            if let Some(ours) = ours.filter(|_| lists.iter().any(|list| paths.contains(list))) {
                bail!(
                    "it would replace Debian's {package} {ours} with {}; build it from its recipe",
                    printable(&version, 60)
                );
            }
        }
        Ok(())
    }

    /// A library counts as present wherever it lies, since programs often bring their own path.
    fn require_libraries(&self, candidate: &Candidate, present: &BTreeSet<OsString>) -> Result<()> {
        let name = &candidate.manifest.info.name;
        let needed = file_names(candidate.scan.libraries.iter().map(Path::new));
        let mut missing = BTreeSet::from_iter(needed.filter(|library| !present.contains(library)));
        let others = self.context.artifacts.plugins()?;
        for plugin in others.iter().filter(|other| other.name() != name).flat_map(BuiltPlugin::all)
        {
            if missing.is_empty() {
                break;
            }
            for present in
                file_names(scan::paths_of(plugin, self.context)?.iter().map(PathBuf::as_path))
            {
                missing.remove(&present);
            }
        }
        if !missing.is_empty() {
            bail!(
                "it needs libraries that the image and its plugins lack: {}; add them and import it again, or build it from its recipe",
                short_list(&missing.iter().map(|name| name.display().to_string()).collect())
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_versions_are_read_from_the_right() {
        for (file, name, version) in [
            (
                "coinboot_amdgpu_rocr_opencl_20.50-1234664_20210501.1200.tar.gz",
                "amdgpu-rocr-opencl",
                "20.50-1234664",
            ),
            ("coinboot_ethminer_v0.18.0_20190101.0000.tar.gz", "ethminer", "v0.18.0"),
            ("My Tools_v2.TAR.GZ", "my-tools-v2", "0"),
        ] {
            assert_eq!(
                name_and_version(Path::new(file)).unwrap(),
                (name.parse().unwrap(), version.into())
            );
        }
    }
}
