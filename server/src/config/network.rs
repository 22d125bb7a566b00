//! The `[[network]]` entries.

use std::net::Ipv4Addr;
use std::ops::RangeInclusive;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use ipnet::Ipv4Net;
use rigboot_formats::text::TextFile;
use rigboot_formats::wire::{Domain, MAX_DOMAIN_BYTES, MAX_ROUTES, MAX_SEARCH_DOMAINS, MTU, Route};
use schemars::JsonSchema;
use serde::Deserialize;
use toml::Spanned;

use super::host_addresses::{HostAddresses, Interface};
use super::{Config, Overrides};

const DEFAULT_LEASE_SECONDS: u32 = 12 * 3600;
/// The longest lease is a year.
const LEASE_SECONDS: RangeInclusive<u32> = 20..=31_536_000;
/// A default range starts this far into its subnet, to leave addresses for switches and the like.
const DEFAULT_RANGE_OFFSET: u32 = 10;
/// This limit keeps every DHCP reply within the 576 bytes that all clients accept.
const MAX_SERVERS: usize = 6;

/// Each entry is one network that the head serves, either on a local `interface` or as a `subnet`
/// behind a DHCP relay. A network's prefix must lie between /12 and /30, and networks must not
/// overlap. The head serves DNS and time on each of them.
///
/// The flags of `rigboot serve` override the entry for their interface, or make such an entry. An
/// entry with neither `interface` nor `subnet` is for the interface that `--interface` names.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NetworkEntry {
    /// This is the head's interface that faces the nodes. If it has addresses in several subnets,
    /// the head serves the one that holds `subnet`, `range` or `router`, and otherwise the first.
    /// The head waits for an interface that is missing or down.
    interface: Option<String>,
    /// Without `interface`, this is a subnet behind a DHCP relay, such as `"10.1.0.0/24"`. Point
    /// the relay at the head's address, and give the head a route to the subnet. Such an entry needs
    /// a `router`, unless `proxy` is set.
    #[schemars(with = "Option<String>")]
    subnet: Option<Ipv4Net>,
    /// The head leases addresses from this pool, which is written as `"10.0.0.100-10.0.0.250"`. It
    /// leaves out fixed addresses, its own address, the routers, and the DNS and NTP servers. A MAC
    /// keeps its address even after its lease has ended, until the pool has no other address left.
    #[schemars(with = "Option<String>")]
    #[schemars(extend("x-default" = "the subnet from its tenth address on, or all of a /28 or smaller"))]
    #[schemars(extend("x-limits" = "host addresses of the subnet; not together with `proxy`"))]
    range: Option<AddressRange>,
    /// Nodes get this address as their default gateway. Nodes in different subnets fetch boot files
    /// from each other only if both subnets have a router.
    #[schemars(extend("x-limits" = "a host address of the subnet"))]
    router: Option<Ipv4Addr>,
    /// With `true`, the nodes reach other networks through the head, which hides them behind its
    /// own address. `rigboot gateway` must run for that. On an `interface`, the head is then the
    /// `router`.
    #[serde(default)]
    #[schemars(extend("x-limits" = "not together with `proxy`"))]
    gateway: bool,
    /// Nodes get these static routes, each written as `"10.9.0.0/16 via 10.0.0.253"`.
    #[serde(default)]
    #[schemars(with = "Vec<String>", length(max = MAX_ROUTES))]
    #[schemars(extend("x-limits" = "each via a host address of the subnet"))]
    routes: Vec<Route>,
    /// Nodes set their interface to this MTU. The switches and the head's own interface must
    /// carry packets of that size.
    #[schemars(range(min = *MTU.start(), max = *MTU.end()), extend("x-default" = "the NIC's own"))]
    mtu: Option<u16>,
    /// The full names of the nodes and the head end in this domain.
    #[schemars(with = "Option<String>", length(max = MAX_DOMAIN_BYTES))]
    #[schemars(extend("default" = Domain::default()))]
    domain: Option<Domain>,
    /// Nodes look for a short name in these domains, after `domain`.
    #[serde(default)]
    #[schemars(with = "Vec<String>", length(max = MAX_SEARCH_DOMAINS))]
    search: Vec<Domain>,
    /// Nodes get these IPv4 addresses as their DNS servers. They still ask the head for the names
    /// of nodes. Without this key they ask the head for all names, and it asks its own resolvers.
    /// An address of the head's stands for a DNS server of your own there, and the head serves none.
    #[serde(default)]
    #[schemars(length(max = MAX_SERVERS))]
    dns: Vec<Ipv4Addr>,
    /// Nodes get these IPv4 addresses as their time servers. Without this key they keep the
    /// head's time. An address of the head's stands for a time server of your own there, and the
    /// head serves none.
    #[serde(default)]
    #[schemars(length(max = MAX_SERVERS))]
    ntp: Vec<Ipv4Addr>,
    /// A DHCP lease lasts this many seconds. The upper limit is a year.
    #[schemars(range(min = *LEASE_SECONDS.start(), max = *LEASE_SECONDS.end()))]
    #[schemars(extend("default" = DEFAULT_LEASE_SECONDS))]
    lease_seconds: Option<u32>,
    /// With `true`, another DHCP server hands out the addresses, and the head only tells machines
    /// what to boot. That server then also decides the router, the DNS and NTP servers, and the
    /// length of a lease. Nodes still ask the head for the names of nodes, and first ask it for the
    /// time.
    #[serde(default)]
    proxy: bool,
    /// With `true`, the head boots only machines that have a `[[node]]` entry or were approved with
    /// `rigboot node approve`. Other machines get no address and no loader, and are listed as `REFUSED`.
    #[schemars(extend("x-default" = "the value of `proxy`"))]
    known_only: Option<bool>,
    /// Before it leases anything, the head looks for another DHCP server on the interface, and
    /// stops if one answers. With `true`, the head leases addresses all the same.
    #[serde(default)]
    allow_other_dhcp: bool,
}

#[derive(Clone, Debug)]
pub struct Network {
    pub subnet: Ipv4Net,
    pub range: AddressRange,
    pub router: Option<Ipv4Addr>,
    pub dns: Vec<Ipv4Addr>,
    pub ntp: Vec<Ipv4Addr>,
    pub lease_seconds: u32,
    /// Another server hands out the addresses, so the fields above do not apply.
    pub proxy: bool,
    pub known_only: bool,
    pub allow_other_dhcp: bool,
    pub gateway: bool,
    pub routes: Vec<Route>,
    pub mtu: Option<u16>,
    pub domain: Domain,
    /// This leaves out `domain`.
    pub search: Vec<Domain>,
}

impl Network {
    /// Returns the head's interface on this network. A relay may lie behind any of them.
    pub fn reached_through<'a>(
        &self,
        interfaces: &'a [Interface],
    ) -> impl Iterator<Item = &'a Interface> + use<'a> {
        let own = interfaces.iter().find(|interface| interface.address.trunc() == self.subnet);
        interfaces.iter().filter(move |interface| own.is_none_or(|own| own == *interface))
    }
}

impl Config {
    /// Says whether a network's list of `servers` names this machine. Its operator then runs such
    /// a server here, which may listen on all addresses and would fail if the head came first.
    pub fn names_own_server(&self, servers: fn(&Network) -> &[Ipv4Addr]) -> bool {
        let own = || self.host_addresses.all().map(|own| own.addr());
        let mut named = self.networks.iter().flat_map(servers);
        named.any(|server| !server.is_loopback() && own().any(|address| address == *server))
    }
}

impl std::fmt::Display for Network {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let addresses = if self.proxy {
            "another server's addresses".into()
        } else {
            format!("leases {}", self.range)
        };
        let who = if self.known_only { "known machines only" } else { "any machine that asks" };
        write!(out, "{}: {addresses}; boots {who}", self.subnet)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AddressRange {
    pub first: Ipv4Addr,
    pub last: Ipv4Addr,
}

impl AddressRange {
    pub fn contains(&self, address: Ipv4Addr) -> bool {
        (self.first..=self.last).contains(&address)
    }
}

impl FromStr for AddressRange {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (first, last) = (text.split_once(['-', '–', ',']))
            .and_then(|(first, last)| Some((first.trim().parse().ok()?, last.trim().parse().ok()?)))
            .with_context(|| {
                format!("{text:?} is not a range; write it as 10.0.0.100-10.0.0.250")
            })?;
        ensure!(first <= last, "the range ends before it starts; swap {first} and {last}");
        Ok(Self { first, last })
    }
}

impl std::fmt::Display for AddressRange {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{}-{}", self.first, self.last)
    }
}

rigboot_formats::serde_as_string!(AddressRange);

pub fn is_host_in(subnet: Ipv4Net, address: Ipv4Addr) -> bool {
    subnet.network() < address && address < subnet.broadcast()
}

/// An entry with its offset in `rigboot.toml`. An entry that only the flags make has no offset.
type LocatedEntry = (Option<usize>, NetworkEntry);

fn apply_overrides(entries: &mut Vec<LocatedEntry>, overrides: &Overrides) {
    if overrides.interface.is_none() {
        return;
    }
    let is_unassigned = |entry: &NetworkEntry| entry.interface.is_none() && entry.subnet.is_none();
    if let Some((_, entry)) = entries.iter_mut().find(|(_, entry)| is_unassigned(entry)) {
        entry.interface = overrides.interface.clone();
    }
    let is_overridden = |entry: &NetworkEntry| entry.interface == overrides.interface;
    if !entries.iter().any(|(_, entry)| is_overridden(entry)) {
        let interface = overrides.interface.clone();
        entries.push((None, NetworkEntry { interface, ..NetworkEntry::default() }));
    }
    for (_, entry) in entries.iter_mut().filter(|(_, entry)| is_overridden(entry)) {
        entry.range = overrides.range.or(entry.range);
        entry.proxy |= overrides.proxy;
        entry.allow_other_dhcp |= overrides.allow_other_dhcp;
    }
}

#[derive(Default)]
pub struct Networks {
    pub interfaces: Vec<Interface>,
    pub networks: Vec<Network>,
    pub waiting: Vec<Waiting>,
}

/// An entry that is left out, since this machine lacks its address for now.
pub struct Waiting {
    pub interface: String,
    /// The interface has addresses, so the entry may just be mistyped.
    pub is_up: bool,
    pub cause: String,
}

pub fn resolve(
    entries: Vec<Spanned<NetworkEntry>>,
    overrides: &Overrides,
    host: &HostAddresses,
    file: &TextFile,
) -> Result<Networks> {
    let mut entries = Vec::from_iter(
        entries.into_iter().map(|entry| (Some(entry.span().start), entry.into_inner())),
    );
    apply_overrides(&mut entries, overrides);
    let mut all = Networks::default();
    for (offset, entry) in entries {
        let located = |error| match offset {
            Some(offset) => file.error_at(offset, error),
            None => error,
        };
        let inside = (entry.subnet.map(|subnet| subnet.addr()))
            .or(entry.range.map(|range| range.first))
            .or(entry.router);
        let interface = match entry.interface.clone().map(|name| (host.choose(&name, inside), name))
        {
            Some((Ok(address), name)) => Some(Interface { name, address }),
            Some((Err(error), name)) => {
                let (is_up, cause) = (!host.of(&name).is_empty(), located(error).to_string());
                all.waiting.push(Waiting { interface: name, is_up, cause });
                continue;
            }
            None => None,
        };
        let network = entry.resolve(interface.as_ref(), host, &all.networks).map_err(located)?;
        all.interfaces.extend(interface);
        all.networks.push(network);
    }
    Ok(all)
}

impl NetworkEntry {
    fn resolve(
        self,
        interface: Option<&Interface>,
        host: &HostAddresses,
        earlier: &[Network],
    ) -> Result<Network> {
        let subnet = match (interface, self.subnet) {
            (Some(Interface { name, address }), Some(subnet))
                if subnet.trunc() != address.trunc() =>
            {
                bail!("{name} has {address}, so write the subnet as {}", address.trunc())
            }
            (Some(own), _) => own.address.trunc(),
            (None, Some(_)) if self.router.is_none() && !self.proxy => {
                bail!("nodes behind a relay need a `router` to reach the head")
            }
            (None, Some(subnet)) => subnet.trunc(),
            (None, None) => {
                bail!("name its `interface`, here or with --interface; {}", host.hint())
            }
        };
        ensure!(
            (12..=30).contains(&subnet.prefix_len()),
            "cannot serve {subnet}; use a prefix from /12 to /30"
        );
        if let Some(other) = earlier
            .iter()
            .find(|other| other.subnet.contains(&subnet) || subnet.contains(&other.subnet))
        {
            bail!("{subnet} overlaps {}; list each network once", other.subnet);
        }
        ensure!(
            !(self.proxy && self.range.is_some()),
            "a proxy hands out no addresses; drop the range, or the proxy"
        );
        let offset = if subnet.prefix_len() <= 27 { DEFAULT_RANGE_OFFSET } else { 1 };
        let range = self.range.unwrap_or(AddressRange {
            first: (subnet.network().to_bits() + offset).into(),
            last: (subnet.broadcast().to_bits() - 1).into(),
        });
        if let Some(outside) = [range.first, range.last]
            .into_iter()
            .chain(self.router)
            .chain(self.routes.iter().map(|route| route.via))
            .find(|&address| !is_host_in(subnet, address))
        {
            bail!("{outside} is no host address in {subnet}; correct it, or widen the subnet");
        }
        let lease_seconds = self.lease_seconds.unwrap_or(DEFAULT_LEASE_SECONDS);
        ensure!(
            LEASE_SECONDS.contains(&lease_seconds),
            "lease_seconds must lie between 20 and a year's"
        );
        ensure!(
            self.dns.len().max(self.ntp.len()) <= MAX_SERVERS,
            "list at most {MAX_SERVERS} DNS or NTP servers"
        );
        ensure!(
            self.mtu.is_none_or(|mtu| MTU.contains(&mtu)),
            "mtu must lie between {} and {}",
            MTU.start(),
            MTU.end()
        );
        ensure!(
            self.search.len() <= MAX_SEARCH_DOMAINS,
            "list at most {MAX_SEARCH_DOMAINS} domains in `search`"
        );
        check_routes(&self.routes, subnet)?;
        ensure!(
            !(self.gateway && self.proxy),
            "the other DHCP server chooses the router of a proxy's nodes; drop `gateway`, or the proxy"
        );
        let head = interface.map(|own| own.address.addr()).filter(|_| self.gateway);
        if let Some((head, router)) = head.zip(self.router) {
            ensure!(
                head == router,
                "`gateway` makes the head the router, and `router` names {router}; drop one of them"
            );
        }
        let domain = self.domain.unwrap_or_default();
        domain.require_usable_for_nodes()?;
        let search = self.search.into_iter().filter(|other| *other != domain).collect();
        Ok(Network {
            subnet,
            range,
            router: self.router.or(head),
            gateway: self.gateway,
            routes: self.routes,
            mtu: self.mtu,
            domain,
            search,
            dns: self.dns,
            ntp: self.ntp,
            lease_seconds,
            proxy: self.proxy,
            // A network with a DHCP server of its own has office PCs on it too.
            known_only: self.known_only.unwrap_or(self.proxy),
            allow_other_dhcp: self.allow_other_dhcp,
        })
    }
}

fn check_routes(routes: &[Route], subnet: Ipv4Net) -> Result<()> {
    ensure!(routes.len() <= MAX_ROUTES, "list at most {MAX_ROUTES} routes; merge some of them");
    let mut destinations = Vec::new();
    for route in routes {
        let to = Ipv4Net::new(route.destination, route.prefix_length)?;
        ensure!(to.prefix_len() > 0, "{route} is the default route; write it as `router`");
        ensure!(!subnet.contains(&to), "{to} lies in the network itself; drop its route");
        ensure!(!destinations.contains(&to), "there are two routes to {to}; drop one of them");
        destinations.push(to);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::config::tests::parse;

    #[test]
    fn a_fault_in_routes_domains_or_the_gateway_gets_its_line_and_a_remedy() {
        for (setting, expected) in [
            ("routes = ['10.9.0.0/16 10.0.0.2']", ":3: \"10.9.0.0/16 10.0.0.2\" is not a route"),
            ("routes = ['10.9.0.0/16 via 10.1.0.2']", ":1: 10.1.0.2 is no host address in"),
            ("routes = ['default via 10.0.0.2']", ":1: 0.0.0.0/0 via 10.0.0.2 is the default"),
            ("routes = ['10.0.0.7 via 10.0.0.2']", ":1: 10.0.0.7/32 lies in the network itself"),
            ("routes = ['1.1.1.1 via 10.0.0.2', '1.1.1.1 via 10.0.0.3']", ":1: there are two"),
            ("domain = 'my hall'", ":3: \"my hall\" is not a domain"),
            ("domain = 'local'", ":1: the domain local is reserved"),
            ("search = ['a', 'b', 'c', 'd', 'e', 'f', 'g']", ":1: list at most 6 domains"),
            ("mtu = 576", ":1: mtu must lie between 1280 and 16000"),
            ("gateway = true\nproxy = true", ":1: the other DHCP server chooses the router"),
            ("gateway = true\nrouter = '10.0.0.2'", ":1: `gateway` makes the head the router"),
        ] {
            let error =
                parse(&format!("[[network]]\ninterface = 'lan0'\n{setting}")).err().unwrap();
            assert!(
                format!("{error:#}").starts_with(&format!("rigboot.toml{expected}")),
                "{error:#}"
            );
        }
    }
}
