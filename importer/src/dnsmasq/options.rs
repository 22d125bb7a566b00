//! The lines that add to a range: `dhcp-option` and `domain`.

use std::net::Ipv4Addr;

use anyhow::{Context, Result, bail, ensure};
use ipnet::Ipv4Net;
use rigboot_formats::wire::{Domain, MAX_ROUTES, MAX_SEARCH_DOMAINS, MTU, Route};

use super::{ConfigLine, Network};

const MAX_SERVERS: usize = 6;
const ROUTES: [&str; 3] = ["121", "249", "classless-static-route"];

#[derive(Clone)]
enum Setting {
    Router(Option<Ipv4Addr>),
    Dns(Vec<Ipv4Addr>),
    Ntp(Vec<Ipv4Addr>),
    Domain(Domain),
    Search(Vec<Domain>),
    Mtu(u16),
    Routes(Vec<(Ipv4Net, Ipv4Addr)>),
}

/// An option's line is split into its tag, its name in lower case, and its values.
fn parts<'a>(line: &'a ConfigLine<'_>) -> Option<(Option<&'a str>, String, &'a [&'a str])> {
    let (tag, fields) = match &line.fields[..] {
        [first, rest @ ..]
            if !first.to_lowercase().starts_with("option") && first.parse::<u8>().is_err() =>
        {
            (Some(first.trim_start_matches("tag:").trim_start_matches("net:")), rest)
        }
        fields => (None, fields),
    };
    let (name, values) = fields.split_first()?;
    Some((tag, name.to_lowercase().trim_start_matches("option:").into(), values))
}

/// Lines are read in this order, and a later one overrides an earlier. Classless routes come last,
/// since a client that gets them ignores the router.
pub(super) fn precedence(line: &ConfigLine<'_>) -> (u8, bool) {
    match (line.key.as_str(), parts(line)) {
        ("dhcp-range", _) => (0, false),
        ("domain", _) => (1, line.fields.len() > 1),
        ("dhcp-option" | "dhcp-option-force", Some((tag, name, _))) => {
            (if ROUTES.contains(&&*name) { 3 } else { 2 }, tag.is_some())
        }
        _ => (2, false),
    }
}

/// `server` is Coinboot's address.
pub(super) fn option(
    line: &ConfigLine<'_>,
    networks: &mut [Network],
    server: Option<Ipv4Addr>,
) -> Result<()> {
    let (tag, name, values) = parts(line).context("it names no option")?;
    let setting = match (name.as_str(), values) {
        ("3" | "router", _) => Setting::Router(addresses(values, server)?.first().copied()),
        ("6" | "dns-server", _) => {
            // The head takes over from Coinboot's own DNS server, which will stop.
            let mut servers = addresses(values, server)?;
            servers.retain(|address| Some(*address) != server);
            Setting::Dns(servers)
        }
        ("42" | "ntp-server", _) => Setting::Ntp(addresses(values, server)?),
        ("15" | "domain-name", [domain]) => own_domain(domain)?,
        ("119" | "domain-search", _) => {
            ensure!(
                values.len() <= MAX_SEARCH_DOMAINS,
                "Rigboot hands out at most {MAX_SEARCH_DOMAINS} search domains"
            );
            Setting::Search(values.iter().map(|domain| domain.parse()).collect::<Result<_>>()?)
        }
        ("26" | "mtu", [mtu]) => {
            let mtu = mtu.parse().ok().filter(|mtu| MTU.contains(mtu));
            Setting::Mtu(mtu.with_context(|| {
                format!("an MTU must lie between {} and {}", MTU.start(), MTU.end())
            })?)
        }
        (name, _) if ROUTES.contains(&name) => routes(values)?,
        _ => bail!(
            "Rigboot hands out only a router, routes, an MTU, domains, DNS servers and NTP servers"
        ),
    };
    apply(setting, networks, |network| tag.is_none() || network.tag.as_deref() == tag)
}

/// Reads `domain=NAME`, which a subnet or a range of addresses may follow.
pub(super) fn domain(line: &ConfigLine<'_>, networks: &mut [Network]) -> Result<()> {
    let (name, scope) = line.fields.split_first().context("it names no domain")?;
    let bounds = match scope {
        [] => (Ipv4Addr::UNSPECIFIED, Ipv4Addr::BROADCAST),
        [first, rest @ ..] => (first.parse::<Ipv4Net>().ok())
            .map(|subnet| (subnet.network(), subnet.broadcast()))
            .or_else(|| first.parse().ok().zip(rest.first()?.parse().ok()))
            .with_context(|| format!("Rigboot has no equal of {first:?}"))?,
    };
    let is_inside = |start| (bounds.0..=bounds.1).contains(&start);
    apply(own_domain(name)?, networks, |network| network.start().is_some_and(is_inside))
}

fn own_domain(text: &str) -> Result<Setting> {
    let domain: Domain = text.parse()?;
    domain.require_usable_for_nodes()?;
    Ok(Setting::Domain(domain))
}

fn addresses(values: &[&str], server: Option<Ipv4Addr>) -> Result<Vec<Ipv4Addr>> {
    ensure!(values.len() <= MAX_SERVERS, "Rigboot hands out at most {MAX_SERVERS} servers");
    let address = |text: &&str| match text.parse() {
        Ok(Ipv4Addr::UNSPECIFIED) => {
            server.context("0.0.0.0 is the server, whose address COINBOOT_SERVER_IP does not give")
        }
        parsed => parsed.with_context(|| format!("{text:?} is no IPv4 address")),
    };
    values.iter().map(address).collect()
}

fn routes(values: &[&str]) -> Result<Setting> {
    let route = |pair: &[&str]| {
        let [to, via] = pair else { return None };
        let to = to.parse::<Ipv4Net>().ok().or_else(|| Some(to.parse::<Ipv4Addr>().ok()?.into()));
        Some((to?.trunc(), via.parse().ok()?))
    };
    let routes: Option<Vec<(Ipv4Net, _)>> = values.chunks(2).map(route).collect();
    let mut routes = routes.context("each route needs a subnet and a router")?;
    routes.sort_by_key(|(to, _)| *to);
    routes.dedup_by_key(|(to, _)| *to);
    let count = routes.iter().filter(|(to, _)| to.prefix_len() > 0).count();
    ensure!(count <= MAX_ROUTES, "Rigboot hands out at most {MAX_ROUTES} routes");
    Ok(Setting::Routes(routes))
}

impl Setting {
    /// Routes are of use only on the network that has their routers.
    fn suits(&self, network: &Network) -> bool {
        let Self::Routes(routes) = self else { return true };
        network.likely_subnet().is_some_and(|own| {
            routes.iter().all(|(to, via)| own.contains(via) && !own.contains(to))
        })
    }

    fn put_into(self, network: &mut Network) {
        match self {
            Self::Router(router) => network.router = router,
            Self::Dns(servers) => network.dns = Some(servers).filter(|all| !all.is_empty()),
            Self::Ntp(servers) => network.ntp = Some(servers),
            Self::Domain(domain) => network.domain = Some(domain),
            Self::Search(domains) => network.search = Some(domains),
            Self::Mtu(mtu) => network.mtu = Some(mtu),
            Self::Routes(routes) => {
                let route = |(to, via): (Ipv4Net, _)| Route {
                    destination: to.network(),
                    prefix_length: to.prefix_len(),
                    via,
                };
                let (default, others): (Vec<_>, Vec<_>) =
                    routes.into_iter().map(route).partition(|route| route.prefix_length == 0);
                network.router = default.first().map(|route| route.via).or(network.router);
                network.routes = Some(others).filter(|others| !others.is_empty());
            }
        }
    }
}

fn apply(
    setting: Setting,
    networks: &mut [Network],
    is_meant: impl Fn(&Network) -> bool,
) -> Result<()> {
    let mut chosen = Vec::from_iter(
        networks.iter_mut().filter(|network| network.proxy.is_none() && is_meant(network)),
    );
    ensure!(!chosen.is_empty(), "it applies to no range that was carried over");
    chosen.retain(|network| setting.suits(network));
    ensure!(!chosen.is_empty(), "a route must leave the range's subnet, by a router inside it");
    chosen.into_iter().for_each(|network| setting.clone().put_into(network));
    Ok(())
}
