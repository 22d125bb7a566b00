//! What the artifact store keeps under a plugin's name.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Plugin;
use crate::Name;

/// All that one recipe made. It is one document, so that no reader sees parts of two builds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BuiltPlugin {
    #[serde(flatten)]
    pub plugin: Plugin,
    pub parts: Vec<Plugin>,
    pub origin: Origin,
}

impl BuiltPlugin {
    pub fn name(&self) -> &Name {
        &self.plugin.info.name
    }

    /// The plugin, and then its parts.
    pub fn all(&self) -> impl Iterator<Item = &Plugin> {
        std::iter::once(&self.plugin).chain(&self.parts)
    }
}

/// What it takes to build a plugin again.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    /// An absolute path, or a built-in recipe's name.
    pub source: PathBuf,
    /// Whether `source` is a finished archive and no recipe.
    pub imported: bool,
    pub image: Name,
    /// In place of the name that `source` gives.
    pub name: Option<Name>,
    /// In place of the recipe's.
    pub depends: Option<Vec<Name>>,
    pub parameters: BTreeMap<String, String>,
    pub signing: Option<SigningKey>,
}

/// Where the operator keeps the key for kernel modules. It is never copied.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SigningKey {
    pub key: PathBuf,
    pub certificate: PathBuf,
}
