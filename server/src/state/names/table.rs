//! Decides which name belongs to which address.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::Ipv4Addr;

use rigboot_formats::Name;

use crate::model::boot::BootNumber;

/// What the head knows of one node. A node has no say in its names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NamedNode {
    pub name: Name,
    /// After a rename, the node calls itself this until `node apply` or its next boot.
    pub running_name: Option<Name>,
    /// The node called itself this earlier in its boot.
    pub former_name: Option<Name>,
    pub address: Ipv4Addr,
    pub online: bool,
    /// The node registered from the address in this boot. Otherwise the address is a fixed one.
    pub boot: Option<BootNumber>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct NameTable {
    by_name: HashMap<Name, Ipv4Addr>,
    by_address: HashMap<Ipv4Addr, Name>,
}

impl NameTable {
    /// An address that several nodes have had belongs to the one that runs, or else to the last.
    pub fn new(mut nodes: Vec<NamedNode>, head_names: &[Name]) -> Self {
        let mut table = Self::default();
        let is_free = |name: &Name| !head_names.contains(name) && name.as_str() != "localhost";
        nodes.sort_by_key(|node| Reverse((node.online, node.boot)));
        nodes.retain(|node| match table.by_address.entry(node.address) {
            Entry::Vacant(place) if is_free(&node.name) => {
                table.by_name.insert(place.insert(node.name.clone()).clone(), node.address);
                true
            }
            _ => false,
        });
        // Running jobs use the old name, so it lasts unless another node has been given it.
        for NamedNode { running_name, address, .. } in &nodes {
            if let Some(name) = running_name.clone().filter(is_free)
                && let Entry::Vacant(place) = table.by_name.entry(name.clone())
            {
                place.insert(*address);
                table.by_address.insert(*address, name);
            }
        }
        for NamedNode { former_name, address, .. } in nodes {
            if let Some(name) = former_name.filter(is_free) {
                table.by_name.entry(name).or_insert(address);
            }
        }
        table
    }

    pub fn address_of(&self, name: &Name) -> Option<Ipv4Addr> {
        self.by_name.get(name).copied()
    }

    pub fn name_at(&self, address: Ipv4Addr) -> Option<&Name> {
        self.by_address.get(&address)
    }

    /// Lists every name by address. Of a node's names, the one that it uses comes first.
    pub fn sorted(&self) -> Vec<(Ipv4Addr, &Name)> {
        let mut all = Vec::from_iter(self.by_name.iter().map(|(name, address)| (*address, name)));
        all.sort_by_key(|&(address, name)| (address, self.name_at(address) != Some(name), name));
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A node is its name, its running and former name, its address's last byte, its link and its boot.
    fn table(nodes: &[(&str, &str, u8, bool, Option<BootNumber>)]) -> String {
        let nodes = nodes.iter().map(|&(name, running, host, online, boot)| NamedNode {
            name: name.parse().unwrap(),
            running_name: running.split(' ').next().and_then(|name| name.parse().ok()),
            former_name: running.split(' ').nth(1).and_then(|name| name.parse().ok()),
            address: [10, 0, 0, host].into(),
            online,
            boot,
        });
        let table = NameTable::new(nodes.collect(), &["head".parse().unwrap()]);
        let entries = table.sorted().into_iter();
        Vec::from_iter(entries.map(|(at, name)| format!("{name}={}", at.octets()[3]))).join(" ")
    }

    #[test]
    fn an_address_goes_to_the_running_node_and_else_to_its_last_holder() {
        let fixed = ("fixed", "", 5, false, None);
        let early = ("early", "early", 5, false, Some(1));
        let late = ("late", "late", 5, false, Some(2));
        assert_eq!(table(&[fixed]), "fixed=5");
        assert_eq!(table(&[fixed, early, late]), "late=5");
        assert_eq!(table(&[late, ("early", "early", 5, true, Some(1))]), "early=5");
    }

    #[test]
    fn a_renamed_node_keeps_its_old_name_unless_another_is_given_it() {
        let renamed = ("new", "old", 5, true, Some(2));
        assert_eq!(table(&[renamed]), "old=5 new=5");
        assert_eq!(table(&[renamed, ("old", "", 6, false, None)]), "new=5 old=6");
        let applied = ("new", "new old", 5, true, Some(2));
        assert_eq!(table(&[applied]), "new=5 old=5");
        assert_eq!(table(&[applied, ("old", "", 6, false, None)]), "new=5 old=6");
    }

    #[test]
    fn no_node_gets_a_name_of_the_heads() {
        let nodes = [("head", "", 5, true, Some(1)), ("rig", "localhost", 6, true, Some(2))];
        assert_eq!(table(&nodes), "rig=6");
    }
}
