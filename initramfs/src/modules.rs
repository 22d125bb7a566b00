//! Loads modules in stage 1, from the builder's list. kmod would bring 6 MB of OpenSSL along.

use std::collections::HashSet;
use std::ffi::CStr;
use std::fs::{self, File};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::kmod::{ModuleInitFlags, finit_module};
use rigboot_delivery::files;
use rigboot_formats::image::{Module, Stage1Settings};
use rigboot_formats::node_paths;

use crate::console;

/// `MODULE_INIT_COMPRESSED_FILE`, which nix does not name.
const KERNEL_DECOMPRESSES: ModuleInitFlags = ModuleInitFlags::from_bits_retain(4);

pub struct ModuleLoader<'a> {
    modules: &'a [Module],
    /// The directory at which the modules' paths start.
    top: &'a str,
    loaded_files: HashSet<&'a str>,
    seen_devices: HashSet<String>,
}

pub fn fits_any(aliases: &[String], request: &str) -> bool {
    aliases.iter().any(|alias| {
        // Most aliases fail on their literal start, so their patterns need not be compiled.
        let literal = alias.split(['*', '?', '[']).next().unwrap_or_default();
        request.starts_with(literal)
            && glob::Pattern::new(alias).is_ok_and(|alias| alias.matches(request))
    })
}

fn provides(module: &Module, request: &str) -> bool {
    module.name == request.replace('-', "_") || fits_any(&module.aliases, request)
}

/// Returns the alias of each device on these buses.
pub fn devices_on(buses: &[&str]) -> Vec<String> {
    let lists = buses.iter().flat_map(|bus| fs::read_dir(format!("/sys/bus/{bus}/devices")));
    let aliases = lists.flatten().flatten().map(|device| device.path().join("modalias"));
    aliases.flat_map(fs::read_to_string).map(|alias| alias.trim().to_owned()).collect()
}

/// A small stage 1 lists all boot modules, and holds the files of few.
fn is_under(top: &str, module: &Module) -> bool {
    module.files.iter().all(|path| Path::new(&format!("{top}{path}")).exists())
}

fn insert(path: &str, parameters: &CStr) -> Result<()> {
    let flags = if path.ends_with(".ko") { ModuleInitFlags::empty() } else { KERNEL_DECOMPRESSES };
    match finit_module(File::open(path)?, parameters, flags) {
        Ok(()) | Err(Errno::EEXIST) => Ok(()),
        Err(error) => Err(error).with_context(|| format!("cannot load {path}")),
    }
}

impl<'a> ModuleLoader<'a> {
    pub fn new(modules: &'a [Module]) -> Self {
        Self::under("", modules)
    }

    pub fn under(top: &'a str, modules: &'a [Module]) -> Self {
        Self { modules, top, loaded_files: HashSet::new(), seen_devices: HashSet::new() }
    }

    pub fn has_all_drivers(&self) -> bool {
        self.modules.iter().all(|module| is_under(self.top, module))
    }

    /// Loads whatever serves a name or an alias.
    pub fn load(&mut self, request: &str) -> Result<()> {
        self.load_with(request, c"")
    }

    pub fn load_with(&mut self, request: &str, parameters: &CStr) -> Result<()> {
        for module in self
            .modules
            .iter()
            .filter(|module| provides(module, request) && is_under(self.top, module))
        {
            for path in module.files.iter().filter(|path| self.loaded_files.insert(path)) {
                let file = path.rsplit('/').next().unwrap_or_default().replace('-', "_");
                let path = &format!("{}{path}", self.top);
                if file.starts_with(&format!("{}.", module.name)) {
                    insert(path, parameters)?;
                } else {
                    // A soft dependency may not suit this processor; a hard one fails the module.
                    let _ = insert(path, c"");
                }
            }
        }
        Ok(())
    }

    /// Loads drivers for the devices that have appeared since the last call.
    pub fn probe(&mut self) {
        for alias in devices_on(&["pci", "virtio", "usb", "hid", "auxiliary"]) {
            if self.seen_devices.insert(alias.clone())
                && let Err(error) = self.load(&alias)
            {
                console::alert(&format!("{error:#}"));
            }
        }
    }
}

pub fn answer_kernel(request: &str) -> ExitCode {
    let load = |settings: Stage1Settings| ModuleLoader::new(&settings.modules).load(request);
    files::read_json(node_paths::STAGE1_SETTINGS)
        .and_then(load)
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_driver_is_found_by_its_name_or_a_devices_alias() {
        let aliases = ["pci:v000010ECd00008168sv*sd*bc*sc*i*", "usb:v0BDAp815[23]d*"]
            .map(String::from)
            .into();
        let module = Module { name: "some_nic".into(), aliases, files: vec![] };
        assert!(provides(&module, "some-nic"));
        assert!(provides(&module, "pci:v000010ECd00008168sv00001043sd00008677bc02sc00i00"));
        assert!(provides(&module, "usb:v0BDAp8153d3000"));
        assert!(!provides(&module, "pci:v000010ECd00008169sv00001043sd00008677bc02sc00i00"));
    }
}
