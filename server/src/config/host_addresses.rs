//! The IPv4 addresses of the head's own interfaces.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use anyhow::{Context, Result, bail};
use ipnet::Ipv4Net;
use nix::net::if_::InterfaceFlags;
use nix::sys::socket::SockaddrStorage;

/// One of the head's addresses, and the interface that has it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Interface {
    pub name: String,
    pub address: Ipv4Net,
}

/// Each interface's addresses are in the kernel's order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct HostAddresses(BTreeMap<String, Vec<Ipv4Net>>);

impl FromIterator<Interface> for HostAddresses {
    fn from_iter<T: IntoIterator<Item = Interface>>(all: T) -> Self {
        let mut this = Self::default();
        for Interface { name, address } in all {
            this.0.entry(name).or_default().push(address);
        }
        this
    }
}

impl HostAddresses {
    /// Leaves out the interfaces that are down.
    pub fn read() -> Result<Self> {
        let ipv4 = |address: Option<SockaddrStorage>| Some(address?.as_sockaddr_in()?.ip());
        let up =
            nix::ifaddrs::getifaddrs()?.filter(|own| own.flags.contains(InterfaceFlags::IFF_UP));
        Ok(Self::from_iter(up.filter_map(|own| {
            // An address with a label, such as `eth1:1`, belongs to the interface before the colon.
            let name = own.interface_name.split(':').next()?.into();
            let address = Ipv4Net::with_netmask(ipv4(own.address)?, ipv4(own.netmask)?).ok()?;
            Some(Interface { name, address })
        })))
    }

    pub fn all(&self) -> impl Iterator<Item = Ipv4Net> {
        self.0.values().flatten().copied()
    }

    pub(super) fn of(&self, name: &str) -> &[Ipv4Net] {
        self.0.get(name).map_or(&[], Vec::as_slice)
    }

    pub fn has(&self, interface: &Interface) -> bool {
        self.of(&interface.name).contains(&interface.address)
    }

    /// Returns the interface's address in the subnet of `inside`, or else its first.
    pub fn choose(&self, name: &str, inside: Option<Ipv4Addr>) -> Result<Ipv4Net> {
        let all = self.of(name);
        let first = all.first().with_context(|| {
            format!("{name:?} is no interface that is up with an IPv4 address; {}", self.hint())
        })?;
        let Some(inside) = inside else { return Ok(*first) };
        match all.iter().find(|own| own.contains(&inside)) {
            Some(own) => Ok(*own),
            None => bail!(
                "{inside} is no host address in {}; correct it, or give {name} an address in its subnet",
                Vec::from_iter(all.iter().map(|own| own.trunc().to_string())).join(" or ")
            ),
        }
    }

    /// Tells the operator which interfaces there are to choose from.
    pub fn hint(&self) -> String {
        let all = self.0.iter().flat_map(|(name, all)| all.iter().map(move |own| (name, own)));
        let real = all.filter(|(_, address)| !address.addr().is_loopback());
        match Vec::from_iter(real.map(|(name, address)| format!("{name} ({address})"))) {
            list if list.is_empty() => "give one a static IPv4 address first".into(),
            list => format!("this machine has {}", list.join(", ")),
        }
    }

    /// Keeps the head on the subnets that it has `served` while an interface loses its addresses and
    /// gets them back in any order. Only an address that was not there `before` can take over.
    pub fn remembering(mut self, served: &[Interface], before: &Self) -> Self {
        let live = self.clone();
        for Interface { name, address } in served.iter().rev() {
            let old = before.of(name);
            let all = self.0.entry(name.clone()).or_default();
            if live.of(name).iter().any(|own| own.contains(&address.addr())) {
                all.sort_by_key(|own| !own.contains(&address.addr()));
            } else {
                all.retain(|own| !old.contains(own));
                all.extend(old);
            }
        }
        self
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    fn on_lan0(addresses: &[&str]) -> Vec<Interface> {
        let interface =
            |own: &&str| Interface { name: "lan0".into(), address: own.parse().unwrap() };
        addresses.iter().map(interface).collect()
    }

    pub fn lan0(addresses: &[&str]) -> HostAddresses {
        on_lan0(addresses).into_iter().collect()
    }

    #[test]
    fn a_lost_address_is_waited_for_unless_a_new_one_has_replaced_it() {
        let before = lan0(&["10.0.0.1/24", "192.168.0.1/24"]);
        let served_with = |now: &[&str]| {
            let all = lan0(now).remembering(&on_lan0(&["10.0.0.1/24"]), &before);
            all.choose("lan0", None).unwrap().to_string()
        };
        assert_eq!(served_with(&[]), "10.0.0.1/24");
        assert_eq!(served_with(&["192.168.0.1/24"]), "10.0.0.1/24");
        assert_eq!(served_with(&["10.0.0.2/24"]), "10.0.0.2/24");
        assert_eq!(served_with(&["192.168.0.1/24", "10.7.0.1/24"]), "10.7.0.1/24");
        assert_eq!(served_with(&["192.168.0.1/24", "10.0.0.1/24"]), "10.0.0.1/24");
        let served = on_lan0(&["10.0.0.1/24"]);
        let while_down = lan0(&[]).remembering(&served, &before);
        assert_eq!(lan0(&["192.168.0.1/24"]).remembering(&served, &while_down), before);
    }
}
