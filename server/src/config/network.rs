//! The `[[network]]` entries.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};
use ipnet::Ipv4Net;
use rigboot_formats::text::TextFile;
use serde::Deserialize;
use toml::Spanned;

use super::Overrides;

const DEFAULT_LEASE_SECONDS: u32 = 12 * 3600;
/// Left out of a default range, for switches and the like.
const SPARED_ADDRESSES: u32 = 10;
/// Keeps every reply within the 576 bytes that all clients take.
const MAX_SERVERS: usize = 6;

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    interface: Option<String>,
    subnet: Option<Ipv4Net>,
    range: Option<AddressRange>,
    router: Option<Ipv4Addr>,
    #[serde(default)]
    dns: Vec<Ipv4Addr>,
    #[serde(default)]
    ntp: Vec<Ipv4Addr>,
    lease_seconds: Option<u32>,
    #[serde(default)]
    proxy: bool,
    known_only: Option<bool>,
    #[serde(default)]
    allow_other_dhcp: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub name: String,
    pub address: Ipv4Net,
}

#[derive(Clone, Debug)]
pub struct Network {
    pub subnet: Ipv4Net,
    pub range: AddressRange,
    pub router: Option<Ipv4Addr>,
    pub dns: Vec<Ipv4Addr>,
    pub ntp: Vec<Ipv4Addr>,
    pub lease_seconds: u32,
    /// Another server hands out the addresses, so the settings above do not apply.
    pub proxy: bool,
    pub known_only: bool,
    pub allow_other_dhcp: bool,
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

pub fn candidates(host_addresses: &BTreeMap<String, Ipv4Net>) -> String {
    let real = host_addresses.iter().filter(|(_, address)| !address.addr().is_loopback());
    match Vec::from_iter(real.map(|(name, address)| format!("{name} ({address})"))) {
        list if list.is_empty() => "give one a static IPv4 address first".into(),
        list => format!("this machine has {}", list.join(", ")),
    }
}

pub fn resolve(
    entries: Vec<Spanned<Entry>>,
    overrides: &Overrides,
    host_addresses: &BTreeMap<String, Ipv4Net>,
    file: &TextFile,
) -> Result<(Vec<Interface>, Vec<Network>)> {
    let mut entries = Vec::from_iter(
        entries.into_iter().map(|entry| (Some(entry.span().start), entry.into_inner())),
    );
    if overrides.interface.is_some() {
        let unplaced = |entry: &&mut Entry| entry.interface.is_none() && entry.subnet.is_none();
        if let Some(entry) = entries.iter_mut().map(|(_, entry)| entry).find(unplaced) {
            entry.interface = overrides.interface.clone();
        }
        if !entries.iter().any(|(_, entry)| entry.interface == overrides.interface) {
            entries
                .push((None, Entry { interface: overrides.interface.clone(), ..Entry::default() }));
        }
        for (_, entry) in
            entries.iter_mut().filter(|(_, entry)| entry.interface == overrides.interface)
        {
            entry.range = overrides.range.or(entry.range);
            entry.proxy |= overrides.proxy;
            entry.allow_other_dhcp |= overrides.allow_other_dhcp;
        }
    }
    let (mut interfaces, mut networks) = (Vec::new(), Vec::new());
    for (offset, entry) in entries {
        let (interface, network) =
            entry.resolve(host_addresses, &networks).map_err(|error| match offset {
                Some(offset) => file.error_at(offset, error),
                None => error,
            })?;
        interfaces.extend(interface);
        networks.push(network);
    }
    Ok((interfaces, networks))
}

impl Entry {
    fn resolve(
        self,
        host_addresses: &BTreeMap<String, Ipv4Net>,
        earlier: &[Network],
    ) -> Result<(Option<Interface>, Network)> {
        let (interface, subnet) = match (self.interface, self.subnet) {
            (Some(name), None) => {
                let address = *host_addresses.get(&name).ok_or_else(|| {
                    anyhow!(
                        "{name:?} is no interface with an IPv4 address; {}",
                        candidates(host_addresses)
                    )
                })?;
                (Some(Interface { name, address }), address.trunc())
            }
            (None, Some(_)) if self.router.is_none() && !self.proxy => {
                bail!("nodes behind a relay need a `router` to reach the head")
            }
            (None, Some(subnet)) => (None, subnet.trunc()),
            (None, None) => bail!(
                "name its `interface`, here or with --interface; {}",
                candidates(host_addresses)
            ),
            _ => bail!("give either `interface` or, for a network behind a DHCP relay, `subnet`"),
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
        let spared = if subnet.prefix_len() <= 27 { SPARED_ADDRESSES } else { 1 };
        let range = self.range.unwrap_or(AddressRange {
            first: (subnet.network().to_bits() + spared).into(),
            last: (subnet.broadcast().to_bits() - 1).into(),
        });
        if let Some(stray) = [range.first, range.last]
            .into_iter()
            .chain(self.router)
            .find(|&address| !is_host_in(subnet, address))
        {
            bail!("{stray} is no host address in {subnet}; correct it, or widen the subnet");
        }
        let lease_seconds = self.lease_seconds.unwrap_or(DEFAULT_LEASE_SECONDS);
        ensure!(
            (20..=31_536_000).contains(&lease_seconds),
            "lease_seconds must lie between 20 and a year's"
        );
        ensure!(
            self.dns.len().max(self.ntp.len()) <= MAX_SERVERS,
            "list at most {MAX_SERVERS} DNS or NTP servers"
        );
        Ok((
            interface,
            Network {
                subnet,
                range,
                router: self.router,
                dns: self.dns,
                ntp: self.ntp,
                lease_seconds,
                proxy: self.proxy,
                // A network with a DHCP server of its own has office PCs on it too.
                known_only: self.known_only.unwrap_or(self.proxy),
                allow_other_dhcp: self.allow_other_dhcp,
            },
        ))
    }
}
