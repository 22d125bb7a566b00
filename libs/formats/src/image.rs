//! What an image build yields, and what it tells its own stage 1.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use crate::plugin::uses::ImageContents;
use crate::version::V1;
use crate::{Blob, Hash, Hex, Name};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Image {
    pub format: V1,
    pub name: Name,
    /// The kernel's release, as `uname -r` prints it.
    pub kernel_release: String,
    /// Identifies the packages, modules and files that container-built plugins rely on.
    pub base: Hash,
    pub root_mode: RootMode,
    pub kernel: Blob,
    /// Stage 1 with all boot modules.
    pub stage1: Blob,
    /// Stage 1 without the drivers and the rescue shell.
    pub stage1_core: Blob,
    pub nic_drivers: Vec<NicDriver>,
    /// The root file system, as a SquashFS.
    pub root: Blob,
    pub root_unpacked_size: u64,
    /// Archives of modules and firmware, by name. A node fetches those that its devices call for.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub driver_packs: BTreeMap<String, Blob>,
    /// A tar of initramfs archives, each with the microcode for the CPUs that its name stands for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub microcode: Option<Blob>,
    /// Boot loaders by the file name that firmware asks for.
    pub loaders: BTreeMap<String, Blob>,
    /// Versions by package name.
    pub packages: BTreeMap<String, String>,
    /// What the image's init can do beyond the first release's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub features: Vec<String>,
}

/// The init shows its machine's TPM and serial numbers when it registers.
pub const SHOWS_IDENTITY: &str = "identity";
/// The init gives a private file its mode.
pub const KEEPS_FILE_MODES: &str = "file-modes";
/// The image mounts volumes, and has `rigboot-run`.
pub const MOUNTS_VOLUMES: &str = "volumes";
/// The agent fetches the users and the storage, and again when the head says that they have changed.
pub const FOLLOWS_TEAM: &str = "team";
/// The init boots on a tagged VLAN, and sets up bonds, VLANs and further ports.
pub const SETS_UP_INTERFACES: &str = "interfaces";
/// The init places the operator's symbolic links.
pub const PLACES_LINKS: &str = "links";
/// An image that is built today has these features.
pub const FEATURES: [&str; 6] = [
    SHOWS_IDENTITY,
    KEEPS_FILE_MODES,
    MOUNTS_VOLUMES,
    FOLLOWS_TEAM,
    SETS_UP_INTERFACES,
    PLACES_LINKS,
];

/// An initramfs archive with one driver and its firmware, to follow stage 1's core.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NicDriver {
    pub name: String,
    pub devices: Vec<DeviceId>,
    pub archive: Blob,
}

/// A PCI vendor and device, two bytes each.
pub type DeviceId = Hex<4>;

/// A processor's family, model and stepping, as CPUID's leaf 1 gives them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CpuSignature(pub u32);

impl CpuSignature {
    pub fn new(family: u8, model: u8, stepping: u8) -> Self {
        let [family, model, stepping] = [family, model, stepping].map(u32::from);
        let base = family.min(15);
        Self(
            (family - base) << 20
                | (model >> 4) << 16
                | base << 8
                | (model & 15) << 4
                | stepping & 15,
        )
    }

    /// Returns the names that the CPU's part of [`Image::microcode`] may have, best first. Intel
    /// publishes a file for each stepping, and AMD one for each family.
    pub fn microcode_names(self) -> [String; 2] {
        let field = |shift: u32, mask: u32| (self.0 >> shift) & mask;
        let family = field(8, 15) + field(20, 255);
        let model = field(16, 15) << 4 | field(4, 15);
        [format!("{family:02x}-{model:02x}-{:02x}", field(0, 15)), format!("{family:02x}")]
    }
}

pub const BIOS_LOADER: &str = "undionly.kpxe";
pub const BIOS_LOADER_WITH_DRIVERS: &str = "ipxe.pxe";
/// This archive is kept and served beside the loaders, as iPXE's licence asks.
pub const IPXE_SOURCE: &str = "ipxe-source.tar.xz";
/// This loader uses the firmware's NIC driver. `ipxe.efi` brings its own drivers, which hang on
/// some cards.
pub const UEFI_LOADER: &str = "snponly.efi";
pub const UEFI_LOADER_WITH_DRIVERS: &str = "ipxe.efi";
pub const SHIM: &str = "shimx64.efi";
/// The name under which shim asks for its next stage.
pub const GRUB: &str = "grubx64.efi";

/// The record of an image's last build. It lies beside the manifest, so that no release holds a
/// path, and no node fetches the list of files.
#[derive(Serialize, Deserialize)]
pub struct ImageOrigin {
    pub format: V1,
    /// An absolute path, or `default`.
    pub profile: std::path::PathBuf,
    #[serde(default)]
    pub contents: Option<ImageContents>,
}

impl Image {
    pub fn has_feature(&self, feature: &str) -> bool {
        self.features.iter().any(|own| own == feature)
    }

    pub fn blobs(&self) -> impl Iterator<Item = Blob> {
        [self.kernel, self.stage1, self.stage1_core, self.root]
            .into_iter()
            .chain(self.nic_drivers.iter().map(|driver| driver.archive))
            .chain(self.driver_packs.values().copied())
            .chain(self.microcode)
            .chain(self.loaders.values().copied())
    }

    /// The archives that, joined, are the smallest stage 1 that is sure to drive this NIC.
    pub fn stage1_for(&self, nic: Option<DeviceId>) -> Vec<Blob> {
        let fits = |driver: &&NicDriver| nic.is_some_and(|nic| driver.devices.contains(&nic));
        let drivers = self.nic_drivers.iter().filter(fits).map(|driver| driver.archive);
        let parts = Vec::from_iter([self.stage1_core].into_iter().chain(drivers));
        if parts.len() > 1 { parts } else { vec![self.stage1] }
    }

    /// The most that a node fetches before its driver packs and plugins, without its microcode.
    pub fn boot_size(&self) -> u64 {
        self.kernel.size.saturating_add(self.stage1.size).saturating_add(self.root.size)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RootMode {
    /// The SquashFS mounted in place, under a writable layer on zram.
    #[default]
    Overlay,
    /// The whole tree copied onto zram, and the SquashFS freed.
    Zram,
}

impl fmt::Display for RootMode {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(match self {
            Self::Overlay => "overlay",
            Self::Zram => "zram",
        })
    }
}

impl FromStr for RootMode {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_ascii_lowercase().as_str() {
            "overlay" => Ok(Self::Overlay),
            "zram" => Ok(Self::Zram),
            _ => bail!("{text:?} is no kind of root; use \"overlay\" or \"zram\""),
        }
    }
}

crate::serde_as_string!(RootMode);

/// The builder writes these settings for the init of the same build, so they need no version.
#[derive(Debug, Serialize, Deserialize)]
pub struct Stage1Settings {
    pub root_mode: RootMode,
    pub root_unpacked_size: u64,
    pub modules: Vec<Module>,
    /// The modules whose files are in the SquashFS.
    pub root_modules: Vec<Module>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Module {
    pub name: String,
    /// Shell patterns for the devices and features that it serves.
    pub aliases: Vec<String>,
    /// The files of the module's dependencies and of the module itself, in loading order.
    pub files: Vec<String>,
}

/// The shell patterns for the devices that each driver pack serves, by the pack's name.
pub type DriverPackAliases = BTreeMap<String, Vec<String>>;

pub const NETCONSOLE_MODULE: &str = "netconsole";
pub const VLAN_MODULE: &str = "8021q";
/// The modules that stage 1 loads by name to mount the SquashFS.
pub const SQUASHFS_MODULES: [&str; 2] = ["loop", "squashfs"];
/// The modules that stage 1 then loads from the SquashFS, so that the head need not send them.
pub const WRITABLE_ROOT_MODULES: [&str; 3] = ["zram", "ext4", "overlay"];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cpu_is_named_as_its_makers_name_their_microcode() {
        // These are Kaby Lake and Zen 3, as /proc/cpuinfo describes them.
        let [intel, amd] = [CpuSignature::new(6, 158, 9), CpuSignature::new(25, 33, 0)];
        assert_eq!([intel.0, amd.0], [0x0009_06e9, 0x00a2_0f10]);
        assert_eq!(intel.microcode_names()[0], "06-9e-09");
        assert_eq!(amd.microcode_names(), ["19-21-00", "19"]);
    }
}
