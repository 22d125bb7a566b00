//! A plugin recipe, read from TOML or from Coinboot's forms.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf, absolute};

use anyhow::{Context, Result, bail, ensure};
use rigboot_formats::Name;
use rigboot_formats::environment::is_variable_name;
use rigboot_formats::pci::PciMatch;
use rigboot_formats::plugin::{PluginOrigin, checked_path};
use rigboot_formats::text::TextFile;
use rigboot_formats::version::V1;
use serde::{Deserialize, Serialize};
use toml::Spanned;

use super::session::TOOLS;
use super::{built_in, coinboot};
use crate::exclusions::PathRule;
use crate::files::{FileSpec, Files, merged_usr};
use crate::pending_build::Programs;

/// The container has the files of `inputs` here, each in a directory of its own.
const INPUTS: &str = "/tmp/rigboot/inputs";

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
    /// The parameters whose values are files of the building machine.
    #[serde(default)]
    pub inputs: Vec<String>,
    pub run: Option<String>,
    /// Scripts beside the recipe, which `run` calls by name.
    #[serde(default)]
    pub helpers: Vec<PathBuf>,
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
    /// The text of `run` and of its helpers.
    #[serde(skip)]
    pub all_scripts: String,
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
    /// A build that gives such a part no file leaves it out.
    #[serde(default)]
    pub optional: bool,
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

/// The reference is a built-in recipe's name, a file, or a directory with a `recipe.toml`.
fn read(reference: &Path) -> Result<TextFile> {
    match built_in::recipe(reference) {
        Some(text) => TextFile::decode(reference, text.as_bytes()),
        None if reference.is_dir() => TextFile::read(&absolute(reference.join("recipe.toml"))?),
        None if reference.exists() => TextFile::read(&absolute(reference)?),
        None => bail!(
            "there is no recipe {}; name a file, or one of: {}",
            reference.display(),
            built_in::names()
        ),
    }
}

/// Turns the values of `--set` into those that a later rebuild can use from any directory. `@FILE`
/// becomes the file's text, or its absolute path if the parameter is one of the recipe's `inputs`.
pub fn resolve_parameters(
    reference: &Path,
    settings: Vec<(String, String)>,
) -> Result<BTreeMap<String, String>> {
    let file = read(reference)?;
    let inputs =
        if coinboot::is_recipe(&file) { Vec::new() } else { file.toml::<Recipe>()?.inputs };
    let resolve = |(name, value): (String, String)| {
        let path = value.strip_prefix('@');
        let value = match path {
            _ if inputs.contains(&name.to_lowercase()) && !value.is_empty() => {
                absolute(path.unwrap_or(&value)).map(|path| path.display().to_string())?
            }
            Some(path) => TextFile::read(Path::new(path))?.text.trim().into(),
            None => value,
        };
        Ok((name, value))
    };
    settings.into_iter().map(resolve).collect()
}

impl Recipe {
    pub fn load(origin: &PluginOrigin, programs: &Programs) -> Result<Self> {
        let file = read(&origin.source)?;
        let mut recipe = if coinboot::is_recipe(&file) {
            coinboot::load(&file, programs)?
        } else {
            file.toml()?
        };
        recipe.files.add(&recipe.file_specs, &file, programs)?;
        recipe.name = origin.name.clone().unwrap_or(recipe.name);
        recipe.depends = origin.depends.clone().unwrap_or(recipe.depends);
        recipe
            .set(&origin.parameters)
            .and_then(|()| recipe.check())
            .and_then(|()| recipe.add_helpers(&file.path))
            .and_then(|()| recipe.add_inputs(&file.path, programs))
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

    fn add_helpers(&mut self, source: &Path) -> Result<()> {
        self.all_scripts = self.run.clone().unwrap_or_default();
        for helper in &self.helpers {
            let name = helper.file_name().context("a helper's path must end in a file's name")?;
            let text = match built_in::recipe(source).and(built_in::helper(name)) {
                Some(text) => text.into(),
                None => TextFile::read(&source.with_file_name(helper))?.text,
            };
            self.build_files.add_script(&format!("{TOOLS}/{}", name.display()), &text);
            self.all_scripts.extend(["\n", &text]);
        }
        Ok(())
    }

    /// The script and the cache see only a file's name and contents, so the file may move.
    fn add_inputs(&mut self, source: &Path, programs: &Programs) -> Result<()> {
        for name in &self.inputs {
            let value = (self.parameters.get_mut(name))
                .with_context(|| format!("`inputs` names {name:?}, which is no parameter"))?;
            if value.is_empty() {
                continue;
            }
            let file = source.with_file_name(&value);
            let file_name = file.file_name().filter(|_| file.is_file()).with_context(|| {
                format!("there is no file {}; name one with --set {name}=@FILE", file.display())
            })?;
            let inside = Path::new(INPUTS).join(name).join(file_name);
            self.build_files.add_tree(&inside, &file, programs)?;
            *value = inside.display().to_string();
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
        built_in::recipe(&self.source).is_some()
    }

    /// The directory whose contents stand for the root's.
    pub fn top(&self) -> &'static Path {
        Path::new(match self.pack {
            Pack::Changes => "/",
            Pack::Destdir => "/rigboot-destdir",
        })
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// Loads the recipe in a folder that also has `tool.sh` and `big.bin`, which is no text.
    fn load(lines: &str, settings: &[(&str, &str)]) -> Result<Recipe> {
        let folder = tempfile::tempdir()?;
        let top = folder.path();
        fs::write(top.join("recipe.toml"), format!("name = 'a'\nversion = '1'\n{lines}"))?;
        fs::write(top.join("tool.sh"), "uname\n")?;
        fs::write(top.join("big.bin"), [0, 255])?;
        let setting = |(name, value): &(&str, &str)| {
            (name.to_string(), value.replace("TOP", &top.display().to_string()))
        };
        let parameters = resolve_parameters(top, settings.iter().map(setting).collect())?;
        let origin = PluginOrigin { source: top.into(), parameters, ..PluginOrigin::default() };
        Recipe::load(&origin, &Programs(top.into()))
    }

    const TAKES_A_FILE: &str =
        "run = 'true'\ninputs = ['blob']\nparameters = { blob = '', word = '' }";

    #[test]
    fn an_input_reaches_the_script_as_a_file_and_any_other_file_as_text() {
        for value in ["@TOP/big.bin", "TOP/big.bin"] {
            let recipe = load(TAKES_A_FILE, &[("blob", value), ("word", "@TOP/tool.sh")]).unwrap();
            assert_eq!(recipe.parameters["blob"], "/tmp/rigboot/inputs/blob/big.bin");
            assert_eq!(recipe.parameters["word"], "uname");
            assert!(recipe.files.is_empty() && !recipe.build_files.is_empty());
        }
        assert!(load(TAKES_A_FILE, &[("blob", "")]).unwrap().build_files.is_empty());
    }

    #[test]
    fn an_input_or_a_helper_that_is_no_file_is_refused() {
        for (lines, value, expected) in [
            (TAKES_A_FILE, "@TOP/gone", "gone; name one with --set blob=@FILE"),
            (TAKES_A_FILE, "@TOP", "there is no file"),
            ("run = 'true'\ninputs = ['blub']\nparameters.blob = ''", "", "which is no parameter"),
            ("run = 'true'\nhelpers = ['gone.sh']\nparameters.blob = ''", "", "gone.sh"),
        ] {
            let error = load(lines, &[("blob", value)]).err().unwrap();
            assert!(format!("{error:#}").contains(expected), "{error:#}");
        }
    }

    #[test]
    fn a_helper_counts_as_a_part_of_the_script() {
        let recipe = load("run = 'tool.sh'\nhelpers = ['tool.sh']", &[]).unwrap();
        assert_eq!(recipe.all_scripts, "tool.sh\nuname\n");
    }

    #[test]
    fn every_helper_of_a_built_in_recipe_is_built_in() {
        for name in built_in::names().split(", ") {
            for helper in read(Path::new(name)).unwrap().toml::<Recipe>().unwrap().helpers {
                assert!(built_in::helper(helper.file_name().unwrap()).is_some(), "{helper:?}");
            }
        }
    }
}
