//! The DHCP service: what a request is answered with, and the order of storing and sending.

mod firmware;
mod listener;
mod look_ahead;
mod network_options;
pub mod other_servers;
mod pacing;
mod policy;
mod probe;
mod reply;
mod request;
mod vacancy;

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use dhcproto::v4::{MessageType, OptionCode, SERVER_PORT};
use firmware::Firmware;
use listener::{Incoming, Port};
pub use listener::{bind, listen};
use policy::{LeaseAction, Pool};
use reply::{BootFile, LeasedNetwork, Reply};
use request::Request;
use rigboot_formats::Mac;
use rigboot_formats::wire::{BootEvent, Stage, StageOutcome};
use tracing::debug;
pub use vacancy::Vacancy;

use super::boot::paths::{ipxe_script_url, loader_url};
use crate::booter::Booter;
use crate::booter::decision::wanted_release;
use crate::booter::loader::choose_loader;
use crate::clock::unix_ms;
use crate::config::{Config, Network};
use crate::model::boot::Milestone;
use crate::model::lease::Lease;
use crate::state::boots::Boots;
use crate::state::faults::HeadFaults;
use crate::state::leases::Leases;
use crate::state::live_config::LiveConfig;
use crate::state::nodes::Registry;
use crate::state::optional_ports::{OptionalPorts, OptionalService};
use crate::store::Store;
use crate::throttle::Throttle;

/// In proxyDHCP, firmware asks again on this port once it has its address.
pub const PROXY_PORT: u16 = 4011;
/// This buffer holds a whole site's first packets after a power cut, if the kernel allows that much.
pub const RECEIVE_BUFFER_BYTES: usize = 8 << 20;
/// By this many probes the client has asked again, and the search goes on for that request.
const MAX_PROBES: u32 = 50;

pub struct DhcpServer {
    pub config: Arc<LiveConfig>,
    pub store: Store,
    pub registry: Arc<Registry>,
    pub leases: Arc<Leases>,
    pub boots: Arc<Boots>,
    pub booter: Arc<Booter>,
    pub optional_ports: Arc<OptionalPorts>,
    pub faults: Arc<HeadFaults>,
    pub vacancy: Arc<Vacancy>,
    pub warnings: Throttle<20>,
}

/// A request, and how it reached us.
struct Exchange<'a> {
    request: &'a Request,
    /// The head knows the node by this MAC, whichever of its NICs is asking.
    mac: Mac,
    firmware: Option<Firmware>,
    sender: SocketAddr,
    /// This is the head's address on the interface that the request came in on.
    server: Ipv4Addr,
    port: &'a Arc<Port>,
    config: &'a Arc<Config>,
    network: &'a Network,
}

impl DhcpServer {
    /// Returns the client's network, and the head's address for it. If an interface has several
    /// networks, a client gets the one of its fixed address or its lease, and otherwise the first.
    fn network_for<'a>(
        &self,
        config: &'a Arc<Config>,
        request: &Request,
        interface: &str,
    ) -> Result<(&'a Network, Ipv4Addr)> {
        let served =
            || config.interfaces.iter().filter(|own| own.name == interface).map(|own| own.address);
        let first = served().next().context("its network is gone")?;
        let inside = request.relayed_from().unwrap_or_else(|| {
            // A node behind a relay renews straight with us, and only its address shows its network.
            let renewing = request.client_address.filter(|&own| config.network_of(own).is_some());
            let mac = config.nodes.node_with(request.mac);
            let own = [
                config.nodes.get(mac).and_then(|node| node.address),
                self.leases.lock(config).address_of(mac),
            ];
            let here =
                own.into_iter().flatten().find(|own| served().any(|subnet| subnet.contains(own)));
            renewing.or(here).unwrap_or(first.addr())
        });
        let network = config.network_of(inside).with_context(|| {
            format!("it asks through a relay on {inside}; add a [[network]] for that subnet")
        })?;
        Ok((network, served().find(|own| own.contains(&inside)).unwrap_or(first).addr()))
    }

    /// Returns an address if that must be probed before the request can be answered.
    fn answer(self: &Arc<Self>, incoming: &Incoming, port: &Arc<Port>) -> Result<Option<Ipv4Addr>> {
        let &Incoming { ref request, sender, probes, .. } = incoming;
        ensure!(
            probes < MAX_PROBES,
            "{probes} addresses that were not leased are in use by other machines"
        );
        let config = &self.config.get();
        let (network, server) = self.network_for(config, request, &port.interface)?;
        let mac = config.nodes.node_with(request.mac);
        let firmware = Firmware::of(request);
        let exchange = Exchange { request, mac, firmware, sender, server, port, config, network };
        let outcome = match (network.proxy, port.number) {
            (true, _) => self.answer_as_proxy(&exchange).map(|()| None),
            (false, SERVER_PORT) => self.answer_with_lease(&exchange),
            (false, _) => Ok(None),
        };
        // This comes after the answer, which may have begun the boot. A renewal comes from a
        // running node, whose port must not count for a boot that a forger has begun.
        if request.client_address.is_none()
            && !matches!(outcome, Ok(Some(_)))
            && let Some([Some(port), switch]) = request.relay_port_and_switch()
        {
            self.boots.add_port(mac, format!("{}/{port}", switch.unwrap_or_default()));
        }
        outcome
    }

    fn answer_with_lease(self: &Arc<Self>, exchange: &Exchange<'_>) -> Result<Option<Ipv4Addr>> {
        let &Exchange { request, mac, server, config, network, .. } = exchange;
        let mut leases = self.leases.lock(config);
        let standing = &|mac| self.registry.standing(mac);
        let now = unix_ms() / 1000;
        let action = Pool { leases: &mut leases, network, nodes: &config.nodes, standing, now }
            .handle(request, server);
        let (kind, address) = match action {
            LeaseAction::Offer(address) => (MessageType::Offer, Some(address)),
            LeaseAction::Acknowledge(lease) => (MessageType::Ack, Some(lease.address)),
            LeaseAction::Probe(address) => return Ok(Some(address)),
            LeaseAction::Unknown => {
                // This records the refusal of firmware.
                self.boot_file(exchange, None);
                return Ok(None);
            }
            LeaseAction::Inform => (MessageType::Ack, None),
            LeaseAction::Refuse => (MessageType::Nak, None),
            LeaseAction::Released(lease) => {
                self.leases.save_later(lease);
                return Ok(None);
            }
            LeaseAction::Declined(address) => {
                self.leases.delete_later(mac);
                bail!(
                    "it found {address} in use by another machine; that address rests for an hour"
                );
            }
            LeaseAction::PoolFull => {
                let cause =
                    format!("every address of {} is leased; widen the range", network.range);
                if exchange.firmware.is_some() {
                    self.boots.firmware_failed(mac, None, Stage::Dhcp, &cause);
                }
                bail!(cause);
            }
            LeaseAction::Ignore(reason) => {
                debug!("{mac}: ignored a request: {reason}");
                return Ok(None);
            }
        };

        let boot_file = address.and_then(|_| self.boot_file(exchange, address));
        if let (Some(_), Some(address)) = (&boot_file, address) {
            self.note_progress(exchange, kind, address);
        }
        let network = LeasedNetwork {
            network,
            head_serves_dns: self.optional_ports.is_open(OptionalService::Dns, server),
            head_serves_time: self.optional_ports.is_open(OptionalService::Time, server),
        };
        let reply = Reply {
            kind,
            server,
            address,
            network: Some(network).filter(|_| kind != MessageType::Nak),
            boot_file,
        };
        let packet = reply.encode(request)?;
        let destination = SocketAddr::from(reply.destination(request));
        let LeaseAction::Acknowledge(lease) = action else {
            // Clients ask again if this is lost.
            let _ = exchange.port.socket.try_send_to(&packet, destination);
            return Ok(None);
        };
        let stored = self.leases.save(lease);
        let service = self.clone();
        let port = exchange.port.clone();
        tokio::spawn(async move {
            match stored.await {
                Ok(()) => {
                    let _ = port.socket.send_to(&packet, destination).await;
                }
                Err(error) => service.warnings.warn(format_args!(
                    "{mac} gets no lease, since that cannot be stored: {error:#}"
                )),
            }
        });
        Ok(None)
    }

    /// In proxyDHCP another server gives the addresses, and the head adds only what to boot.
    fn answer_as_proxy(&self, exchange: &Exchange<'_>) -> Result<()> {
        let &Exchange { request, mac, server, .. } = exchange;
        let port = exchange.port.number;
        let address =
            request.address_option(OptionCode::RequestedIpAddress).or(request.client_address);
        let address = address.filter(|address| {
            request.kind != MessageType::Discover && exchange.network.subnet.contains(address)
        });
        let (Some(firmware), Some(boot_file)) =
            (exchange.firmware, self.boot_file(exchange, address))
        else {
            return Ok(());
        };
        if let Some(address) = address {
            // What the client asks of the other server tells us who is behind a TFTP request.
            let sighting = Lease { mac, address, expires: 0 };
            self.leases.save_later(sighting);
            self.note_progress(exchange, MessageType::Ack, address);
        }
        let kind = match (request.kind, port) {
            (MessageType::Request | MessageType::Inform, PROXY_PORT) => MessageType::Ack,
            (MessageType::Discover, _) => {
                let event = BootEvent::new(
                    Stage::Dhcp,
                    StageOutcome::Note,
                    format!("{firmware} was told what to boot"),
                );
                self.boots.firmware_event(mac, None, event, Some(Milestone::OfferedByProxy));
                MessageType::Offer
            }
            _ => return Ok(()),
        };
        let reply =
            Reply { kind, server, address: None, network: None, boot_file: Some(boot_file) };
        let destination =
            if port == PROXY_PORT { exchange.sender } else { reply.destination(request).into() };
        // Clients ask again if this is lost.
        let _ = exchange.port.socket.try_send_to(&reply.encode(request)?, destination);
        Ok(())
    }

    fn note_progress(&self, exchange: &Exchange<'_>, kind: MessageType, address: Ipv4Addr) {
        let Some(firmware) = exchange.firmware else { return };
        let (outcome, verb, milestone) = match (kind, firmware) {
            (MessageType::Offer, _) => (StageOutcome::Note, "was offered", Milestone::Offered),
            (_, Firmware::Ipxe { .. }) => (StageOutcome::Reached, "took", Milestone::IpxeLeased),
            (_, Firmware::UefiHttp) => {
                (StageOutcome::Reached, "took", Milestone::LeasedForHttpBoot)
            }
            _ => (StageOutcome::Reached, "took", Milestone::Leased),
        };
        let event = BootEvent::new(Stage::Dhcp, outcome, format!("{firmware} {verb} {address}"));
        self.boots.firmware_event(exchange.mac, Some(address), event, Some(milestone));
    }

    /// Returns `None` for an operating system, and for firmware that may not boot. The latter is
    /// recorded as a failure.
    fn boot_file(&self, exchange: &Exchange<'_>, address: Option<Ipv4Addr>) -> Option<BootFile> {
        let firmware = exchange.firmware?;
        let mac = exchange.mac;
        let name = self.registry.require_allowed_on(mac, exchange.network).and_then(|()| {
            self.note_place(exchange, address);
            self.boot_file_name(firmware, mac, exchange)
        });
        let name = name.inspect_err(|error| {
            self.boots.firmware_failed(mac, address, Stage::Loader, &format!("{error:#}"))
        });
        Some(BootFile { name: name.ok()?, firmware, as_proxy: exchange.network.proxy })
    }

    fn note_place(
        &self,
        &Exchange { request, mac, network, .. }: &Exchange<'_>,
        address: Option<Ipv4Addr>,
    ) {
        self.registry.update_attributes(mac, |attributes| {
            // A proxy learns the address only later, and until then the subnet stands in for it.
            let earlier = attributes.address.filter(|earlier| network.subnet.contains(earlier));
            attributes.address =
                address.or(request.client_address).or(earlier).or(Some(network.subnet.network()));
            if let Some([port, switch]) = request.relay_port_and_switch() {
                attributes.relay_port = port;
                attributes.relay_switch = switch;
            }
        });
    }

    fn boot_file_name(
        &self,
        firmware: Firmware,
        mac: Mac,
        exchange: &Exchange<'_>,
    ) -> Result<String> {
        let http = SocketAddrV4::new(exchange.server, exchange.config.ports.http);
        let inputs = self.booter.inputs(mac);
        let loaders = choose_loader(&inputs);
        Ok(match firmware {
            Firmware::OtherArchitecture(_) => {
                bail!("{firmware} asked to boot, and images are for x86-64 only")
            }
            Firmware::Ipxe { bios: true } if loaders.replace_ipxe_rom => loaders.bios,
            // iPXE's script waits for a release, if need be.
            Firmware::Ipxe { .. } => ipxe_script_url(http, &exchange.request.mac.dashed()),
            Firmware::BiosPxe => wanted_release(&inputs).map(|_| loaders.bios)?,
            Firmware::UefiPxe => wanted_release(&inputs).map(|_| loaders.uefi)?,
            Firmware::UefiHttp => {
                wanted_release(&inputs).map(|_| loader_url(http, &loaders.uefi))?
            }
        })
    }
}

/// Reads a packet as a request, as far as the service does before it looks at any state.
#[cfg(feature = "fuzzing")]
pub fn fuzz(packet: &[u8]) {
    if let Ok(request) = Request::parse(packet) {
        let boot_file = Firmware::of(&request).map(|firmware| BootFile {
            name: "x".into(),
            firmware,
            as_proxy: true,
        });
        let reply = Reply {
            kind: MessageType::Offer,
            server: Ipv4Addr::LOCALHOST,
            address: None,
            network: None,
            boot_file,
        };
        assert!(reply.encode(&request).is_ok_and(|bytes| bytes[28..34] == request.mac.0));
    }
    other_servers::offering_server(packet, 0);
}
