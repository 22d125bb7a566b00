//! Packs layers as the root file system of a container.

use std::path::Path;

use anyhow::Result;
use rigboot_formats::plugin::{ArchiveMember, MemberKind};
use rigboot_formats::volume::{CONTAINER_SETTINGS, ContainerSettings, VOLUMES};

use super::Workplace;
use super::limits::{LAYER_LIMITS, Tally};
use super::pack::{self, LATEST_TIME, Packed};
use crate::container_image::layer::Layer;
use crate::container_image::layers::MergedTree;

/// A runtime mounts on these, and cannot create them in a read-only root. The merged tree always
/// has `/dev`, `/proc`, `/run` and `/sys`.
const MOUNTED_ON: [(&str, u32); 4] =
    [("/etc", 0o755), ("/tmp", 0o1777), ("/var/tmp", 0o1777), (VOLUMES, 0o755)];

/// Some builders leak these into layers. An overlay over the volume would act on them.
const OVERLAY_ATTRIBUTES: [&str; 3] = ["trusted.overlay.", "user.overlay.", "user.fuseoverlayfs."];

pub fn pack(
    layers: &[Layer],
    settings: &ContainerSettings,
    workplace: &Workplace,
) -> Result<Packed> {
    workplace.say("merging the layers");
    let mut in_all_layers = Tally::default();
    let mut tree = MergedTree::of(layers, LAYER_LIMITS, |member| in_all_layers.add(member))?;
    for (path, mode) in MOUNTED_ON {
        tree.provide_directory(Path::new(path), mode)?;
    }
    // Docker creates the working directory when it starts a container.
    if let Some(path) = &settings.working_directory {
        tree.provide_directory(Path::new(path), 0o755)?;
    }
    tree.remove(Path::new(CONTAINER_SETTINGS));
    let json = serde_json::to_vec_pretty(settings)?;
    let size = json.len() as u64;
    let settings_file = ArchiveMember::new(CONTAINER_SETTINGS, MemberKind::File { size }, 0o644);

    let mut tally = Tally::default();
    tree.members().try_for_each(|(member, _)| tally.add(&member))?;
    tally.add(&settings_file)?;
    pack::pack(&tally, workplace, |packer| {
        packer.cuda.see_environment(&settings.environment);
        packer.add(&settings_file, json.as_slice())?;
        tree.each_member(layers, |member, data| {
            let mut member =
                ArchiveMember { mtime: member.mtime.min(LATEST_TIME), ..member.clone() };
            member
                .xattrs
                .retain(|(name, _)| !OVERLAY_ATTRIBUTES.iter().any(|own| name.starts_with(own)));
            packer.add(&member, data)
        })
    })
}
