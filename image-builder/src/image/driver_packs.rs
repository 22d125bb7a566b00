//! Moves the drivers that few nodes need out of the root, into archives that a node fetches only if
//! it has such a device.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use anyhow::Result;
use rigboot_formats::image::DriverPackAliases;
use rigboot_formats::{Blob, node_paths};

use super::modules::ModuleTree;
use super::profile::Profile;
use crate::build_context::{BuildContext, ScratchDir};

const ZSTD_LEVEL: i32 = 19;

/// Returns the packs by name, and leaves in the root which devices call for each.
pub fn split_off(
    tree: &ModuleTree<'_>,
    profile: &Profile,
    context: &BuildContext,
    scratch: &ScratchDir,
) -> Result<BTreeMap<String, Blob>> {
    let staying = tree.with_firmware(tree.names_for_the_root(profile)?)?;
    let mut packs = BTreeMap::new();
    let mut aliases = DriverPackAliases::new();
    let mut moved = BTreeSet::new();
    for (name, pack) in &profile.drivers {
        let files = &tree.with_firmware(pack.all_modules())? - &staying;
        let mut archive = tar::Builder::new(Vec::new());
        let mut add = |path: &str, bytes: &[u8]| {
            let mut header = tar::Header::new_gnu();
            header.set_size(bytes.len() as u64);
            header.set_mode(0o644);
            archive.append_data(&mut header, &path[1..], bytes)
        };
        for path in &files {
            add(path, &fs::read(tree.root.join(&path[1..]))?)?;
        }
        let to_load = String::from_iter(pack.load.iter().map(|module| format!("{}\n", module.0)));
        add(&format!("/usr/lib/modules-load.d/rigboot-{name}.conf"), to_load.as_bytes())?;
        let packed = scratch.join("driver-pack");
        fs::write(&packed, zstd::encode_all(archive.into_inner()?.as_slice(), ZSTD_LEVEL)?)?;
        packs.insert(name.to_string(), context.artifacts.add_file(&packed)?);
        aliases.insert(name.to_string(), tree.aliases_of(pack.modules.iter().map(|word| &word.0))?);
        moved.extend(files);
    }
    // Firmware is often a link to a file with its version in the name.
    let mut targets = BTreeSet::new();
    for path in &moved {
        let path = tree.root.join(&path[1..]);
        targets.extend([path.canonicalize()?, path]);
    }
    for path in &staying {
        targets.remove(&tree.root.join(&path[1..]).canonicalize()?);
    }
    for path in targets {
        // A link and its target, or a path through a link, may name the same file twice.
        if path.symlink_metadata().is_ok() {
            fs::remove_file(path)?;
        }
    }
    fs::write(tree.root.join(&node_paths::DRIVER_PACKS[1..]), serde_json::to_vec(&aliases)?)?;
    tree.reindex()?;
    Ok(packs)
}
