//! The options that a lease may lack if the client has no room for them: routes, MTU and domains.

use dhcproto::v4::OptionCode;
use rigboot_formats::wire::{Domain, Route};

use crate::config::Network;

/// Returns each option as it goes into a packet, the most needed first. `asks_the_head` says that
/// the lease names the head as a DNS server.
pub fn encode(network: &Network, asks_the_head: bool) -> Vec<Vec<u8>> {
    // No other server knows the default domain.
    let domain = Some(&network.domain).filter(|own| asks_the_head || **own != Domain::default());
    // A client that gets a search list no longer searches the domain by itself.
    let search = domain.filter(|_| !network.search.is_empty()).into_iter().chain(&network.search);
    let values = [
        (OptionCode::ClasslessStaticRoute, routes(network)),
        (OptionCode::InterfaceMtu, network.mtu.into_iter().flat_map(u16::to_be_bytes).collect()),
        (OptionCode::DomainName, domain.map(|domain| domain.as_str().into()).unwrap_or_default()),
        (OptionCode::DomainSearch, search.flat_map(labels).collect()),
    ];
    values.iter().map(|(code, value)| in_parts(*code, value)).collect()
}

/// Splits a long value as RFC 3396 says. An empty value gives no option.
pub fn in_parts(code: OptionCode, value: &[u8]) -> Vec<u8> {
    let part = |part: &[u8]| [&[code.into(), part.len() as u8], part].concat();
    value.chunks(255).flat_map(part).collect()
}

/// A client that gets classless routes ignores the router option (RFC 3442), so the default route
/// must be among them.
fn routes(network: &Network) -> Vec<u8> {
    let router = network.router.filter(|_| !network.routes.is_empty());
    let default = router.map(|via| Route { destination: [0; 4].into(), prefix_length: 0, via });
    let encode = |route: &Route| {
        let significant = &route.destination.octets()[..route.prefix_length.div_ceil(8).into()];
        [&[route.prefix_length], significant, &route.via.octets()].concat()
    };
    network.routes.iter().chain(&default).flat_map(encode).collect()
}

fn labels(domain: &Domain) -> Vec<u8> {
    let label = |label: &str| [&[label.len() as u8], label.as_bytes()].concat();
    domain.as_str().split('.').chain([""]).flat_map(label).collect()
}
