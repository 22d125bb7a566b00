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
use rigboot_plugins::conflicts::Claims;

use super::foreign::{self, Foreign};
use super::pack::{self, Members};
use super::survey::{self, Survey};
use crate::image::listing::Listing;
use crate::workshop::{Workshop, some_of};
use crate::{compression, plugin::coinboot};

pub struct Imported {
    pub plugin: BuiltPlugin,
    /// Files that the archive has and the plugin lacks, for a message.
    pub dropped: Option<String>,
}

pub fn one(shop: &Workshop, origin: Origin) -> Result<BuiltPlugin> {
    let path = origin.source.clone();
    let outcome = Importer::new(shop, &origin.image, Vec::new())?.all(vec![origin]).remove(0);
    let Imported { plugin, dropped } =
        outcome.with_context(|| format!("cannot import {}", path.display()))?;
    dropped
        .inspect(|files| shop.say(format!("warning: plugin {} leaves out {files}", plugin.name())));
    Ok(plugin)
}

/// Imports archives that every node gets, where later files win. One that would conflict with a
/// plugin built here is refused, since no release could hold both.
pub fn for_every_node(
    shop: &Workshop,
    image: &Name,
    origins: Vec<Origin>,
) -> Result<Vec<Result<Imported>>> {
    let built = shop.artifacts.plugins()?;
    let own = built.iter().filter(|built| !built.origin.imported).flat_map(BuiltPlugin::all);
    let rivals = own.map(|plugin| {
        Ok((plugin.info.name.clone(), Claims::read(shop.artifacts.open(plugin.archive)?)?))
    });
    Ok(Importer::new(shop, image, rivals.collect::<Result<_>>()?)?.all(origins))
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

/// A plain archive that suits the image.
struct Candidate {
    foreign: Foreign,
    manifest: Manifest,
    survey: Survey,
    paths: BTreeSet<PathBuf>,
}

struct Importer<'a> {
    shop: &'a Workshop,
    image: Image,
    listing: Listing,
    rivals: Vec<(Name, Claims)>,
    /// The files of those imported so far.
    earlier: Vec<(Name, BTreeSet<PathBuf>)>,
}

impl<'a> Importer<'a> {
    fn new(shop: &'a Workshop, image: &Name, rivals: Vec<(Name, Claims)>) -> Result<Self> {
        let image = shop.artifacts.image(image)?;
        Ok(Self { shop, listing: Listing::of(&image, shop)?, image, rivals, earlier: Vec::new() })
    }

    fn all(mut self, origins: Vec<Origin>) -> Vec<Result<Imported>> {
        let mut opened = Vec::from_iter(origins.iter().map(|origin| self.open(origin)));
        // An archive that is refused takes its libraries with it, which another may have needed.
        while let Some((index, error)) = self.first_without_libraries(&opened) {
            opened[index] = Err(error);
        }
        let import = |(mut origin, opened): (Origin, Result<Option<Candidate>>)| {
            (origin.imported, origin.source) = (true, std::path::absolute(&origin.source)?);
            let candidate = opened?;
            let dropped = candidate
                .as_ref()
                .map(|candidate| &candidate.foreign.dropped)
                .filter(|files| !files.is_empty())
                .map(some_of);
            let plugin = match candidate {
                Some(candidate) => self.pack(candidate),
                None => self.adopt(&origin),
            };
            let plugin = plugin.map_err(|error| self.shop.explain(error))?;
            Ok(Imported { plugin: super::store(vec![plugin], origin, self.shop)?, dropped })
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

    /// `None` for an archive of Rigboot's own.
    fn open(&self, origin: &Origin) -> Result<Option<Candidate>> {
        let mut is_ours = false;
        let _ = plugin::each_entry(compression::open(&origin.source)?, |entry, _| {
            is_ours = matches!(entry, plugin::Entry::Member(member) if member.path == Path::new(archive::MANIFEST_PATH));
            Err(anyhow!("the first entry tells"))
        });
        (!is_ours)
            .then(|| self.examine(Foreign::read(&origin.source, &self.listing)?, origin))
            .transpose()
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
        if origin.depends.is_some()
            || origin.name.as_ref().is_some_and(|name| *name != manifest.info.name)
        {
            bail!(
                "its manifest names it {}, and says what it needs; drop --name and --depends",
                manifest.info.name
            );
        }
        manifest.info.needs.check(&self.image.kernel_release, self.image.base)?;
        let dependencies = super::dependencies(
            &manifest.info.name,
            &manifest.info.depends,
            &self.image,
            self.shop,
        )?;
        Survey::of(&|visit| read(visit).map(drop))?.check(
            &manifest,
            &self.image,
            &dependencies,
            self.shop,
        )?;
        Ok(Plugin { info: manifest.info, archive: self.shop.artifacts.add_file(&origin.source)? })
    }

    fn examine(&self, mut foreign: Foreign, origin: &Origin) -> Result<Candidate> {
        let named = name_and_version(&origin.source);
        let version = named.as_ref().map_or("0", |(_, version)| version).to_owned();
        let name = origin.name.clone().map_or_else(|| named.map(|(name, _)| name), Ok)?;
        let paths = BTreeSet::from_iter(foreign.paths().map(Path::to_owned));
        self.refuse_base_packages(&paths, &foreign.dpkg)?;
        foreign.dpkg.retain_packages(|package| !self.image.packages.contains_key(package));

        let mut manifest = Manifest {
            dpkg: foreign.dpkg.changes_since(&dpkg::Status::default()),
            records: std::mem::take(&mut foreign.records),
            ..PluginInfo::new(name, &version).into()
        };
        manifest.info.depends = origin.depends.clone().unwrap_or_default();
        manifest.info.packages = manifest.dpkg.versions();
        manifest.info.description =
            format!("Imported from {}", origin.source.file_name().unwrap_or_default().display());

        let survey = Survey::of(&|visit| foreign.each_member(visit))?;
        survey.check(&manifest, &self.image, &[], self.shop)?;
        Ok(Candidate { foreign, manifest, survey, paths })
    }

    fn pack(
        &mut self,
        Candidate { foreign, mut manifest, survey, paths }: Candidate,
    ) -> Result<Plugin> {
        let overlapped = self.earlier.iter().filter(|(_, theirs)| !theirs.is_disjoint(&paths));
        manifest.info.depends.extend(overlapped.map(|(name, _)| name.clone()));
        let members: &Members<'_> = &|visit| foreign.each_member(visit);
        let plugin =
            pack::in_parts(manifest, &[], members, &survey, self.shop, &self.shop.scratch()?)?
                .remove(0);
        let claims = Claims::read(self.shop.artifacts.open(plugin.archive)?)?;
        for (rival, theirs) in &self.rivals {
            if let Err(why) = theirs.check_against(&claims) {
                bail!(
                    "it conflicts with plugin {rival}: {why}; for it to win, run `plugin import --depends {rival}` on it"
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
    fn require_libraries(&self, candidate: &Candidate, present: &BTreeSet<OsString>) -> Result<()> {
        let (name, programs) = (&candidate.manifest.info.name, &candidate.survey.programs);
        let needed =
            file_names(programs.values().flat_map(|needs| &needs.libraries).map(Path::new));
        let mut missing = BTreeSet::from_iter(needed.filter(|library| !present.contains(library)));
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
