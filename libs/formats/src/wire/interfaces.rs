//! A node's bonds, VLANs and further ports.

use std::fmt;
use std::net::Ipv4Addr;
use std::str::FromStr;

use anyhow::{Result, ensure};
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

/// This name stands for the NIC that a node booted from, or for a bond that includes that NIC.
pub const BOOT_INTERFACE: &str = "boot";
/// Linux takes no longer name.
const MAX_NAME_BYTES: usize = 15;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeInterface {
    pub name: InterfaceName,
    pub kind: InterfaceKind,
    pub mtu: Option<u16>,
    /// This is the interface's address, or a subnet from which [`Self::address_beside`] takes one.
    pub address: Option<Ipv4Net>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum InterfaceKind {
    Port,
    Bond { members: Vec<InterfaceName>, mode: BondMode },
    Vlan { id: u16, parent: InterfaceName },
}

/// The modes have the names that Linux gives them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum BondMode {
    /// This mode needs nothing of the switch.
    #[default]
    #[serde(rename = "active-backup")]
    ActiveBackup,
    #[serde(rename = "802.3ad", alias = "lacp", alias = "LACP")]
    Lacp,
}

impl NodeInterface {
    pub fn has_only_a_subnet(&self) -> bool {
        self.address.is_some_and(|own| own.prefix_len() < 31 && own.addr() == own.network())
    }

    /// In a subnet, the node's address ends as its `boot` address does.
    pub fn address_beside(&self, boot: Ipv4Addr) -> Result<Option<Ipv4Net>> {
        let Some(subnet) = self.address.filter(|_| self.has_only_a_subnet()) else {
            return Ok(self.address);
        };
        let own = subnet.network() | (boot & subnet.hostmask());
        ensure!(
            own != subnet.network() && own != subnet.broadcast(),
            "{} gets no address, since {own} is no host in {subnet}; widen that subnet",
            self.name
        );
        Ok(Some(Ipv4Net::new(own, subnet.prefix_len())?))
    }

    pub fn members(&self) -> &[InterfaceName] {
        match &self.kind {
            InterfaceKind::Bond { members, .. } => members,
            _ => &[],
        }
    }

    pub fn parent(&self) -> Option<&InterfaceName> {
        match &self.kind {
            InterfaceKind::Vlan { parent, .. } => Some(parent),
            _ => None,
        }
    }
}

/// The name of a network interface. It is safe in a path and in a configuration file.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct InterfaceName(String);

impl InterfaceName {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn is_boot(&self) -> bool {
        self.0 == BOOT_INTERFACE
    }
}

impl fmt::Display for InterfaceName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&self.0)
    }
}

impl FromStr for InterfaceName {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.trim();
        ensure!(
            name.len() <= MAX_NAME_BYTES
                && name.starts_with(|first: char| first.is_ascii_alphabetic())
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte)),
            "{text:?} cannot name an interface; use up to {MAX_NAME_BYTES} letters, digits and . _ -, as `ip link` shows on the node"
        );
        Ok(Self(name.into()))
    }
}

crate::serde_as_string!(InterfaceName);

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn address(written: &str, boot: &str) -> String {
        let (name, address) = ("ib0".parse().unwrap(), written.parse().ok());
        let port = NodeInterface { name, kind: InterfaceKind::Port, mtu: None, address };
        match port.address_beside(boot.parse().unwrap()) {
            Ok(address) => address.unwrap().to_string(),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn a_subnet_gives_each_node_an_address_that_ends_like_its_own() {
        assert_eq!(address("10.2.0.0/16", "10.1.5.17"), "10.2.5.17/16");
        assert_eq!(address("192.168.7.0/24", "10.1.5.17"), "192.168.7.17/24");
        assert_eq!(address("10.2.0.9/16", "10.1.5.17"), "10.2.0.9/16");
        assert_eq!(address("10.2.0.0/31", "10.1.5.17"), "10.2.0.0/31");
        assert!(address("10.2.0.0/24", "10.1.5.255").contains("10.2.0.255 is no host"));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_name_is_one_word_and_no_pattern_or_path(text in "[a-c0*/. \n=é]{0,18}") {
            if let Ok(name) = text.parse::<InterfaceName>() {
                prop_assert!(!name.as_str().contains(['*', '/', ' ', '\n', '=']));
                prop_assert!(name.as_str().len() <= MAX_NAME_BYTES && !name.as_str().starts_with('.'));
            }
        }
    }
}
