//! `rigboot image build`.

mod base;
mod driver_packs;
mod initramfs;
mod ipxe;
pub(crate) mod listing;
mod microcode;
mod modules;
mod profile;
mod root;
mod source;
mod stage1;

use std::fmt;
use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use base::Base;
use ipxe::Ipxe;
use modules::ModuleTree;
use profile::Profile;
use rigboot_delivery::files;
use rigboot_formats::image::{self, Image, ImageOrigin, Stage1Settings};
use rigboot_formats::plugin::uses::ImageContents;
use rigboot_formats::version::V1;
use rigboot_formats::{Hash, dpkg, megabytes};
use rigboot_plugins::fit::contents;
use root::SpaceUsage;
use serde::{Deserialize, Serialize};

use crate::build_context::{BuildContext, ScratchDir};
use crate::diagnosis::explain;
use crate::pending_build::{PendingBuild, Programs};
use crate::tool::{self, Tool};

/// The loaders for Secure Boot, each with its path in Debian's packages.
const SIGNED_LOADERS: [(&str, &str); 2] = [
    (image::SHIM, "usr/lib/shim/shimx64.efi.signed"),
    (image::GRUB, "usr/lib/grub/x86_64-efi-signed/grubnetx64.efi.signed"),
];

#[derive(Serialize, Deserialize)]
pub struct BuiltImage {
    pub image: Image,
    usage: SpaceUsage,
    contents: ImageContents,
}

fn buildable_profile(reference: &Path, programs: &Programs) -> Result<Profile> {
    let profile = Profile::load(reference, programs)?;
    ensure!(nix::unistd::geteuid().is_root(), "building an image needs root; run this with sudo");
    tool::require(&tool::FOR_IMAGES)?;
    Ok(profile)
}

/// Checks the profile, and only then waits for the lock.
pub fn prepare(pending: PendingBuild, profile: &Path, refresh: bool) -> Result<BuildContext> {
    let name = buildable_profile(profile, &pending.programs)?.name;
    pending.lock(Some(format!("image {name}")), refresh)
}

/// Checks the profile of every image, and only then waits for the lock.
pub fn prepare_rebuild(pending: PendingBuild) -> Result<BuildContext> {
    for Image { name, .. } in pending.artifacts.images()? {
        (pending.artifacts.image_origin(&name))
            .and_then(|origin| buildable_profile(&origin.profile, &pending.programs))
            .with_context(|| format!("image {name}"))?;
    }
    pending.lock(None, true)
}

/// `profile` is a file, or `default`. The image replaces its namesake only once it is whole.
pub async fn build(context: &BuildContext, profile: &Path) -> Result<BuiltImage> {
    try_build(context, profile).await.map_err(|error| explain(error, &context.data))
}

/// Builds every image from the profile that last made it.
pub async fn rebuild(context: &BuildContext) -> Result<Vec<BuiltImage>> {
    let images = context.artifacts.images()?;
    ensure!(!images.is_empty(), "there is no image yet; run `rigboot image build`");
    let mut all = Vec::new();
    for Image { name, .. } in images {
        let rebuilt =
            async { build(context, &context.artifacts.image_origin(&name)?.profile).await };
        all.push(rebuilt.await.with_context(|| format!("image {name}"))?);
    }
    Ok(all)
}

async fn try_build(context: &BuildContext, reference: &Path) -> Result<BuiltImage> {
    let profile = buildable_profile(reference, &context.programs)?;
    if profile.modules.boot.is_empty() {
        context.say(
            "warning: modules.boot names no NIC driver, so no node can fetch this image's root",
        );
    }
    let scratch = context.scratch()?;
    let base = Base::obtain(&profile, context, &scratch).await?;

    let key = BuildContext::cache_key(&(&profile, profile.files.fingerprint()?, &base.stamp))?;
    let intact =
        |built: &BuiltImage| built.image.blobs().all(|blob| context.artifacts.verify(blob).is_ok());
    let built = match context.cached_result(key).filter(intact) {
        Some(built) => {
            context.say(format!("image {} is up to date", profile.name));
            built
        }
        None => assemble(&profile, &base, context, &scratch)?,
    };
    context.cache_result(key, &built)?;
    ensure!(
        built.image.boot_size() <= profile.size_limit,
        "image {} is over its limit of {}; remove something, or raise size_limit_mb\n{built}",
        profile.name,
        megabytes(profile.size_limit)
    );
    let contents = Some(built.contents.clone());
    let origin = ImageOrigin { format: V1, profile: profile.origin, contents };
    context.artifacts.put_image_origin(&profile.name, &origin)?;
    context.artifacts.put_image(&built.image)?;
    Ok(built)
}

fn assemble(
    profile: &Profile,
    base: &Base,
    context: &BuildContext,
    scratch: &ScratchDir,
) -> Result<BuiltImage> {
    let ipxe = Ipxe::obtain(profile, base.extra_versions()?.get("ipxe"), context, scratch)?;
    let tree = scratch.join("root");
    Tool::new("cp").args(["--archive", "--reflink=auto"]).arg(base.root()).arg(&tree).run()?;
    base.add_nfs_helper(&tree)?;
    let modules = ModuleTree { root: &tree, release: &base.kernel_release };
    let written = root::customise(&modules, profile, context, scratch)?;
    context.say("packing stage 1");
    let (root_modules, boot_modules) = (modules.for_stage1(&profile.modules)?.into_iter())
        .partition(|module| image::WRITABLE_ROOT_MODULES.contains(&module.name.as_str()));
    let settings = Stage1Settings {
        root_mode: profile.root,
        root_unpacked_size: SpaceUsage::measure(&tree)?.total,
        modules: boot_modules,
        root_modules,
    };
    let stage1 =
        stage1::pack(&modules, &settings, &base.extra("usr/bin/busybox"), context, scratch)?;
    let driver_packs = driver_packs::split_off(&modules, profile, context, scratch)?;

    let mut packages =
        dpkg::Status::parse(&fs::read_to_string(tree.join(dpkg::STATUS_PATH))?).versions();
    packages.extend(base.extra_versions()?);
    packages.insert("ipxe".into(), ipxe.version);
    profile.files.check_libc(&packages, &context.data.cache())?;
    let module_index = fs::read_to_string(modules.directory().join("modules.dep"))?;
    // Package managers only warn when a module does not compile.
    if let Some(package) = packages.keys().find(|name| name.ends_with("-dkms")) {
        ensure!(
            module_index.contains("updates/"),
            "the image has {package}, and no module of it for kernel {}; install that kernel's headers \
             and add \"updates/*\" to modules.keep, or make the driver a plugin",
            base.kernel_release
        );
    }
    // A new init or agent is no reason to build every plugin again.
    let own_files = profile.files.fingerprint_outside(Some("usr/lib/rigboot"))?;
    let base_inputs = serde_json::to_vec(&(
        &packages,
        module_index,
        &profile.scripts,
        &profile.exclude,
        own_files,
        &base.container,
    ))?;
    let usage = SpaceUsage::measure(&tree)?;
    let pruning = Hash::of(&serde_json::to_vec(&(&profile.exclude, &profile.scripts))?);
    let contents = contents::describe(
        &tree,
        Hash::of(&base_inputs),
        written,
        base.container.clone(),
        pruning,
    )?;

    context.say("compressing the root");
    let squashfs = scratch.join("root.squashfs");
    root::pack(&tree, &squashfs)?;

    let store = &context.artifacts;
    let own_loaders = ipxe::FILES.map(|name| (name, ipxe.directory.join(name)));
    let signed_loaders = SIGNED_LOADERS.map(|(name, path)| (name, base.extra(path)));
    let loaders = (own_loaders.into_iter().chain(signed_loaders))
        .map(|(name, path)| Ok((name.to_owned(), store.add_file(&path)?)));
    let microcode = microcode::pack(&base.root().join("usr/lib/firmware"))?.map(|bundle| {
        let path = scratch.join("microcode");
        fs::write(&path, bundle)?;
        store.add_file(&path)
    });
    let image = Image {
        format: V1,
        name: profile.name.clone(),
        kernel_release: base.kernel_release.clone(),
        base: contents.base,
        root_mode: profile.root,
        kernel: store.add_file(&base.extra(&format!("boot/vmlinuz-{}", base.kernel_release)))?,
        stage1: stage1.whole,
        stage1_core: stage1.core,
        nic_drivers: stage1.nic_drivers,
        root: store.add_file(&squashfs)?,
        root_unpacked_size: usage.total,
        driver_packs,
        microcode: microcode.transpose()?,
        loaders: loaders.collect::<Result<_>>()?,
        packages,
        features: image::FEATURES.map(String::from).into(),
    };
    Ok(BuiltImage { image, usage, contents })
}

/// Writes `vmlinuz`, `initramfs` with the root appended, and `manifest.json`.
pub fn export(context: &BuildContext, image: &Image, directory: &Path) -> Result<()> {
    let [kernel, stage1, root] =
        [image.kernel, image.stage1, image.root].map(|blob| context.artifacts.blob_path(blob.hash));
    files::replace_with(&directory.join("initramfs"), 0o644, |out| {
        initramfs::write_with_root(&stage1, &root, out)
    })?;
    files::replace_with(&directory.join("vmlinuz"), 0o644, |out| {
        Ok(std::io::copy(&mut File::open(kernel)?, out).map(drop)?)
    })?;
    files::replace(directory.join("manifest.json"), 0o644, serde_json::to_vec_pretty(image)?)
}

impl fmt::Display for BuiltImage {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { image, usage, .. } = self;
        let row = |out: &mut fmt::Formatter<'_>, size, what: &str| {
            write!(out, "\n{:>10}  {what}", megabytes(size))
        };
        write!(out, "image {}, kernel {}", image.name, image.kernel_release)?;
        row(out, image.kernel.size, "kernel")?;
        let core = megabytes(image.stage1_core.size);
        row(out, image.stage1.size, &format!("stage 1, or {core} and one NIC's driver"))?;
        row(out, image.root.size, "root")?;
        row(out, image.boot_size(), "in all")?;
        if !image.driver_packs.is_empty() {
            write!(out, "\ndriver packs, which a node fetches only if it has such a device:")?;
        }
        image.driver_packs.iter().try_for_each(|(name, pack)| row(out, pack.size, name))?;
        write!(out, "\nthe root unpacks to {}; its largest parts:", megabytes(usage.total))?;
        usage.largest.iter().try_for_each(|(what, size)| row(out, *size, what))
    }
}
