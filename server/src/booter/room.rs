//! Whether a release's plugins fit into a node's RAM.
//!
//! This follows the init's own checks. It leaves out what the kernel takes, and counts files that
//! are in place as compressed as their archive, so that it refuses nothing which would boot.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use rigboot_formats::image::RootMode;
use rigboot_formats::kernel_args::zram_bytes;
use rigboot_formats::plugin::RESERVED_MEMORY_BYTES;
use rigboot_formats::release::Release;
use rigboot_formats::wire::Inventory;
use rigboot_formats::{Name, host_list, megabytes};

/// The inode tables of ext4 take at least this fraction of the zram device.
const INODE_TABLE_DIVISOR: u64 = 64;
const NODES_NAMED: usize = 8;
const PLUGINS_NAMED: usize = 3;

/// A node, as it would boot the release.
pub struct Target<'a> {
    pub name: Name,
    pub group: &'a Name,
    pub root: RootMode,
    pub zram_percent: Option<u8>,
    pub inventory: &'a Inventory,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Resource {
    RootSpace,
    Memory,
}

/// Why one node cannot boot a release.
#[derive(Debug, PartialEq)]
pub struct Shortfall {
    node: Name,
    memory_bytes: u64,
    /// The name and the unpacked size of the node's largest plugin.
    largest: (Name, u64),
    resource: Resource,
    needed: u64,
    available: u64,
}

/// A node that has not told its memory has no shortfall.
pub fn shortfall(release: &Release, node: Target<'_>) -> Option<Shortfall> {
    let memory_bytes = Some(node.inventory.memory_bytes).filter(|&bytes| bytes > 0)?;
    let chosen = release.select(node.group, &node.inventory.pci);
    let plugins = Vec::from_iter(chosen.into_iter().map(|(plugin, _)| plugin));
    let largest = &plugins.iter().max_by_key(|plugin| plugin.info.unpacked_size)?.info;

    let image = &release.image;
    let zram = zram_bytes(memory_bytes, node.zram_percent);
    let copied = if node.root == RootMode::Zram { image.root_unpacked_size } else { 0 };
    let space = (zram - zram / INODE_TABLE_DIVISOR).saturating_sub(copied);
    let memory = memory_bytes.saturating_sub(RESERVED_MEMORY_BYTES).saturating_sub(image.root.size);

    let (mut unpacked, mut held, mut peak) = (0_u64, 0_u64, 0);
    for plugin in &plugins {
        peak = peak.max(held.saturating_add(plugin.memory_to_unpack()));
        held = held.saturating_add(plugin.archive.size);
        unpacked = unpacked.saturating_add(plugin.info.unpacked_size);
    }
    // Memory comes first, because no setting cures a lack of it.
    let (resource, needed, available) =
        [(Resource::Memory, peak, memory), (Resource::RootSpace, unpacked, space)]
            .into_iter()
            .find(|(_, needed, available)| needed > available)?;
    let largest = (largest.name.clone(), largest.unpacked_size);
    Some(Shortfall { node: node.name, memory_bytes, largest, resource, needed, available })
}

/// Fails if there is any shortfall, with a sentence for each plugin that is to blame.
pub fn require_none(mut shortfalls: Vec<Shortfall>) -> Result<()> {
    shortfalls.sort_by(|a, b| (a.memory_bytes, &a.node).cmp(&(b.memory_bytes, &b.node)));
    let mut by_plugin = BTreeMap::<_, Vec<_>>::new();
    for shortfall in &shortfalls {
        by_plugin.entry(&shortfall.largest).or_default().push(shortfall);
    }
    let causes = by_plugin.values().filter_map(|nodes| describe(nodes)).take(PLUGINS_NAMED);
    let causes = String::from_iter(causes);
    if causes.is_empty() {
        return Ok(());
    }
    bail!(
        "{causes}Make large software a volume with `rigboot volume create`, or keep the plugin from \
         these nodes with `--plugin NAME@GROUP`. With --force, they would fail to boot the release"
    )
}

/// The nodes share their largest plugin, and the first has the least memory.
fn describe(nodes: &[&Shortfall]) -> Option<String> {
    let Shortfall { node, memory_bytes, largest: (plugin, size), resource, needed, available } =
        nodes.first()?;
    let mut names = host_list::fold(nodes.iter().take(NODES_NAMED).map(|own| own.node.as_str()));
    if nodes.len() > NODES_NAMED {
        names += &format!(" and {} more nodes", nodes.len() - NODES_NAMED);
    }
    let [size, memory, needed, available] =
        [size, memory_bytes, needed, available].map(|bytes| megabytes(*bytes));
    let lack = match resource {
        Resource::Memory => {
            format!("unpacking its plugins takes {needed} of the {available} to spare")
        }
        Resource::RootSpace => {
            format!(
                "its plugins take {needed} of the {available} that zram_percent leaves in its root"
            )
        }
    };
    Some(format!(
        "plugin {plugin} unpacks to {size}, which is too large for {names}: \
         {node} has {memory} of RAM, and {lack}. "
    ))
}

#[cfg(test)]
mod tests {
    use rigboot_formats::pci::PciDevice;
    use rigboot_formats::plugin::{Plugin, PluginInfo};
    use rigboot_formats::release::ReleasedPlugin;
    use rigboot_formats::{Blob, Hash};

    use super::*;
    use crate::booter::samples;

    const MB: u64 = 1_000_000;

    fn blob(mb: u64) -> Blob {
        Blob { hash: Hash::of(b""), size: mb * MB }
    }

    fn plugin(name: &str, archive_mb: u64, unpacked_mb: u64) -> ReleasedPlugin {
        let info = PluginInfo::new(name.parse().unwrap(), "1");
        let info = PluginInfo { unpacked_size: unpacked_mb * MB, ..info };
        ReleasedPlugin { plugin: Plugin { info, archive: blob(archive_mb) }, groups: Vec::new() }
    }

    /// The node has 4,000 MB and the default settings, until `change` has run.
    fn on_node(plugins: &[ReleasedPlugin], change: impl Fn(&mut Target<'_>)) -> Option<Shortfall> {
        let mut image = samples::image(blob(50));
        image.root_unpacked_size = 200 * MB;
        let card = PciDevice {
            address: "0000:01:00.0".into(),
            vendor: 0x1002,
            device: 0x67df,
            class: 0x0300,
            driver: None,
            fault: None,
        };
        let inventory =
            Inventory { memory_bytes: 4000 * MB, pci: vec![card], ..Default::default() };
        let mut node = Target {
            name: "rig-1".parse().unwrap(),
            group: &Name::default(),
            root: RootMode::Overlay,
            zram_percent: None,
            inventory: &inventory,
        };
        change(&mut node);
        shortfall(&Release::assemble(image, plugins.into()).unwrap(), node)
    }

    fn lack(plugins: &[ReleasedPlugin], change: impl Fn(&mut Target<'_>)) -> Option<Resource> {
        on_node(plugins, change).map(|shortfall| shortfall.resource)
    }

    #[test]
    fn all_plugins_share_the_root_whose_size_follows_from_the_nodes_settings() {
        let fitting = [plugin("a", 100, 1000), plugin("b", 100, 900)];
        assert_eq!(lack(&fitting, |_| {}), None);
        assert_eq!(lack(&fitting, |node| node.root = RootMode::Zram), Some(Resource::RootSpace));
        let larger = [plugin("a", 100, 1000), plugin("b", 100, 990)];
        assert_eq!(lack(&larger, |_| {}), Some(Resource::RootSpace));
        assert_eq!(lack(&larger, |node| node.zram_percent = Some(60)), None);
    }

    #[test]
    fn an_archive_and_its_files_must_fit_into_memory_beside_the_earlier_plugins() {
        let large_root = |node: &mut Target<'_>| node.zram_percent = Some(90);
        let last = plugin("b", 1700, 1900);
        assert_eq!(lack(std::slice::from_ref(&last), large_root), None);
        assert_eq!(lack(&[plugin("a", 200, 400), last], large_root), Some(Resource::Memory));
    }

    #[test]
    fn a_plugin_counts_only_on_the_nodes_that_get_it() {
        let mut huge = plugin("huge", 3000, 6000);
        for (pci, groups, is_chosen) in [
            ("1002:*", vec![], true),
            ("10de:*", vec![], false),
            ("1002:*", vec!["large".parse().unwrap()], false),
        ] {
            huge.plugin.info.pci = vec![pci.parse().unwrap()];
            huge.groups = groups;
            assert_eq!(lack(std::slice::from_ref(&huge), |_| {}).is_some(), is_chosen);
        }
    }

    #[test]
    fn the_refusal_names_the_largest_plugin_a_few_nodes_and_the_sizes() {
        let plugins = [plugin("torch", 900, 1900), plugin("zsh", 30, 100)];
        let named = |number| {
            on_node(&plugins, |node| node.name = format!("rig-{number}").parse().unwrap()).unwrap()
        };
        let error = require_none((10..30).rev().map(named).collect()).unwrap_err().to_string();
        let expected = "plugin torch unpacks to 1900.0 MB, which is too large for rig-[10-17] and 12 \
            more nodes: rig-10 has 4000.0 MB of RAM, and its plugins take 2000.0 MB of the 1968.8 MB \
            that zram_percent leaves in its root. Make large software a volume";
        assert!(error.starts_with(expected), "{error}");
        require_none(Vec::new()).unwrap();
    }
}
