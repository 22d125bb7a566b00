//! Looks through a plugin's files before they are packed, for what would fail on a node.

use std::collections::{BTreeMap, BTreeSet};
use std::io::BufReader;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rigboot_formats::image::Image;
use rigboot_formats::plugin::{
    ArchiveMember, MemberKind, Plugin, PluginInfo, PluginManifest, archive,
};
use rigboot_plugins::nvidia;

use super::pack::Members;
use crate::image::listing::ImageListing;
use crate::kernel_module::{KernelModule, firmware_paths, module_name};
use crate::{BuildContext, elf};

const UNIT_DIRECTORIES: [&str; 3] =
    ["etc/systemd/system", "usr/lib/systemd/system", "usr/local/lib/systemd/system"];

pub struct ModuleFacts {
    pub name: String,
    /// The kernel that the module was compiled for.
    kernel: Option<String>,
    firmware: Vec<String>,
    pub needs_signing: bool,
}

#[derive(Default)]
pub struct ContentScan {
    pub members: Vec<ArchiveMember>,
    pub modules: BTreeMap<PathBuf, ModuleFacts>,
    pub programs: BTreeMap<PathBuf, elf::Needs>,
    driver: nvidia::DriverVersions,
}

/// The paths in a built plugin.
pub fn paths_of(plugin: &Plugin, context: &BuildContext) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    archive::read(BufReader::new(context.artifacts.open(plugin.archive)?), |member, _| {
        paths.push(member.path);
        Ok(())
    })?;
    Ok(paths)
}

impl ContentScan {
    pub fn of(members: &Members<'_>) -> Result<Self> {
        let mut scan = Self::default();
        members(&mut |member, data| {
            let path = &member.path;
            scan.driver.add_file(path);
            if KernelModule::is_module(member) {
                let module =
                    KernelModule::read(data).with_context(|| format!("cannot read {path:?}"))?;
                let name = module
                    .field("name")
                    .pop()
                    .unwrap_or_else(|| module_name(&path.to_string_lossy()));
                module
                    .field("version")
                    .iter()
                    .for_each(|version| scan.driver.add_module(&name, version));
                let kernel = module
                    .field("vermagic")
                    .pop()
                    .and_then(|magic| Some(magic.split(' ').next()?.into()));
                let firmware = module.field("firmware");
                let needs_signing = module.needs_signing();
                scan.modules
                    .insert(path.clone(), ModuleFacts { name, kernel, firmware, needs_signing });
            } else if let Some(program) = elf::read(data)? {
                scan.programs.insert(path.clone(), elf::Needs::of(&program));
            }
            scan.members.push(member.clone());
            Ok(())
        })?;
        Ok(scan)
    }

    pub fn check(
        &self,
        manifest: &PluginManifest,
        image: &Image,
        dependencies: &[Plugin],
        context: &BuildContext,
    ) -> Result<()> {
        self.check_kernel(&image.kernel_release)?;
        let mut driver = self.driver.clone();
        manifest.info.packages.iter().for_each(|(name, version)| driver.add_package(name, version));
        let mut beside = BTreeSet::from_iter(self.members.iter().map(|member| member.path.clone()));
        for dependency in dependencies {
            beside.extend(
                paths_of(dependency, context)?.into_iter().inspect(|path| driver.add_file(path)),
            );
        }
        driver.check()?;
        // A recipe that upgrades the C library knows what it is doing.
        let libc6 =
            (manifest.dpkg.versions().remove("libc6").or(image.packages.get("libc6").cloned()))
                .context("the image has no libc6")?;
        for (path, needs) in &self.programs {
            needs.check_libc(Path::new("/").join(path).display(), &libc6)?;
        }

        let mut listing = ImageListing::of(image, context)?;
        manifest.deletions.iter().for_each(|path| listing.delete(Path::new(path)));
        self.members.iter().try_for_each(|member| listing.admit(&member.path, &member.kind))?;
        let exists =
            |path: &str| beside.contains(Path::new(path)) || listing.get(Path::new(path)).is_some();
        for unit in &manifest.enable {
            let template = unit
                .split_once('@')
                .zip(unit.rsplit_once('.'))
                .map(|((name, _), (_, kind))| format!("{name}@.{kind}"));
            let mut files = template
                .iter()
                .chain([unit])
                .flat_map(|file| UNIT_DIRECTORIES.map(|directory| format!("{directory}/{file}")));
            ensure!(
                files.any(|path| exists(&path)),
                "`enable` names {unit}, which neither it nor the image has"
            );
        }
        let wanted = self.modules.values().flat_map(|module| &module.firmware);
        let absent = wanted.filter(|name| !firmware_paths(name).iter().any(|path| exists(path)));
        context.warn_of_firmware(
            &format!("plugin {}", manifest.info.name),
            &absent.cloned().collect(),
        );
        Ok(())
    }

    fn check_kernel(&self, release: &str) -> Result<()> {
        for member in &self.members {
            let compiled_for = self.modules.get(&member.path).map(|module| module.kernel.clone());
            let path = member.path.display();
            let mut kernels =
                compiled_for.clone().flatten().into_iter().chain(member.kernel_release());
            if let Some(other) = kernels
                .find(|kernel| kernel != release)
                .filter(|_| member.kind != MemberKind::Directory)
            {
                bail!("/{path} is for kernel {other}, and the image has {release}");
            }
            ensure!(compiled_for != Some(None), "/{path} is no kernel module");
        }
        Ok(())
    }

    /// Package managers only warn when a module does not compile.
    pub fn require_modules(
        &self,
        names: &[String],
        info: &PluginInfo,
        image: &Image,
    ) -> Result<()> {
        let release = &image.kernel_release;
        let built =
            |name: &&String| self.modules.values().any(|module| module.name == module_name(name));
        if let Some(name) = names.iter().find(|name| !built(name)) {
            bail!("the recipe promises the module {name}, and built none for kernel {release}");
        }
        if let Some(package) = info
            .packages
            .keys()
            .find(|name| name.ends_with("-dkms"))
            .filter(|_| self.modules.is_empty())
        {
            bail!(
                "{package} built no module for kernel {release}; install linux-headers-$KERNEL_RELEASE with it"
            );
        }
        Ok(())
    }
}
