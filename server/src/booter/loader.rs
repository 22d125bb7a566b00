//! Chooses a node's loader, for each kind of firmware.

use rigboot_formats::image::{
    BIOS_LOADER, BIOS_LOADER_WITH_DRIVERS, SHIM, UEFI_LOADER, UEFI_LOADER_WITH_DRIVERS,
};

use super::decision::{SettingsByScope, wanted_release};
use super::inputs::BootInputs;
use crate::config::Loader;

pub struct LoaderChoice {
    pub bios: String,
    pub uefi: String,
    /// This is the name of the operator's own file, which one of the two above is.
    pub own: Option<String>,
    /// A BIOS whose NIC has an iPXE of its own must load ours all the same.
    pub replace_ipxe_rom: bool,
    why: String,
}

impl LoaderChoice {
    pub fn reason(&self) -> String {
        format!("loader {} under BIOS, and {} under UEFI: {}", self.bios, self.uefi, self.why)
    }
}

pub fn choose_loader(inputs: &BootInputs) -> LoaderChoice {
    let settings = SettingsByScope::of(inputs, &inputs.group());
    let (loader, mut why) = match settings.narrowest(|own| own.loader.clone()) {
        Some((loader, scope)) => (loader, format!("set by {scope}")),
        None => (Loader::Auto, "the usual ones".into()),
    };
    let ipxe_pending = inputs.flags.ipxe_pending;
    let release_has = |name| {
        wanted_release(inputs)
            .is_ok_and(|release| release.contents.image.loaders.contains_key(name))
    };
    let (bios, uefi) = match &loader {
        // Secure Boot looks like any UEFI in DHCP. It fetches iPXE, and refuses to start it.
        Loader::Auto if ipxe_pending => {
            why = "it once fetched iPXE and never started it".into();
            (None, SHIM)
        }
        Loader::Auto | Loader::Snponly => (None, UEFI_LOADER),
        Loader::Undionly => (Some(BIOS_LOADER), UEFI_LOADER),
        Loader::Ipxe => (
            Some(BIOS_LOADER_WITH_DRIVERS).filter(|name| release_has(*name)),
            UEFI_LOADER_WITH_DRIVERS,
        ),
        Loader::Shim => (None, SHIM),
        Loader::Own(name) if inputs.site.config.own_loaders.is_for_uefi(name) => {
            (None, name.as_str())
        }
        Loader::Own(name) => (Some(name.as_str()), UEFI_LOADER),
    };
    LoaderChoice {
        // Once our iPXE is fetched, the iPXE that asks next is ours, so the replacement cannot loop.
        replace_ipxe_rom: bios.is_some() && !ipxe_pending,
        bios: bios.unwrap_or(BIOS_LOADER).into(),
        uefi: uefi.into(),
        own: if let Loader::Own(name) = loader { Some(name) } else { None },
        why,
    }
}
