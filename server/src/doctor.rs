//! Finds what on this machine and its network would keep nodes from booting or working.

use std::fs;
use std::io::ErrorKind;
use std::net::{TcpListener, UdpSocket};
use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};
use nix::sys::resource::{Resource, getrlimit};
use rigboot_delivery::files;
use rigboot_formats::{DataDir, megabytes};
use rigboot_services::gateway;
use rigboot_team::ServiceDirectory;
use serde::Serialize;

use crate::clock::unix_ms;
use crate::config::{Config, Interface, Network};
use crate::net::api::certificate::Credentials;
use crate::net::{dhcp, dns, ntp, tftp};
use crate::state::integrity::{StoredState, volumes};
use crate::state::names::head_names;
use crate::state::optional_ports::FAULTS_FILE;
use crate::store::integrity::Depth;

/// The image, the plugins and their builds need about this much.
const FREE_BYTES_WANTED: u64 = 3_000_000_000;
/// Reading all of a larger volume would take too long, and the running head does it anyway.
const LARGEST_VOLUME_READ: u64 = 2_000_000_000;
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
        findings.push(Diagnosis::of(
            dhcp::other_servers::require_none(interface, config).await,
            Grade::Fault,
        ));
    }
    let services = ServiceDirectory::of(data);
    let mut advice = optional_ports(&services, config, serving).await;
    advice.extend(networks(config));
    if config.networks.iter().any(|network| network.gateway) {
        advice.push(gateway::check(&services, unix_ms()));
    }
    advice.extend(limits(config));
    findings.extend(advice.into_iter().map(|outcome| Diagnosis::of(outcome, Grade::Warning)));
    findings.push(Diagnosis::of(free_space(data.root()), Grade::Warning));
    findings
}

/// Checks the keys, the database and the artifacts. It says nothing if no head has served yet.
pub fn stored_state(data: &DataDir) -> Vec<Diagnosis> {
    let state = match StoredState::examine(data, Depth::Thorough) {
        Ok(state) => state,
        Err(error) => {
            let kind = error.downcast_ref().map(std::io::Error::kind);
            let is_closed = kind == Some(ErrorKind::PermissionDenied);
            let grade = if is_closed { Grade::Warning } else { Grade::Fault };
            return vec![Diagnosis::of(Err(error), grade)];
        }
    };
    let mut findings = Vec::new();
    if !state.is_new() {
        let whole = state.require_whole().map(|()| "the keys and the database are whole".into());
        findings.push(Diagnosis::of(whole, Grade::Fault));
    }
    let mut damage = state.damaged_artifacts();
    damage.extend(volumes::damaged(data, LARGEST_VOLUME_READ));
    if damage.is_empty() && state.database.fault().is_none() {
        findings.push(Diagnosis::of(Ok("the artifacts are whole".into()), Grade::Fault));
    }
    findings.extend(damage.into_iter().map(|text| Diagnosis { grade: Grade::Fault, text }));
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

/// Checks the ports of DNS and time. A running head has left word of those that it could not open.
async fn optional_ports(
    services: &ServiceDirectory,
    config: &Config,
    serving: bool,
) -> Vec<Result<String>> {
    let mut faults = Vec::new();
    if serving {
        match files::read_json::<Vec<String>>(services.path(FAULTS_FILE)) {
            Ok(reported) => faults.extend(reported.into_iter().map(anyhow::Error::msg)),
            Err(error) => faults.push(error.context("the head may serve neither DNS nor time")),
        }
    } else {
        for head in config.interfaces.iter().map(|interface| interface.address.addr()) {
            faults.extend(dns::bind(head, config).await.err());
            faults.extend(ntp::bind(head, config).await.err());
        }
    }
    let is_free = |own: &Interface| UdpSocket::bind((own.address.addr(), ntp::PORT)).is_ok();
    if config.names_own_server(|network| &network.ntp) && config.interfaces.iter().all(is_free) {
        faults.push(anyhow!(
            "`ntp` names this machine, and no time server listens for the nodes; start yours, or \
             take it out of `ntp` and restart the head"
        ));
    }
    if faults.is_empty() {
        return vec![Ok("the ports of DNS and time are in order".into())];
    }
    faults.into_iter().map(Err).collect()
}

/// Checks that the nodes have a way out, and that each can have its name.
pub(crate) fn networks(config: &Config) -> Vec<Result<String>> {
    let forwards = |interface: &Interface| {
        let path = format!("/proc/sys/net/ipv4/conf/{}/forwarding", interface.name);
        fs::read_to_string(path).is_ok_and(|value| value.trim() != "0")
    };
    let own = config.networks.iter().filter(|network| !network.proxy && !network.gateway);
    let ways_out = own.map(|Network { subnet, router, .. }| {
        let head = config.interfaces.iter().find(|own| Some(own.address.addr()) == *router);
        match router {
            None => bail!(
                "the nodes on {subnet} have no gateway, so they reach no other network; \
                 name a `router` in their [[network]], or set `gateway = true` there"
            ),
            Some(_) if head.is_some_and(|head| !forwards(head)) => bail!(
                "the nodes on {subnet} have the head as their router, and it forwards nothing; \
                 set `gateway = true` in their [[network]]"
            ),
            Some(router) => Ok(format!("the nodes on {subnet} have the router {router}")),
        }
    });
    let clashes = head_names().into_iter().filter_map(|name| {
        let mac = config.nodes.find(name.as_str())?;
        (config.nodes.name_of(mac) == name).then(|| {
            Err(anyhow!("the name {name} leads to the head, and not to {mac}; rename that node"))
        })
    });
    ways_out.chain(clashes).collect()
}

fn sysctl(name: &str) -> Option<u64> {
    fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/"))).ok()?.trim().parse().ok()
}

/// Checks the kernel's limits against the size of the address pools.
pub(crate) fn limits(config: &Config) -> Vec<Result<String>> {
    judge_limits(config, sysctl)
}

fn judge_limits(config: &Config, sysctl: impl Fn(&str) -> Option<u64>) -> Vec<Result<String>> {
    let size = |network: &Network| {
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
