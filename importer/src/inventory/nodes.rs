//! Checks the entries of a file, and joins those of one machine into a node.

use std::collections::{HashMap, HashSet};
use std::net::Ipv4Addr;

use anyhow::{Result, bail};
use ipnet::Ipv4Net;
use rigboot_formats::Mac;

use super::entry::Entry;
use super::{Inventory, Key, Options, bmc, values};

const NO_MAC: &str = "left out, because it has no MAC and no node in rigboot.toml has its name";
const RENAMED: &str = "renamed, because a name has only letters, digits and dashes";
const OTHER_NETWORK: &str = "left out as a further NIC with an address of its own";
pub(super) const INFINIBAND: &str = "left out as InfiniBand";

#[derive(Debug, PartialEq, Eq)]
pub struct Node {
    pub line: usize,
    /// There is at least one, and the node boots from the first.
    pub macs: Vec<Mac>,
    /// Each other value comes with its key in a `[[node]]` entry.
    pub values: Vec<(&'static str, String)>,
}

impl Node {
    pub fn get(&self, key: Key) -> Option<&str> {
        self.values.iter().find(|(own, _)| *own == key.as_str()).map(|(_, text)| text.as_str())
    }
}

struct Nic {
    entry: Entry,
    macs: Vec<Mac>,
    addresses: Vec<Ipv4Addr>,
}

impl Nic {
    fn read(entry: Entry) -> Result<Self> {
        Key::ALL.into_iter().try_for_each(|key| values::check_intact(key, entry.get(key)))?;
        let macs = values::macs(entry.get(Key::Mac), entry.get(Key::Name))?;
        Ok(Self { macs, addresses: values::addresses(entry.get(Key::Address))?, entry })
    }
}

fn describe(entry: &Entry) -> String {
    let name = Some(entry.get(Key::Name)).filter(|name| !name.is_empty());
    format!("{} {}", name.unwrap_or(entry.get(Key::Mac)), entry.interface).trim().into()
}

pub(super) fn from_entries(
    entries: Vec<Entry>,
    options: &Options,
    inventory: &mut Inventory,
) -> Vec<Node> {
    let mut nodes = Vec::<Node>::new();
    let mut owners = HashMap::<Mac, usize>::new();
    for nics in by_machine(entries, inventory) {
        let line = nics[0].entry.line;
        let node = match join(nics, options, inventory) {
            Ok(Some(node)) => node,
            Ok(None) => continue,
            Err(error) => {
                inventory.fault(line, error);
                continue;
            }
        };
        match node.macs.iter().find_map(|mac| Some((mac, &nodes[*owners.get(mac)?]))) {
            Some((_, other)) if other.macs == node.macs && other.values == node.values => {}
            Some((mac, other)) => {
                inventory.fault(line, format!("{mac} is also on line {}; keep one", other.line));
            }
            None => {
                owners.extend(node.macs.iter().map(|&mac| (mac, nodes.len())));
                nodes.push(node);
            }
        }
    }
    check_outlets(&nodes, inventory);
    nodes
}

/// `1.0` may be outlet 0 of PDU 1, but not if every outlet is written so.
fn check_outlets(nodes: &[Node], inventory: &mut Inventory) {
    let mut outlets = nodes.iter().filter_map(|node| Some((node.line, node.get(Key::Outlet)?)));
    let has_point =
        |text: &str| text.strip_suffix(".0").is_some_and(|own| own.parse::<u32>().is_ok());
    if outlets.clone().all(|(_, text)| has_point(text))
        && let Some((line, text)) = outlets.nth(1)
    {
        let remedy = "format the column as text, and enter it again";
        inventory.fault(
            line,
            format!("each outlet has become a decimal number, as {text} has; {remedy}"),
        );
    }
}

/// Returns the NICs of each machine. No list is empty.
fn by_machine(entries: Vec<Entry>, inventory: &mut Inventory) -> Vec<Vec<Nic>> {
    let mut machines = Vec::<Vec<Nic>>::new();
    let mut places = HashMap::new();
    for mut entry in entries {
        let line = entry.line;
        if bmc::is_mentioned_in(entry.get(Key::Name)) || bmc::is_mentioned_in(&entry.interface) {
            inventory.note(bmc::LEFT_OUT, line, &describe(&entry));
            continue;
        }
        if values::is_infiniband_address(entry.get(Key::Mac)) {
            inventory.note(INFINIBAND, line, &describe(&entry));
            continue;
        }
        let machine = entry.machine.take();
        match Nic::read(entry) {
            Err(error) => inventory.fault(line, error),
            Ok(nic) => {
                let new = machines.len();
                match machine.map_or(new, |machine| *places.entry(machine).or_insert(new)) {
                    place if place == new => machines.push(vec![nic]),
                    place => machines[place].push(nic),
                }
            }
        }
    }
    machines
}

/// Returns `None` for what has no MAC and is no listed node, such as a switch in a list of devices.
fn join(mut nics: Vec<Nic>, options: &Options, inventory: &mut Inventory) -> Result<Option<Node>> {
    let (line, name) = (nics[0].entry.line, nics[0].entry.get(Key::Name).to_owned());
    let listed = values::host_name(&name).ok().and_then(|name| options.listed.get(&name));
    if listed.is_none() && nics.iter().all(|nic| nic.macs.is_empty()) {
        inventory.note(NO_MAC, line, &name);
        return Ok(None);
    }
    let address = choose_address(&nics, &options.subnets)?;
    let has_address = |nic: &Nic| address.is_some_and(|own| nic.addresses.contains(&own));
    nics.sort_by_key(|nic| (!has_address(nic), !nic.entry.is_primary));
    // The head gives a node the same address through each of its MACs.
    for nic in nics.extract_if(.., |nic| !nic.addresses.is_empty() && !has_address(nic)) {
        inventory.note(OTHER_NETWORK, nic.entry.line, &describe(&nic.entry));
    }
    // A bond has the MAC of one of its ports.
    let mut seen = HashSet::new();
    let macs = nics.iter().flat_map(|nic| &nic.macs).copied().filter(|mac| seen.insert(*mac));
    let mut node = Node { line, macs: macs.collect(), values: Vec::new() };
    if node.macs.is_empty() {
        let Some(&mac) = listed else {
            inventory.note(NO_MAC, line, &name);
            return Ok(None);
        };
        node.macs.push(mac);
    }
    for key in Key::ALL {
        let mut texts = nics.iter().map(|nic| nic.entry.get(key)).filter(|text| !text.is_empty());
        let value = match (key, texts.next()) {
            (Key::Address, _) => address.map(|address| address.to_string()),
            (Key::Mac, _) | (_, None) => None,
            // A machine's NICs may well be on different switches.
            (Key::Switch, Some(text)) => Some(text.into()),
            (_, Some(text)) => {
                if let Some(other) = texts.find(|other| !other.eq_ignore_ascii_case(text)) {
                    bail!("this node has both {text:?} and {other:?} as its {key}; keep one");
                }
                let value = match key {
                    Key::Name => values::host_name(text)?.to_string(),
                    Key::Group => values::group_name(text)?.to_string(),
                    _ => text.into(),
                };
                if !value.eq_ignore_ascii_case(text) {
                    inventory.note(RENAMED, line, &format!("{text} to {value}"));
                }
                Some(value)
            }
        };
        node.values.extend(value.map(|value| (key.as_str(), value)));
    }
    Ok(Some(node))
}

/// Prefers an address in one of the head's networks, and then that of the primary NIC.
fn choose_address(nics: &[Nic], subnets: &[Ipv4Net]) -> Result<Option<Ipv4Addr>> {
    let mut ranked = nics.iter().flat_map(|nic| {
        nic.addresses.iter().map(|address| {
            let is_served = subnets.iter().any(|subnet| subnet.contains(address));
            ((!is_served, !nic.entry.is_primary), *address)
        })
    });
    let Some((rank, best)) = ranked.clone().min() else { return Ok(None) };
    if let Some((_, other)) = ranked.find(|&(own, address)| own == rank && address != best) {
        bail!(
            "this node may boot with {best} or with {other}; keep one, \
             or import no addresses with --column address="
        );
    }
    Ok(Some(best))
}
