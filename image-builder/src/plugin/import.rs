//! `rigboot plugin import`: finished archives, Rigboot's own or plain ones.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use rigboot_formats::image::Image;
use rigboot_formats::plugin::{self, BuiltPlugin, Manifest, Origin, Plugin, PluginInfo, archive};
use rigboot_formats::text::printable;
use rigboot_formats::{Name, dpkg};

use super::foreign::{self, Foreign};
use super::pack::{self, Members};
use super::survey::{self, Survey};
use crate::image::listing::Listing;
use crate::workshop::{Workshop, some_of};
use crate::{compression, plugin::coinboot};

pub fn one(shop: &Workshop, origin: Origin) -> Result<BuiltPlugin> {
    let path = origin.source.clone();
    let outcome = in_order(shop, vec![origin])?.pop().context("nothing was imported")?;
    outcome.with_context(|| format!("cannot import {}", path.display()))
}

/// Imports archives that all apply on one node, where later files win.
pub fn in_order(shop: &Workshop, origins: Vec<Origin>) -> Result<Vec<Result<BuiltPlugin>>> {
    let Some(first) = origins.first() else { return Ok(Vec::new()) };
    let image = shop.artifacts.image(&first.image)?;
    let listing = Listing::of(&image, shop)?;
    let mut importer = Importer {
        shop,
        image: &image,
        listing: &listing,
        earlier: Vec::new(),
        beside: BTreeSet::new(),
    };
    let opened = Vec::from_iter(origins.iter().map(|origin| importer.open(origin)));
    let import = |(mut origin, opened): (Origin, Result<Option<Foreign>>)| {
        (origin.imported, origin.source) = (true, std::path::absolute(&origin.source)?);
        let plugin = match opened? {
            Some(foreign) => importer.convert(foreign, &origin),
            None => importer.adopt(&origin),
        };
        super::store(vec![plugin.map_err(|error| shop.explain(error))?], origin, shop)
    };
    Ok(origins.into_iter().zip(opened).map(import).collect())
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

struct Importer<'a> {
    shop: &'a Workshop,
    image: &'a Image,
    listing: &'a Listing,
    /// The files of those imported so far.
    earlier: Vec<(Name, BTreeSet<PathBuf>)>,
    /// The names of the files in all the archives.
    beside: BTreeSet<OsString>,
}

impl Importer<'_> {
    /// `None` for an archive of Rigboot's own.
    fn open(&mut self, origin: &Origin) -> Result<Option<Foreign>> {
        let mut is_ours = false;
        let _ = plugin::each_entry(compression::open(&origin.source)?, |entry, _| {
            is_ours = matches!(entry, plugin::Entry::Member(member) if member.path == Path::new(archive::MANIFEST_PATH));
            Err(anyhow!("the first entry tells"))
        });
        let foreign =
            (!is_ours).then(|| Foreign::read(&origin.source, self.listing)).transpose()?;
        self.beside.extend(file_names(foreign.iter().flat_map(Foreign::paths)));
        Ok(foreign)
    }

    /// Keeps its bytes, so that plugins which were built on it still fit.
    fn adopt(&self, origin: &Origin) -> Result<Plugin> {
        let read = |visit: &mut pack::Visit<'_>| {
            let mut size = 0_u64;
            archive::read(BufReader::new(File::open(&origin.source)?), |member, data| {
                size = size.saturating_add(member.footprint());
                foreign::require_size(size).and_then(|()| visit(&member, data))
            })
        };
        let manifest = read(&mut |_, _| Ok(()))?;
        if origin.name.as_ref().is_some_and(|name| *name != manifest.info.name) {
            bail!("its manifest names it {}; drop --name", manifest.info.name);
        }
        manifest.info.needs.check(&self.image.kernel_release, self.image.base)?;
        let dependencies = super::dependencies(
            &manifest.info.name,
            &manifest.info.depends,
            self.image,
            self.shop,
        )?;
        Survey::of(&|visit| read(visit).map(drop))?.check(
            &manifest,
            self.image,
            &dependencies,
            self.shop,
        )?;
        Ok(Plugin { info: manifest.info, archive: self.shop.artifacts.add_file(&origin.source)? })
    }

    fn convert(&mut self, mut foreign: Foreign, origin: &Origin) -> Result<Plugin> {
        let named = name_and_version(&origin.source);
        let version = named.as_ref().map_or("0", |(_, version)| version).to_owned();
        let name = origin.name.clone().map_or_else(|| named.map(|(name, _)| name), Ok)?;
        let paths = BTreeSet::from_iter(foreign.paths().map(Path::to_owned));
        self.refuse_base_packages(&paths, &foreign.dpkg)?;
        foreign.dpkg.retain_packages(|package| !self.image.packages.contains_key(package));

        let mut manifest = Manifest {
            dpkg: foreign.dpkg.changes_since(&dpkg::Status::default()),
            records: std::mem::take(&mut foreign.records),
            ..PluginInfo::new(name.clone(), &version).into()
        };
        let overlapped = self.earlier.iter().filter(|(_, theirs)| !theirs.is_disjoint(&paths));
        manifest.info.depends = overlapped.map(|(name, _)| name.clone()).collect();
        manifest.info.packages = manifest.dpkg.versions();
        manifest.info.description =
            format!("Imported from {}", origin.source.file_name().unwrap_or_default().display());

        let members: &Members<'_> = &|visit| foreign.each_member(visit);
        let survey = Survey::of(members)?;
        survey.check(&manifest, self.image, &[], self.shop)?;
        self.require_libraries(&survey, &name)?;
        if !foreign.dropped.is_empty() {
            let dropped =
                foreign.dropped.iter().map(|path| format!("/{}", path.display())).collect();
            self.shop.say(format!(
                "warning: plugin {name} loses these special files: {}",
                some_of(&dropped)
            ));
        }
        let plugin =
            pack::in_parts(manifest, &[], members, &survey, self.shop, &self.shop.scratch()?)?
                .remove(0);
        self.earlier.push((name, paths));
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
                some_of(&libraries)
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
    fn require_libraries(&self, survey: &Survey, name: &Name) -> Result<()> {
        let needed = survey.programs.values().flat_map(|needs| &needs.libraries);
        let mut missing = BTreeSet::from_iter(file_names(needed.map(Path::new)));
        for present in file_names(self.listing.paths()).chain(self.beside.iter().cloned()) {
            missing.remove(&present);
        }
        let others = self.shop.artifacts.plugins()?;
        for plugin in others.iter().filter(|other| other.name() != name).flat_map(BuiltPlugin::all)
        {
            if missing.is_empty() {
                break;
            }
            for present in
                file_names(survey::paths_of(plugin, self.shop)?.iter().map(PathBuf::as_path))
            {
                missing.remove(&present);
            }
        }
        if !missing.is_empty() {
            bail!(
                "it needs libraries that the image and its plugins lack: {}; add them and import it again, or build it from its recipe",
                some_of(&missing.iter().map(|name| name.display().to_string()).collect())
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
