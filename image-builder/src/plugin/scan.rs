//! Looks through a plugin's files before they are packed, for what would fail on a node.

use std::collections::{BTreeMap, BTreeSet};
use std::io::BufReader;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rigboot_formats::image::Image;
use rigboot_formats::megabytes;
use rigboot_formats::plugin::budget::{Budget, Limits};
use rigboot_formats::plugin::{
    ArchiveMember, MemberKind, Plugin, PluginInfo, PluginManifest, Subtrees, archive,
};
use rigboot_plugins::nvidia;

use super::pack::Members;
use crate::image::listing::ImageListing;
use crate::kernel_module::{KernelModule, firmware_paths, module_name};
use crate::{BuildContext, elf};

const UNIT_DIRECTORIES: [&str; 3] =
    ["etc/systemd/system", "usr/lib/systemd/system", "usr/local/lib/systemd/system"];

/// Modules may be compressed a second time, inside the archive.
const MAX_MODULE_BYTES: u64 = 4_000_000_000;
/// This limits the names of libraries, modules and firmware that a plugin's files hold.
const MAX_NAME_BYTES: usize = 16_000_000;

pub struct ModuleFacts {
    pub name: String,
    /// The kernel that the module was compiled for.
    kernel: Option<String>,
    pub needs_signing: bool,
}

#[derive(Default)]
pub struct ContentScan {
    pub members: Vec<ArchiveMember>,
    pub modules: BTreeMap<PathBuf, ModuleFacts>,
    /// The libraries that its programs load.
    pub libraries: BTreeSet<String>,
    /// The firmware that its modules may ask for.
    firmware: BTreeSet<String>,
    /// The newest C library that a program needs, and that program.
    newest_glibc: Option<(elf::GlibcVersion, PathBuf)>,
    module_bytes: u64,
    name_bytes: usize,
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

/// Each name counts with the byte that ends it in its file.
fn bytes_of<'a>(names: impl IntoIterator<Item = &'a String>) -> usize {
    names.into_iter().map(|name| name.len() + 1).sum()
}

impl ContentScan {
    pub fn of(members: &Members<'_>, context: &BuildContext) -> Result<Self> {
        let (mut scan, mut budget) = (Self::default(), Budget::new(Limits::BUILT_PLUGIN));
        let spool = context.data.cache();
        members(&mut |member, data| {
            budget.add_member(member)?;
            let path = &member.path;
            scan.driver.add_file(path);
            if KernelModule::is_module(member) {
                let module = KernelModule::read(data, &spool)
                    .with_context(|| format!("cannot read {path:?}"))?;
                scan.add_module(path, &module);
            } else {
                scan.add_program(path, elf::Needs::read(data, &spool)?);
            }
            ensure!(
                scan.module_bytes <= MAX_MODULE_BYTES,
                "its kernel modules unpack to more than the limit of {}",
                megabytes(MAX_MODULE_BYTES)
            );
            ensure!(
                scan.name_bytes <= MAX_NAME_BYTES,
                "the names of the libraries and firmware that it needs come to more than the limit of {}",
                megabytes(MAX_NAME_BYTES as u64)
            );
            scan.members.push(member.clone());
            Ok(())
        })?;
        Ok(scan)
    }

    fn add_module(&mut self, path: &Path, module: &KernelModule) {
        let name =
            module.field("name").pop().unwrap_or_else(|| module_name(&path.to_string_lossy()));
        module.field("version").iter().for_each(|version| self.driver.add_module(&name, version));
        let kernel: Option<String> =
            module.field("vermagic").pop().and_then(|magic| Some(magic.split(' ').next()?.into()));
        let firmware = module.field("firmware");
        self.module_bytes += module.size();
        self.name_bytes += bytes_of(firmware.iter().chain(&kernel).chain([&name]));
        self.firmware.extend(firmware);
        let needs_signing = module.needs_signing();
        self.modules.insert(path.into(), ModuleFacts { name, kernel, needs_signing });
    }

    fn add_program(&mut self, path: &Path, elf::Needs { glibc, libraries }: elf::Needs) {
        self.name_bytes += bytes_of(&libraries);
        self.libraries.extend(libraries);
        if glibc > self.newest_glibc.as_ref().map(|(version, _)| *version) {
            self.newest_glibc = glibc.zip(Some(path.into()));
        }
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
        if let Some((version, path)) = &self.newest_glibc {
            version.check(path, &libc6)?;
        }

        let mut listing = ImageListing::of(image, context)?;
        listing.delete(&Subtrees::of(&manifest.deletions));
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
        let wanted = self.firmware.iter();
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
