//! The slow, cached part of an image: Debian's packages, with all modules and firmware.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rigboot_formats::text::printable;
use rigboot_formats::{Hash, Hex, dpkg};

use super::profile::Profile;
use super::root;
use crate::build_context::ScratchDir;
use crate::container_image::layers;
use crate::tool::Tool;
use crate::{BuildContext, SOURCE_DATE_EPOCH};

const DOWNLOAD_HOOK: &str = include_str!("download.sh");
const PROVISION: &str = include_str!("provision.sh");
/// These hold the signed loaders, the shell for `rigboot.break` in stage 1, and `mount.nfs`. Of
/// `ipxe` only the version is used.
const ONLY_UNPACKED: [&str; 5] =
    ["busybox", "grub-efi-amd64-signed", "ipxe", "nfs-common", "shim-signed"];
const BASES_KEPT: usize = 3;

pub struct Base {
    directory: PathBuf,
    pub kernel_release: String,
    /// A random value that differs each time the packages are fetched.
    pub stamp: String,
    /// The ID of the container image that the base was made from.
    pub container: Option<String>,
}

impl Base {
    pub async fn obtain(
        profile: &Profile,
        context: &BuildContext,
        scratch: &ScratchDir,
    ) -> Result<Self> {
        let packages: BTreeSet<&str> =
            profile.packages.iter().map(|word| word.0.as_str()).collect();
        let firmware = profile.firmware.packages.iter().map(|word| word.0.as_str());
        let extras: BTreeSet<&str> = firmware.chain(ONLY_UNPACKED).collect();
        let container_image = match &profile.source {
            Some(source) => Some(source.find(&profile.name, context, scratch).await?),
            None => None,
        };
        let container = container_image.as_ref().map(|container_image| container_image.id.clone());
        let origin = (&container, &profile.suite, &profile.mirrors);
        let inputs = (origin, &profile.kernel, &packages, &extras);
        let bases = context.data.cache().join("bases");
        let directory = bases.join(
            Hash::of(&serde_json::to_vec(&(inputs, DOWNLOAD_HOOK, PROVISION, SOURCE_DATE_EPOCH))?)
                .short(),
        );

        if context.refresh || !directory.exists() {
            let draft = scratch.join("base");
            let packages = Vec::from_iter(packages);
            let extras = Vec::from_iter(extras);
            fs::create_dir_all(&draft)?;
            match container_image {
                Some(container_image) => {
                    context.say("unpacking the container image");
                    layers::flatten(&container_image.layers(scratch).await?, &draft.join("root"))?;
                    provision(profile, &packages, &extras, &draft, context)?;
                }
                None => bootstrap(profile, &packages, &extras, &draft, context)?,
            }
            add_kernel(&draft, context)?;
            fs::create_dir_all(&bases)?;
            evict(&bases, &directory, scratch)?;
            // A power cut must not leave a tree with empty files under the final name.
            nix::unistd::syncfs(fs::File::open(&draft)?)?;
            fs::rename(draft, &directory)?;
        }
        let kernel_release = kernel_release(&directory.join("root"))?;
        Ok(Self {
            kernel_release,
            container,
            stamp: fs::read_to_string(directory.join("stamp"))?,
            directory,
        })
    }

    pub fn root(&self) -> PathBuf {
        self.directory.join("root")
    }

    /// A file from the packages that were only unpacked.
    pub fn extra(&self, path: &str) -> PathBuf {
        self.directory.join("extras").join(path)
    }

    /// Installing `nfs-common` would bring rpcbind, LDAP and daemons, and make the program setuid.
    pub fn add_nfs_helper(&self, tree: &Path) -> Result<()> {
        const HELPER: &str = "usr/sbin/mount.nfs";
        if tree.join(HELPER).exists() {
            return Ok(());
        }
        for (path, mode) in [(HELPER, "755"), ("usr/share/doc/nfs-common/copyright", "644")] {
            let install = Tool::new("install").args(["-D", "--mode", mode]);
            install.args([self.extra(path), tree.join(path)]).run()?;
        }
        Ok(std::os::unix::fs::symlink("mount.nfs", tree.join("usr/sbin/mount.nfs4"))?)
    }

    pub fn extra_versions(&self) -> Result<BTreeMap<String, String>> {
        Ok(dpkg::Status::parse(&fs::read_to_string(self.extra("status"))?).versions())
    }
}

fn bootstrap(
    profile: &Profile,
    packages: &[&str],
    unpacked: &[&str],
    draft: &Path,
    context: &BuildContext,
) -> Result<()> {
    let root = draft.join("root");
    let extras = draft.join("extras");
    let hook = draft.join("download.sh");
    fs::create_dir_all(&extras)?;
    fs::write(&hook, DOWNLOAD_HOOK)?;
    context.say(format!("installing Debian {} with mmdebstrap", profile.suite));
    Tool::contained("mmdebstrap", None)
        .args(["--mode=root", "--variant=essential", "--architectures=amd64", "--format=directory"])
        .arg("--components=main,contrib,non-free,non-free-firmware")
        .arg(format!("--include={}", packages.join(",")))
        .arg("--customize-hook=sh \"$DOWNLOAD_HOOK\"")
        .args(["--", &profile.suite])
        .arg(&root)
        .args(&profile.mirrors)
        .env("DOWNLOAD_HOOK", &hook)
        .env("EXTRAS", &extras)
        .env("KERNEL_PACKAGE", &profile.kernel)
        .env("EXTRA_PACKAGES", unpacked.join(" "))
        .watch(|line| match line.strip_prefix("I: ") {
            Some(step) if step.contains("--customize-hook") => {
                context.say("  fetching the kernel and firmware...")
            }
            Some(step) if step.ends_with("...") => context.say(format!("  {step}")),
            _ => {}
        })
        .context("cannot install the packages")
}

/// Makes a container's tree into what mmdebstrap would have left.
fn provision(
    profile: &Profile,
    packages: &[&str],
    unpacked: &[&str],
    draft: &Path,
    context: &BuildContext,
) -> Result<()> {
    let root = draft.join("root");
    require_debian(&root)?;
    context.say("adding systemd, the kernel and the profile's packages");
    root::copy_resolver(&root)?;
    Tool::in_root(&root, "sh")
        .args(["-c", PROVISION, "provision"])
        .args(packages)
        .env("DOWNLOAD", DOWNLOAD_HOOK)
        .env("EXTRAS", "/.rigboot-extras")
        .env("KERNEL_PACKAGE", &profile.kernel)
        .env("EXTRA_PACKAGES", unpacked.join(" "))
        .run()
        .context("cannot install the packages")?;
    Ok(fs::rename(root.join(".rigboot-extras"), draft.join("extras"))?)
}

fn require_debian(root: &Path) -> Result<()> {
    let text = fs::read_to_string(root.join("usr/lib/os-release")).unwrap_or_default();
    let field =
        |name: &str| text.lines().find_map(|line| Some(line.strip_prefix(name)?.trim_matches('"')));
    // Testing and unstable have no number.
    let too_old = field("VERSION_ID=")
        .is_some_and(|number| number.parse().is_ok_and(|number: u32| number < 13));
    ensure!(
        field("ID=") == Some("debian") && !too_old,
        "the container image is {}; base it on Debian 13 or newer",
        printable(field("PRETTY_NAME=").unwrap_or("of no known system"), 60)
    );
    Ok(())
}

fn add_kernel(draft: &Path, context: &BuildContext) -> Result<()> {
    let root = draft.join("root");
    let extras = draft.join("extras");

    for directory in ["usr/lib/modules", "usr/lib/firmware"] {
        fs::create_dir_all(extras.join(directory))?;
        Tool::new("cp")
            .args(["--archive", "--link", "--force"])
            .arg(extras.join(directory))
            .arg(root.join("usr/lib"))
            .run()?;
    }
    context.say("  indexing the kernel's modules...");
    Tool::in_root(&root, "depmod").arg(kernel_release(&root)?).run()?;
    Ok(fs::write(draft.join("stamp"), Hex::<16>::random()?.to_string())?)
}

fn kernel_release(root: &Path) -> Result<String> {
    let mut releases = fs::read_dir(root.join("usr/lib/modules"))?;
    match (releases.next(), releases.next()) {
        (Some(only), None) => Ok(only?.file_name().to_string_lossy().into_owned()),
        _ => anyhow::bail!(
            "an image needs exactly one kernel; name it in `kernel`, not in `packages`"
        ),
    }
}

/// Makes room for `incoming`. A base is evicted by renaming, so none is ever seen half deleted.
fn evict(bases: &Path, incoming: &Path, scratch: &ScratchDir) -> Result<()> {
    let mut existing = Vec::new();
    for entry in fs::read_dir(bases)? {
        let entry = entry?;
        existing.push((entry.metadata()?.modified()?, entry.path()));
    }
    existing.sort();
    for (age, (_, path)) in existing.iter().rev().enumerate() {
        if path == incoming || age + 1 >= BASES_KEPT {
            fs::rename(path, scratch.join(&format!("evicted-{age}")))?;
        }
    }
    Ok(())
}
