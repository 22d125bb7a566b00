//! Makes the node's root out of a base: prunes it, adds the profile's files, runs its scripts, and
//! packs it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};
use rigboot_formats::plugin::{ArchiveMember, MemberKind};
use rigboot_plugins::fit::contents::package_of_each_path;
use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

use super::modules::ModuleTree;
use super::profile::Profile;
use crate::build_context::{BuildContext, ScratchDir};
use crate::bytecode;
use crate::exclusions::{self, PathRule};
use crate::files::UNPACK_ARGUMENTS;
use crate::tool::Tool;

/// Images hold nothing of a site, of the building machine, or that two nodes must not share.
const SCRUB: &str = r#"
ldconfig
rm -rf /etc/ssh/ssh_host_* /var/lib/dbus/machine-id /var/lib/systemd/random-seed /etc/resolv.conf \
    /tmp/* /var/tmp/* /run/* /var/lib/apt/lists/* /var/cache/apt/*.bin /var/cache/apt/archives/* \
    /var/cache/debconf/*-old /var/lib/dpkg/*-old /var/cache/ldconfig/aux-cache
find /var/log -type f -delete
# Empty, not absent: otherwise systemd takes every boot for the first.
: >/etc/machine-id
echo rigboot >/etc/hostname
[ -e /etc/hosts ] || printf '127.0.0.1 localhost\n::1 localhost\n' >/etc/hosts
ln -s ../run/systemd/resolve/stub-resolv.conf /etc/resolv.conf
"#;

/// Returns the paths that the profile's files and scripts wrote.
pub fn customise(
    modules: &ModuleTree<'_>,
    profile: &Profile,
    context: &BuildContext,
    scratch: &ScratchDir,
) -> Result<BTreeSet<String>> {
    let root = modules.root;
    context.say("choosing modules and firmware");
    modules.prune(profile)?;
    let mut for_packs = BTreeSet::new();
    for pack in profile.drivers.values() {
        for_packs.extend(modules.with_firmware(pack.all_modules())?);
    }
    prune_firmware(&root.join("usr/lib/firmware"), |name| {
        profile.firmware.keep.iter().any(|pattern| pattern.matches(name))
            || for_packs.contains(&format!("/usr/lib/firmware/{name}"))
    })?;

    context.say("placing files and running scripts");
    let tar = scratch.join("files.tar");
    profile.files.write_tar(File::create(&tar)?)?;
    Tool::in_root(root, "tar")
        .args(UNPACK_ARGUMENTS)
        .arg("--directory=/")
        .stdin(File::open(&tar)?)
        .run()?;
    // Packages that a plugin or the node installs later then leave out the same paths.
    let dpkg_options: String = profile.exclude.iter().map(PathRule::as_dpkg_option).collect();
    fs::write(root.join("etc/dpkg/dpkg.cfg.d/rigboot"), dpkg_options)?;
    copy_resolver(root)?;
    for script in &profile.scripts {
        let first_line = script.trim().lines().next().unwrap_or_default();
        Tool::in_root(root, "bash")
            .args(["-euo", "pipefail", "-c", script])
            .env("KERNEL_RELEASE", modules.release)
            .run()
            .with_context(|| format!("the script that starts with {first_line:?}"))?;
    }
    let written = changed_since(root, &fs::metadata(&tar)?)?;
    Tool::in_root(root, "sh").args(["-ec", SCRUB]).run()?;
    modules.decompress_those_for_stage1()?;
    remove_where(root, |path| exclusions::excludes(&profile.exclude, path))?;
    bytecode::rewrite_tree(root)?;
    modules.reindex()?;
    Ok(written)
}

/// A script can set a file's date back, but not its ctime.
fn changed_since(root: &Path, mark: &Metadata) -> Result<BTreeSet<String>> {
    let ctime = |file: &Metadata| (file.ctime(), file.ctime_nsec());
    let mut paths = BTreeSet::new();
    for entry in WalkDir::new(root) {
        let entry = entry?;
        if !entry.file_type().is_dir() && ctime(&entry.metadata()?) >= ctime(mark) {
            paths.insert(entry.path().strip_prefix(root)?.to_string_lossy().into_owned());
        }
    }
    Ok(paths)
}

/// Lets scripts in the root find a mirror.
pub fn copy_resolver(root: &Path) -> Result<()> {
    let resolver = root.join("etc/resolv.conf");
    let _ = fs::remove_file(&resolver);
    Ok(fs::write(resolver, fs::read("/etc/resolv.conf").unwrap_or_default())?)
}

fn prune_firmware(directory: &Path, is_kept: impl Fn(&str) -> bool) -> Result<()> {
    let directory = directory.canonicalize()?;
    let mut kept = BTreeSet::new();
    for entry in WalkDir::new(&directory) {
        let path = entry?.into_path();
        let name = path.strip_prefix(&directory)?.to_string_lossy();
        if is_kept(&name) {
            // Firmware for one chip is often a link to that for another.
            kept.extend(path.canonicalize());
            kept.insert(path);
        }
    }
    remove_where(&directory, |path| !kept.contains(&directory.join(path)))
}

/// Removes the unwanted paths. A directory is removed only once it is empty.
fn remove_where(top: &Path, unwanted: impl Fn(&Path) -> bool) -> Result<()> {
    for entry in WalkDir::new(top).min_depth(1).contents_first(true) {
        let entry = entry?;
        if unwanted(entry.path().strip_prefix(top)?) {
            let remove = if entry.file_type().is_dir() { fs::remove_dir } else { fs::remove_file };
            match remove(entry.path().to_owned()) {
                Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => {}
                result => result?,
            }
        }
    }
    Ok(())
}

pub fn pack(root: &Path, out: &Path) -> Result<()> {
    Tool::new("mksquashfs")
        .args([root, out])
        .args(["-noappend", "-quiet", "-no-progress", "-exit-on-error"])
        .args(["-comp", "zstd", "-Xcompression-level", "15", "-b", "128K"])
        .run()
}

/// What takes the space in a root, before compression.
#[derive(Serialize, Deserialize)]
pub struct SpaceUsage {
    /// The size of the root as a file system would lay it out.
    pub total: u64,
    /// The largest packages, and the directories whose files no package owns.
    pub largest: Vec<(String, u64)>,
}

impl SpaceUsage {
    pub fn measure(root: &Path) -> Result<Self> {
        let owners = package_of_each_path(root)?;
        let mut total = 0;
        let mut sizes = BTreeMap::<String, u64>::new();
        for entry in WalkDir::new(root) {
            let entry = entry?;
            let path = Path::new("/").join(entry.path().strip_prefix(root)?);
            let size = if entry.file_type().is_file() { entry.metadata()?.len() } else { 0 };
            total += ArchiveMember::new(&path, MemberKind::File { size }, 0).footprint();
            let directory =
                || path.iter().take(4).collect::<std::path::PathBuf>().display().to_string();
            let owner = owners.get(&path.to_string_lossy()[1..]).cloned().unwrap_or_else(directory);
            *sizes.entry(owner).or_default() += size;
        }
        let mut largest = Vec::from_iter(sizes);
        largest.sort_by_key(|(_, size)| std::cmp::Reverse(*size));
        largest.truncate(12);
        Ok(Self { total, largest })
    }
}
