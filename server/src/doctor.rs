//! Finds what on this machine and its network would keep nodes from booting.

use std::fs;
use std::io::ErrorKind;
use std::net::{TcpListener, UdpSocket};
use std::path::Path;

use anyhow::{Result, bail, ensure};
use nix::sys::resource::{Resource, getrlimit};
use rigboot_formats::{DataDir, megabytes};
use serde::Serialize;

use crate::config::{Config, Interface};
use crate::net::api::certificate::Credentials;
use crate::net::{dhcp, tftp};

/// The image, the plugins and their builds need about this much.
const FREE_BYTES_WANTED: u64 = 3_000_000_000;
/// A node may hold its agent's link, a download and a TFTP transfer open at once.
const FILES_PER_NODE: u64 = 3;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Grade {
    Good,
    Warning,
    Fault,
}

#[derive(Serialize)]
pub struct Diagnosis {
    pub grade: Grade,
    pub text: String,
}

impl Diagnosis {
    pub fn of(outcome: Result<String>, if_failed: Grade) -> Self {
        match outcome {
            Ok(text) => Self { grade: Grade::Good, text },
            Err(error) => Self { grade: if_failed, text: format!("{error:#}") },
        }
    }
}

/// `serving` says that our own head holds the ports.
pub async fn examine(data: &DataDir, config: &Config, serving: bool) -> Vec<Diagnosis> {
    let mut findings = Vec::new();
    for interface in &config.interfaces {
        if !serving {
            findings.push(Diagnosis::of(free_ports(interface, config), Grade::Fault));
        }
        findings.push(Diagnosis::of(sole_dhcp_server(interface, config).await, Grade::Fault));
    }
    findings
        .extend(limits(config).into_iter().map(|outcome| Diagnosis::of(outcome, Grade::Warning)));
    findings.push(Diagnosis::of(free_space(data.root()), Grade::Warning));
    findings
}

/// Checks the operator's certificate, if there is one. The head starts without a faulty one.
pub fn certificate(data: &DataDir, config: &Config) -> Option<Diagnosis> {
    let read = Credentials::of_operator(data, config)?;
    Some(Diagnosis::of(read.map(|_| "api.certificate has its key".into()), Grade::Warning))
}

fn free_ports(interface: &Interface, config: &Config) -> Result<String> {
    let address = interface.address.addr();
    let ports = config.ports;
    let dhcp = [dhcproto::v4::SERVER_PORT, dhcp::PROXY_PORT]
        .map(|port| ("UDP", port, dhcp::bind(&interface.name, port).map(drop)));
    let udp = [tftp::PORT, ports.netconsole]
        .map(|port| ("UDP", port, UdpSocket::bind((address, port)).map(drop)));
    let tcp = [ports.http, ports.tls]
        .map(|port| ("TCP", port, TcpListener::bind((address, port)).map(drop)));
    let mut taken = Vec::new();
    for (protocol, port, outcome) in dhcp.into_iter().chain(udp).chain(tcp) {
        match outcome {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                bail!("only root can use {protocol} port {port}; run this with sudo")
            }
            Err(_) => taken.push(format!("{protocol} {port}")),
            Ok(()) => {}
        }
    }
    ensure!(
        taken.is_empty(),
        "on {}, another program holds {}; `ss -tulpn` names it",
        interface.name,
        taken.join(", ")
    );
    Ok(format!("the ports on {} are free", interface.name))
}

pub(crate) async fn sole_dhcp_server(interface: &Interface, config: &Config) -> Result<String> {
    let name = &interface.name;
    if config
        .network_of(interface.address.addr())
        .is_some_and(|network| network.proxy || network.allow_other_dhcp)
    {
        return Ok(format!("another DHCP server on {name} is allowed"));
    }
    let own = Vec::from_iter(config.interfaces.iter().map(|interface| interface.address.addr()));
    match dhcp::other_servers::find(interface, &own).await? {
        None => Ok(format!("no other DHCP server answers on {name}")),
        Some(other) => bail!(
            "the DHCP server {other} already hands out addresses on {name}; use --proxy to leave that to it, \
             or --allow-other-dhcp to serve leases all the same"
        ),
    }
}

fn sysctl(name: &str) -> Option<u64> {
    fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/"))).ok()?.trim().parse().ok()
}

/// Checks the kernel's limits against the size of the address pools.
pub(crate) fn limits(config: &Config) -> Vec<Result<String>> {
    judge_limits(config, sysctl)
}

fn judge_limits(config: &Config, sysctl: impl Fn(&str) -> Option<u64>) -> Vec<Result<String>> {
    let size = |network: &crate::config::Network| {
        u64::from(network.range.last.to_bits() - network.range.first.to_bits()) + 1
    };
    let nodes: u64 = config.networks.iter().map(size).sum();
    let attached = config
        .interfaces
        .iter()
        .filter_map(|interface| config.network_of(interface.address.addr()));
    let neighbours: u64 = attached.map(size).sum();
    // A request takes about 1.3 kB of a socket's buffer, and the kernel allows twice the setting.
    let buffer = (nodes * 1024).min(dhcp::RECEIVE_BUFFER_BYTES as u64);
    let wanted = [
        (
            "the limit on open files",
            getrlimit(Resource::RLIMIT_NOFILE).ok().map(|(_, hard)| hard),
            nodes * FILES_PER_NODE + 100,
        ),
        (
            "net.ipv4.neigh.default.gc_thresh3",
            sysctl("net.ipv4.neigh.default.gc_thresh3"),
            neighbours,
        ),
        ("net.core.rmem_max", sysctl("net.core.rmem_max"), buffer.saturating_sub(50_000)),
    ];
    let judge = |(name, have, need): (&str, Option<u64>, u64)| {
        have.map(|have| {
            ensure!(
                have >= need,
                "{name} is {have}, too low for {nodes} addresses; raise it to {need}"
            );
            Ok(format!("{name} is {have}"))
        })
    };
    wanted.into_iter().filter_map(judge).collect()
}

fn free_space(data: &Path) -> Result<String> {
    let status =
        nix::sys::statvfs::statvfs(data.ancestors().find(|path| path.exists()).unwrap_or(data))?;
    let free = status.blocks_available().saturating_mul(status.fragment_size());
    let text = format!("{} has {} free", data.display(), megabytes(free));
    ensure!(
        free >= FREE_BYTES_WANTED,
        "{text}; builds need about {}",
        megabytes(FREE_BYTES_WANTED)
    );
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_neighbour_table_must_hold_the_attached_pools_and_not_the_relayed() {
        let networks = "[[network]]\ninterface = 'lan0'\n[[network]]\nsubnet = '10.8.0.0/22'\nrouter = '10.8.0.1'";
        let config = crate::config::tests::parse(networks).unwrap();
        let neighbours = |limit| {
            judge_limits(&config, |_| Some(limit)).remove(1).map_err(|error| error.to_string())
        };
        assert!(neighbours(245).is_ok());
        assert!(
            neighbours(244)
                .unwrap_err()
                .ends_with("gc_thresh3 is 244, too low for 1258 addresses; raise it to 245")
        );
    }
}
