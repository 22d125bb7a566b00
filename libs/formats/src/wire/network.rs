//! What a node is told about its network, beside what DHCP tells it.

use std::fmt;
use std::net::Ipv4Addr;
use std::ops::RangeInclusive;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::Name;

/// A name in DNS has at most 253 characters, and a node's name and a dot take up to 64 of them.
pub const MAX_DOMAIN_BYTES: usize = 189;
/// This many routes fit into the 576 bytes that every DHCP client accepts.
pub const MAX_ROUTES: usize = 16;
pub const MAX_SEARCH_DOMAINS: usize = 6;
/// Below the lowest MTU, Linux takes IPv6 off the interface.
pub const MTU: RangeInclusive<u16> = 1280..=16_000;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NetworkSettings {
    pub domain: Domain,
    pub search: Vec<Domain>,
    /// These are the head's short names.
    pub head_names: Vec<Name>,
    /// The node asks the head for the names in these zones. The list is empty if the head cannot
    /// serve DNS.
    pub head_zones: Vec<Domain>,
    /// The node asks the head for all other names too, since the site has no DNS servers for it.
    pub all_names_from_head: bool,
    /// The node asks the head for the time, before any server that DHCP names.
    pub time_from_head: bool,
    /// Another server leases the addresses, and may add search domains of its own.
    pub proxy: bool,
    /// A proxy sends the MTU and the routes here, since it cannot put them into a lease.
    pub mtu: Option<u16>,
    pub routes: Vec<Route>,
}

/// A DNS domain in lower case, without the final dot. It is safe in any configuration file.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Domain(String);

impl Domain {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// systemd-resolved keeps some domains for itself or for multicast DNS, and asks no server.
    pub fn require_usable_for_nodes(&self) -> Result<()> {
        let last = self.0.rsplit('.').next().unwrap_or_default();
        ensure!(
            self.0 != "local" && !["localhost", "invalid", "alt"].contains(&last),
            "the domain {self} is reserved; choose one such as hall.internal"
        );
        Ok(())
    }
}

/// ICANN reserves `internal` for private use.
impl Default for Domain {
    fn default() -> Self {
        Self("rigboot.internal".into())
    }
}

impl fmt::Display for Domain {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&self.0)
    }
}

impl FromStr for Domain {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let bare = text.trim_matches('.');
        ensure!(
            bare.len() <= MAX_DOMAIN_BYTES
                && bare.split('.').all(|label| label.parse::<Name>().is_ok()),
            "{text:?} is not a domain; write one such as hall.example.org, \
             with up to {MAX_DOMAIN_BYTES} letters, digits, dashes and dots"
        );
        Ok(Self(bare.to_ascii_lowercase()))
    }
}

crate::serde_as_string!(Domain);

/// A static route, written as `10.9.0.0/16 via 10.0.0.253`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub destination: Ipv4Addr,
    pub prefix_length: u8,
    pub via: Ipv4Addr,
}

impl fmt::Display for Route {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}/{} via {}", self.destination, self.prefix_length, self.via)
    }
}

impl FromStr for Route {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let read = || {
            let [to, word, via] = Vec::from_iter(text.split_whitespace())[..] else { return None };
            let to = if to.eq_ignore_ascii_case("default") { "0.0.0.0/0" } else { to };
            let (destination, length) = to.split_once('/').unwrap_or((to, "32"));
            let route = Self {
                destination: destination.parse().ok()?,
                prefix_length: length.parse().ok().filter(|length| *length <= 32)?,
                via: via.parse().ok()?,
            };
            word.eq_ignore_ascii_case("via").then_some(route)
        };
        let route = read().with_context(|| {
            format!("{text:?} is not a route; write it as 10.9.0.0/16 via 10.0.0.253")
        })?;
        let host_bits = u32::MAX.checked_shr(route.prefix_length.into()).unwrap_or(0);
        let start = Ipv4Addr::from_bits(route.destination.to_bits() & !host_bits);
        ensure!(
            start == route.destination,
            "{} is not the start of a /{length}; write {start}/{length}",
            route.destination,
            length = route.prefix_length
        );
        Ok(route)
    }
}

crate::serde_as_string!(Route);

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_domain_folds_its_case_and_holds_only_labels() {
        assert_eq!("Hall.Example.ORG.".parse::<Domain>().unwrap().as_str(), "hall.example.org");
        for text in ["", ".", "a..b", "a b", "a\nDNS=b", "~a", "zürich.ch", &"a.".repeat(96)] {
            assert!(text.parse::<Domain>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_route_is_written_as_for_ip_route() {
        let read = |text: &str| match text.parse::<Route>() {
            Ok(route) => route.to_string(),
            Err(error) => error.to_string(),
        };
        assert_eq!(read("10.9.0.7 \t VIA 10.0.0.2"), "10.9.0.7/32 via 10.0.0.2");
        assert!(read("10.9.0.7/16 via 10.0.0.2").ends_with("write 10.9.0.0/16"));
        assert!(read("10.9.0.0/33 via 10.0.0.2").contains("is not a route"));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn an_accepted_route_reads_back(text in "(10|0|é)\\.[0-9]\\.0\\.[01](/[0-9]{0,3})? via 1\\.2\\.3\\.4") {
            if let Ok(route) = text.parse::<Route>() {
                prop_assert_eq!(route.to_string().parse::<Route>().unwrap(), route);
            }
        }
    }
}
