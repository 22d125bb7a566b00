//! A plugin recipe, read from TOML.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use rigboot_formats::Name;
use rigboot_formats::pci::PciMatch;
use rigboot_formats::plugin::checked_path;
use rigboot_formats::text::TextFile;
use rigboot_formats::version::V1;
use serde::{Deserialize, Serialize};
use toml::Spanned;

use crate::Workshop;
use crate::exclusions::Rule;
use crate::files::{FileSpec, Files, merged_usr};

pub const BUILT_IN: [(&str, &str); 2] = [
    ("amdgpu", include_str!("../../../plugins/amdgpu/recipe.toml")),
    ("pog-miner", include_str!("../../../plugins/pog-miner/recipe.toml")),
];

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Recipe {
    #[serde(default)]
    format: V1,
    pub name: Name,
    pub version: String,
    #[serde(default)]
    pub description: String,
    #[serde(default)]
    pub depends: Vec<Name>,
    #[serde(default)]
    pub pci: Vec<PciMatch>,
    #[serde(default)]
    pub exclude: Vec<Rule>,
    #[serde(default)]
    pub delete: Vec<Deletion>,
    pub run: Option<String>,
    #[serde(default, skip_serializing)]
    files: Vec<Spanned<FileSpec>>,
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

impl Recipe {
    /// `reference` is a built-in recipe's name, a file, or a directory with a `recipe.toml`.
    pub fn load(reference: &Path, shop: &Workshop) -> Result<(Self, Files)> {
        let file = match BUILT_IN.iter().find(|(name, _)| reference.as_os_str() == *name) {
            Some((_, text)) => TextFile::decode(reference, text.as_bytes())?,
            None if reference.is_dir() => TextFile::read(&reference.join("recipe.toml"))?,
            None if reference.exists() => TextFile::read(reference)?,
            None => bail!(
                "there is no recipe {}; name a file, or one of: {}",
                reference.display(),
                BUILT_IN.map(|(name, _)| name).join(", ")
            ),
        };
        let recipe: Self = file.toml()?;
        ensure!(
            recipe.run.is_some() || !recipe.files.is_empty() || !recipe.delete.is_empty(),
            "{}: the recipe changes nothing; give it `run`, `delete` or `[[files]]`",
            file.path.display()
        );
        let mut files = Files::default();
        files.add(&recipe.files, &file, shop)?;
        Ok((recipe, files))
    }
}
