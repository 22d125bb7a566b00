//! What the artifact store keeps under a plugin's name.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Plugin;
use crate::Name;

/// A plugin and its parts, which one recipe made. They are stored as one document, so that no
/// reader sees parts of two builds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BuiltPlugin {
    #[serde(flatten)]
    pub plugin: Plugin,
    pub parts: Vec<Plugin>,
    pub origin: PluginOrigin,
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
pub struct PluginOrigin {
    /// An absolute path, or a built-in recipe's name.
    pub source: PathBuf,
    /// Whether `source` is a finished archive and not a recipe.
    pub imported: bool,
    pub image: Name,
    /// A name that overrides the one that `source` gives.
    pub name: Option<Name>,
    /// Dependencies that override the recipe's.
    pub depends: Option<Vec<Name>>,
    pub parameters: BTreeMap<String, String>,
    pub signing: Option<SigningKey>,
    /// Whether the files of a plain archive keep owners that nodes do not know.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keep_owners: bool,
}

/// The paths of the operator's key and certificate for kernel modules. The key is never copied.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SigningKey {
    pub key: PathBuf,
    pub certificate: PathBuf,
}
