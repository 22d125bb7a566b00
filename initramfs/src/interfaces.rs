//! Hands the boot NIC to systemd-networkd, and describes the node's bonds, VLANs and further ports
//! to it.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use anyhow::Result;
use rigboot_delivery::files;
use rigboot_formats::node_paths;
use rigboot_formats::wire::{BOOT_INTERFACE, BondMode, InterfaceKind, NodeInterface};

use crate::network::BootLink;

const DIRECTORY: &str = "/etc/systemd/network";
/// The settings from the head are a drop-in for this file. Operators' drop-ins name it too.
const LEASE_FILE: &str = "80-rigboot-boot.network";
const LEASE: &str = "DHCP=ipv4\nIPv6AcceptRA=no\n\
    # The address outlives its lease while the head is away.\nKeepConfiguration=dynamic\n\n\
    [DHCPv4]\nClientIdentifier=mac\nUseHostname=no\nUseDomains=yes\nUseMTU=yes\n";

pub fn bonds_the_boot_nic(interfaces: &[NodeInterface]) -> bool {
    interfaces.iter().any(|interface| interface.name.is_boot())
}

pub fn write(link: BootLink, address: Ipv4Addr, interfaces: &[NodeInterface]) -> Result<()> {
    // This takes DHCP off all other ports.
    files::replace(format!("{DIRECTORY}/90-rigboot-any.network"), 0o644, "")?;
    for (name, text) in describe(link, (address, link.mtu()), interfaces) {
        files::replace(format!("{DIRECTORY}/{name}"), 0o644, text)?;
    }
    files::replace(node_paths::INTERFACES, 0o644, serde_json::to_vec(interfaces)?)
}

/// What the `.network` file of one interface says.
#[derive(Default)]
struct Network {
    mtu: Option<u16>,
    lines: String,
}

/// The key of the boot NIC among the networks. No interface can have this name.
const BOOT_NIC: &str = "";

fn describe(
    link: BootLink,
    (boot_address, boot_mtu): (Ipv4Addr, Option<u16>),
    interfaces: &[NodeInterface],
) -> BTreeMap<String, String> {
    let mut settings = BTreeMap::new();
    let mut networks = BTreeMap::from([(BOOT_NIC, Network::default())]);
    let untagged = if bonds_the_boot_nic(interfaces) { BOOT_INTERFACE } else { BOOT_NIC };
    let mut netdev = |name: &str, text: String| {
        settings
            .insert(format!("85-rigboot-{name}.netdev"), format!("[NetDev]\nName={name}\n{text}"))
    };
    let vlan_name = link.vlan_name();
    if let Some((name, id)) = vlan_name.as_deref().zip(link.vlan) {
        netdev(name, vlan(id));
        networks.entry(name).or_default();
        // The lease's MTU goes to the VLAN, which cannot exceed that of a new bond below it.
        let mtu = boot_mtu.filter(|_| untagged == BOOT_INTERFACE);
        networks.insert(untagged, Network { mtu, lines: format!("VLAN={name}\n") });
    }
    for interface in interfaces {
        let name = interface.name.as_str();
        let own = networks.entry(name).or_default();
        own.mtu = own.mtu.max(interface.mtu);
        // The agent reports an address that cannot be worked out.
        let address = interface.address_beside(boot_address).unwrap_or_default();
        own.lines.extend(address.map(|own| format!("Address={own}\n")));
        match &interface.kind {
            InterfaceKind::Port => {}
            InterfaceKind::Bond { members, mode } => {
                // The head knows the node by the boot NIC's MAC.
                let is_boot = interface.name.is_boot();
                let mac =
                    if is_boot { format!("MACAddress={}\n", link.mac) } else { String::new() };
                netdev(name, format!("Kind=bond\n{mac}\n[Bond]\n{}", bond(*mode)));
                let members = members.iter().map(|member| member.as_str());
                for member in members.chain(is_boot.then_some(BOOT_NIC)) {
                    networks.entry(member).or_default().lines += &format!("Bond={name}\n");
                }
            }
            InterfaceKind::Vlan { id, parent } => {
                netdev(name, vlan(*id));
                let key = if parent.is_boot() { untagged } else { parent.as_str() };
                let below = networks.entry(key).or_default();
                below.lines += &format!("VLAN={name}\n");
                // The boot network's MTU is the `[[network]]`'s alone.
                below.mtu = below.mtu.max(interface.mtu.filter(|_| !parent.is_boot()));
            }
        }
    }
    let leased = vlan_name.as_deref().unwrap_or(untagged);
    for (name, Network { mtu, lines }) in networks {
        // The first file that matches counts, so no other setting can take the boot NIC.
        let (file, matches) = match name {
            BOOT_NIC => {
                ("80-rigboot-boot-nic.network".into(), format!("MACAddress={}\nKind=!*", link.mac))
            }
            _ => (format!("85-rigboot-{name}.network"), format!("Name={name}")),
        };
        let mtu = mtu.map(|mtu| format!("MTUBytes={mtu}\n")).unwrap_or_default();
        let start = format!("[Match]\n{matches}\n\n[Link]\n{mtu}");
        if name == leased {
            settings.insert(LEASE_FILE.into(), format!("{start}\n[Network]\n{lines}{LEASE}"));
        } else {
            let rest = format!(
                "RequiredForOnline=no\n\n[Network]\nLinkLocalAddressing=no\nIPv6AcceptRA=no\n{lines}"
            );
            settings.insert(file, start + &rest);
        }
    }
    settings
}

fn vlan(id: u16) -> String {
    format!("Kind=vlan\n\n[VLAN]\nId={id}\n")
}

fn bond(mode: BondMode) -> &'static str {
    match mode {
        BondMode::ActiveBackup => "Mode=active-backup\nMIIMonitorSec=100ms\n",
        // The default hash would put all traffic between two nodes on one port.
        BondMode::Lacp => {
            "Mode=802.3ad\nMIIMonitorSec=100ms\nLACPTransmitRate=fast\nTransmitHashPolicy=layer3+4\n"
        }
    }
}

#[cfg(test)]
mod tests {
    use rigboot_formats::Mac;
    use serde_json::json;

    use super::*;

    fn settings(vlan: Option<u16>, interfaces: serde_json::Value) -> BTreeMap<String, String> {
        let interfaces: Vec<NodeInterface> = serde_json::from_value(interfaces).unwrap();
        describe(
            BootLink { mac: Mac([2; 6]), vlan },
            ([10, 0, 3, 7].into(), Some(4000)),
            &interfaces,
        )
    }

    #[test]
    fn the_lease_goes_to_the_top_of_nic_bond_and_vlan() {
        let bond =
            json!([{"name": "boot", "kind": {"bond": {"members": ["eno2"], "mode": "lacp"}}}]);
        for (vlan, interfaces, holder) in [
            (None, json!([]), "MACAddress=02:02:02:02:02:02"),
            (Some(5), json!([]), "Name=boot.5\n"),
            (None, bond.clone(), "Name=boot\n"),
            (Some(5), bond.clone(), "Name=boot.5\n"),
        ] {
            let all = settings(vlan, interfaces);
            assert!(all[LEASE_FILE].contains(holder), "{all:?}");
            assert_eq!(all.values().filter(|text| text.contains("DHCP=ipv4")).count(), 1);
        }
        let all = settings(Some(5), bond);
        assert!(all["80-rigboot-boot-nic.network"].ends_with("Bond=boot\n"));
        assert!(all["85-rigboot-eno2.network"].ends_with("Bond=boot\n"));
        assert!(all["85-rigboot-boot.network"].ends_with("VLAN=boot.5\n"));
        assert!(all["85-rigboot-boot.network"].contains("MTUBytes=4000"));
    }

    #[test]
    fn a_port_carries_its_vlans_mtu_and_the_boot_nic_keeps_its_own() {
        let vlan = |name: &str, parent: &str| json!({"name": name, "kind": {"vlan": {"id": 7, "parent": parent}}, "mtu": 9000, "address": "10.2.0.0/16"});
        let all = settings(None, json!([vlan("storage", "ens1"), vlan("other", "boot")]));
        assert!(all["85-rigboot-storage.network"].contains("Address=10.2.3.7/16"));
        assert!(all["85-rigboot-ens1.network"].contains("MTUBytes=9000"));
        assert!(all[LEASE_FILE].contains("VLAN=other") && !all[LEASE_FILE].contains("MTUBytes"));
    }
}
