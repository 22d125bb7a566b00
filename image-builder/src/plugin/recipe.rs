//! A plugin recipe, read from TOML or from Coinboot's forms.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rigboot_formats::Name;
use rigboot_formats::environment::is_variable_name;
use rigboot_formats::pci::PciMatch;
use rigboot_formats::plugin::{PluginOrigin, checked_path};
use rigboot_formats::text::TextFile;
use rigboot_formats::version::V1;
use serde::{Deserialize, Serialize};
use toml::Spanned;

use super::coinboot;
use crate::BuildContext;
use crate::exclusions::PathRule;
use crate::files::{FileSpec, Files, merged_usr};

const BUILT_IN: [(&str, &str); 10] = [
    ("admin-tools", include_str!("../../../plugins/admin-tools/recipe.toml")),
    ("amdgpu", include_str!("../../../plugins/amdgpu/recipe.toml")),
    ("amdgpu-opencl", include_str!("../../../plugins/amdgpu-opencl/recipe.toml")),
    ("nvidia", include_str!("../../../plugins/nvidia/recipe.toml")),
    ("nvidia-opencl", include_str!("../../../plugins/nvidia-opencl/recipe.toml")),
    ("podman", include_str!("../../../plugins/podman/recipe.toml")),
    ("pog-miner", include_str!("../../../plugins/pog-miner/recipe.toml")),
    ("pos-worker", include_str!("../../../plugins/pos-worker/recipe.toml")),
    ("slurm", include_str!("../../../plugins/slurm/recipe.toml")),
    ("weights", include_str!("../../../plugins/weights/recipe.toml")),
];

pub fn built_in_recipes() -> String {
    BUILT_IN.map(|(name, _)| name).join(", ")
}

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Recipe {
    #[serde(default)]
    pub format: V1,
    pub name: Name,
    pub version: String,
    #[serde(default)]
    pub description: String,
    #[serde(default)]
    pub depends: Vec<Name>,
    #[serde(default)]
    pub pci: PciList,
    #[serde(default)]
    pub exclude: Vec<PathRule>,
    #[serde(default)]
    pub delete: Vec<Deletion>,
    #[serde(default)]
    pub enable: Vec<UnitName>,
    #[serde(default)]
    pub modules: Vec<String>,
    #[serde(default)]
    pub parameters: BTreeMap<String, String>,
    pub run: Option<String>,
    #[serde(default)]
    pub pack: Pack,
    #[serde(default)]
    pub parts: Vec<Part>,
    #[serde(default, skip_serializing, rename = "files")]
    pub file_specs: Vec<Spanned<FileSpec>>,

    #[serde(skip)]
    pub files: Files,
    /// Files that are placed in the container for the recipe's use, and are not packed.
    #[serde(skip)]
    pub build_files: Files,
    #[serde(skip_deserializing)]
    pub is_coinboot: bool,
    #[serde(skip)]
    pub source: PathBuf,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Pack {
    /// The plugin holds all that the recipe changed.
    #[default]
    Changes,
    /// The plugin holds only what the recipe put into `$DESTDIR`.
    Destdir,
}

/// Some of a recipe's files, as a plugin of their own for fewer nodes.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Part {
    pub name: Name,
    #[serde(default)]
    pub description: String,
    pub pci: PciList,
    pub paths: Vec<PathRule>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(try_from = "Vec<PciMatch>")]
pub struct PciList(pub Vec<PciMatch>);

impl TryFrom<Vec<PciMatch>> for PciList {
    type Error = &'static str;

    fn try_from(patterns: Vec<PciMatch>) -> Result<Self, Self::Error> {
        if !patterns.is_empty() && patterns.iter().all(PciMatch::is_exception) {
            return Err("exceptions alone match no node; add a pattern without `!`");
        }
        Ok(Self(patterns))
    }
}

#[derive(Serialize, Deserialize)]
#[serde(try_from = "PathBuf")]
pub struct Deletion(pub String);

impl TryFrom<PathBuf> for Deletion {
    type Error = anyhow::Error;

    fn try_from(path: PathBuf) -> Result<Self> {
        Ok(Self(checked_path(&merged_usr(&path))?.to_string_lossy().into_owned()))
    }
}

#[derive(Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct UnitName(pub String);

impl TryFrom<String> for UnitName {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let plain = |byte: u8| byte.is_ascii_alphanumeric() || b":-_.\\@".contains(&byte);
        match name.trim() {
            name if name.is_empty() || !name.bytes().all(plain) => {
                Err(format!("{name:?} is not a unit's name"))
            }
            name if name.contains('.') => Ok(Self(name.into())),
            name => Ok(Self(format!("{name}.service"))),
        }
    }
}

impl Recipe {
    /// The source is a built-in recipe's name, a file, or a directory with a `recipe.toml`.
    pub fn load(origin: &PluginOrigin, context: &BuildContext) -> Result<Self> {
        let reference = &origin.source;
        let file = match BUILT_IN.iter().find(|(name, _)| reference.as_os_str() == *name) {
            Some((_, text)) => TextFile::decode(reference, text.as_bytes())?,
            None if reference.is_dir() => {
                TextFile::read(&std::path::absolute(reference.join("recipe.toml"))?)?
            }
            None if reference.exists() => TextFile::read(&std::path::absolute(reference)?)?,
            None => bail!(
                "there is no recipe {}; name a file, or one of: {}",
                reference.display(),
                built_in_recipes()
            ),
        };
        let mut recipe =
            if coinboot::is_recipe(&file) { coinboot::load(&file, context)? } else { file.toml()? };
        recipe.files.add(&recipe.file_specs, &file, context)?;
        recipe.name = origin.name.clone().unwrap_or(recipe.name);
        recipe.depends = origin.depends.clone().unwrap_or(recipe.depends);
        recipe
            .set(&origin.parameters)
            .and_then(|()| recipe.check())
            .with_context(|| file.path.display().to_string())?;
        Ok(Self { source: file.path, ..recipe })
    }

    fn set(&mut self, parameters: &BTreeMap<String, String>) -> Result<()> {
        for (name, value) in parameters {
            let known = Vec::from_iter(self.parameters.keys().cloned());
            let Some(parameter) = self.parameters.get_mut(&name.to_lowercase()) else {
                bail!(
                    "it has no parameter {name:?}; it takes {}",
                    if known.is_empty() { "none".into() } else { known.join(", ") }
                );
            };
            parameter.clone_from(value);
        }
        Ok(())
    }

    fn check(&self) -> Result<()> {
        ensure!(
            self.run.is_some()
                || !self.files.is_empty()
                || !self.delete.is_empty()
                || !self.enable.is_empty()
                || !self.depends.is_empty(),
            "the recipe changes nothing; give it `run`, `[[files]]`, `delete`, `enable` or `depends`"
        );
        for name in self.parameters.keys() {
            ensure!(
                is_variable_name(name) && *name == name.to_lowercase(),
                "{name:?} cannot name a parameter; use small letters, digits and _"
            );
        }
        for (index, part) in self.parts.iter().enumerate() {
            ensure!(
                self.parts[..index].iter().all(|other| other.name != part.name),
                "part {} is listed twice",
                part.name
            );
        }
        Ok(())
    }

    pub fn is_built_in(&self) -> bool {
        BUILT_IN.iter().any(|(name, _)| self.source.as_os_str() == *name)
    }

    /// The directory whose contents stand for the root's.
    pub fn top(&self) -> &'static Path {
        Path::new(match self.pack {
            Pack::Changes => "/",
            Pack::Destdir => "/rigboot-destdir",
        })
    }
}
