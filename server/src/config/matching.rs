//! The conditions that put a node into a `[[group]]`.

use std::net::Ipv4Addr;

use anyhow::{Result, ensure};
use rigboot_formats::Mac;
use rigboot_formats::pci::{self, PciDevice};
use rigboot_formats::wire::Inventory;
use serde::{Deserialize, Serialize};

use super::node_entries::GroupEntry;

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
        self.memory_bytes = Some(inventory.memory_bytes);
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

/// A shell pattern that ignores case.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct TextPattern(glob::Pattern);

impl TextPattern {
    fn matches(&self, text: &str) -> bool {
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
    fn matches(&self, mac: Mac) -> bool {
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
            format!("{} {}", membership.name, membership.by_own_word)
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
