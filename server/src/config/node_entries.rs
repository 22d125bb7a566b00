//! The `[[group]]` and `[[node]]` entries, as `rigboot.toml` has them.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use rigboot_formats::image::RootMode;
use rigboot_formats::kernel_args::ZRAM_PERCENT;
use rigboot_formats::pci::{self, PciMatch};
use rigboot_formats::text::Within;
use rigboot_formats::{Mac, Name};
use schemars::JsonSchema;
use serde::Deserialize;

use super::boot::{
    BootSettings, ExtraArgs, KERNEL_ARGS_LIMITS, MAX_KERNEL_ARGS_BYTES, ROOT_MODES, ZramPercent,
};
use super::disk_name::{DEFAULT_CACHE_PERCENT, DiskName, MAX_TEXT_BYTES};
use super::interfaces::{InterfaceTable, InterfaceTables};
use super::loaders::{LIMITS as LOADER_LIMITS, Loader};
use super::mac_list::{MAX_MACS, MacList};
use super::matching::{MacPattern, NodeAttributes, TextPattern};
use super::tuning::{TuningTable, TuningTables};

/// This limit holds for the name of a switch and for that of an outlet.
pub(super) const MAX_LABEL_BYTES: usize = 100;
const LABEL_LIMITS: &str = "letters, digits, spaces and `. : / _ -`; a letter or digit first";
const NAME_LIMITS: &str = "up to 63 letters, digits and inner dashes";

/// Declares an entry that has the boot settings beside its own keys. With `#[serde(flatten)]`,
/// errors would lose their line, and misspelt keys would pass.
macro_rules! with_boot_settings {
    ($(#[$outer:meta])* pub struct $name:ident { $($own_fields:tt)* }) => {
        $(#[$outer])*
        #[derive(Clone, Debug, Deserialize, JsonSchema)]
        #[serde(deny_unknown_fields)]
        pub struct $name {
            $($own_fields)*
            /// This replaces `root` of [`[boot]`](#boot) for the nodes of this entry.
            #[schemars(with = "Option<String>")]
            #[schemars(extend("enum" = ROOT_MODES, "x-default" = "inherited"))]
            root: Option<RootMode>,
            /// This replaces `loader` of [`[boot]`](#boot) for the nodes of this entry.
            #[schemars(with = "Option<String>")]
            #[schemars(extend("x-limits" = LOADER_LIMITS, "x-default" = "inherited"))]
            loader: Option<Loader>,
            /// This replaces `vlan` of [`[boot]`](#boot) for the nodes of this entry.
            #[schemars(with = "Option<u32>", range(min = 0, max = 4094))]
            #[schemars(extend("x-default" = "inherited"))]
            vlan: Option<Within<0, 4094>>,
            /// This replaces `link_mbit` of [`[boot]`](#boot) for the nodes of this entry.
            #[schemars(with = "Option<u32>", range(min = 10, max = 1_600_000))]
            #[schemars(extend("x-default" = "inherited"))]
            link_mbit: Option<Within<10, 1_600_000>>,
            /// This replaces `zram_percent` of [`[boot]`](#boot) for the nodes of this entry.
            #[schemars(with = "Option<u8>", extend("x-default" = "inherited"))]
            #[schemars(range(min = *ZRAM_PERCENT.start(), max = *ZRAM_PERCENT.end()))]
            zram_percent: Option<ZramPercent>,
            /// The nodes of this entry get these kernel arguments too. Those of
            /// [`[boot]`](#boot) come first, then the group's, and then the node's own.
            #[schemars(with = "Option<String>", length(max = MAX_KERNEL_ARGS_BYTES))]
            #[schemars(extend("x-limits" = KERNEL_ARGS_LIMITS))]
            kernel_args: Option<ExtraArgs>,
        }

        impl $name {
            pub fn boot(&self) -> BootSettings {
                BootSettings {
                    root: self.root,
                    loader: self.loader.clone(),
                    vlan: self.vlan,
                    link_mbit: self.link_mbit,
                    zram_percent: self.zram_percent,
                    kernel_args: self.kernel_args.clone(),
                }
            }
        }
    };
}

with_boot_settings! {
    /// Each entry defines a group of nodes. A node whose `[[node]]` entry names a group is in that
    /// group. Any other node is in the first group of the file whose conditions all hold, or else
    /// in the group `default`.
    ///
    /// The conditions are `macs`, `subnets`, `relay_switches`, `relay_ports`, `gpu_models`, `cpus`
    /// and `min_memory_mb`. A list holds if any of its items matches. A group without conditions
    /// has only the nodes that name it.
    ///
    /// The head knows a node's hardware from the node's last boot. A new node therefore joins a
    /// group that matches by hardware with its second boot, and is shown as stale until then.
    ///
    /// A node can lie about its hardware and its switch port. If such a lie could have put the
    /// node in its group, or kept it out of an earlier group, the node does not get its group's
    /// secrets.
    /// To avoid that, name the group in the node's entry, or put the groups that match by MAC or
    /// subnet first.
    pub struct GroupEntry {
        /// This is the group's name, which no other group may have. It is turned to lower case.
        #[schemars(with = "String", extend("x-limits" = NAME_LIMITS))]
        pub name: Name,
        /// A node matches if its MAC is in this list. An item is a whole MAC, or its first bytes
        /// and a `*`, such as `"52:54:00:*"`.
        #[serde(default)]
        #[schemars(with = "Vec<String>")]
        pub macs: Vec<MacPattern>,
        /// A node matches if its address lies in one of these subnets, such as `"10.1.0.0/24"`.
        #[serde(default)]
        #[schemars(with = "Vec<String>")]
        pub subnets: Vec<Ipv4Net>,
        /// A node matches if the remote ID in its DHCP option 82, which names its switch, fits one
        /// of these shell patterns. Case is ignored. `rigboot node show` prints a node's value.
        #[serde(default)]
        #[schemars(with = "Vec<String>")]
        pub relay_switches: Vec<TextPattern>,
        /// A node matches if the circuit ID in its DHCP option 82, which names its switch port,
        /// fits one of these shell patterns, such as `"ge-0/0/*"`. Case is ignored.
        /// `rigboot node show` prints a node's value.
        #[serde(default)]
        #[schemars(with = "Vec<String>")]
        pub relay_ports: Vec<TextPattern>,
        /// A node matches if at least one of its GPUs fits these PCI patterns. A pattern is
        /// `VENDOR:DEVICE[:CLASS]` in hexadecimal, such as `"10de:2684"` or `"1002:*:03*"`. A `!`
        /// in front of a pattern makes it an exception to the others.
        #[serde(default)]
        #[schemars(with = "Vec<String>")]
        pub gpu_models: Vec<PciMatch>,
        /// A node matches if the name of its CPU fits one of these shell patterns, such as
        /// `"*celeron*"`. Case is ignored.
        #[serde(default)]
        #[schemars(with = "Vec<String>")]
        pub cpus: Vec<TextPattern>,
        /// A node matches if Linux sees at least this many megabytes of RAM in it.
        pub min_memory_mb: Option<u32>,
        /// A node of this group fails its proof if it has fewer GPUs than this. This key is not a
        /// condition for joining the group. `rigboot node accept-hardware` overrides it for one node.
        #[schemars(extend("x-default" = "the most that the node has shown"))]
        pub gpus: Option<u8>,
        /// With `true`, a node passes with cards that no back end can prove, such as AMD Instinct.
        /// Those cards take work, and are shown as unproved.
        #[serde(default)]
        pub admit_unproved_gpus: bool,
        #[serde(default)]
        #[schemars(with = "BTreeMap<String, TuningTable>")]
        pub tuning: TuningTables,
        #[serde(default)]
        #[schemars(with = "BTreeMap<String, InterfaceTable>")]
        pub interfaces: InterfaceTables,
        /// This replaces `post_seconds` of [`[power]`](#power) for the nodes of this group.
        #[schemars(with = "Option<u32>", range(min = 1, max = 86_400))]
        #[schemars(extend("x-default" = "inherited"))]
        pub post_seconds: Option<Within<1, 86_400>>,
        /// With `true`, the group's nodes may run work whose results are not checked, and may
        /// check the results of other nodes. As with the group's secrets, this holds only for a
        /// node that is listed or approved, and whose own reports had no part in choosing its group.
        #[schemars(extend("default" = false))]
        pub trusted: Option<bool>,
        /// The group's nodes use this local disk as `/scratch`, and as a cache for volumes. The
        /// name may hold `*` and `?`, and must fit exactly one disk of each node. A node formats
        /// the disk only if it is blank. See [Use a local disk](../guides/use-a-local-disk.md).
        #[schemars(with = "Option<String>", length(max = MAX_TEXT_BYTES))]
        #[schemars(extend("x-limits" = "a link in `/dev/disk/by-id` or `/dev/disk/by-path`"))]
        pub scratch_disk: Option<DiskName>,
        /// The cache for volumes may take this share of the `scratch_disk`.
        #[schemars(with = "Option<u32>", range(min = 0, max = 90))]
        #[schemars(extend("default" = DEFAULT_CACHE_PERCENT))]
        pub disk_cache_percent: Option<Within<0, 90>>,
    }
}

with_boot_settings! {
    /// Each entry lists one node. A listed node boots on a network that takes known machines only,
    /// and gets secrets, as an approved node does. `rigboot import nodes` adds entries from a
    /// spreadsheet.
    pub struct NodeEntry {
        /// This is the MAC of the NIC that the node boots from, in any common spelling. A node that
        /// may boot from several NICs has a list. The head keeps the node's keys and history under the
        /// first MAC, so add new ones at the end. No other entry may have any of them.
        #[schemars(with = "String", extend("x-limits" = format!("a MAC address, or a list of up to {MAX_MACS}")))]
        pub mac: MacList,
        /// This is the node's host name, which no other node may have. It is turned to lower case.
        #[schemars(with = "Option<String>", extend("x-limits" = NAME_LIMITS))]
        #[schemars(extend("x-default" = "`rig-` and the MAC's digits"))]
        pub name: Option<Name>,
        /// The node always gets this address, which may lie inside or outside its network's
        /// `range`. It must not belong to the head, a router or another node.
        #[schemars(extend("x-limits" = "an IPv4 address in one of the networks"))]
        #[schemars(extend("x-default" = "an address from the pool"))]
        pub address: Option<Ipv4Addr>,
        /// The node is in this group, whatever the groups' conditions say.
        #[schemars(with = "Option<String>", extend("x-default" = "the first group that matches"))]
        #[schemars(extend("x-limits" = "the name of a `[[group]]`, or `default`"))]
        pub group: Option<Name>,
        /// This names the switch that the node is connected to. Any text will do that is the same
        /// for all nodes on one switch. Peer delivery prefers a source on the same switch. Without
        /// this key and without option 82, the head takes a whole subnet for one switch.
        #[schemars(length(max = MAX_LABEL_BYTES), extend("x-limits" = LABEL_LIMITS))]
        #[schemars(extend("x-default" = "the remote ID in DHCP option 82"))]
        pub switch: Option<String>,
        /// This is what the `hook` of [`[power]`](#power) calls the node's outlet, such as
        /// `"10.0.9.3:12"`. No other node may have the same outlet.
        #[schemars(length(max = MAX_LABEL_BYTES), extend("x-limits" = LABEL_LIMITS))]
        pub outlet: Option<String>,
        /// With `true`, the node may run work whose results are not checked, and may check the
        /// results of other nodes. This value wins over the group's.
        #[schemars(extend("x-default" = "as its group"))]
        pub trusted: Option<bool>,
        // The reference describes these tables once, with the group's.
        #[serde(default)]
        #[schemars(skip)]
        pub tuning: TuningTables,
        #[serde(default)]
        #[schemars(skip)]
        pub interfaces: InterfaceTables,
    }
}

/// Whether each of a group's conditions holds for a node. `None` means that it is not set.
struct ConditionResults {
    /// The head sees a node's MAC and address for itself.
    observed: [Option<bool>; 2],
    /// A node reports its hardware itself, and can write option 82 into its own requests.
    self_reported: [Option<bool>; 5],
}

impl GroupEntry {
    /// Whether what the node reports about itself could bring it into the group, or keep it out.
    pub(super) fn depends_on_self_report(&self, mac: Mac, attributes: &NodeAttributes) -> bool {
        let ConditionResults { observed, self_reported } = self.evaluate(mac, attributes);
        !observed.contains(&Some(false)) && self_reported.iter().any(Option::is_some)
    }

    /// At least one condition must be set, and every condition that is set must hold.
    pub(super) fn matches(&self, mac: Mac, attributes: &NodeAttributes) -> bool {
        let ConditionResults { observed, self_reported } = self.evaluate(mac, attributes);
        let mut results = observed.into_iter().chain(self_reported).flatten().peekable();
        results.peek().is_some() && results.all(|holds| holds)
    }

    /// Whether the node could match, whatever its address and its hardware turn out to be.
    pub(super) fn may_match(&self, mac: Mac) -> bool {
        let ConditionResults { observed, self_reported } =
            self.evaluate(mac, &NodeAttributes::default());
        let has_conditions = observed.iter().chain(&self_reported).any(Option::is_some);
        has_conditions && (self.macs.is_empty() || self.macs.iter().any(|own| own.matches(mac)))
    }

    fn evaluate(&self, mac: Mac, attributes: &NodeAttributes) -> ConditionResults {
        fn any<T>(choices: &[T], fits: impl Fn(&T) -> bool) -> Option<bool> {
            (!choices.is_empty()).then(|| choices.iter().any(fits))
        }
        let text = |patterns: &[TextPattern], text: &Option<String>| {
            any(patterns, |pattern| text.as_ref().is_some_and(|text| pattern.matches(text)))
        };
        let has_gpu = || attributes.gpus.iter().any(|gpu| pci::covers(&self.gpu_models, gpu));
        let observed = [
            any(&self.macs, |pattern| pattern.matches(mac)),
            any(&self.subnets, |subnet| {
                attributes.address.is_some_and(|own| subnet.contains(&own))
            }),
        ];
        let self_reported = [
            text(&self.relay_switches, &attributes.relay_switch),
            text(&self.relay_ports, &attributes.relay_port),
            text(&self.cpus, &attributes.cpu),
            (!self.gpu_models.is_empty()).then(has_gpu),
            self.min_memory_mb
                .map(|least| attributes.memory_bytes >= Some(u64::from(least) * 1_000_000)),
        ];
        ConditionResults { observed, self_reported }
    }
}
