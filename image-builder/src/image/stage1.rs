//! Packs stage 1 whole, and in parts from which the head makes a small one for each NIC.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::Result;
use rigboot_formats::Blob;
use rigboot_formats::image::{
    DeviceId, Module, NETCONSOLE_MODULE, NicDriver, SQUASHFS_MODULES, Stage1Settings, VLAN_MODULE,
};

use super::initramfs;
use super::modules::ModuleTree;
use crate::build_context::{BuildContext, ScratchDir};
use crate::kernel_module::module_name;

/// virtio_net names no PCI device, since it sits on the bus that virtio_pci makes.
const VIRTIO_NICS: [&str; 2] = ["1af41000", "1af41041"];

pub struct Stage1 {
    pub whole: Blob,
    pub core: Blob,
    pub nic_drivers: Vec<NicDriver>,
}

fn files_of(modules: &[&Module]) -> BTreeSet<String> {
    modules.iter().flat_map(|module| module.files.clone()).collect()
}

pub fn pack(
    tree: &ModuleTree<'_>,
    settings: &Stage1Settings,
    busybox: &Path,
    context: &BuildContext,
    scratch: &ScratchDir,
) -> Result<Stage1> {
    let [core, part, shell, whole] =
        ["core", "drivers", "shell", "stage1"].map(|name| scratch.join(name));
    // This closure returns the firmware that the image lacks.
    let write_part = |modules: &[&Module]| -> Result<BTreeSet<String>> {
        let mut files = files_of(modules);
        let (firmware, absent) = tree.firmware_for(files.iter())?;
        files.extend(firmware);
        initramfs::write_drivers(tree.root, &files, &part).map(|()| absent)
    };
    let (in_core, drivers): (Vec<_>, Vec<_>) = settings.modules.iter().partition(|module| {
        SQUASHFS_MODULES.contains(&module.name.as_str())
            || [NETCONSOLE_MODULE, VLAN_MODULE].contains(&module.name.as_str())
    });
    let mut nic_drivers = Vec::new();
    for driver in &drivers {
        let devices = nics_of(driver);
        if !devices.is_empty() {
            write_part(&with_companions(driver, &drivers))?;
            let archive = context.artifacts.add_file(&part)?;
            nic_drivers.push(NicDriver { name: driver.name.clone(), devices, archive });
        }
    }
    context.warn_of_firmware("the boot modules", &write_part(&drivers)?);
    initramfs::write_core(tree.root, settings, &files_of(&in_core), &core)?;
    initramfs::write_shell(tree.root, busybox, &shell)?;
    fs::write(&whole, [fs::read(&core)?, fs::read(&part)?, fs::read(&shell)?].concat())?;
    let store = &context.artifacts;
    Ok(Stage1 { whole: store.add_file(&whole)?, core: store.add_file(&core)?, nic_drivers })
}

fn own_file(module: &Module) -> Option<&String> {
    module.files.iter().find(|path| module_name(path) == module.name)
}

/// For a USB adapter iPXE may name the USB controller, which therefore must not count.
fn nics_of(module: &Module) -> Vec<DeviceId> {
    if module.name == "virtio_net" {
        return VIRTIO_NICS.iter().filter_map(|id| id.parse().ok()).collect();
    }
    let id = |alias: &String| {
        let (vendor, rest) = alias.strip_prefix("pci:v0000")?.split_once("d0000")?;
        format!("{vendor}{}", rest.get(..4)?).parse().ok()
    };
    let is_nic = own_file(module).is_some_and(|path| !path.contains("/drivers/usb/"));
    BTreeSet::from_iter(module.aliases.iter().filter(|_| is_nic).filter_map(id))
        .into_iter()
        .collect()
}

/// Some drivers come in two halves: mlx4_core takes the card, and mlx4_en makes it a NIC.
fn with_companions<'a>(driver: &'a Module, all: &[&'a Module]) -> Vec<&'a Module> {
    let builds_on_it = |other: &&Module| {
        nics_of(other).is_empty() && own_file(driver).is_some_and(|own| other.files.contains(own))
    };
    all.iter().copied().filter(builds_on_it).chain([driver]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn module(name: &str, aliases: &[&str], files: &[&str]) -> Module {
        let strings = |list: &[&str]| list.iter().map(ToString::to_string).collect();
        Module { name: name.into(), aliases: strings(aliases), files: strings(files) }
    }

    #[test]
    fn a_card_gets_both_halves_of_its_driver_and_a_usb_controller_is_no_nic() {
        let ids = ["pci:v000015B3d00001003sv*sd*bc*sc*i*", "pci:v000015B3d*sv*sd*bc02sc*i*"];
        let core = module("mlx4_core", &ids, &["/net/mlx4_core.ko"]);
        let half =
            module("mlx4_en", &["auxiliary:mlx4_core.eth"], &["/net/mlx4_core.ko", "/net/en.ko"]);
        let usb =
            module("xhci_pci", &["pci:v00001912d00000014sv*"], &["/k/drivers/usb/xhci-pci.ko"]);
        assert_eq!(nics_of(&core), ["15b31003".parse().unwrap()]);
        assert_eq!(nics_of(&usb), []);
        let names =
            with_companions(&core, &[&core, &half, &usb]).into_iter().map(|module| &module.name);
        assert_eq!(Vec::from_iter(names), ["mlx4_en", "mlx4_core"]);
    }
}
