//! Plugins: file changes that a node applies to its root before systemd starts.

pub mod archive;
pub mod budget;
mod built;
mod member;
mod path_sets;
mod tar_reader;
pub mod uses;

use std::collections::BTreeMap;

use anyhow::{Result, bail};
pub use built::{BuiltPlugin, PluginOrigin, SigningKey};
pub use member::{ArchiveMember, MOUNT_POINTS, MemberKind, checked_path};
pub use path_sets::{Folders, Subtrees};
use serde::{Deserialize, Serialize};
pub use tar_reader::{TarEntry, each_entry, each_member};

use crate::image::Image;
use crate::pci::{self, PciDevice, PciMatch};
use crate::version::V1;
use crate::{Blob, Hash, Name, dpkg};

/// This much of a node's RAM must stay free for systemd and the agent to start.
pub const RESERVED_MEMORY_BYTES: u64 = 100_000_000;

/// The reason why a plugin does not fit, where there is no record of what it uses.
pub const OTHER_IMAGE: &str = "it was built on an image with other packages, modules or files";

/// What is needed to choose a plugin and to check that it fits, without fetching it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PluginInfo {
    pub format: V1,
    pub name: Name,
    pub version: String,
    pub description: String,
    pub needs: Needs,
    pub depends: Vec<Name>,
    /// The devices that call for the plugin. An empty list means every node.
    pub pci: Vec<PciMatch>,
    /// The devices that the plugin's driver claims to support, if it has such a list.
    pub supports: Vec<PciMatch>,
    /// The plugin whose recipe also made this one.
    pub part_of: Option<Name>,
    /// Modules that a kernel under Secure Boot refuses.
    pub unsigned_modules: Vec<String>,
    /// Versions of what its build installed or downloaded, by package name.
    pub packages: BTreeMap<String, String>,
    /// The sum of [`ArchiveMember::footprint`].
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
            supports: Vec::new(),
            part_of: None,
            unsigned_modules: Vec::new(),
            packages: BTreeMap::new(),
            unpacked_size: 0,
        }
    }

    /// Whether this device calls for the plugin, and is not on its driver's list.
    pub fn disowns(&self, device: &PciDevice) -> bool {
        !self.supports.is_empty()
            && pci::covers(&self.pci, device)
            && !pci::covers(&self.supports, device)
    }

    /// Checks that the plugin fits `image` and `others`, the plugins that a node applies with it.
    pub fn check_fit<'a>(
        &self,
        image: &Image,
        others: impl IntoIterator<Item = &'a Plugin>,
    ) -> Result<()> {
        self.needs.check(&image.kernel_release, image.base)?;
        for other in others {
            if self
                .needs
                .plugins
                .get(&other.info.name)
                .is_some_and(|hash| *hash != other.archive.hash)
            {
                bail!("it was built on another build of plugin {}", other.info.name);
            }
        }
        Ok(())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Needs {
    pub kernel: Option<String>,
    /// The [`crate::image::Image::base`] that the plugin was built on. In a release, it is the one
    /// that the head has found the plugin to fit.
    pub base: Option<Hash>,
    /// The archive hashes of the dependencies that the plugin was built on.
    pub plugins: BTreeMap<Name, Hash>,
}

impl Needs {
    pub fn check(&self, kernel_release: &str, base: Hash) -> Result<()> {
        if let Some(wanted) = self.kernel.as_ref().filter(|wanted| *wanted != kernel_release) {
            bail!("it was built for kernel {wanted}, not {kernel_release}");
        }
        if self.base.is_some_and(|wanted| wanted != base) {
            bail!(OTHER_IMAGE);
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

impl Plugin {
    /// Returns the plugin as a release of an image with this base lists it. This checks nothing.
    pub fn moved_to(&self, base: Hash) -> Self {
        let mut moved = self.clone();
        moved.info.needs.base = self.info.needs.base.and(Some(base));
        moved
    }

    /// The RAM that a node must have free. The files may not compress on zram, so they count in full.
    pub fn memory_to_unpack(&self) -> u64 {
        let unpacked = self.info.unpacked_size;
        let window = unpacked.min(archive::WINDOW_BYTES);
        self.archive.size.saturating_add(window).saturating_add(unpacked)
    }
}

/// The first member of an archive.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PluginManifest {
    #[serde(flatten)]
    pub info: PluginInfo,
    /// Paths to remove, with all below them, before the members are placed.
    pub deletions: Vec<String>,
    pub dpkg: dpkg::Changes,
    /// Changes to files such as `etc/passwd`, by path. They merge with other plugins'.
    pub records: BTreeMap<String, RecordChanges>,
    /// Units for `systemctl enable`.
    pub enable: Vec<String>,
    /// Without this, a plugin that names a base fits no other.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uses: Option<uses::Uses>,
}

impl From<PluginInfo> for PluginManifest {
    fn from(info: PluginInfo) -> Self {
        Self {
            info,
            deletions: Vec::new(),
            dpkg: Default::default(),
            records: BTreeMap::new(),
            enable: Vec::new(),
            uses: None,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecordChanges {
    /// Whole records, new or changed.
    pub set: Vec<String>,
    /// Whole records that apply only if no record has the same key.
    pub offered: Vec<String>,
    /// The keys of the records to remove.
    pub removed: Vec<String>,
}
