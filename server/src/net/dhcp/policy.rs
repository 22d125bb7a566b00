//! Decides what a request does to the leases. It does no I/O: the caller stores and sends.

use std::net::Ipv4Addr;

use dhcproto::v4::{MessageType, OptionCode};
use rigboot_formats::Mac;

use super::firmware::Firmware;
use super::request::Request;
use crate::config::{Network, Nodes};
use crate::model::lease::Lease;
use crate::model::standing::Standing;
use crate::state::leases::LeaseTable;

const OFFER_SECONDS: u64 = 60;
const QUARANTINE_SECONDS: u64 = 3600;

#[derive(Debug, PartialEq, Eq)]
pub enum LeaseAction {
    Offer(Ipv4Addr),
    /// Find out whether a machine uses this address, tell [`probed`], and ask again.
    Probe(Ipv4Addr),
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
    /// The network takes known machines only.
    Unknown,
    Ignore(&'static str),
}

/// An address that is free goes to the client at once, even if another MAC has a lease on it.
pub fn probed(leases: &mut LeaseTable, mac: Mac, address: Ipv4Addr, is_in_use: bool, now: u64) {
    leases.end_probe(mac, address, is_in_use, now);
    if !is_in_use {
        leases.offer(Lease { mac, address, expires: now + OFFER_SECONDS });
    }
}

pub struct Pool<'a> {
    pub leases: &'a mut LeaseTable,
    pub network: &'a Network,
    pub nodes: &'a Nodes,
    pub standing: &'a dyn Fn(Mac) -> Standing,
    /// The time is in Unix seconds.
    pub now: u64,
}

impl Pool<'_> {
    pub fn handle(&mut self, request: &Request, server: Ipv4Addr) -> LeaseAction {
        let mac = self.nodes.node_with(request.mac);
        let wanted =
            request.address_option(OptionCode::RequestedIpAddress).or(request.client_address);
        if request
            .address_option(OptionCode::ServerIdentifier)
            .is_some_and(|chosen| chosen != server)
        {
            return LeaseAction::Ignore("it is meant for another server");
        }
        let held = wanted.filter(|&address| self.leases.address_of(mac) == Some(address));
        // A machine that was running when the network was closed keeps its address.
        let is_renewal = held.is_some() && request.client_address == held;
        if self.network.known_only && (self.standing)(mac) != Standing::Known && !is_renewal {
            return LeaseAction::Unknown;
        }
        match (request.kind, held) {
            _ if self.leases.awaits_probe(mac) => {
                LeaseAction::Ignore("its address is being probed")
            }
            (MessageType::Discover, _) => self.offer(mac, request),
            (MessageType::Request, _) => self.grant(mac, wanted, request.client_address),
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

    fn fixed_address(&self, mac: Mac) -> Option<Ipv4Addr> {
        self.nodes.get(mac)?.address.filter(|address| self.network.subnet.contains(address))
    }

    fn pool_address(&self, mac: Mac) -> Option<Ipv4Addr> {
        self.leases.address_of(mac).filter(|&address| self.is_dynamic(address))
    }

    fn find_new(&mut self, mac: Mac) -> Option<Ipv4Addr> {
        let Self { standing, nodes, network, now, .. } = *self;
        let own = standing(mac);
        let may_lose = |holder| own == Standing::Known || standing(holder) != Standing::Known;
        let free = self.leases.find_free(
            network.range,
            |address| nodes.is_reserved(address),
            may_lose,
            now,
        );
        // A probe keeps the addresses below from those who are really using them.
        let is_usable = |address| self.is_dynamic(address) && !self.leases.is_blocked(address, now);
        let longest = u64::from(network.lease_seconds).max(QUARANTINE_SECONDS);
        // A lease that runs for longer than any can is from before the clock was set back.
        free.or_else(|| {
            self.leases.find_promised(now + 2 * longest..=u64::MAX, is_usable, may_lose)
        })
        .or_else(|| {
            let is_lesser = |holder| standing(holder) < own;
            (own > Standing::Stranger)
                .then(|| self.leases.find_promised(now..=u64::MAX, is_usable, is_lesser))?
        })
    }

    /// A client that has its address set up would answer a probe itself. Only on the head's own
    /// segment can its answer be told from another's, and there only if it has a single NIC up.
    fn may_answer_itself(&self, mac: Mac, address: Ipv4Addr, request: &Request) -> bool {
        let is_live = self.leases.is_live(address, self.now);
        self.leases.has_leased(mac, address)
            && match Firmware::of(request) {
                // A running node keeps its address after the lease has ended.
                None => is_live || (self.standing)(mac) != Standing::Stranger,
                Some(Firmware::Ipxe { .. }) => is_live && request.relay.is_some(),
                Some(_) => false,
            }
    }

    fn begin_probe(&mut self, mac: Mac, address: Ipv4Addr) -> LeaseAction {
        self.leases.begin_probe(mac, address);
        LeaseAction::Probe(address)
    }

    fn offer(&mut self, mac: Mac, request: &Request) -> LeaseAction {
        let mut own = self.fixed_address(mac).into_iter().chain(self.pool_address(mac));
        let own = own.find(|&address| !self.leases.is_blocked(address, self.now));
        let Some(address) = own.or_else(|| self.find_new(mac)) else {
            return LeaseAction::PoolFull;
        };
        let is_cleared = self.leases.renew_clearance(address, mac, self.now)
            && self.leases.is_free_for(address, mac, self.now);
        if !is_cleared && !self.may_answer_itself(mac, address, request) {
            return self.begin_probe(mac, address);
        }
        self.leases.offer(Lease { mac, address, expires: self.now + OFFER_SECONDS });
        LeaseAction::Offer(address)
    }

    /// `in_use` is the address that the client says it is using.
    fn grant(
        &mut self,
        mac: Mac,
        wanted: Option<Ipv4Addr>,
        in_use: Option<Ipv4Addr>,
    ) -> LeaseAction {
        let is_free = |&address: &Ipv4Addr| self.leases.is_free_for(address, mac, self.now);
        // A running node moves to its fixed address only with its next DISCOVER, which has it probed.
        let keeps_its_own = wanted.is_some() && wanted == self.pool_address(mac);
        let fixed = self.fixed_address(mac).filter(is_free).filter(|_| !keeps_its_own);
        // A client that we do not know may keep a free address: a restart may have lost our offer.
        let available = wanted.filter(|address| self.is_dynamic(*address) && is_free(address));
        let Some(address) =
            fixed.or(self.pool_address(mac)).or(available).filter(|&own| wanted == Some(own))
        else {
            return LeaseAction::Refuse;
        };
        if in_use != Some(address) {
            if self.leases.is_blocked(address, self.now) {
                return LeaseAction::Refuse;
            } else if self.leases.address_of(mac) != Some(address) {
                return self.begin_probe(mac, address);
            }
        }
        let lease =
            Lease { mac, address, expires: self.now + u64::from(self.network.lease_seconds) };
        self.leases.acknowledge(lease);
        LeaseAction::Acknowledge(lease)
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
        /// Machines answer at the addresses with these last bytes.
        running: Vec<u8>,
    }

    fn config(extra: &str) -> Config {
        let network =
            "[[network]]\ninterface = 'lan0'\nrange = '10.0.0.10-10.0.0.12'\nlease_seconds = 1000";
        crate::config::tests::parse(&format!("{network}\n{extra}")).unwrap()
    }

    impl Site {
        fn new() -> Self {
            Self { config: config(""), leases: LeaseTable::default(), now: 1, running: Vec::new() }
        }

        fn handle(&mut self, packet: &[u8]) -> LeaseAction {
            let nodes = &self.config.nodes;
            let standing =
                |mac| if nodes.get(mac).is_some() { Standing::Known } else { Standing::Stranger };
            let network = &self.config.networks[0];
            let mut pool = Pool {
                leases: &mut self.leases,
                network,
                nodes,
                standing: &standing,
                now: self.now,
            };
            let request = Request::parse(packet).unwrap();
            loop {
                match pool.handle(&request, [10, 0, 0, 1].into()) {
                    LeaseAction::Probe(address) => {
                        let is_in_use = self.running.contains(&address.octets()[3]);
                        probed(
                            pool.leases,
                            nodes.node_with(request.mac),
                            address,
                            is_in_use,
                            self.now,
                        )
                    }
                    action => return action,
                }
            }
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

    const NODE_2: &str = "[[node]]\nmac = '02:00:00:00:00:02'\n";

    #[test]
    fn a_fixed_address_is_never_given_twice() {
        let mut site = Site::new();
        assert_eq!(site.lease(1), Some(10));
        site.running.push(10);
        site.config = config(&format!("{NODE_2}address = '10.0.0.10'"));
        assert_eq!(site.lease(2), Some(11));
        assert_eq!(site.about(MessageType::Request, 1, 10), LeaseAction::Refuse);
        site.running.clear();
        site.now += 120;
        assert_eq!([1, 2].map(|client| site.lease(client)), [Some(12), Some(10)]);
    }

    #[test]
    fn a_running_node_keeps_its_address_until_it_starts_over() {
        let mut site = Site::new();
        assert_eq!(site.lease(2), Some(10));
        site.config = config(&format!("{NODE_2}address = '10.0.0.50'"));
        assert!(matches!(site.about(MessageType::Request, 2, 10), LeaseAction::Acknowledge(_)));
        assert_eq!(site.lease(2), Some(50));
    }

    #[test]
    fn a_new_mac_gets_the_fixed_address_that_the_old_one_has_leased() {
        let entry =
            |client| format!("[[node]]\nmac = '02:00:00:00:00:0{client}'\naddress = '10.0.0.50'");
        let mut site = Site { config: config(&entry(1)), ..Site::new() };
        assert_eq!(site.lease(1), Some(50));
        site.config = config(&entry(2));
        assert_eq!(site.lease(2), Some(50));
    }

    #[test]
    fn an_address_in_use_is_passed_over_and_its_user_may_claim_it() {
        let mut site = Site { running: vec![10, 11], ..Site::new() };
        assert_eq!([1, 2].map(|client| site.lease(client)), [Some(12), None]);
        assert_eq!(site.about(MessageType::Request, 3, 10), LeaseAction::Refuse);
        let mut rebinding = packet(MessageType::Request, 4, &[]);
        rebinding[12..16].copy_from_slice(&[10, 0, 0, 10]);
        assert!(matches!(site.handle(&rebinding), LeaseAction::Acknowledge(_)));
        site.running = vec![10];
        site.now += 120;
        assert_eq!(site.lease(2), Some(11));
    }

    #[test]
    fn firmware_has_its_old_address_probed_and_a_running_system_does_not() {
        let mut site = Site::new();
        assert_eq!(site.lease(1), Some(10));
        site.now += 500;
        site.running.push(10);
        assert_eq!(site.lease(1), Some(10));
        let firmware = packet(Discover, 1, &[(60, b"PXEClient:Arch:00000")]);
        assert_eq!(site.handle(&firmware), LeaseAction::Offer([10, 0, 0, 11].into()));
    }

    #[test]
    fn strangers_never_keep_a_known_node_from_an_address() {
        let mut closed =
            Site { config: config(&format!("known_only = true\n{NODE_2}")), ..Site::new() };
        assert_eq!([5, 6, 7, 2].map(|client| closed.lease(client)), [None, None, None, Some(10)]);

        let mut open = Site { config: config(NODE_2), ..Site::new() };
        assert_eq!(
            [5, 6, 7, 8].map(|client| open.lease(client)),
            [Some(10), Some(11), Some(12), None]
        );
        open.running.push(10);
        assert_eq!(open.lease(2), Some(11));
        open.now += 2 * LEASE_SECONDS;
        assert_eq!([8, 9].map(|client| open.lease(client)), [Some(12), None]);
    }

    #[test]
    fn all_of_a_nodes_nics_share_one_lease() {
        let entry = "[[node]]\nmac = ['02:00:00:00:00:01', '02:00:00:00:00:02']";
        let mut site = Site { config: config(entry), ..Site::new() };
        assert_eq!([2, 1, 3].map(|client| site.lease(client)), [Some(10), Some(10), Some(11)]);
    }

    #[test]
    fn leases_from_before_the_clock_was_set_back_do_not_fill_the_pool_for_years() {
        let mut site = Site { now: 1_800_000_000, running: vec![], ..Site::new() };
        assert!([1, 2, 3].into_iter().all(|client| site.lease(client).is_some()));
        (site.now, site.running) = (1_200_000_000, vec![10]);
        assert_eq!([4, 3].map(|client| site.lease(client)), [Some(11), Some(12)]);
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
