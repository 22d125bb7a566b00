//! The DHCP settings in dnsmasq's fragments.

mod options;

use std::net::Ipv4Addr;

use anyhow::{Context, Result, bail, ensure};
use ipnet::Ipv4Net;
use rigboot_formats::text::TextFile;
use rigboot_formats::wire::{Domain, Route};
use rigboot_formats::{Mac, Name};
use serde::Serialize;

use crate::ImportReport;

/// Settings whose purpose Rigboot serves by itself.
const BUILT_IN: &str = "bind-dynamic bind-interfaces dhcp-authoritative dhcp-ignore-clid dhcp-lease-max \
    dhcp-leasefile dhcp-match dhcp-no-override dhcp-sequential-ip dhcp-userclass enable-tftp \
    expand-hosts log-dhcp log-facility no-ping port tftp-max tftp-no-blocksize tftp-root";
const YEAR: u32 = 31_536_000;
const DNSMASQ_LEASE_SECONDS: u32 = 3600;

/// A `[[network]]` entry of `rigboot.toml`.
#[derive(Default, Serialize)]
pub struct Network {
    pub interface: Option<String>,
    pub subnet: Option<Ipv4Net>,
    pub range: Option<String>,
    proxy: Option<bool>,
    known_only: Option<bool>,
    router: Option<Ipv4Addr>,
    routes: Option<Vec<Route>>,
    mtu: Option<u16>,
    domain: Option<Domain>,
    search: Option<Vec<Domain>>,
    dns: Option<Vec<Ipv4Addr>>,
    ntp: Option<Vec<Ipv4Addr>>,
    lease_seconds: Option<u32>,
    #[serde(skip)]
    tag: Option<String>,
    #[serde(skip)]
    pub source: String,
}

#[derive(Serialize)]
pub struct StaticHost {
    pub mac: Mac,
    pub name: Option<Name>,
    pub address: Option<Ipv4Addr>,
    #[serde(skip)]
    pub source: String,
}

#[derive(Default)]
pub struct DhcpSettings {
    pub networks: Vec<Network>,
    pub nodes: Vec<StaticHost>,
}

impl Network {
    fn start(&self) -> Option<Ipv4Addr> {
        self.range.as_ref()?.split('-').next()?.parse().ok()
    }

    fn likely_subnet(&self) -> Option<Ipv4Net> {
        self.subnet.or(Ipv4Net::new(self.start()?, 24).ok())
    }
}

pub struct ConfigLine<'a> {
    source: String,
    pub text: &'a str,
    pub key: String,
    pub fields: Vec<&'a str>,
}

impl<'a> ConfigLine<'a> {
    pub fn parse(file: &TextFile, (number, line): (usize, &'a str)) -> Self {
        let text = line
            .split(" #")
            .next()
            .and_then(|text| text.split("\t#").next())
            .unwrap_or(line)
            .trim();
        let (key, value) = text.split_once('=').unwrap_or((text, ""));
        let fields = value
            .split(',')
            .map(|field| field.trim().trim_matches('"'))
            .filter(|field| !field.is_empty());
        Self {
            source: format!("{}:{number}", file.path.display()),
            text,
            key: key.trim().to_lowercase(),
            fields: fields.collect(),
        }
    }
}

pub fn lease_seconds(text: &str) -> Option<u32> {
    let text = text.to_lowercase();
    let digits = text.trim_end_matches(['s', 'm', 'h', 'd', 'w']);
    let unit = match text.strip_prefix(digits)? {
        "" if digits == "infinite" => return Some(YEAR),
        "" | "s" => 1,
        "m" => 60,
        "h" => 3600,
        "d" => 86_400,
        "w" => 604_800,
        _ => return None,
    };
    Some(digits.parse::<u32>().ok()?.saturating_mul(unit).clamp(120, YEAR))
}

fn range(line: &ConfigLine<'_>) -> Result<Network> {
    let mut network = Network { source: line.source.clone(), ..Network::default() };
    let mut addresses = Vec::<Ipv4Addr>::new();
    let mut seconds = DNSMASQ_LEASE_SECONDS;
    for field in &line.fields {
        if let Ok(address) = field.parse() {
            addresses.push(address);
        } else if addresses.is_empty() && (field.starts_with("set:") || !field.contains([':', '.']))
        {
            network.tag = Some(field.trim_start_matches("set:").into());
        } else if field.eq_ignore_ascii_case("proxy") {
            // Coinboot boots every machine that asks.
            return Ok(Network { proxy: Some(true), known_only: Some(false), ..network });
        } else {
            seconds = lease_seconds(field).with_context(|| {
                format!("Rigboot has no equal of {field:?}; write a [[network]] by hand")
            })?;
        }
    }
    let [first, last, ref rest @ ..] = addresses[..] else {
        bail!("it lacks a first and a last address")
    };
    network.subnet = rest
        .first()
        .map(|mask| Ipv4Net::with_netmask(first, *mask))
        .transpose()
        .context("its netmask is none")?
        .map(|net| net.trunc());
    Ok(Network {
        range: Some(format!("{}-{}", first.min(last), first.max(last))),
        lease_seconds: Some(seconds),
        ..network
    })
}

fn host(line: &ConfigLine<'_>) -> Result<StaticHost> {
    let mut macs = Vec::new();
    let mut name = None;
    let mut address = None;
    for field in &line.fields {
        if let Ok(parsed) = field.parse() {
            address = Some(parsed);
        } else if let Some(mac) = field.parse::<Mac>().ok().filter(|_| field.contains([':', '-'])) {
            macs.push(mac);
        } else if lease_seconds(field).is_none() {
            ensure!(
                !field.contains([':', '*']) && *field != "ignore",
                "Rigboot has no equal of {field:?}"
            );
            name = Some(field.split('.').next().unwrap_or(field).replace('_', "-").parse()?);
        }
    }
    let [mac] = macs[..] else { bail!("a node needs exactly one MAC") };
    Ok(StaticHost { mac, name, address, source: line.source.clone() })
}

/// `server` is Coinboot's address, and `interface` the one that the operator named.
pub fn read(
    fragments: &[TextFile],
    mut server: Option<Ipv4Addr>,
    interface: Option<&str>,
    report: &mut ImportReport,
) -> DhcpSettings {
    let in_use = fragments.iter().filter(|file| !file.path.to_string_lossy().ends_with(['~', '#']));
    let mut lines = Vec::from_iter(
        in_use.flat_map(|file| file.content_lines().map(|line| ConfigLine::parse(file, line))),
    );
    // Ranges are read before their options, and the narrower setting overrides the wider.
    lines.sort_by_key(options::precedence);
    let mut dhcp = DhcpSettings::default();
    let mut interface = interface;
    for line in &lines {
        let outcome = match line.key.as_str() {
            // Unless an option says otherwise, dnsmasq names its own machine as the router.
            "dhcp-range" => range(line).map(|network| {
                if dhcp.networks.is_empty() {
                    // Coinboot never reads that address, so it may be the stock one.
                    server = server.filter(|address| {
                        network.likely_subnet().is_some_and(|subnet| subnet.contains(address))
                    });
                }
                let router = server.filter(|_| dhcp.networks.is_empty());
                dhcp.networks.push(Network { router, ..network });
            }),
            "dhcp-option" | "dhcp-option-force" => {
                options::option(line, &mut dhcp.networks, server)
            }
            "domain" => options::domain(line, &mut dhcp.networks),
            "dhcp-host" => host(line).map(|node| dhcp.nodes.push(node)),
            "interface" if line.fields.len() == 1 => {
                interface = interface.or(Some(line.fields[0]));
                continue;
            }
            key if BUILT_IN.split_whitespace().any(|own| own == key) => {
                report.note(&line.source, format!("{}: not needed", line.text));
                continue;
            }
            _ => Err(anyhow::anyhow!("Rigboot has no such setting")),
        };
        if let Err(why) = outcome {
            report.left(&line.source, format!("{}: {why:#}", line.text));
        }
    }
    for network in dhcp
        .networks
        .iter()
        .take(1)
        .filter(|network| network.router.is_none() && network.proxy.is_none())
    {
        report.left(
            &network.source,
            "dnsmasq named its own machine as the router; set `router` if nodes need one",
        );
    }
    dhcp.networks = place(dhcp.networks, interface, report);
    dhcp
}

/// The first range is on the head's own interface. Any other must lie behind a relay.
fn place(ranges: Vec<Network>, interface: Option<&str>, report: &mut ImportReport) -> Vec<Network> {
    let mut networks: Vec<Network> = Vec::new();
    let mut taken: Vec<Ipv4Addr> = Vec::new();
    for network in ranges {
        let start = network.start();
        let relayed = |subnet: Ipv4Net| {
            network.router.is_some_and(|router| subnet.contains(&router))
                && !taken.iter().any(|other| subnet.contains(other))
        };
        if networks.is_empty() {
            networks.push(Network {
                interface: interface.map(String::from),
                subnet: None,
                ..network
            });
        } else if network.subnet.is_some_and(relayed) {
            networks.push(network);
        } else {
            report.left(&network.source, "a further range needs a subnet and a router of its own; write a [[network]] by hand, or widen the first");
        }
        taken.extend(start);
    }
    networks
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::ImportOutcome;

    /// Returns the settings on one line, and the sources of what was not imported.
    fn import(text: &str) -> (String, Vec<String>) {
        let file = TextFile::decode("d.conf".as_ref(), text.as_bytes()).unwrap();
        let mut report = ImportReport::default();
        let dhcp = read(&[file], Some([192, 168, 1, 2].into()), None, &mut report);
        let networks = dhcp.networks.iter().map(|network| toml::to_string(network).unwrap());
        let tables = Vec::from_iter(
            networks.chain(dhcp.nodes.iter().map(|node| toml::to_string(node).unwrap())),
        );
        let left =
            report.into_items().into_iter().filter(|item| item.outcome == ImportOutcome::Left);
        (
            tables.join("| ").replace('\n', " ").replace('"', ""),
            left.map(|item| item.source).collect(),
        )
    }

    #[test]
    fn the_stock_fragment_is_carried_whole() {
        let stock = "\u{feff}dhcp-range=192.168.1.10,192.168.1.100,6h\r\n\r\ndhcp-option=option:router, 192.168.1.1\r\n\
            DHCP-Option = option:dns-server, 1.1.1.1 # fast\r\ntftp-max=4096";
        let expected = "range = 192.168.1.10-192.168.1.100 router = 192.168.1.1 dns = [1.1.1.1] lease_seconds = 21600 ";
        assert_eq!(import(stock), (expected.into(), vec![]));
    }

    #[test]
    fn relayed_ranges_and_hosts_are_carried_and_the_rest_is_listed_by_line() {
        let (settings, left) = import(
            "dhcp-option=tag:far,3,10.1.0.1
            dhcp-range=192.168.1.10,192.168.1.100,255.255.255.0,infinite
            dhcp-range=set:far,10.1.0.10,10.1.0.99,255.255.255.0
            dhcp-range=192.168.1.200,192.168.1.220
            dhcp-option=42,0.0.0.0
            dhcp-option=option:lpr-server,192.168.1.9
            dhcp-host=AA:BB:CC:00:00:01,rig_1,192.168.1.5,12h
            dhcp-host=aa:bb:cc:00:00:02,ignore
            interface=eno1
            address=/x/1.2.3.4",
        );
        assert_eq!(
            settings,
            "interface = eno1 range = 192.168.1.10-192.168.1.100 router = 192.168.1.2 ntp = [192.168.1.2] lease_seconds = 31536000 \
             | subnet = 10.1.0.0/24 range = 10.1.0.10-10.1.0.99 router = 10.1.0.1 ntp = [192.168.1.2] lease_seconds = 3600 \
             | mac = aa:bb:cc:00:00:01 name = rig-1 address = 192.168.1.5 "
        );
        assert_eq!(left, ["d.conf:6", "d.conf:8", "d.conf:10", "d.conf:4"]);
    }

    #[test]
    fn domains_the_mtu_and_routes_are_carried_and_a_default_route_becomes_the_router() {
        let (settings, left) = import(
            "dhcp-option=option:classless-static-route,10.9.0.0/16,192.168.1.7,0.0.0.0/0,192.168.1.8
            dhcp-option=249,10.9.0.0/16,192.168.1.7,0.0.0.0/0,192.168.1.8
            dhcp-option=3,192.168.1.1
            domain=Far.example,10.1.0.0/24,local
            domain=hall.example
            dhcp-range=192.168.1.10,192.168.1.100,1h
            dhcp-range=set:far,10.1.0.10,10.1.0.99,255.255.255.0
            dhcp-option=tag:far,121,0.0.0.0/0,10.1.0.1
            dhcp-option=option:domain-search,a.example, \"b.example\"
            dhcp-option-force=26,9000",
        );
        assert_eq!(
            settings,
            "range = 192.168.1.10-192.168.1.100 router = 192.168.1.8 routes = [10.9.0.0/16 via 192.168.1.7] \
             mtu = 9000 domain = hall.example search = [a.example, b.example] lease_seconds = 3600 \
             | subnet = 10.1.0.0/24 range = 10.1.0.10-10.1.0.99 router = 10.1.0.1 \
             mtu = 9000 domain = far.example search = [a.example, b.example] lease_seconds = 3600 "
        );
        assert_eq!(left, [""; 0]);
    }

    #[test]
    fn coinboots_own_dns_server_is_left_to_the_head() {
        for (servers, kept) in [("0.0.0.0", ""), ("192.168.1.2,1.1.1.1", "dns = [1.1.1.1] ")] {
            let (settings, _) =
                import(&format!("dhcp-range=192.168.1.10,192.168.1.100\ndhcp-option=6,{servers}"));
            assert!(settings.ends_with(&format!("192.168.1.2 {kept}lease_seconds = 3600 ")));
        }
    }

    #[test]
    fn what_the_head_would_refuse_is_listed_and_not_carried() {
        for line in [
            "domain=#",
            "domain=local",
            "dhcp-option=26,576",
            "dhcp-option=121,10.9.0.0/16",
            "dhcp-option=121,10.9.0.0/16,0.0.0.0",
            "dhcp-option=121,10.9.0.0/16,172.16.0.1",
            "dhcp-option=121,192.168.1.64/26,192.168.1.1",
            "dhcp-option=119,a,b,c,d,e,f,g",
        ] {
            let range = "dhcp-range=192.168.1.10,192.168.1.100";
            let expected = (import(range).0, vec!["d.conf:2".into()]);
            assert_eq!(import(&format!("{range}\n{line}")), expected, "{line}");
        }
    }

    #[test]
    fn a_server_address_from_another_network_is_no_router() {
        let (settings, left) = import("dhcp-range=10.0.0.10,10.0.0.100");
        assert_eq!((settings.contains("router"), left), (false, vec!["d.conf:1".into()]));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_range_or_a_host_is_carried_or_listed(
            lines in prop::collection::vec("dhcp-(range|host)=((10\\.0\\.0\\.[19]|255\\.0\\.0\\.0|set:é|proxy|9{1,12}[hw]|2:0:0:0:0:1| ),){0,4}", 0..5)
        ) {
            let (settings, left) = import(&lines.join("\n"));
            let carried = if settings.is_empty() { 0 } else { settings.split('|').count() };
            let routerless = settings.split('|').next().is_some_and(|first| first.contains("range"));
            prop_assert_eq!(carried + left.len(), lines.len() + usize::from(routerless));
        }
    }
}
