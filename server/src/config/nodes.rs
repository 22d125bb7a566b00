//! The listed nodes and the groups, checked against each other, and which group a node is in.

use std::collections::{HashMap, HashSet};
use std::net::Ipv4Addr;

use anyhow::{Result, bail, ensure};
use rigboot_formats::text::TextFile;
use rigboot_formats::wire::NodeInterface;
use rigboot_formats::{Mac, Name};
use toml::Spanned;

use super::boot::BootSettings;
use super::interfaces;
use super::matching::NodeAttributes;
use super::network::{Networks, is_host_in};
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
    /// This leads from each of a node's other NICs to its first.
    further_macs: HashMap<Mac, Mac>,
    by_name: HashMap<Name, Mac>,
    fixed_addresses: HashSet<Ipv4Addr>,
    further_addresses: HashSet<Ipv4Addr>,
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
        served: &Networks,
        file: &TextFile,
    ) -> Result<Self> {
        let mut all = Self::default();
        let Networks { interfaces, networks, .. } = served;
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
            (interfaces::check_for_group(&group.interfaces))
                .map_err(|error| file.error_at(offset, error))?;
            all.groups.push(group);
        }
        for node in nodes {
            let offset = node.span().start;
            all.add(node.into_inner(), served).map_err(|error| file.error_at(offset, error))?;
        }
        Ok(all)
    }

    pub(super) fn add(&mut self, node: NodeEntry, served: &Networks) -> Result<()> {
        let mac = node.mac.first();
        for (place, &nic) in node.mac.all().iter().enumerate() {
            let is_taken = self.by_mac.contains_key(&nic) || self.further_macs.contains_key(&nic);
            ensure!(
                !is_taken && !node.mac.all()[..place].contains(&nic),
                "{nic} is listed twice; merge the entries"
            );
        }
        self.further_macs.extend(node.mac.all()[1..].iter().map(|&nic| (nic, mac)));
        self.check_interfaces(&node)?;
        if let Some(name) = &node.name {
            let automatic =
                name.as_str().strip_prefix("rig-").and_then(|digits| digits.parse::<Mac>().ok());
            if let Some(other) =
                self.by_name.insert(name.clone(), mac).or(automatic.filter(|other| *other != mac))
            {
                bail!("{other} is already named {name}; give each node its own name");
            }
        }
        if let Some(address) = node.address {
            // The address may lie in a network that is still waited for.
            let is_served = served.networks.is_empty()
                || !served.waiting.is_empty()
                || served.networks.iter().any(|network| is_host_in(network.subnet, address));
            ensure!(is_served, "{address} lies in no [[network]]; correct it, or add that network");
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
        self.by_mac.insert(mac, node);
        Ok(())
    }

    /// A node that names no group may land in any, so its tables must make sense by themselves.
    fn check_interfaces(&mut self, node: &NodeEntry) -> Result<()> {
        if node.interfaces.is_empty() {
            return Ok(());
        }
        let group = self.group(&node.group.clone().unwrap_or_default());
        for interface in
            interfaces::merge(group.map(|group| &group.interfaces), Some(&node.interfaces))?
        {
            if let Some(own) = interface.address.filter(|_| !interface.has_only_a_subnet()) {
                let address = own.addr();
                ensure!(
                    self.further_addresses.insert(address),
                    "{address} is given twice; choose another"
                );
            }
        }
        Ok(())
    }

    /// Returns the bonds, VLANs and further ports of a node in this group.
    pub fn interfaces_of(
        &self,
        mac: Mac,
        group: &GroupMembership<'_>,
    ) -> Result<Vec<NodeInterface>> {
        interfaces::merge(
            group.entry.map(|own| &own.interfaces),
            self.get(mac).map(|own| &own.interfaces),
        )
    }

    /// Returns the MAC by which the head knows the node that has this NIC.
    pub fn node_with(&self, nic: Mac) -> Mac {
        self.further_macs.get(&nic).copied().unwrap_or(nic)
    }

    pub fn nics_of(&self, node: Mac) -> Vec<Mac> {
        self.get(node).map_or(vec![node], |entry| entry.mac.all().into())
    }

    pub fn has_group(&self, name: &Name) -> bool {
        *name == Name::default() || self.group(name).is_some()
    }

    pub fn group(&self, name: &Name) -> Option<&GroupEntry> {
        self.groups.iter().find(|group| group.name == *name)
    }

    /// Returns the boot settings of each group and each node.
    pub(super) fn boot_settings(&self) -> impl Iterator<Item = BootSettings> {
        self.groups.iter().map(GroupEntry::boot).chain(self.by_mac.values().map(NodeEntry::boot))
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

    /// Finds a node by its name or any of its MACs.
    pub fn find(&self, text: &str) -> Option<Mac> {
        let named = text.parse().ok().and_then(|name| self.by_name.get(&name).copied());
        let nic = || text.to_ascii_lowercase().trim_start_matches("rig-").parse().ok();
        named.or_else(|| nic().map(|nic| self.node_with(nic)))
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

    /// Returns the groups that a node may be in once it has booted, the likeliest first.
    pub(super) fn possible_groups_of(&self, mac: Mac) -> Vec<Name> {
        let address = self.get(mac).and_then(|node| node.address);
        let group = self.group_of(mac, &NodeAttributes { address, ..NodeAttributes::default() });
        let is_open = group.depends_on_self_report
            || (address.is_none() && self.get(mac).is_none_or(|node| node.group.is_none()));
        let others = self.groups.iter().filter(|own| is_open && own.may_match(mac));
        [group.name].into_iter().chain(others.map(|own| own.name.clone())).collect()
    }

    pub fn group_names(&self) -> impl Iterator<Item = Name> {
        self.groups.iter().map(|group| group.name.clone()).chain([Name::default()])
    }

    /// Whether the pool must leave this address alone.
    pub fn is_reserved(&self, address: Ipv4Addr) -> bool {
        [&self.fixed_addresses, &self.further_addresses, &self.infrastructure, &self.servers]
            .iter()
            .any(|set| set.contains(&address))
    }
}
