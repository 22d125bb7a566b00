//! The `interfaces` tables of a group or a node: bonds, VLANs and further ports.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use ipnet::Ipv4Net;
use rigboot_formats::text::Within;
use rigboot_formats::wire::{
    BOOT_INTERFACE, BondMode, InterfaceKind, InterfaceName, NodeInterface,
};
use schemars::JsonSchema;
use serde::Deserialize;

const MAX_INTERFACES: usize = 64;
const MAX_MEMBERS: usize = 16;
const BOND_MODES: [BondMode; 2] = [BondMode::ActiveBackup, BondMode::Lacp];

pub type InterfaceTables = BTreeMap<InterfaceName, InterfaceTable>;

/// Each of these tables sets up one interface of the group's nodes as they boot. A `[[node]]` entry
/// takes the same tables as `[node.interfaces."ID"]`, and its keys win over the group's. `ID` is the
/// name of a port as `ip link` shows it on the node, or a name of your own for a bond or a VLAN.
///
/// The name `boot` stands for the NIC that the node booted from. With `bond`, the boot network moves
/// to a bond of that NIC and the ports named. A node takes up to 64 interfaces. See
/// [Use several ports](../guides/use-several-ports.md).
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct InterfaceTable {
    /// A subnet, such as `"10.2.0.0/16"`, gives each node the address in it that ends as its boot
    /// address does. A `[[node]]` entry can also give one address, such as `"10.2.0.7/16"`.
    #[schemars(with = "Option<String>")]
    address: Option<Address>,
    /// The interface is a bond of these ports.
    #[schemars(with = "Option<Vec<String>>", length(max = MAX_MEMBERS))]
    bond: Option<Vec<InterfaceName>>,
    /// With `"802.3ad"` a bond uses all its ports, and the switch must run LACP on them.
    #[schemars(with = "Option<String>", extend("enum" = BOND_MODES, "default" = BondMode::default()))]
    mode: Option<BondMode>,
    /// The interface is the VLAN with this tag.
    #[schemars(with = "Option<u32>", range(min = 1, max = 4094))]
    vlan: Option<Within<1, 4094>>,
    /// The VLAN lies on this port or bond.
    #[schemars(with = "Option<String>", extend("default" = "boot"))]
    on: Option<InterfaceName>,
    /// The interface gets this MTU. A port or bond below a VLAN is raised to match, unless it is `boot`.
    #[schemars(with = "Option<u32>", range(min = 1280, max = 65_520), extend("x-default" = "the NIC's own"))]
    mtu: Option<Within<1280, 65_520>>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "String")]
struct Address(Ipv4Net);

impl TryFrom<String> for Address {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let address = text.trim().parse().ok().filter(|own: &Ipv4Net| own.prefix_len() > 0);
        address.map(Self).with_context(|| {
            format!("{text:?} is no address with a prefix; write it as 10.2.0.7/16, or a subnet as 10.2.0.0/16")
        })
    }
}

impl InterfaceTable {
    fn over(self, wider: Self) -> Self {
        Self {
            address: self.address.or(wider.address),
            bond: self.bond.or(wider.bond),
            mode: self.mode.or(wider.mode),
            vlan: self.vlan.or(wider.vlan),
            on: self.on.or(wider.on),
            mtu: self.mtu.or(wider.mtu),
        }
    }

    fn resolve(self, name: InterfaceName) -> Result<NodeInterface> {
        ensure!(self.mode.is_none() || self.bond.is_some(), "`mode` needs `bond` beside it");
        ensure!(self.on.is_none() || self.vlan.is_some(), "`on` needs `vlan` beside it");
        ensure!(
            !name.is_boot() || (self.bond.is_some() && self.address.is_none()),
            "it takes a `bond` and no `address`; the boot network's own settings are in [[network]] and [boot]"
        );
        ensure!(
            !name.as_str().starts_with("boot."),
            "the boot network's VLAN has such a name; choose another"
        );
        let kind = match (self.bond, self.vlan) {
            (Some(_), Some(_)) => bail!("give the VLAN a table of its own, with `on = \"{name}\"`"),
            (Some(members), None) => {
                ensure!(
                    (1..=MAX_MEMBERS).contains(&members.len()),
                    "a bond has 1 to {MAX_MEMBERS} ports"
                );
                InterfaceKind::Bond { members, mode: self.mode.unwrap_or_default() }
            }
            (None, Some(id)) => {
                let parent = self.on.map_or_else(|| BOOT_INTERFACE.parse(), Ok)?;
                InterfaceKind::Vlan { id: id.0.try_into()?, parent }
            }
            (None, None) => InterfaceKind::Port,
        };
        let mtu = self.mtu.map(|mtu| mtu.0.try_into()).transpose()?;
        Ok(NodeInterface { name, kind, mtu, address: self.address.map(|own| own.0) })
    }
}

pub fn merge(
    group: Option<&InterfaceTables>,
    node: Option<&InterfaceTables>,
) -> Result<Vec<NodeInterface>> {
    let mut tables = group.cloned().unwrap_or_default();
    for (name, own) in node.into_iter().flatten() {
        let wider = tables.remove(name).unwrap_or_default();
        tables.insert(name.clone(), own.clone().over(wider));
    }
    ensure!(tables.len() <= MAX_INTERFACES, "a node takes up to {MAX_INTERFACES} interfaces");
    let resolve = |(name, table): (InterfaceName, InterfaceTable)| {
        table.resolve(name.clone()).map_err(|error| anyhow::anyhow!("interface {name}: {error}"))
    };
    let all = tables.into_iter().map(resolve).collect::<Result<Vec<_>>>()?;
    check_stacking(&all)?;
    Ok(all)
}

fn check_stacking(all: &[NodeInterface]) -> Result<()> {
    let table_of = |name: &InterfaceName| all.iter().find(|own| own.name == *name);
    let mut members = BTreeSet::new();
    for member in all.iter().flat_map(NodeInterface::members) {
        ensure!(!member.is_boot(), "to bond the boot NIC, name the bond itself `boot`");
        ensure!(members.insert(member), "{member} is in a bond twice; name it once");
        ensure!(table_of(member).is_none(), "{member} is in a bond; move its settings to the bond");
    }
    let mut vlans = BTreeSet::new();
    for NodeInterface { name, kind, .. } in all {
        if let InterfaceKind::Vlan { id, parent } = kind {
            let is_on_a_vlan = table_of(parent).is_some_and(|own| own.parent().is_some());
            ensure!(
                !members.contains(parent) && !is_on_a_vlan,
                "{name} lies on {parent}, which is a VLAN or in a bond; name a free port or a bond"
            );
            ensure!(vlans.insert((parent, id)), "{parent} has VLAN {id} twice; merge the tables");
        }
    }
    Ok(())
}

pub fn check_for_group(tables: &InterfaceTables) -> Result<()> {
    for interface in merge(Some(tables), None)? {
        if let Some(own) = interface.address.filter(|_| !interface.has_only_a_subnet()) {
            bail!("all of the group's nodes would have {own}; write the subnet {}", own.trunc());
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::config::NodeAttributes;
    use crate::config::tests::parse;

    #[test]
    fn a_nodes_keys_win_over_its_groups() {
        let config = parse(
            "[[group]]\nname = 'row'\ninterfaces.ib0 = { address = '10.2.0.0/16', mtu = 4092 }
            [[node]]\nmac = '02:02:02:02:02:02'\ngroup = 'row'\ninterfaces.ib0.address = '10.2.9.9/16'",
        )
        .unwrap();
        let mac = rigboot_formats::Mac([2; 6]);
        let group = config.nodes.group_of(mac, &NodeAttributes::default());
        let port = config.nodes.interfaces_of(mac, &group).unwrap().remove(0);
        assert_eq!((port.address, port.mtu), ("10.2.9.9/16".parse().ok(), Some(4092)));
    }

    #[test]
    fn what_cannot_work_is_refused_with_a_remedy() {
        for (tables, expected) in [
            ("a.address = '10.2.0.7'", ":3: \"10.2.0.7\" is no address with a prefix"),
            (
                "a.address = '10.2.0.7/16'",
                ":1: all of the group's nodes would have 10.2.0.7/16; write the subnet 10.2.0.0/16",
            ),
            ("'a b'.mtu = 9000", ":3: \"a b\" cannot name an interface"),
            ("a.mode = 'lacp'", ":1: interface a: `mode` needs `bond`"),
            ("boot.mtu = 9000", ":1: interface boot: it takes a `bond`"),
            ("a = { bond = ['b'], vlan = 5 }", ":1: interface a: give the VLAN a table"),
            ("a.bond = ['boot']", ":1: to bond the boot NIC"),
            ("a.bond = ['c'], b.bond = ['c']", ":1: c is in a bond twice"),
            ("a.bond = ['a']", ":1: a is in a bond; move"),
            ("a = { vlan = 5, on = 'a' }", ":1: a lies on a, which is a VLAN"),
            ("a.vlan = 5, b.vlan = 5", ":1: boot has VLAN 5 twice"),
        ] {
            let error = parse(&format!("[[group]]\nname = 'row'\ninterfaces = {{ {tables} }}"))
                .err()
                .unwrap();
            assert!(
                format!("{error:#}").starts_with(&format!("rigboot.toml{expected}")),
                "{error:#}"
            );
        }
    }
}
