//! Makes sure that no machine is using an address before a client is offered it.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use rigboot_formats::Mac;
use rigboot_formats::wire::{BootEvent, Stage, StageOutcome};
use tokio::task::JoinHandle;

use super::firmware::Firmware;
use super::look_ahead::LookAhead;
use super::policy;
use super::probe::{Occupant, Prober};
use super::request::Request;
use crate::clock::unix_ms;
use crate::config::Config;
use crate::state::boots::Boots;
use crate::state::leases::Leases;
use crate::throttle::Throttle;

type Probe = JoinHandle<Option<Occupant>>;

pub struct Vacancy {
    leases: Arc<Leases>,
    boots: Arc<Boots>,
    prober: Prober,
    look_ahead: Mutex<LookAhead<Probe>>,
    warnings: Throttle<20>,
}

impl Vacancy {
    pub fn new(leases: Arc<Leases>, boots: Arc<Boots>) -> Self {
        let (prober, look_ahead, warnings) = Default::default();
        Self { leases, boots, prober, look_ahead, warnings }
    }

    pub(super) fn is_crowded(&self) -> bool {
        self.prober.is_crowded()
    }

    /// Afterwards the lease table knows whether the request's client may have the address.
    pub(super) async fn check(
        self: &Arc<Self>,
        address: Ipv4Addr,
        request: &Request,
        config: &Arc<Config>,
    ) {
        let mac = config.nodes.node_with(request.mac);
        let is_local = request.relay.is_none()
            && config.interfaces.iter().any(|own| own.address.contains(&address));
        // On the head's own segment, each probe takes scarce room in the table of neighbours.
        let occupant = if is_local {
            self.probe(address, Some(&config.nodes.nics_of(mac))).await
        } else if let Some(probe) = self.earlier_probe_of(address, config) {
            probe.await.unwrap_or_default()
        } else {
            self.probe(address, None).await
        };
        policy::probed(
            &mut self.leases.lock(config),
            mac,
            address,
            occupant.is_some(),
            unix_ms() / 1000,
        );
        let Some(Occupant(other)) = occupant else { return };

        let who = other.map_or("another machine".into(), |other| other.to_string());
        let is_fixed = config.nodes.get(mac).is_some_and(|node| node.address == Some(address));
        let whose = if is_fixed { "its fixed address " } else { "" };
        let detail = format!("does not get {whose}{address}, which {who} is using");
        if is_fixed && Firmware::of(request).is_some() {
            self.boots.firmware_event(
                mac,
                None,
                BootEvent::new(Stage::Dhcp, StageOutcome::Note, detail),
                None,
            );
        } else {
            self.warnings.warn(format_args!("{} {detail}", config.nodes.name_of(mac)));
        }
    }

    async fn probe(&self, address: Ipv4Addr, own: Option<&[Mac]>) -> Option<Occupant> {
        self.prober.occupant(address, own).await.unwrap_or_else(|error| {
            self.warnings.warn(format_args!("cannot tell whether {address} is in use: {error:#}"));
            None
        })
    }

    /// Also probes the pool's next addresses, if this one is asked for in a storm.
    fn earlier_probe_of(
        self: &Arc<Self>,
        address: Ipv4Addr,
        config: &Arc<Config>,
    ) -> Option<Probe> {
        let leases = self.leases.lock(config);
        let range = config.network_of(address).map(|network| network.range);
        let range = range.filter(|range| range.contains(address) && leases.is_unused(address))?;
        let (mut look_ahead, now) = (self.look_ahead.lock(), Instant::now());
        for next in look_ahead.after(address, range, now).filter(|&next| leases.is_unused(next)) {
            let this = self.clone();
            look_ahead.keep(next, tokio::spawn(async move { this.probe(next, None).await }), now);
        }
        look_ahead.take(address, now)
    }
}
