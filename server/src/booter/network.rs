//! Decides what a node is told about names, time and routes.

use std::collections::BTreeSet;

use ipnet::Ipv4Net;
use rigboot_formats::Name;
use rigboot_formats::wire::{Domain, NetworkSettings};

use crate::config::{Config, Network};
use crate::state::optional_ports::{OptionalPorts, OptionalService};

/// systemd-resolved takes only so many domains. Past this number, all reverse zones go to the head.
const MAX_REVERSE_ZONES: usize = 64;

pub fn settings(
    config: &Config,
    network: &Network,
    ports: &OptionalPorts,
    head_names: &[Name],
) -> NetworkSettings {
    let serves = |service| ports.serves(service, network, config);
    NetworkSettings {
        domain: network.domain.clone(),
        search: network.search.clone(),
        head_names: head_names.into(),
        head_zones: if serves(OptionalService::Dns) { zones(config) } else { Vec::new() },
        all_names_from_head: serves(OptionalService::Dns)
            && !network.proxy
            && network.dns.is_empty(),
        // Where the head leases the addresses, each lease names the time servers.
        time_from_head: network.proxy && serves(OptionalService::Time),
        proxy: network.proxy,
        mtu: network.mtu.filter(|_| network.proxy),
        routes: if network.proxy { network.routes.clone() } else { Vec::new() },
    }
}

fn zones(config: &Config) -> Vec<Domain> {
    let networks = || config.networks.iter();
    let mut reverse = BTreeSet::from_iter(networks().map(|network| reverse_zone(network.subnet)));
    if reverse.len() > MAX_REVERSE_ZONES {
        reverse = ["in-addr.arpa".into()].into();
    }
    let forward = BTreeSet::from_iter(networks().map(|network| network.domain.clone()));
    forward.into_iter().chain(reverse.iter().filter_map(|zone| zone.parse().ok())).collect()
}

/// Returns the smallest reverse zone that holds the whole subnet.
fn reverse_zone(subnet: Ipv4Net) -> String {
    let whole_bytes = subnet.network().octets().into_iter().take((subnet.prefix_len() / 8).into());
    String::from_iter(whole_bytes.rev().map(|byte| format!("{byte}."))) + "in-addr.arpa"
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::tests::parse;

    #[test]
    fn a_node_is_sent_only_to_services_that_the_head_has_opened() {
        let config = parse(
            "[[network]]\ninterface = 'lan0'\nproxy = true
            [[network]]\nsubnet = '10.8.4.0/22'\nrouter = '10.8.4.1'\ndomain = 'far.example'",
        )
        .unwrap();
        let ports = OptionalPorts::default();
        let told = |index: usize| {
            let settings = settings(&config, &config.networks[index], &ports, &[]);
            let zones = Vec::from_iter(settings.head_zones.iter().map(Domain::as_str));
            (zones.join(" "), settings.time_from_head)
        };
        assert_eq!(told(0), (String::new(), false));
        ports.note_open(OptionalService::Dns, [10, 0, 0, 1].into());
        ports.note_open(OptionalService::Time, [10, 0, 0, 1].into());
        let zones = "far.example rigboot.internal 0.0.10.in-addr.arpa 8.10.in-addr.arpa";
        assert_eq!([told(0), told(1)], [(zones.into(), true), (zones.into(), false)]);
    }
}
