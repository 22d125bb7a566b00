//! The DHCP service: sockets, and the order of storing and sending.

mod firmware;
mod leases;
mod pacing;
mod policy;
mod proxy;
mod reply;
mod request;
pub mod rivals;

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use dhcproto::v4::{MessageType, SERVER_PORT};
use firmware::Firmware;
pub use leases::Lease;
use leases::Leases;
use pacing::Pacer;
use policy::{Action, Pool};
pub use proxy::PROXY_PORT;
use reply::{BootFile, Reply};
use request::Request;
use rigboot_formats::Mac;
use rigboot_formats::image::BIOS_LOADER;
use rigboot_formats::wire::{Event, Outcome, Stage};
use socket2::{Domain, Socket, Type};
use tokio::net::UdpSocket;
use tokio::time::timeout_at;
use tracing::debug;

use crate::config::{Config, Interface, Network};
use crate::fleet::Milestone;
use crate::throttle::Throttle;
use crate::{Head, boot, store, unix_ms};

/// Holds a whole site's first packets after a power cut, if the kernel allows that much.
pub const RECEIVE_BUFFER_BYTES: usize = 8 << 20;

struct State {
    leases: Leases,
    /// The configuration that the leases last saw.
    config: Arc<Config>,
}

pub struct Service {
    head: Arc<Head>,
    state: Mutex<State>,
    complaints: Throttle<20>,
}

/// A request, and how it reached us.
struct Exchange<'a> {
    request: &'a Request,
    firmware: Option<Firmware>,
    sender: SocketAddr,
    /// Our address on the interface that it came in on.
    server: Ipv4Addr,
    port: u16,
    socket: &'a Arc<UdpSocket>,
    config: &'a Arc<Config>,
    network: &'a Network,
}

/// Sees broadcasts, yet only those of one interface.
pub fn bind(interface: &str, port: u16) -> std::io::Result<UdpSocket> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    socket.bind_device(Some(interface.as_bytes()))?;
    socket.set_broadcast(true)?;
    socket.set_nonblocking(true)?;
    // The host's own DHCP client may hold its port. Ours we never share.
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

impl Service {
    pub async fn load(head: Arc<Head>) -> Result<Arc<Self>> {
        let mut leases = Leases::default();
        head.store
            .run(store::leases::all)
            .await?
            .into_iter()
            .for_each(|lease| leases.acknowledge(lease));
        let state = Mutex::new(State { leases, config: head.config() });
        Ok(Arc::new(Self { head, state, complaints: Throttle::default() }))
    }

    /// For a machine that is gone for good.
    pub fn end_lease(&self, mac: Mac) {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(address) = state.leases.address_of(mac) {
            let lease = Lease { mac, address, expires: 0 };
            state.leases.acknowledge(lease);
            drop(self.head.store.run(move |database| store::leases::save(database, lease)));
        }
    }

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
        let (mut packet, mut pacer) = ([0; 1500], Pacer::default());
        let answer = |(request, sender): (Request, SocketAddr)| {
            if let Err(error) = self.answer(&request, sender, local, socket) {
                self.complaints.warn(format_args!("{}: {error:#}", request.mac));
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
            match request.relay.and_then(|relay| Some(self.head.config().network_of(relay)?.subnet))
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
        let config = &self.head.config();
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
        match (network.proxy, port) {
            (true, _) => self.answer_as_proxy(&exchange),
            (false, SERVER_PORT) => self.answer_with_lease(&exchange),
            (false, _) => Ok(()),
        }
    }

    fn answer_with_lease(self: &Arc<Self>, exchange: &Exchange<'_>) -> Result<()> {
        let &Exchange { request, server, config, network, .. } = exchange;
        let (mac, store) = (request.mac, &self.head.store);
        // Held until the change is queued, so that the disk sees changes in the same order.
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        if !Arc::ptr_eq(&std::mem::replace(&mut state.config, config.clone()), config) {
            state.leases.search_anew();
        }
        let action = Pool {
            leases: &mut state.leases,
            network,
            nodes: &config.nodes,
            now: unix_ms() / 1000,
        }
        .handle(request, server);
        let (kind, address) = match action {
            Action::Offer(address) => (MessageType::Offer, Some(address)),
            Action::Acknowledge(lease) => (MessageType::Ack, Some(lease.address)),
            Action::Inform => (MessageType::Ack, None),
            Action::Refuse => (MessageType::Nak, None),
            Action::Released(lease) => {
                drop(store.run(move |database| store::leases::save(database, lease)));
                return Ok(());
            }
            Action::Declined(address) => {
                drop(store.run(move |database| store::leases::remove(database, mac)));
                bail!(
                    "it found {address} in use by another machine; that address rests for an hour"
                );
            }
            Action::PoolFull => {
                let cause =
                    format!("every address of {} is leased; widen the range", network.range);
                if exchange.firmware.is_some() {
                    self.head.firmware_failed(mac, None, Stage::Dhcp, &cause);
                }
                bail!(cause);
            }
            Action::Ignore(reason) => {
                debug!("{mac}: ignored a request: {reason}");
                return Ok(());
            }
        };

        let boot_file = address.and_then(|_| self.boot_file(exchange, address));
        if let (Some(_), Some(address)) = (&boot_file, address) {
            self.note_progress(exchange, kind, address);
        }
        let reply = Reply {
            kind,
            server,
            address,
            network: Some(network).filter(|_| kind != MessageType::Nak),
            boot_file,
        };
        let (packet, destination) =
            (reply.encode(request)?, SocketAddr::from(reply.destination(request)));
        let Action::Acknowledge(lease) = action else {
            // Clients ask again if this is lost.
            let _ = exchange.socket.try_send_to(&packet, destination);
            return Ok(());
        };
        let stored = store.run(move |database| store::leases::save(database, lease));
        let (service, socket) = (self.clone(), exchange.socket.clone());
        tokio::spawn(async move {
            match stored.await {
                Ok(()) => drop(socket.send_to(&packet, destination).await),
                Err(error) => service.complaints.warn(format_args!(
                    "{mac} gets no lease, since that cannot be stored: {error:#}"
                )),
            }
        });
        Ok(())
    }

    fn note_progress(&self, exchange: &Exchange<'_>, kind: MessageType, address: Ipv4Addr) {
        let Some(firmware) = exchange.firmware else { return };
        let (outcome, verb, milestone) = match (kind, firmware) {
            (MessageType::Offer, _) => (Outcome::Note, "was offered", Milestone::Offered),
            (_, Firmware::Ipxe { .. }) => (Outcome::Reached, "took", Milestone::IpxeLeased),
            _ => (Outcome::Reached, "took", Milestone::Leased),
        };
        let event = Event::new(Stage::Dhcp, outcome, format!("{firmware} {verb} {address}"));
        self.head.firmware_event(exchange.request.mac, Some(address), event, Some(milestone));
    }

    /// `None` for an operating system, and for firmware that is not to boot, which is reported.
    fn boot_file(&self, exchange: &Exchange<'_>, address: Option<Ipv4Addr>) -> Option<BootFile> {
        let (firmware, mac) = (exchange.firmware?, exchange.request.mac);
        let name = self.head.admit(mac, exchange.network).and_then(|()| {
            self.note_place(exchange, address);
            self.boot_file_name(firmware, mac, exchange)
        });
        let name = name.inspect_err(|error| {
            self.head.firmware_failed(mac, address, Stage::Loader, &format!("{error:#}"))
        });
        Some(BootFile { name: name.ok()?, firmware, as_proxy: exchange.network.proxy })
    }

    fn note_place(
        &self,
        Exchange { request, network, .. }: &Exchange<'_>,
        address: Option<Ipv4Addr>,
    ) {
        self.head.note_traits(request.mac, |traits| {
            // A proxy learns the address only later, and until then the subnet stands in for it.
            let earlier = traits.address.filter(|earlier| network.subnet.contains(earlier));
            traits.address =
                address.or(request.client_address).or(earlier).or(Some(network.subnet.network()));
            if let Some([port, switch]) = request.relay_port_and_switch() {
                (traits.relay_port, traits.relay_switch) = (port, switch);
            }
        });
    }

    fn boot_file_name(
        &self,
        firmware: Firmware,
        mac: Mac,
        exchange: &Exchange<'_>,
    ) -> Result<String> {
        let http = SocketAddrV4::new(exchange.server, self.head.ports.http);
        let loaders = self.head.loaders_for(mac);
        Ok(match firmware {
            Firmware::OtherArchitecture(_) => {
                bail!("{firmware} asked to boot, and images are for x86-64 only")
            }
            Firmware::Ipxe { bios: true } if loaders.replace_ipxe_rom => BIOS_LOADER.into(),
            // Its script waits for a release, if need be.
            Firmware::Ipxe { .. } => boot::script_url(http, &mac.dashed()),
            Firmware::BiosPxe => self.head.require_release(mac).map(|()| BIOS_LOADER.into())?,
            Firmware::UefiPxe => self.head.require_release(mac).map(|()| loaders.uefi.into())?,
            Firmware::UefiHttp => {
                self.head.require_release(mac).map(|()| boot::loader_url(http, loaders.uefi))?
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
    rivals::offering_server(packet, 0);
}
