//! The listed nodes and the groups, checked against each other, and which group a node is in.

use std::collections::{HashMap, HashSet};
use std::net::Ipv4Addr;

use anyhow::{Result, bail, ensure};
use rigboot_formats::text::TextFile;
use rigboot_formats::{Mac, Name};
use toml::Spanned;

use super::matching::NodeAttributes;
use super::network::{Interface, Network, is_host_in};
use super::node_entries::{GroupEntry, MAX_LABEL_BYTES, NodeEntry};

/// The group that a node is in, and why.
pub struct GroupMembership<'a> {
    pub name: Name,
    /// The group `default` need not have an entry.
    pub entry: Option<&'a GroupEntry>,
    pub reason: &'static str,
    /// By reporting something else about itself, the node could have landed in another group.
    pub depends_on_self_report: bool,
}

/// Neither a shell nor a spreadsheet acts on a label, and no program takes one for an option.
fn is_label(text: &str) -> bool {
    text.len() <= MAX_LABEL_BYTES
        && text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b" .:/_-".contains(&byte))
}

#[derive(Default)]
pub struct Nodes {
    groups: Vec<GroupEntry>,
    by_mac: HashMap<Mac, NodeEntry>,
    by_name: HashMap<Name, Mac>,
    fixed_addresses: HashSet<Ipv4Addr>,
    outlets: HashSet<String>,
    /// These are the head's and the routers' addresses, which no node may have.
    infrastructure: HashSet<Ipv4Addr>,
    /// These are the DNS and NTP servers and the next hops of routes. A node with a fixed address
    /// may be one of them.
    servers: HashSet<Ipv4Addr>,
}

impl Nodes {
    pub(super) fn resolve(
        groups: Vec<Spanned<GroupEntry>>,
        nodes: Vec<Spanned<NodeEntry>>,
        networks: &[Network],
        interfaces: &[Interface],
        file: &TextFile,
    ) -> Result<Self> {
        let mut all = Self::default();
        all.infrastructure.extend(interfaces.iter().map(|interface| interface.address.addr()));
        all.infrastructure.extend(networks.iter().filter_map(|network| network.router));
        all.servers.extend(networks.iter().flat_map(|own| &own.routes).map(|route| route.via));
        all.servers
            .extend(networks.iter().flat_map(|network| network.dns.iter().chain(&network.ntp)));
        for group in groups {
            let offset = group.span().start;
            let group = group.into_inner();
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

    pub(super) fn add(&mut self, node: NodeEntry, networks: &[Network]) -> Result<()> {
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
                "{label:?} cannot name an outlet or a switch; use up to {MAX_LABEL_BYTES} letters, digits, spaces and . : / _ -"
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
        *name == Name::default() || self.group(name).is_some()
    }

    pub fn group(&self, name: &Name) -> Option<&GroupEntry> {
        self.groups.iter().find(|group| group.name == *name)
    }

    pub fn listed(&self) -> impl Iterator<Item = Mac> {
        self.by_mac.keys().copied()
    }

    pub fn get(&self, mac: Mac) -> Option<&NodeEntry> {
        self.by_mac.get(&mac)
    }

    pub fn name_of(&self, mac: Mac) -> Name {
        self.get(mac)
            .and_then(|node| node.name.clone())
            .unwrap_or_else(|| Name::for_unnamed_node(mac))
    }

    /// Finds a node by its name or its MAC.
    pub fn find(&self, text: &str) -> Option<Mac> {
        let named = text.parse().ok().and_then(|name| self.by_name.get(&name).copied());
        named.or_else(|| text.to_ascii_lowercase().trim_start_matches("rig-").parse().ok())
    }

    pub fn group_of(&self, mac: Mac, attributes: &NodeAttributes) -> GroupMembership<'_> {
        let listed = self.get(mac).and_then(|node| node.group.clone());
        let (name, reason, tried) = if let Some(name) = listed {
            (name, "its [[node]] entry says so", &[][..])
        } else if let Some(index) =
            self.groups.iter().position(|group| group.matches(mac, attributes))
        {
            (self.groups[index].name.clone(), "the first that matches", &self.groups[..=index])
        } else {
            (Name::default(), "no [[group]] matches", &self.groups[..])
        };
        let depends_on_self_report =
            tried.iter().any(|group| group.depends_on_self_report(mac, attributes));
        let entry = self.group(&name);
        GroupMembership { name, entry, reason, depends_on_self_report }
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
