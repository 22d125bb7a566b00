//! Checks the node's network ports. systemd-networkd says nothing of one that is missing.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use rigboot_delivery::client::address_towards;
use rigboot_delivery::files;
use rigboot_formats::kernel_args::KernelArgs;
use rigboot_formats::node_paths;
use rigboot_formats::wire::{InterfaceName, NodeInterface};

use super::attribute;
use crate::programs::run_and_log;

const INTERFACES: &str = "/sys/class/net";
/// A link may take this many looks to come up, as an InfiniBand port does.
const LOOKS_TO_COME_UP: u32 = 6;

fn physical_ports(top: &Path) -> Vec<PathBuf> {
    let all = fs::read_dir(top).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut ports = Vec::from_iter(all.filter(|path| path.join("device").exists()));
    ports.sort();
    ports
}

fn name_of(port: &Path) -> String {
    port.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// Says whether the NIC that the node booted from listens for a magic packet.
pub async fn wakes_on_lan() -> bool {
    let arguments = fs::read_to_string("/proc/cmdline").unwrap_or_default().parse::<KernelArgs>();
    let boot_mac = arguments.ok().and_then(|arguments| arguments.boot_mac);
    // A bond gives all its members one MAC.
    let has_booted = |port: &&PathBuf| {
        let mac = attribute(port, "bonding_slave/perm_hwaddr").or(attribute(port, "address"));
        mac.and_then(|mac| mac.parse().ok()) == boot_mac
    };
    let ports = physical_ports(Path::new(INTERFACES));
    let Some(port) = ports.iter().find(has_booted) else { return false };
    awaits_magic_packet(&run_and_log("ethtool", &[&name_of(port)]).await)
}

fn awaits_magic_packet(ethtool: &str) -> bool {
    let modes = ethtool.lines().find_map(|line| line.trim().strip_prefix("Wake-on:"));
    modes.is_some_and(|modes| modes.contains('g'))
}

pub struct Ports {
    wanted: Vec<NodeInterface>,
    looks: u32,
}

impl Ports {
    pub fn of_this_boot() -> Self {
        Self { wanted: files::read_json(node_paths::INTERFACES).unwrap_or_default(), looks: 0 }
    }

    pub fn faults(&mut self, head: SocketAddr) -> Vec<String> {
        let mut faults = self.faults_under(Path::new(INTERFACES));
        if let Ok(boot) = address_towards(head) {
            let without = self.wanted.iter().filter_map(|own| own.address_beside(boot).err());
            faults.extend(without.map(|fault| fault.to_string()));
        }
        faults
    }

    fn faults_under(&mut self, top: &Path) -> Vec<String> {
        self.looks = self.looks.saturating_add(1);
        let named = self
            .wanted
            .iter()
            .flat_map(|own| [&own.name].into_iter().chain(own.members()).chain(own.parent()));
        let mut names = Vec::<&InterfaceName>::from_iter(named.filter(|name| !name.is_boot()));
        names.sort();
        names.dedup();
        let fault = |name: &InterfaceName| match attribute(top.join(name.as_str()), "operstate") {
            None => {
                let ports = Vec::from_iter(physical_ports(top).iter().map(|port| name_of(port)));
                Some(format!("it has no interface {name}; its ports are {}", ports.join(", ")))
            }
            // Some drivers cannot tell.
            Some(state) if state == "up" || state == "unknown" => None,
            Some(_) => (self.looks > LOOKS_TO_COME_UP).then(|| format!("{name} has no link")),
        };
        let mut faults = Vec::from_iter(names.into_iter().filter_map(fault));
        for NodeInterface { name, mtu, .. } in
            self.wanted.iter().filter(|_| self.looks > LOOKS_TO_COME_UP)
        {
            if let Some((wanted, own)) = mtu.zip(attribute(top.join(name.as_str()), "mtu"))
                && own != wanted.to_string()
            {
                faults.push(format!("{name} has the MTU {own}, and does not take {wanted}"));
            }
        }
        faults
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_nic_supports_is_not_what_is_armed() {
        assert!(awaits_magic_packet("\tSupports Wake-on: pumbg\n\tWake-on: g\n"));
        assert!(!awaits_magic_packet("\tSupports Wake-on: pumbg\n\tWake-on: d\n"));
        assert!(!awaits_magic_packet("\tLink detected: yes\n"));
    }

    #[test]
    fn a_missing_port_is_named_at_once_and_a_dead_link_after_a_while() {
        let top = tempfile::tempdir().unwrap();
        for (name, state) in [("eno1", "up"), ("eno2", "down")] {
            files::replace(top.path().join(name).join("operstate"), 0o644, state).unwrap();
            fs::create_dir(top.path().join(name).join("device")).unwrap();
        }
        let bond = r#"[{"name": "boot", "kind": {"bond": {"members": ["eno1", "eno2", "eth7"], "mode": "lacp"}}}]"#;
        let mut ports = Ports { wanted: serde_json::from_str(bond).unwrap(), looks: 0 };
        let missing = "it has no interface eth7; its ports are eno1, eno2";
        (0..LOOKS_TO_COME_UP).for_each(|_| assert_eq!(ports.faults_under(top.path()), [missing]));
        assert_eq!(ports.faults_under(top.path()), ["eno2 has no link", missing]);
    }
}
