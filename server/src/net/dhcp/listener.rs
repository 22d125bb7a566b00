//! Receives the requests of one interface, and chooses which to answer next.

use std::collections::VecDeque;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use dhcproto::v4::MessageType;
use ipnet::Ipv4Net;
use socket2::{Domain, Socket, Type};
use tokio::net::UdpSocket;
use tokio::sync::mpsc;
use tokio::time::sleep_until;
use tracing::debug;

use super::pacing::Pacer;
use super::request::Request;
use super::{DhcpServer, RECEIVE_BUFFER_BYTES};

/// Strangers at the back of a longer queue would have asked again by their turn.
const MAX_WAITING_STRANGERS: usize = 10_000;
/// Strangers wait while the database has this many jobs to do, which is one commit's worth.
const BUSY_DATABASE_JOBS: usize = 1000;
const BUSY_PAUSE: Duration = Duration::from_millis(5);
/// Each round reads far more packets than it answers strangers, so that a flood of theirs cannot
/// fill the socket's buffer.
const PACKETS_PER_ROUND: usize = 1024;
const STRANGERS_PER_ROUND: usize = 32;

pub struct Incoming {
    pub request: Request,
    pub sender: SocketAddr,
    /// The request goes before those of strangers.
    is_urgent: bool,
    /// This many addresses have been probed for the request.
    pub probes: u32,
}

/// One of the head's DHCP ports on one interface.
pub struct Port {
    pub socket: UdpSocket,
    pub interface: String,
    pub number: u16,
    /// A request comes back through here once its address has been probed.
    pub probed: mpsc::UnboundedSender<Incoming>,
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

pub fn listen(
    server: Arc<DhcpServer>,
    interface: &str,
    number: u16,
) -> Result<impl Future<Output = ()> + use<>> {
    let socket = bind(interface, number).with_context(|| {
        format!("cannot serve DHCP on {interface} port {number}; run as root, and stop any other DHCP server here")
    })?;
    let (probed, returns) = mpsc::unbounded_channel();
    let port = Arc::new(Port { socket, interface: interface.into(), number, probed });
    Ok(Listener { server, port, pacer: Pacer::default(), strangers: VecDeque::new() }.run(returns))
}

struct Listener {
    server: Arc<DhcpServer>,
    port: Arc<Port>,
    pacer: Pacer<Incoming>,
    strangers: VecDeque<Incoming>,
}

impl Listener {
    async fn run(mut self, mut probed: mpsc::UnboundedReceiver<Incoming>) {
        loop {
            self.receive();
            while let Ok(incoming) = probed.try_recv() {
                self.pace(incoming);
            }
            let mut turns = 0;
            while turns < STRANGERS_PER_ROUND
                && let Some(incoming) = self.next_stranger()
            {
                turns += 1;
                self.pace(incoming);
            }
            while let Some(incoming) = self.pacer.release(Instant::now()) {
                self.answer(incoming);
            }
            if turns == STRANGERS_PER_ROUND {
                tokio::task::yield_now().await;
                continue;
            }
            let strangers_due = self.strangers.front().map(|_| Instant::now() + BUSY_PAUSE);
            let due = self.pacer.next_release().into_iter().chain(strangers_due).min();
            tokio::select! {
                _ = self.port.socket.readable() => {}
                Some(incoming) = probed.recv() => self.pace(incoming),
                () = sleep_until(due.unwrap_or_else(Instant::now).into()), if due.is_some() => {}
            }
        }
    }

    fn next_stranger(&mut self) -> Option<Incoming> {
        let DhcpServer { store, vacancy, .. } = &*self.server;
        self.strangers.pop_front_if(|next| {
            let may_need_a_probe = next.request.kind == MessageType::Discover;
            store.backlog() < BUSY_DATABASE_JOBS && !(may_need_a_probe && vacancy.is_crowded())
        })
    }

    fn receive(&mut self) {
        let mut packet = [0; 1500];
        for _ in 0..PACKETS_PER_ROUND {
            let Ok((length, sender)) = self.port.socket.try_recv_from(&mut packet) else { return };
            let parsed = Request::parse(&packet[..length]);
            let Ok(request) =
                parsed.inspect_err(|reason| debug!("ignored a packet from {sender}: {reason}"))
            else {
                continue;
            };
            let config = self.server.config.get();
            let node = config.nodes.node_with(request.mac);
            let is_discover = request.kind == MessageType::Discover;
            let is_stranger = self.server.registry.is_stranger(node);
            // A PDU or a BMC never registers, and must keep its address whatever else goes on.
            let has_lease = |own| self.server.leases.lock(&config).has_leased(node, own);
            let is_urgent = !is_stranger || request.client_address.is_some_and(has_lease);
            let incoming = Incoming { request, sender, is_urgent, probes: 0 };
            if is_urgent {
                self.pace(incoming);
            } else if self.strangers.len() >= MAX_WAITING_STRANGERS
                || self.server.faults.is_disk_full()
            {
                // What room the database has left is for the nodes.
                debug!("{node}: ignored a stranger, for lack of time or of disk space");
            } else if is_discover {
                self.strangers.push_back(incoming);
            } else {
                // An exchange that has begun is finished first.
                self.strangers.push_front(incoming);
            }
        }
    }

    fn relayed_subnet(&self, request: &Request) -> Option<Ipv4Net> {
        Some(self.server.config.get().network_of(request.relayed_from()?)?.subnet)
    }

    fn pace(&mut self, incoming: Incoming) {
        let Request { kind, mac, .. } = incoming.request;
        match self.relayed_subnet(&incoming.request) {
            Some(subnet) if kind == MessageType::Discover => {
                let is_urgent = incoming.is_urgent;
                self.pacer.queue(subnet, mac, incoming, is_urgent)
            }
            relayed => {
                relayed.inspect(|&subnet| self.pacer.heard_from(subnet, mac));
                self.answer(incoming);
            }
        }
    }

    fn answer(&mut self, incoming: Incoming) {
        let mac = incoming.request.mac;
        let relayed = self.relayed_subnet(&incoming.request);
        match self.server.answer(&incoming, &self.port) {
            Ok(None) => {}
            Ok(Some(address)) => {
                // No offer is on its way to the relay yet.
                relayed.inspect(|&subnet| self.pacer.heard_from(subnet, mac));
                let (server, port) = (self.server.clone(), self.port.clone());
                tokio::spawn(async move {
                    server.vacancy.check(address, &incoming.request, &server.config.get()).await;
                    let _ = port.probed.send(Incoming { probes: incoming.probes + 1, ..incoming });
                });
            }
            Err(error) => self.server.warnings.warn(format_args!("{mac}: {error:#}")),
        }
    }
}
