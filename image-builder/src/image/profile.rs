//! An image profile, read from TOML.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rigboot_formats::Name;
use rigboot_formats::image::RootMode;
use rigboot_formats::text::TextFile;
use rigboot_formats::version::V1;
use serde::{Deserialize, Serialize};
use toml::Spanned;

use super::source::ContainerSource;
use crate::exclusions::{Glob, PathRule};
use crate::files::{FileSpec, Files};
use crate::kernel_module::module_name;
use crate::pending_build::Programs;

const DEFAULT: &str = include_str!("../../../profiles/default.toml");
/// These profiles hold what Rigboot itself needs in every image.
const SYSTEM: [(&str, &str); 5] = [
    ("base.toml", include_str!("system/base.toml")),
    ("console.toml", include_str!("system/console.toml")),
    ("network.toml", include_str!("system/network.toml")),
    ("storage.toml", include_str!("system/storage.toml")),
    ("users.toml", include_str!("system/users.toml")),
];
const DEFAULT_SIZE_LIMIT_MB: u32 = 150;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ProfileFile {
    #[serde(default, rename = "format")]
    _format: V1,
    name: Option<Name>,
    extends: Option<Spanned<Name>>,
    from: Option<Spanned<String>>,
    dockerfile: Option<Spanned<PathBuf>>,
    suite: Option<Word>,
    kernel: Option<Word>,
    root: Option<RootMode>,
    size_limit_mb: Option<u32>,
    #[serde(default)]
    mirrors: Vec<String>,
    #[serde(default)]
    packages: Vec<Word>,
    #[serde(default)]
    exclude: Vec<PathRule>,
    #[serde(default)]
    scripts: Vec<String>,
    #[serde(default)]
    modules: Modules,
    #[serde(default)]
    firmware: Firmware,
    #[serde(default)]
    drivers: BTreeMap<Name, DriverPack>,
    #[serde(default)]
    files: Vec<Spanned<FileSpec>>,
}

/// The name of a package, suite or module: nothing that a tool could take for an option.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Word(pub String);

impl TryFrom<String> for Word {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let word = text.trim();
        let plain = |character: char| character.is_ascii_alphanumeric();
        if word.starts_with(plain) && word.chars().all(|c| plain(c) || "+-._:=~/".contains(c)) {
            Ok(Self(word.into()))
        } else {
            Err(format!("{text:?} is not one name; give each name its own quotes"))
        }
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Modules {
    pub boot: Vec<Word>,
    pub keep: Vec<Glob>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Firmware {
    pub packages: Vec<Word>,
    pub keep: Vec<Glob>,
}

/// Modules that only the nodes with a fitting device fetch.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DriverPack {
    /// A device that one of these modules serves calls for the pack.
    pub modules: Vec<Word>,
    /// These modules come along, and are loaded by name.
    #[serde(default)]
    pub load: Vec<Word>,
}

impl DriverPack {
    pub fn all_modules(&self) -> impl Iterator<Item = String> {
        self.modules.iter().chain(&self.load).map(|word| module_name(&word.0))
    }
}

#[derive(Default, Serialize)]
pub struct Profile {
    pub name: Name,
    /// The path that loads the profile again, from any directory.
    #[serde(skip)]
    pub origin: PathBuf,
    /// A container image to use in place of mmdebstrap. The base's stamp stands for it in the cache
    /// key.
    #[serde(skip)]
    pub source: Option<ContainerSource>,
    pub suite: String,
    pub kernel: String,
    pub root: RootMode,
    #[serde(skip)]
    pub size_limit: u64,
    pub mirrors: Vec<String>,
    pub packages: Vec<Word>,
    pub exclude: Vec<PathRule>,
    pub scripts: Vec<String>,
    pub modules: Modules,
    pub firmware: Firmware,
    pub drivers: BTreeMap<Name, DriverPack>,
    #[serde(skip)]
    pub files: Files,
}

impl ProfileFile {
    fn source(&self, file: &TextFile) -> Result<Option<ContainerSource>> {
        let directory = file.path.parent().unwrap_or(Path::new("."));
        let existing = |path: &Path, offset| {
            let path = directory.join(path);
            path.canonicalize().map_err(|error| {
                file.error_at(offset, format!("cannot read {}: {error}", path.display()))
            })
        };
        let (source, offset) = match (&self.from, &self.dockerfile) {
            (None, None) => return Ok(None),
            (Some(from), None) if from.get_ref().starts_with(['.', '/']) => (
                ContainerSource::Archive(existing(from.get_ref().as_ref(), from.span().start)?),
                from.span().start,
            ),
            (Some(from), None) => {
                (ContainerSource::Engine(from.get_ref().trim().into()), from.span().start)
            }
            (None, Some(path)) => (
                ContainerSource::Dockerfile(existing(path.get_ref(), path.span().start)?),
                path.span().start,
            ),
            (Some(_), Some(path)) => {
                bail!(file.error_at(path.span().start, "give `from` or `dockerfile`, not both"))
            }
        };
        ensure!(
            self.mirrors.is_empty() && self.suite.is_none(),
            file.error_at(
                offset,
                "a container image brings its own suite and mirrors; drop those keys"
            )
        );
        Ok(Some(source))
    }
}

impl Profile {
    /// `reference` is a file, or `default` for the built-in profile.
    pub fn load(reference: &Path, programs: &Programs) -> Result<Self> {
        let built_in = |name: &str, text: &str| TextFile::decode(Path::new(name), text.as_bytes());
        let default = built_in("default.toml", DEFAULT)?;
        let (own, origin) = match reference.to_str() {
            Some("default") => (built_in("default.toml", DEFAULT)?, reference.into()),
            _ => (TextFile::read(reference)?, std::path::absolute(reference)?),
        };
        let document: ProfileFile = own.toml()?;
        let stem = own.path.file_stem().unwrap_or_default().to_string_lossy();
        let name = (document.name.clone().map_or_else(|| stem.parse(), Ok))
            .with_context(|| format!("{}: set `name`", own.path.display()))?;
        let size_limit =
            u64::from(document.size_limit_mb.unwrap_or(DEFAULT_SIZE_LIMIT_MB)) * 1_000_000;

        let source = document.source(&own)?;
        let mut profile = Self { name, origin, source, size_limit, ..Self::default() };
        for (name, text) in SYSTEM {
            let system = built_in(name, text)?;
            profile.merge(system.toml()?, &system, programs)?;
        }
        if let Some(parent) = &document.extends {
            ensure!(
                *parent.get_ref() == Name::default(),
                own.error_at(parent.span().start, "a profile can extend only \"default\"")
            );
            profile.merge(default.toml()?, &default, programs)?;
        }
        profile.merge(document, &own, programs)?;
        Ok(profile)
    }

    /// Lists grow; single values are replaced.
    fn merge(&mut self, layer: ProfileFile, file: &TextFile, programs: &Programs) -> Result<()> {
        for (value, setting) in [(&mut self.suite, layer.suite), (&mut self.kernel, layer.kernel)] {
            if let Some(Word(word)) = setting {
                *value = word;
            }
        }
        self.root = layer.root.unwrap_or(self.root);
        self.mirrors.extend(layer.mirrors);
        self.packages.extend(layer.packages);
        self.exclude.extend(layer.exclude);
        self.scripts.extend(layer.scripts);
        self.modules.boot.extend(layer.modules.boot);
        self.modules.keep.extend(layer.modules.keep);
        self.firmware.packages.extend(layer.firmware.packages);
        self.firmware.keep.extend(layer.firmware.keep);
        self.drivers.extend(layer.drivers);
        self.files.add(&layer.files, file, programs)
    }
}
