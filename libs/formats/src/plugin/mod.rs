//! Plugins: file changes that a node applies to its root before systemd starts.

pub mod archive;
mod member;
mod tar_reader;

use anyhow::{Result, bail};
pub use member::{Kind, Member, checked_path};
use serde::{Deserialize, Serialize};
pub use tar_reader::each_member;

use crate::pci::PciMatch;
use crate::version::V1;
use crate::{Blob, Hash, Name, dpkg};

/// What is needed to choose a plugin and to check that it fits, without fetching it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PluginInfo {
    pub format: V1,
    pub name: Name,
    pub version: String,
    pub description: String,
    pub needs: Needs,
    pub depends: Vec<Name>,
    /// Empty means every node.
    pub pci: Vec<PciMatch>,
    /// The sum of [`Member::footprint`].
    pub unpacked_size: u64,
}

impl PluginInfo {
    pub fn new(name: Name, version: &str) -> Self {
        Self {
            format: V1,
            name,
            version: version.into(),
            description: String::new(),
            needs: Needs::default(),
            depends: Vec::new(),
            pci: Vec::new(),
            unpacked_size: 0,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Needs {
    pub kernel: Option<String>,
    /// See [`crate::image::Image::base`].
    pub base: Option<Hash>,
}

impl Needs {
    pub fn check(&self, kernel_release: &str, base: Hash) -> Result<()> {
        if let Some(wanted) = self.kernel.as_ref().filter(|wanted| *wanted != kernel_release) {
            bail!("it was built for kernel {wanted}, not {kernel_release}; build it again");
        }
        if self.base.is_some_and(|wanted| wanted != base) {
            bail!("it was built on an image with other packages, modules or files; build it again");
        }
        Ok(())
    }
}

/// A built plugin, as the artifact store and releases list it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plugin {
    #[serde(flatten)]
    pub info: PluginInfo,
    pub archive: Blob,
}

/// The first member of an archive.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    #[serde(flatten)]
    pub info: PluginInfo,
    /// Paths to remove, with all below them, before the members are placed.
    pub deletions: Vec<String>,
    pub dpkg: dpkg::Changes,
}
