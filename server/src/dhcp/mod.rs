//! The DHCP service: sockets, and the order of storing and sending.

mod firmware;
mod leases;
mod policy;
mod reply;
mod request;

use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, bail};
use dhcproto::v4::{MessageType, SERVER_PORT};
use firmware::Firmware;
pub use leases::Lease;
use leases::Leases;
use policy::{Action, Pool};
use reply::{BootFile, Reply};
use request::Request;
use rigboot_formats::Mac;
use rigboot_formats::image::{BIOS_LOADER, UEFI_LOADER};
use rigboot_formats::wire::{Event, Outcome, Stage};
use socket2::{Domain, Socket, Type};
use tokio::net::UdpSocket;
use tracing::debug;

use crate::config::{Config, Interface};
use crate::throttle::Throttle;
use crate::{Head, boot, store, unix_ms};

/// Holds a whole site's first packets after a power cut, if the kernel allows that much.
const RECEIVE_BUFFER_BYTES: usize = 8 << 20;

struct State {
    leases: Leases,
    /// The configuration that the leases last saw.
    config: Arc<Config>,
}

pub struct Service {
    head: Arc<Head>,
    state: Mutex<State>,
    complaints: Throttle,
}

/// Sees broadcasts, yet only those of one interface.
fn bind(interface: &str, port: u16) -> Result<UdpSocket> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    socket.bind_device(Some(interface.as_bytes()))?;
    socket.set_broadcast(true)?;
    socket.set_nonblocking(true)?;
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
    Ok(UdpSocket::from_std(socket.into())?)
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

    pub fn listen(self: Arc<Self>, interface: Interface) -> Result<impl Future<Output = ()>> {
        let socket = Arc::new(bind(&interface.name, SERVER_PORT).with_context(|| {
            format!(
                "cannot serve DHCP on {}; run as root, and stop any other DHCP server here",
                interface.name
            )
        })?);
        Ok(async move {
            let mut packet = [0; 1500];
            loop {
                let Ok((length, sender)) = socket.recv_from(&mut packet).await else { continue };
                match Request::parse(&packet[..length]) {
                    Ok(request) => match self.answer(&request, interface.address.addr(), &socket) {
                        Ok(()) => {}
                        Err(error) => {
                            self.complaints.warn(format_args!("{}: {error:#}", request.mac))
                        }
                    },
                    Err(reason) => debug!("ignored a packet from {sender}: {reason}"),
                }
            }
        })
    }

    fn answer(&self, request: &Request, server: Ipv4Addr, socket: &Arc<UdpSocket>) -> Result<()> {
        let (mac, config, store) = (request.mac, self.head.config(), &self.head.store);
        let network_of = |address: Ipv4Addr| {
            config.networks.iter().find(|network| network.subnet.contains(&address))
        };
        // A node behind a relay renews straight with us, and only its address shows its network.
        let network = match request.relay {
            Some(relay) => network_of(relay).with_context(|| {
                format!("it asks through the relay {relay}; add a [[network]] for that subnet")
            })?,
            None => request
                .client_address
                .and_then(network_of)
                .or_else(|| network_of(server))
                .context("its network is gone")?,
        };
        // Held until the change is queued, so that the disk sees changes in the same order.
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        if !Arc::ptr_eq(&std::mem::replace(&mut state.config, config.clone()), &config) {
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
                bail!("every address of {} is leased; widen the range", network.range)
            }
            Action::Ignore(reason) => {
                debug!("{mac}: ignored a request: {reason}");
                return Ok(());
            }
        };

        let firmware = address.and(Firmware::of(request));
        let boot_file = firmware.map(|firmware| self.boot_file(firmware, mac, server));
        let network = Some(network).filter(|_| kind != MessageType::Nak);
        let reply = Reply {
            kind,
            server,
            address,
            network,
            boot_file: boot_file.as_ref().and_then(|file| file.as_ref().ok()).cloned(),
        };
        let (packet, destination) = (reply.encode(request)?, reply.destination(request).into());
        let socket = socket.clone();
        match action {
            Action::Acknowledge(lease) => {
                let stored = store.run(move |database| store::leases::save(database, lease));
                tokio::spawn(async move {
                    if stored.await.is_ok() {
                        let _ = socket.send_to(&packet, destination).await;
                    }
                });
            }
            // Clients ask again if this is lost.
            _ => drop(socket.try_send_to(&packet, destination)),
        }
        match (firmware, boot_file, address) {
            (_, Some(Err(error)), _) => self.head.firmware_event(
                mac,
                address,
                Event::new(Stage::Loader, Outcome::Failed, format!("{error:#}")),
            ),
            (Some(firmware), _, Some(leased)) if kind == MessageType::Ack => {
                self.head.firmware_event(
                    mac,
                    address,
                    Event::new(Stage::Dhcp, Outcome::Reached, format!("{firmware} took {leased}")),
                );
            }
            _ => {}
        }
        Ok(())
    }

    fn boot_file(&self, firmware: Firmware, mac: Mac, server: Ipv4Addr) -> Result<BootFile> {
        self.head.decide(mac)?;
        let http = SocketAddrV4::new(server, self.head.ports.http);
        let name = match firmware {
            Firmware::BiosPxe => BIOS_LOADER.into(),
            Firmware::UefiPxe => UEFI_LOADER.into(),
            Firmware::UefiHttp => boot::loader_url(http, UEFI_LOADER),
            Firmware::Ipxe => boot::script_url(http, &mac.dashed()),
            Firmware::OtherArchitecture(_) => {
                bail!("{firmware} asked to boot, and images are for x86-64 only")
            }
        };
        Ok(BootFile { name, for_http_client: firmware == Firmware::UefiHttp })
    }
}
