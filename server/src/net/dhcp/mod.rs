//! The DHCP service: sockets, and the order of storing and sending.

mod firmware;
mod network_options;
pub mod other_servers;
mod pacing;
mod policy;
mod reply;
mod request;

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use dhcproto::v4::{MessageType, OptionCode, SERVER_PORT};
use firmware::Firmware;
use pacing::Pacer;
use policy::{LeaseAction, Pool};
use reply::{BootFile, LeasedNetwork, Reply};
use request::Request;
use rigboot_formats::Mac;
use rigboot_formats::image::BIOS_LOADER;
use rigboot_formats::wire::{BootEvent, Stage, StageOutcome};
use socket2::{Domain, Socket, Type};
use tokio::net::UdpSocket;
use tokio::time::timeout_at;
use tracing::debug;

use super::boot::paths::{ipxe_script_url, loader_url};
use crate::booter::Booter;
use crate::booter::decision::{choose_loader, wanted_release};
use crate::clock::unix_ms;
use crate::config::{Config, Interface, Network};
use crate::model::boot::Milestone;
use crate::model::lease::Lease;
use crate::state::boots::Boots;
use crate::state::leases::Leases;
use crate::state::live_config::LiveConfig;
use crate::state::nodes::Registry;
use crate::state::optional_ports::{OptionalPorts, OptionalService};
use crate::throttle::Throttle;

/// In proxyDHCP, firmware asks again on this port once it has its address.
pub const PROXY_PORT: u16 = 4011;
/// This buffer holds a whole site's first packets after a power cut, if the kernel allows that much.
pub const RECEIVE_BUFFER_BYTES: usize = 8 << 20;

pub struct DhcpServer {
    pub config: Arc<LiveConfig>,
    pub registry: Arc<Registry>,
    pub leases: Arc<Leases>,
    pub boots: Arc<Boots>,
    pub booter: Arc<Booter>,
    pub optional_ports: Arc<OptionalPorts>,
    pub warnings: Throttle<20>,
}

/// A request, and how it reached us.
struct Exchange<'a> {
    request: &'a Request,
    firmware: Option<Firmware>,
    sender: SocketAddr,
    /// This is the head's address on the interface that the request came in on.
    server: Ipv4Addr,
    port: u16,
    socket: &'a Arc<UdpSocket>,
    config: &'a Arc<Config>,
    network: &'a Network,
}

/// The socket receives broadcasts, but only those of one interface.
pub fn bind(interface: &str, port: u16) -> std::io::Result<UdpSocket> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    socket.bind_device(Some(interface.as_bytes()))?;
    socket.set_broadcast(true)?;
    socket.set_nonblocking(true)?;
    // The host's own DHCP client may hold its port. The server's ports are never shared.
    socket.set_reuse_address(port == dhcproto::v4::CLIENT_PORT)?;
    if nix::sys::socket::setsockopt(
        &socket,
        nix::sys::socket::sockopt::RcvBufForce,
        &RECEIVE_BUFFER_BYTES,
    )
    .is_err()
    {
        socket.set_recv_buffer_size(RECEIVE_BUFFER_BYTES)?;
    }
    socket.bind(&SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, port).into())?;
    UdpSocket::from_std(socket.into())
}

impl DhcpServer {
    pub fn listen(
        self: Arc<Self>,
        interface: Interface,
        port: u16,
    ) -> Result<impl Future<Output = ()>> {
        let socket = Arc::new(bind(&interface.name, port).with_context(|| {
            format!("cannot serve DHCP on {} port {port}; run as root, and stop any other DHCP server here", interface.name)
        })?);
        Ok(async move { self.run(&socket, (interface.address.addr(), port)).await })
    }

    async fn run(self: Arc<Self>, socket: &Arc<UdpSocket>, local: (Ipv4Addr, u16)) {
        let mut packet = [0; 1500];
        let mut pacer = Pacer::default();
        let answer = |(request, sender): (Request, SocketAddr)| {
            if let Err(error) = self.answer(&request, sender, local, socket) {
                self.warnings.warn(format_args!("{}: {error:#}", request.mac));
            }
        };
        loop {
            std::iter::from_fn(|| pacer.release(Instant::now())).for_each(answer);
            let received = match pacer.next_release() {
                Some(then) => timeout_at(then.into(), socket.recv_from(&mut packet)).await,
                None => Ok(socket.recv_from(&mut packet).await),
            };
            let Ok(Ok((length, sender))) = received else { continue };
            let parsed = Request::parse(&packet[..length]);
            let Ok(request) =
                parsed.inspect_err(|reason| debug!("ignored a packet from {sender}: {reason}"))
            else {
                continue;
            };
            match request.relay.and_then(|relay| Some(self.config.get().network_of(relay)?.subnet))
            {
                Some(subnet) if request.kind == MessageType::Discover => {
                    pacer.queue(subnet, request.mac, (request, sender))
                }
                relayed => {
                    relayed.inspect(|&subnet| pacer.heard_from(subnet, request.mac));
                    answer((request, sender));
                }
            }
        }
    }

    fn answer(
        self: &Arc<Self>,
        request: &Request,
        sender: SocketAddr,
        (server, port): (Ipv4Addr, u16),
        socket: &Arc<UdpSocket>,
    ) -> Result<()> {
        let config = &self.config.get();
        // A node behind a relay renews straight with us, and only its address shows its network.
        let network = match request.relay {
            Some(relay) => (config.network_of(relay)).with_context(|| {
                format!("it asks through the relay {relay}; add a [[network]] for that subnet")
            })?,
            None => (request.client_address.into_iter().chain([server]))
                .find_map(|address| config.network_of(address))
                .context("its network is gone")?,
        };
        let exchange = Exchange {
            request,
            firmware: Firmware::of(request),
            sender,
            server,
            port,
            socket,
            config,
            network,
        };
        let outcome = match (network.proxy, port) {
            (true, _) => self.answer_as_proxy(&exchange),
            (false, SERVER_PORT) => self.answer_with_lease(&exchange),
            (false, _) => Ok(()),
        };
        // This comes after the answer, which may have begun the boot. A renewal comes from a
        // running node, whose port must not count for a boot that a forger has begun.
        if request.client_address.is_none()
            && let Some([Some(port), switch]) = request.relay_port_and_switch()
        {
            self.boots.add_port(request.mac, format!("{}/{port}", switch.unwrap_or_default()));
        }
        outcome
    }

    fn answer_with_lease(self: &Arc<Self>, exchange: &Exchange<'_>) -> Result<()> {
        let &Exchange { request, server, config, network, .. } = exchange;
        let mac = request.mac;
        let mut leases = self.leases.lock(config);
        let mut pool =
            Pool { leases: &mut leases, network, nodes: &config.nodes, now: unix_ms() / 1000 };
        let action = pool.handle(request, server);
        let (kind, address) = match action {
            LeaseAction::Offer(address) => (MessageType::Offer, Some(address)),
            LeaseAction::Acknowledge(lease) => (MessageType::Ack, Some(lease.address)),
            LeaseAction::Inform => (MessageType::Ack, None),
            LeaseAction::Refuse => (MessageType::Nak, None),
            LeaseAction::Released(lease) => {
                self.leases.save_later(lease);
                return Ok(());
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
                return Ok(());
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
            let _ = exchange.socket.try_send_to(&packet, destination);
            return Ok(());
        };
        let stored = self.leases.save(lease);
        let service = self.clone();
        let socket = exchange.socket.clone();
        tokio::spawn(async move {
            match stored.await {
                Ok(()) => {
                    let _ = socket.send_to(&packet, destination).await;
                }
                Err(error) => service.warnings.warn(format_args!(
                    "{mac} gets no lease, since that cannot be stored: {error:#}"
                )),
            }
        });
        Ok(())
    }

    /// In proxyDHCP another server gives the addresses, and the head adds only what to boot.
    fn answer_as_proxy(&self, exchange: &Exchange<'_>) -> Result<()> {
        let &Exchange { request, server, port, .. } = exchange;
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
            let sighting = Lease { mac: request.mac, address, expires: 0 };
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
                self.boots.firmware_event(
                    request.mac,
                    None,
                    event,
                    Some(Milestone::OfferedByProxy),
                );
                MessageType::Offer
            }
            _ => return Ok(()),
        };
        let reply =
            Reply { kind, server, address: None, network: None, boot_file: Some(boot_file) };
        let destination =
            if port == PROXY_PORT { exchange.sender } else { reply.destination(request).into() };
        // Clients ask again if this is lost.
        let _ = exchange.socket.try_send_to(&reply.encode(request)?, destination);
        Ok(())
    }

    fn note_progress(&self, exchange: &Exchange<'_>, kind: MessageType, address: Ipv4Addr) {
        let Some(firmware) = exchange.firmware else { return };
        let (outcome, verb, milestone) = match (kind, firmware) {
            (MessageType::Offer, _) => (StageOutcome::Note, "was offered", Milestone::Offered),
            (_, Firmware::Ipxe { .. }) => (StageOutcome::Reached, "took", Milestone::IpxeLeased),
            _ => (StageOutcome::Reached, "took", Milestone::Leased),
        };
        let event = BootEvent::new(Stage::Dhcp, outcome, format!("{firmware} {verb} {address}"));
        self.boots.firmware_event(exchange.request.mac, Some(address), event, Some(milestone));
    }

    /// Returns `None` for an operating system, and for firmware that may not boot. The latter is
    /// recorded as a failure.
    fn boot_file(&self, exchange: &Exchange<'_>, address: Option<Ipv4Addr>) -> Option<BootFile> {
        let firmware = exchange.firmware?;
        let mac = exchange.request.mac;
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
        Exchange { request, network, .. }: &Exchange<'_>,
        address: Option<Ipv4Addr>,
    ) {
        self.registry.update_attributes(request.mac, |attributes| {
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
            Firmware::Ipxe { bios: true } if loaders.replace_ipxe_rom => BIOS_LOADER.into(),
            // iPXE's script waits for a release, if need be.
            Firmware::Ipxe { .. } => ipxe_script_url(http, &mac.dashed()),
            Firmware::BiosPxe => wanted_release(&inputs).map(|_| BIOS_LOADER.into())?,
            Firmware::UefiPxe => wanted_release(&inputs).map(|_| loaders.uefi.into())?,
            Firmware::UefiHttp => {
                wanted_release(&inputs).map(|_| loader_url(http, loaders.uefi))?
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
