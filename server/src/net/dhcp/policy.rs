//! Decides what a request does to the leases. It does no I/O: the caller stores and sends.

use std::net::Ipv4Addr;

use dhcproto::v4::{MessageType, OptionCode};
use rigboot_formats::Mac;

use super::request::Request;
use crate::config::{Network, Nodes};
use crate::model::lease::Lease;
use crate::state::leases::LeaseTable;

const OFFER_SECONDS: u64 = 60;
const QUARANTINE_SECONDS: u64 = 3600;

#[derive(Debug, PartialEq, Eq)]
pub enum LeaseAction {
    Offer(Ipv4Addr),
    /// The lease must be on disk before the reply leaves.
    Acknowledge(Lease),
    Refuse,
    /// The client has an address already, and wants the other settings.
    Inform,
    /// The lease has ended early. No reply is sent.
    Released(Lease),
    /// The client found another machine using this address. No reply is sent.
    Declined(Ipv4Addr),
    PoolFull,
    Ignore(&'static str),
}

pub struct Pool<'a> {
    pub leases: &'a mut LeaseTable,
    pub network: &'a Network,
    pub nodes: &'a Nodes,
    /// The time is in Unix seconds.
    pub now: u64,
}

impl Pool<'_> {
    pub fn handle(&mut self, request: &Request, server: Ipv4Addr) -> LeaseAction {
        let mac = request.mac;
        let wanted =
            request.address_option(OptionCode::RequestedIpAddress).or(request.client_address);
        if request
            .address_option(OptionCode::ServerIdentifier)
            .is_some_and(|chosen| chosen != server)
        {
            return LeaseAction::Ignore("it is meant for another server");
        }
        let held = wanted.filter(|&address| self.leases.address_of(mac) == Some(address));
        match (request.kind, held) {
            (MessageType::Discover, _) => self.offer(mac),
            (MessageType::Request, _) => self.grant(mac, wanted),
            (MessageType::Inform, _) if request.client_address.is_some() => LeaseAction::Inform,
            (MessageType::Release, Some(address)) => {
                let lease = Lease { mac, address, expires: self.now };
                self.leases.acknowledge(lease);
                LeaseAction::Released(lease)
            }
            (MessageType::Decline, Some(address)) => {
                self.leases.quarantine(mac, address, self.now, self.now + QUARANTINE_SECONDS);
                LeaseAction::Declined(address)
            }
            _ => LeaseAction::Ignore("it asks for nothing that the client holds"),
        }
    }

    fn is_dynamic(&self, address: Ipv4Addr) -> bool {
        self.network.range.contains(address) && !self.nodes.is_reserved(address)
    }

    /// A fixed address waits until whoever had it from the pool has moved on.
    fn own_address(&self, mac: Mac) -> Option<Ipv4Addr> {
        let fixed = self.nodes.get(mac).and_then(|node| node.address);
        let usable = |address: &Ipv4Addr| {
            self.network.subnet.contains(address)
                && self.leases.is_free_for(*address, mac, self.now)
        };
        fixed
            .filter(usable)
            .or_else(|| self.leases.address_of(mac).filter(|&address| self.is_dynamic(address)))
    }

    fn offer(&mut self, mac: Mac) -> LeaseAction {
        let reserved = |address| self.nodes.is_reserved(address);
        let Some(address) = self
            .own_address(mac)
            .or_else(|| self.leases.find_free(self.network.range, reserved, self.now))
        else {
            return LeaseAction::PoolFull;
        };
        self.leases.offer(Lease { mac, address, expires: self.now + OFFER_SECONDS });
        LeaseAction::Offer(address)
    }

    fn grant(&mut self, mac: Mac, wanted: Option<Ipv4Addr>) -> LeaseAction {
        // A client that we do not know may keep a free address: a restart may have lost our offer.
        let available = |&address: &Ipv4Addr| {
            self.is_dynamic(address) && self.leases.is_free_for(address, mac, self.now)
        };
        match self.own_address(mac).or(wanted.filter(available)) {
            Some(address) if wanted == Some(address) => {
                let lease = Lease {
                    mac,
                    address,
                    expires: self.now + u64::from(self.network.lease_seconds),
                };
                self.leases.acknowledge(lease);
                LeaseAction::Acknowledge(lease)
            }
            _ => LeaseAction::Refuse,
        }
    }
}

#[cfg(test)]
mod tests {
    use MessageType::{Decline, Discover, Inform, Release};
    use proptest::prelude::*;

    use super::super::request::tests::packet;
    use super::*;
    use crate::config::Config;

    const LEASE_SECONDS: u64 = 1000;

    /// The pool runs from 10.0.0.10 to 10.0.0.12.
    struct Site {
        config: Config,
        leases: LeaseTable,
        now: u64,
    }

    fn config(extra: &str) -> Config {
        let network =
            "[[network]]\ninterface = 'lan0'\nrange = '10.0.0.10-10.0.0.12'\nlease_seconds = 1000";
        crate::config::tests::parse(&format!("{network}\n{extra}")).unwrap()
    }

    impl Site {
        fn new() -> Self {
            Self { config: config(""), leases: LeaseTable::default(), now: 1 }
        }

        fn handle(&mut self, packet: &[u8]) -> LeaseAction {
            let mut pool = Pool {
                leases: &mut self.leases,
                network: &self.config.networks[0],
                nodes: &self.config.nodes,
                now: self.now,
            };
            pool.handle(&Request::parse(packet).unwrap(), [10, 0, 0, 1].into())
        }

        fn about(&mut self, kind: MessageType, client: u8, host: u8) -> LeaseAction {
            self.handle(&packet(kind, client, &[(50, &[10, 0, 0, host])]))
        }

        /// Returns the last byte of the address that the client ends up with.
        fn lease(&mut self, client: u8) -> Option<u8> {
            let LeaseAction::Offer(address) = self.handle(&packet(Discover, client, &[])) else {
                return None;
            };
            let host = address.octets()[3];
            assert!(matches!(
                self.about(MessageType::Request, client, host),
                LeaseAction::Acknowledge(_)
            ));
            Some(host)
        }
    }

    #[test]
    fn one_mac_keeps_one_address_whatever_its_client_identifier() {
        let mut site = Site::new();
        for id in [&b"\x01\x02\0\0\0\0\x01"[..], b"\xffduid-one", b"\xffduid-two"] {
            assert_eq!(
                site.handle(&packet(Discover, 1, &[(61, id)])),
                LeaseAction::Offer([10, 0, 0, 10].into())
            );
        }
    }

    #[test]
    fn an_expired_lease_is_taken_last_and_a_live_one_never() {
        let mut site = Site::new();
        assert_eq!(site.lease(1), Some(10));
        site.now += LEASE_SECONDS;
        site.handle(&packet(Discover, 9, &[]));
        site.now += OFFER_SECONDS;
        assert_eq!(
            [2, 3, 4, 5].map(|client| site.lease(client)),
            [Some(12), Some(11), Some(10), None]
        );
        assert_eq!(site.handle(&packet(Discover, 1, &[])), LeaseAction::PoolFull);
        assert_eq!(site.about(MessageType::Request, 1, 10), LeaseAction::Refuse);
    }

    #[test]
    fn a_fixed_address_is_never_given_twice() {
        let mut site = Site::new();
        assert_eq!(site.lease(1), Some(10));
        site.config = config("[[node]]\nmac = '02:00:00:00:00:02'\naddress = '10.0.0.10'");
        assert_eq!(site.lease(2), Some(11));
        assert_eq!(site.about(MessageType::Request, 1, 10), LeaseAction::Refuse);
        assert_eq!([1, 2].map(|client| site.lease(client)), [Some(12), Some(10)]);
    }

    #[test]
    fn a_declined_address_rests_and_a_released_one_returns() {
        let mut site = Site::new();
        assert_eq!(site.lease(1), Some(10));
        assert!(matches!(site.about(Decline, 2, 10), LeaseAction::Ignore(_)));
        assert_eq!(site.about(Decline, 1, 10), LeaseAction::Declined([10, 0, 0, 10].into()));
        assert_eq!([1, 2, 3].map(|client| site.lease(client)), [Some(11), Some(12), None]);
        assert!(matches!(site.about(Release, 2, 12), LeaseAction::Released(_)));
        assert_eq!(site.lease(3), Some(12));
    }

    #[test]
    fn a_client_that_declines_everything_does_not_empty_the_pool() {
        let mut site = Site::new();
        for _ in 0..5 {
            let host = site.lease(1).unwrap();
            site.about(Decline, 1, host);
        }
        assert!(site.lease(2).is_some() && site.lease(3).is_some());
    }

    #[test]
    fn the_pool_spares_the_routers_and_servers_addresses() {
        let mut site =
            Site { config: config("router = '10.0.0.10'\ndns = ['10.0.0.11']"), ..Site::new() };
        assert_eq!([1, 2].map(|client| site.lease(client)), [Some(12), None]);
    }

    #[test]
    fn requests_for_other_servers_and_informs_lease_nothing() {
        let mut site = Site::new();
        let elsewhere =
            packet(MessageType::Request, 1, &[(50, &[10, 0, 0, 10]), (54, &[10, 0, 0, 2])]);
        assert!(matches!(site.handle(&elsewhere), LeaseAction::Ignore(_)));
        let mut inform = packet(Inform, 1, &[]);
        inform[12..16].copy_from_slice(&[10, 0, 0, 10]);
        assert_eq!(site.handle(&inform), LeaseAction::Inform);
        assert_eq!(site.lease(2), Some(10));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_two_clients_ever_hold_one_address(steps in prop::collection::vec((1..9_u8, 0..6_u8, 9..14_u8, 0..400_u64), 0..80)) {
            let mut site = Site::new();
            let mut promised: Vec<Lease> = Vec::new();
            for (kind, client, host, wait) in steps {
                site.now += wait;
                let mac = Mac([2, 0, 0, 0, 0, client]);
                match site.about(kind.into(), client, host) {
                    LeaseAction::Acknowledge(lease) => {
                        promised.retain(|old| old.mac != mac && old.expires > site.now);
                        prop_assert!(promised.iter().all(|old| old.address != lease.address));
                        prop_assert!(site.config.networks[0].range.contains(lease.address));
                        promised.push(lease);
                    }
                    LeaseAction::Released(_) | LeaseAction::Declined(_) => promised.retain(|old| old.mac != mac),
                    _ => {}
                }
            }
        }
    }
}
