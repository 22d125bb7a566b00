//! What a `[[group]]` matches: a node's attributes, and the patterns for them.

use std::net::Ipv4Addr;

use anyhow::{Result, ensure};
use rigboot_formats::Mac;
use rigboot_formats::image::CpuSignature;
use rigboot_formats::pci::PciDevice;
use rigboot_formats::wire::Inventory;
use serde::{Deserialize, Serialize};

/// What the head has learnt about a node, beside its MAC. The hardware is what the node itself
/// reported in its last boot.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeAttributes {
    pub address: Option<Ipv4Addr>,
    /// This is the remote ID in DHCP option 82.
    pub relay_switch: Option<String>,
    /// This is the circuit ID in DHCP option 82.
    pub relay_port: Option<String>,
    pub cpu: Option<String>,
    pub memory_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_signature: Option<CpuSignature>,
    /// The list has one card of each model.
    pub gpus: Vec<PciDevice>,
}

impl NodeAttributes {
    pub fn take_hardware(&mut self, inventory: &Inventory) {
        let model = |gpu: &PciDevice| PciDevice {
            address: String::new(),
            driver: None,
            fault: None,
            ..*gpu
        };
        self.gpus =
            inventory.pci.iter().filter(|gpu| gpu.gpu_vendor().is_some()).map(model).collect();
        self.gpus.sort_by_key(|gpu| (gpu.vendor, gpu.device));
        self.gpus.dedup();
        self.cpu = Some(inventory.cpu.clone());
        self.cpu_signature = inventory.cpu_signature;
        self.memory_bytes = Some(inventory.memory_bytes);
    }
}

/// A shell pattern that ignores case.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct TextPattern(glob::Pattern);

impl TextPattern {
    pub(super) fn matches(&self, text: &str) -> bool {
        self.0
            .matches_with(text, glob::MatchOptions { case_sensitive: false, ..Default::default() })
    }
}

impl TryFrom<String> for TextPattern {
    type Error = glob::PatternError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        glob::Pattern::new(text.trim()).map(Self)
    }
}

/// A whole MAC, or its first bytes and a `*`.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct MacPattern(String);

impl MacPattern {
    pub(super) fn matches(&self, mac: Mac) -> bool {
        let nibble = |place: usize| u32::from(mac.0[place / 2] >> (4 - place % 2 * 4) & 15);
        self.0.chars().enumerate().all(|(place, digit)| digit.to_digit(16) == Some(nibble(place)))
    }
}

impl TryFrom<String> for MacPattern {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let Some(start) = text.trim().strip_suffix('*') else {
            return Ok(Self(text.parse::<Mac>()?.joined("")));
        };
        let digits = start.replace([':', '-', '.'], "").to_ascii_lowercase();
        ensure!(
            digits.len() < 12 && digits.bytes().all(|byte| byte.is_ascii_hexdigit()),
            "{text:?} is not the start of a MAC address; write it as 52:54:00:*"
        );
        Ok(Self(digits))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::tests::parse;

    #[test]
    fn the_first_group_whose_conditions_all_hold_takes_the_node() {
        let config = parse(
            "[[group]]\nname = 'listed'
            [[group]]\nname = 'elsewhere'\nmacs = ['04:*']\ncpus = ['*']
            [[group]]\nname = 'first'\nmacs = ['02:20*']
            [[group]]\nname = 'port'\nrelay_switches = ['Rack7']\nrelay_ports = ['ge-0/0/[1-4]']
            [[group]]\nname = 'big'\ngpu_models = ['10de:26*']\nmin_memory_mb = 7000\ncpus = ['*celeron*']
            [[group]]\nname = 'hall'\nsubnets = ['10.1.0.0/16']\nmacs = ['02:0*']",
        )
        .unwrap();
        let group = |mac: u8, attributes: &NodeAttributes| {
            let membership = config.nodes.group_of(Mac([2, mac, 0, 0, 0, 1]), attributes);
            format!("{} {}", membership.name, membership.depends_on_self_report)
        };
        let mut attributes =
            NodeAttributes { address: "10.1.2.3".parse().ok(), ..NodeAttributes::default() };
        assert_eq!(
            [group(0x0f, &attributes), group(0x10, &attributes)],
            ["hall true", "default true"]
        );
        assert_eq!(group(0x20, &attributes), "first false");

        let gpu = PciDevice {
            address: "1".into(),
            vendor: 0x10de,
            device: 0x2684,
            class: 0x300,
            driver: None,
            fault: None,
        };
        let mut inventory =
            Inventory { cpu: "Intel Celeron G3930".into(), pci: vec![gpu], ..Inventory::default() };
        attributes.take_hardware(&inventory);
        assert_eq!(group(0, &attributes), "hall true");
        inventory.memory_bytes = 8 << 30;
        attributes.take_hardware(&inventory);
        assert_eq!(group(0, &attributes), "big true");

        attributes.relay_switch = Some("rack7".into());
        attributes.relay_port = Some("ge-0/0/5".into());
        assert_eq!(group(0, &attributes), "big true");
        attributes.relay_port = Some("ge-0/0/4".into());
        assert_eq!(group(0, &attributes), "port true");
    }
}
