//! Chooses among the kernel's modules, with the image's own `modprobe` as the authority.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use rigboot_formats::image::{
    Module, NETCONSOLE_MODULE, SQUASHFS_MODULES, VLAN_MODULE, WRITABLE_ROOT_MODULES,
};

use super::profile::{DriverPack, Modules, Profile};
use crate::compression;
use crate::exclusions::Glob;
use crate::kernel_module::{firmware_paths, module_name};
use crate::tool::Tool;

pub struct ModuleTree<'a> {
    pub root: &'a Path,
    pub release: &'a str,
}

fn boot_names(wanted: &Modules) -> BTreeSet<String> {
    wanted
        .boot
        .iter()
        .map(|word| word.0.as_str())
        .chain(SQUASHFS_MODULES)
        .chain(WRITABLE_ROOT_MODULES)
        .chain([NETCONSOLE_MODULE, VLAN_MODULE])
        .map(module_name)
        .collect()
}

impl ModuleTree<'_> {
    pub fn directory(&self) -> PathBuf {
        self.root.join("usr/lib/modules").join(self.release)
    }

    /// The files to load, in order, as paths on the node. Soft dependencies count: without
    /// `realtek`, for one, `r8169` finds no PHY.
    fn load_order(&self, names: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<Vec<String>> {
        let names = Vec::from_iter(names);
        let list = |options: &[&str]| {
            Tool::in_root(self.root, "modprobe")
                .args(["--show-depends", "--all", "--set-version", self.release])
                .args(options)
                .args(&names)
                .lines()
        };
        // An `install` rule hides a module's file, and ignoring it hides the soft dependencies.
        let lines = [list(&[])?, list(&["--ignore-install"])?].concat();
        let file = |line: &String| {
            let path = line.strip_prefix("insmod ")?.split_whitespace().next()?;
            Some(format!("/usr{}", path.trim_start_matches("/usr")))
        };
        let mut seen = BTreeSet::new();
        Ok(lines.iter().filter_map(file).filter(|path| seen.insert(path.clone())).collect())
    }

    fn paths_in(&self, index: &str) -> Result<Vec<String>> {
        let text = fs::read_to_string(self.directory().join(index))?;
        Ok(text.lines().filter_map(|line| line.split(':').next()).map(String::from).collect())
    }

    /// Returns the names of the modules that fit the patterns. Each pattern must fit one.
    fn names_like<'p>(
        &self,
        patterns: impl IntoIterator<Item = &'p Glob>,
    ) -> Result<BTreeSet<String>> {
        let all = [self.paths_in("modules.dep")?, self.paths_in("modules.builtin")?].concat();
        let mut names = BTreeSet::new();
        for pattern in patterns {
            let matches = |path: &&String| {
                let file = path.rsplit('/').next().unwrap_or(path);
                [
                    &module_name(path),
                    file.split(".ko").next().unwrap_or(file),
                    path.trim_start_matches("kernel/"),
                ]
                .iter()
                .any(|spelling| pattern.matches(spelling))
            };
            let found = Vec::from_iter(all.iter().filter(matches));
            ensure!(!found.is_empty(), "kernel {} has no module like \"{pattern}\"", self.release);
            names.extend(found.into_iter().map(|path| module_name(path)));
        }
        Ok(names)
    }

    /// A boot module that is in a driver pack leaves the root, unless `keep` names it too.
    pub fn names_for_the_root(&self, profile: &Profile) -> Result<BTreeSet<String>> {
        let packed =
            BTreeSet::from_iter(profile.drivers.values().flat_map(DriverPack::all_modules));
        Ok(&(&boot_names(&profile.modules) - &packed) | &self.names_like(&profile.modules.keep)?)
    }

    /// Returns the files of these modules, of those that they need, and of their firmware.
    pub fn with_firmware(
        &self,
        names: impl IntoIterator<Item = String>,
    ) -> Result<BTreeSet<String>> {
        let modules = BTreeSet::from_iter(self.load_order(names)?);
        Ok(&modules | &self.firmware_for(modules.iter())?.0)
    }

    /// Deletes every module that is not wanted, or needed by one that is.
    pub fn prune(&self, profile: &Profile) -> Result<()> {
        let packed = profile.drivers.values().flat_map(DriverPack::all_modules);
        let named = boot_names(&profile.modules).into_iter().chain(packed);
        let named = named.map(|name| name.parse()).collect::<Result<Vec<Glob>>>()?;
        let names = self.names_like(named.iter().chain(&profile.modules.keep))?;
        let all = self.paths_in("modules.dep")?;
        let needed: BTreeSet<String> =
            self.load_order(&names)?.iter().map(|path| module_name(path)).collect();
        for path in all.iter().filter(|path| !needed.contains(&module_name(path))) {
            fs::remove_file(self.directory().join(path))?;
        }
        Tool::new("find").arg(self.directory()).args(["-type", "d", "-empty", "-delete"]).run()
    }

    /// Decompresses the modules that every boot loads. The archive's zstd then takes the place of
    /// their xz, and unpacks faster.
    pub fn decompress_those_for_stage1(&self) -> Result<()> {
        let names =
            SQUASHFS_MODULES.iter().chain(&WRITABLE_ROOT_MODULES).chain([&NETCONSOLE_MODULE]);
        for path in BTreeSet::from_iter(self.load_order(names)?) {
            let path = self.root.join(&path[1..]);
            if path.extension().is_some_and(|extension| extension != "ko") {
                let mut plain = File::create(path.with_extension(""))?;
                std::io::copy(&mut compression::open(&path)?, &mut plain)?;
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }

    pub fn reindex(&self) -> Result<()> {
        Tool::in_root(self.root, "depmod").arg(self.release).run()
    }

    /// Returns the shell patterns for the devices and features that these modules serve.
    pub fn aliases_of<'n>(
        &self,
        names: impl IntoIterator<Item = &'n String>,
    ) -> Result<Vec<String>> {
        let names = BTreeSet::from_iter(names.into_iter().map(|name| module_name(name)));
        let own = |line: &str| {
            let (pattern, module) = line.strip_prefix("alias ")?.rsplit_once(' ')?;
            names.contains(module).then(|| pattern.to_owned())
        };
        let all = fs::read_to_string(self.directory().join("modules.alias"))?;
        Ok(all.lines().filter_map(own).collect())
    }

    /// What stage 1 needs to know to load the boot modules without `modprobe`.
    pub fn for_stage1(&self, wanted: &Modules) -> Result<Vec<Module>> {
        let describe = |name: String| -> Result<Module> {
            Ok(Module {
                aliases: self.aliases_of([&name])?,
                files: self.load_order([&name])?,
                name,
            })
        };
        boot_names(wanted).into_iter().map(describe).collect()
    }

    /// Finds the firmware that these module files may ask for. Returns the files that the root has,
    /// and the names that it lacks.
    pub fn firmware_for<'f>(
        &self,
        files: impl Iterator<Item = &'f String>,
    ) -> Result<(BTreeSet<String>, BTreeSet<String>)> {
        let mut found = BTreeSet::new();
        let mut absent = BTreeSet::new();
        let files = Vec::from_iter(files);
        if files.is_empty() {
            return Ok((found, absent));
        }
        for name in
            Tool::in_root(self.root, "modinfo").arg("--field=firmware").args(files).lines()?
        {
            match firmware_paths(&name).into_iter().find(|path| self.root.join(path).is_file()) {
                Some(path) => found.insert(format!("/{path}")),
                None => absent.insert(name),
            };
        }
        Ok((found, absent))
    }
}
