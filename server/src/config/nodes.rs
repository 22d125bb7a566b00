//! The `[boot]`, `[[group]]` and `[[node]]` entries.

use std::collections::{HashMap, HashSet};
use std::net::Ipv4Addr;

use anyhow::{Result, bail, ensure};
use ipnet::Ipv4Net;
use rigboot_formats::image::RootMode;
use rigboot_formats::kernel_args::{KernelArgs, ZRAM_PERCENT};
use rigboot_formats::pci::PciMatch;
use rigboot_formats::text::TextFile;
use rigboot_formats::{Mac, Name};
use serde::Deserialize;
use toml::Spanned;

use super::matching::{MacPattern, TextPattern, Traits};
use super::network::{Interface, Network, is_host_in};

/// For each of site, group and node. With the head's own, all stay under the kernel's 2,047.
const MAX_KERNEL_ARGS_BYTES: usize = 480;

/// Declares a table that has the boot settings beside its own keys. With `#[serde(flatten)]`,
/// errors would lose their line, and typos would pass.
macro_rules! with_boot_settings {
    ($name:ident { $($(#[$attribute:meta])* $field:ident: $type:ty,)* }) => {
        #[derive(Clone, Debug, Deserialize)]
        #[serde(deny_unknown_fields)]
        pub struct $name {
            $($(#[$attribute])* pub $field: $type,)*
            root: Option<RootMode>,
            loader: Option<Loader>,
            zram_percent: Option<ZramPercent>,
            kernel_args: Option<ExtraArgs>,
        }

        impl $name {
            pub fn boot(&self) -> BootSettings {
                BootSettings {
                    root: self.root,
                    loader: self.loader,
                    zram_percent: self.zram_percent,
                    kernel_args: self.kernel_args.clone(),
                }
            }
        }
    };
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BootSettings {
    pub root: Option<RootMode>,
    pub loader: Option<Loader>,
    pub zram_percent: Option<ZramPercent>,
    pub kernel_args: Option<ExtraArgs>,
}

with_boot_settings!(Group {
    name: Name,
    #[serde(default)]
    macs: Vec<MacPattern>,
    #[serde(default)]
    subnets: Vec<Ipv4Net>,
    #[serde(default)]
    relay_switches: Vec<TextPattern>,
    #[serde(default)]
    relay_ports: Vec<TextPattern>,
    #[serde(default)]
    gpu_models: Vec<PciMatch>,
    #[serde(default)]
    cpus: Vec<TextPattern>,
    min_memory_mb: Option<u32>,
    gpus: Option<u8>,
    trusted: Option<bool>,
});

with_boot_settings!(Node {
    mac: Mac,
    name: Option<Name>,
    address: Option<Ipv4Addr>,
    group: Option<Name>,
    switch: Option<String>,
    outlet: Option<String>,
    trusted: Option<bool>,
});

pub struct Membership<'a> {
    pub name: Name,
    pub entry: Option<&'a Group>,
    pub reason: &'static str,
    /// By saying something else, the node could have landed in another group.
    pub by_own_word: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum Loader {
    #[default]
    Auto,
    Snponly,
    Ipxe,
    Shim,
    /// Also for a BIOS whose NIC has an iPXE of its own.
    Undionly,
}

impl TryFrom<String> for Loader {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        Ok(match text.trim().to_ascii_lowercase().split('.').next().unwrap_or_default() {
            "auto" => Self::Auto,
            "snponly" => Self::Snponly,
            "ipxe" => Self::Ipxe,
            "shim" | "shimx64" => Self::Shim,
            "undionly" => Self::Undionly,
            _ => bail!("{text:?} is no loader; use auto, snponly, ipxe, shim or undionly"),
        })
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "i64")]
pub struct ZramPercent(pub u8);

impl TryFrom<i64> for ZramPercent {
    type Error = String;

    fn try_from(number: i64) -> Result<Self, String> {
        let percent = u8::try_from(number).ok().filter(|percent| ZRAM_PERCENT.contains(percent));
        percent.map(Self).ok_or_else(|| format!("zram_percent must lie in {ZRAM_PERCENT:?}"))
    }
}

/// Kernel arguments that no boot loader takes for commands.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct ExtraArgs(pub Vec<String>);

impl TryFrom<String> for ExtraArgs {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let risky = |c: &char| {
            !(c.is_ascii_graphic() || c.is_ascii_whitespace()) || "$\\'\"#;&|".contains(*c)
        };
        if let Some(character) = text.chars().find(risky) {
            bail!("kernel arguments cannot hold {character:?}, which a boot loader would act on");
        }
        ensure!(
            text.len() <= MAX_KERNEL_ARGS_BYTES,
            "kernel_args is over {MAX_KERNEL_ARGS_BYTES} bytes"
        );
        let words = Vec::from_iter(text.split_whitespace().map(String::from));
        let reserved = |word: &&String| {
            ["rigboot.", "BOOTIF="].iter().any(|start| word.starts_with(start))
                && !word.starts_with("rigboot.break=")
        };
        if let Some(word) = words.iter().find(reserved) {
            bail!(
                "the head sets {word} itself; of Rigboot's arguments only rigboot.break belongs here"
            );
        }
        text.parse::<KernelArgs>()?;
        Ok(Self(words))
    }
}

/// Neither a shell nor a spreadsheet acts on such a text, and no program takes it for an option.
fn is_label(text: &str) -> bool {
    text.len() <= 100
        && text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b" .:/_-".contains(&byte))
}

#[derive(Default)]
pub struct Nodes {
    groups: Vec<Group>,
    by_mac: HashMap<Mac, Node>,
    by_name: HashMap<Name, Mac>,
    fixed_addresses: HashSet<Ipv4Addr>,
    outlets: HashSet<String>,
    infrastructure: HashSet<Ipv4Addr>,
    /// DNS and NTP servers, which a node with a fixed address may be.
    servers: HashSet<Ipv4Addr>,
}

impl Nodes {
    pub(super) fn resolve(
        groups: Vec<Spanned<Group>>,
        nodes: Vec<Spanned<Node>>,
        networks: &[Network],
        interfaces: &[Interface],
        file: &TextFile,
    ) -> Result<Self> {
        let mut all = Self::default();
        all.infrastructure.extend(interfaces.iter().map(|interface| interface.address.addr()));
        all.infrastructure.extend(networks.iter().filter_map(|network| network.router));
        all.servers
            .extend(networks.iter().flat_map(|network| network.dns.iter().chain(&network.ntp)));
        for group in groups {
            let (offset, group) = (group.span().start, group.into_inner());
            let repeated = all.groups.iter().any(|other| other.name == group.name);
            ensure!(
                !repeated,
                file.error_at(
                    offset,
                    format!("group {} is listed twice; merge the entries", group.name)
                )
            );
            all.groups.push(group);
        }
        for node in nodes {
            let offset = node.span().start;
            all.add(node.into_inner(), networks).map_err(|error| file.error_at(offset, error))?;
        }
        Ok(all)
    }

    pub(super) fn add(&mut self, node: Node, networks: &[Network]) -> Result<()> {
        ensure!(
            !self.by_mac.contains_key(&node.mac),
            "{} is listed twice; merge the entries",
            node.mac
        );
        if let Some(name) = &node.name {
            let automatic =
                name.as_str().strip_prefix("rig-").and_then(|digits| digits.parse::<Mac>().ok());
            if let Some(other) = self
                .by_name
                .insert(name.clone(), node.mac)
                .or(automatic.filter(|mac| *mac != node.mac))
            {
                bail!("{other} is already named {name}; give each node its own name");
            }
        }
        if let Some(address) = node.address {
            let served = networks.is_empty()
                || networks.iter().any(|network| is_host_in(network.subnet, address));
            ensure!(served, "{address} lies in no [[network]]; correct it, or add that network");
            ensure!(
                !self.infrastructure.contains(&address),
                "{address} belongs to the head or a router; choose another"
            );
            ensure!(
                self.fixed_addresses.insert(address),
                "{address} is given to two nodes; choose another"
            );
        }
        for label in node.outlet.iter().chain(&node.switch) {
            ensure!(
                is_label(label),
                "{label:?} cannot name an outlet or a switch; use up to 100 letters, digits, spaces and . : / _ -"
            );
        }
        if let Some(outlet) = &node.outlet {
            ensure!(
                self.outlets.insert(outlet.clone()),
                "outlet {outlet} is given to two nodes, and cycling it would stop both; give it to neither"
            );
        }
        if let Some(group) = node.group.as_ref().filter(|group| !self.has_group(group)) {
            bail!("there is no [[group]] named {group}; add one");
        }
        self.by_mac.insert(node.mac, node);
        Ok(())
    }

    pub fn has_group(&self, name: &Name) -> bool {
        *name == Name::default() || self.groups.iter().any(|group| group.name == *name)
    }

    pub fn listed(&self) -> impl Iterator<Item = Mac> {
        self.by_mac.keys().copied()
    }

    pub fn get(&self, mac: Mac) -> Option<&Node> {
        self.by_mac.get(&mac)
    }

    pub fn name_of(&self, mac: Mac) -> Name {
        self.get(mac)
            .and_then(|node| node.name.clone())
            .unwrap_or_else(|| Name::for_unnamed_node(mac))
    }

    /// Takes a name or a MAC.
    pub fn find(&self, text: &str) -> Option<Mac> {
        let named = text.parse().ok().and_then(|name| self.by_name.get(&name).copied());
        named.or_else(|| text.to_ascii_lowercase().trim_start_matches("rig-").parse().ok())
    }

    pub fn group_of(&self, mac: Mac, traits: &Traits) -> Membership<'_> {
        let listed = self.get(mac).and_then(|node| node.group.clone());
        let matching = || self.groups.iter().position(|group| group.takes(mac, traits));
        let (name, reason, tried) = match listed.ok_or_else(matching) {
            Ok(name) => (name, "its [[node]] entry says so", &[][..]),
            Err(Some(place)) => {
                (self.groups[place].name.clone(), "the first that matches", &self.groups[..=place])
            }
            Err(None) => (Name::default(), "no [[group]] matches", &self.groups[..]),
        };
        let by_own_word = tried.iter().any(|group| group.hangs_on_word_of(mac, traits));
        let entry = self.groups.iter().find(|group| group.name == name);
        Membership { name, entry, reason, by_own_word }
    }

    pub fn group_names(&self) -> impl Iterator<Item = Name> {
        self.groups.iter().map(|group| group.name.clone()).chain([Name::default()])
    }

    /// Whether the pool must leave this address alone.
    pub fn is_reserved(&self, address: Ipv4Addr) -> bool {
        [&self.fixed_addresses, &self.infrastructure, &self.servers]
            .iter()
            .any(|set| set.contains(&address))
    }
}
