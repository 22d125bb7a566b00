//! Turns what the head says about the network into settings for systemd's daemons.

use std::fs;
use std::net::Ipv4Addr;
use std::process::Command;

use anyhow::Result;
use rigboot_formats::command::output_of;
use rigboot_formats::wire::{Domain, NetworkSettings, Route};

use crate::managed_files::ManagedFiles;
use crate::names::standby;

const RESOLVED: &str = "/etc/systemd/resolved.conf.d/10-rigboot-head.conf";
const TIMESYNCD: &str = "/etc/systemd/timesyncd.conf.d/10-rigboot-head.conf";
const NETWORKD: &str = "/etc/systemd/network/80-rigboot-boot.network.d/10-rigboot-head.conf";
const READERS: [(&str, &str); 3] = [
    (RESOLVED, "systemd-resolved.service"),
    (TIMESYNCD, "systemd-timesyncd.service"),
    (NETWORKD, "systemd-networkd.service"),
];

pub fn write(network: &NetworkSettings, head: Ipv4Addr, managed: &mut ManagedFiles) -> Result<()> {
    if !network.head_zones.is_empty() {
        managed.write(RESOLVED, 0o644, for_resolved(network))?;
    }
    if network.time_from_head {
        managed.write(TIMESYNCD, 0o644, format!("[Time]\nNTP={head}\n"))?;
    }
    managed.write(NETWORKD, 0o644, for_networkd(network))
}

/// Runs `apply`, and then has each running daemon follow its file if that has changed.
pub fn reloading_after(apply: impl FnOnce() -> Result<()>) -> Result<()> {
    let before = READERS.map(|(path, _)| fs::read(path).ok());
    let applied = apply();
    for ((path, unit), before) in READERS.into_iter().zip(before) {
        let systemctl = |verb| output_of(Command::new("systemctl").args([verb, unit]));
        if fs::read(path).ok() != before && systemctl("is-active").is_ok() {
            systemctl("restart")?;
        }
    }
    applied
}

/// A `~` marks a domain that only says where a query goes, and is not searched.
fn for_resolved(network: &NetworkSettings) -> String {
    let others = network
        .head_zones
        .iter()
        .filter(|zone| **zone != network.domain && !network.all_names_from_head);
    let others = String::from_iter(others.map(|zone| format!(" ~{zone}")));
    let search = String::from_iter(network.search.iter().map(|domain| format!(" {domain}")));
    let rest = if network.all_names_from_head { search + " ~." } else { String::new() };
    format!("[Resolve]\nDNS={}\nDomains={}{others}{rest}\n", standby::ADDRESS, network.domain)
}

fn for_networkd(network: &NetworkSettings) -> String {
    let is_left_to_the_link = network.head_zones.is_empty() && network.domain != Domain::default();
    let domain = is_left_to_the_link.then_some(&network.domain);
    // A search domain also draws its queries to the servers that it is listed with.
    let search = network.search.iter().filter(|_| !network.all_names_from_head);
    let search = domain.into_iter().chain(search).map(|domain| format!("{domain} "));
    // With `~.`, all names outside the head's zones go straight to the lease's DNS servers.
    let rest = if network.all_names_from_head { "" } else { "~." };
    let mut text = format!("[Network]\nDomains={}{rest}\n", String::from_iter(search));
    if network.all_names_from_head {
        text += "DNSDefaultRoute=no\n";
    }
    if !network.proxy {
        // The lease repeats the nodes' domain, and would draw its queries to those servers too.
        text += "\n[DHCPv4]\nUseDomains=no\n";
    }
    if let Some(mtu) = network.mtu {
        text += &format!("\n[Link]\nMTUBytes={mtu}\n\n[DHCPv4]\nUseMTU=no\n");
    }
    for Route { destination, prefix_length, via } in &network.routes {
        text += &format!(
            "\n[Route]\nDestination={destination}/{prefix_length}\nGateway={via}\nGatewayOnLink=yes\n"
        );
    }
    text
}
