//! Finds out whether a machine is using an address, with no privilege.
//!
//! Sending ARP or ICMP by hand takes a raw socket. But a datagram to a closed port makes the kernel
//! send ARP, which even a machine behind a firewall answers, and anyone may read the kernel's table
//! of neighbours. Across a router, a machine shows itself by refusing the datagram, or by answering
//! a ping where the kernel lets users send one.

use std::collections::HashMap;
use std::io::IoSliceMut;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::Result;
use futures_util::TryStreamExt;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, SockaddrIn, recvmsg, setsockopt, sockopt};
use rigboot_formats::Mac;
use rtnetlink::packet_route::neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourState};
use socket2::{Domain, Protocol, Socket, Type};
use tokio::sync::{Mutex, Semaphore};
use tokio::time::{Instant, sleep};

/// Firmware collects offers for a second or more, so a probe of a few steps does not delay it.
const STEP: Duration = Duration::from_millis(100);
const STEPS: u32 = 2;
/// The kernel takes up to eight seconds to check a neighbour that it has not heard from for a while.
const MOST_STEPS: u32 = 90;
const DISCARD_PORT: u16 = 9;
/// The kernel fills in the checksum and the ID.
const ECHO_REQUEST: [u8; 8] = [8, 0, 0, 0, 0, 0, 0, 1];
/// A MAC that answers for more addresses than this is a router with proxy ARP.
const MOST_ADDRESSES: usize = 32;
/// A network namespace of its own does not show the limit.
const USUAL_TABLE_SIZE: usize = 1024;
/// The kernel asks three times, a second apart.
const UNANSWERED_ENTRY_LASTS: Duration = Duration::from_millis(3200);
const MOST_WAITING: usize = 32;

/// A machine that uses an address. Its MAC is known only on the head's own segment.
pub struct Occupant(pub Option<Mac>);

#[derive(Clone, Copy)]
struct Neighbour {
    mac: Mac,
    is_confirmed: bool,
}

type Neighbours = HashMap<Ipv4Addr, Neighbour>;

pub struct Prober {
    /// The probes of a storm share one reading of the table. It began at this time.
    neighbours: Mutex<Option<(Instant, Arc<Neighbours>)>>,
    /// Probes may take half of the kernel's table. With a full one, the head could reach no node.
    room_in_table: Arc<Semaphore>,
    waiting_for_room: AtomicUsize,
}

impl Default for Prober {
    fn default() -> Self {
        let limit = std::fs::read_to_string("/proc/sys/net/ipv4/neigh/default/gc_thresh3");
        let limit =
            limit.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(USUAL_TABLE_SIZE);
        let room_in_table = Arc::new(Semaphore::new((limit / 2).max(1)));
        Self { neighbours: Mutex::default(), room_in_table, waiting_for_room: 0.into() }
    }
}

impl Prober {
    /// Says whether further probes would keep a known node's probe waiting.
    pub fn is_crowded(&self) -> bool {
        self.waiting_for_room.load(Ordering::Relaxed) > MOST_WAITING
    }

    async fn take_room_in_table(&self) -> Result<()> {
        self.waiting_for_room.fetch_add(1, Ordering::Relaxed);
        let room = self.room_in_table.clone().acquire_owned().await;
        self.waiting_for_room.fetch_sub(1, Ordering::Relaxed);
        let room = room?;
        tokio::spawn(async move {
            sleep(UNANSWERED_ENTRY_LASTS).await;
            drop(room);
        });
        Ok(())
    }

    /// `own` are the NICs of the client, if it is on the head's own segment.
    pub async fn occupant(
        &self,
        address: Ipv4Addr,
        own: Option<&[Mac]>,
    ) -> Result<Option<Occupant>> {
        if own.is_some() {
            self.take_room_in_table().await?;
        }
        let datagram = open(address, None)?;
        setsockopt(&datagram, sockopt::Ipv4RecvErr, &true)?;
        let ping = open(address, Some(Protocol::ICMPV4)).ok();
        for step in 1..=MOST_STEPS {
            // A router may drop the first packet while it looks for the machine.
            if step <= STEPS {
                // A send fails only for a cause that would also keep an answer away.
                let _ = datagram.send(&[]);
                let _ = ping.as_ref().map(|ping| ping.send(&ECHO_REQUEST));
            }
            sleep(STEP).await;
            let has_answered = was_refused(&datagram, address)
                || ping
                    .as_ref()
                    .is_some_and(|mut ping| std::io::Read::read(&mut ping, &mut [0; 64]).is_ok());
            let neighbour = match own {
                Some(_) if has_answered || step >= STEPS => {
                    self.neighbours().await?.get(&address).copied()
                }
                _ => None,
            };
            match neighbour {
                Some(Neighbour { mac, .. }) if own.is_some_and(|own| own.contains(&mac)) => break,
                Some(Neighbour { mac, is_confirmed }) if is_confirmed || has_answered => {
                    return Ok(Some(Occupant(Some(mac))));
                }
                None if has_answered => return Ok(Some(Occupant(None))),
                None if step >= STEPS => break,
                _ => {}
            }
        }
        Ok(None)
    }

    async fn neighbours(&self) -> Result<Arc<Neighbours>> {
        let oldest = Instant::now() - STEP / 2;
        let mut last = self.neighbours.lock().await;
        match last.as_ref().filter(|(read_at, _)| *read_at >= oldest) {
            Some((_, table)) => Ok(table.clone()),
            None => Ok(last.insert((Instant::now(), Arc::new(read_neighbours().await?))).1.clone()),
        }
    }
}

fn open(address: Ipv4Addr, protocol: Option<Protocol>) -> std::io::Result<Socket> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM.nonblocking(), protocol)?;
    socket.connect(&SocketAddrV4::new(address, DISCARD_PORT).into())?;
    Ok(socket)
}

/// A firewall on the way may refuse the datagram too, so only the address's own word counts.
fn was_refused(socket: &Socket, address: Ipv4Addr) -> bool {
    let mut control = nix::cmsg_space!(nix::libc::sock_extended_err, nix::libc::sockaddr_in);
    let mut nothing = [IoSliceMut::new(&mut [])];
    let is_its_own = |message| matches!(message, ControlMessageOwned::Ipv4RecvErr(_, Some(sender)) if SockaddrIn::from(sender).ip() == address);
    recvmsg::<()>(socket.as_raw_fd(), &mut nothing, Some(&mut control), MsgFlags::MSG_ERRQUEUE)
        .is_ok_and(|error| error.cmsgs().is_ok_and(|mut all| all.any(is_its_own)))
}

async fn read_neighbours() -> Result<Neighbours> {
    let (connection, netlink, _) = rtnetlink::new_connection()?;
    tokio::spawn(connection);
    let mut table = Neighbours::new();
    let mut entries = std::pin::pin!(netlink.neighbours().get().execute());
    while let Some(entry) = entries.try_next().await? {
        let (mut address, mut mac) = (None, None);
        for attribute in entry.attributes {
            match attribute {
                NeighbourAttribute::Destination(NeighbourAddress::Inet(own)) => address = Some(own),
                NeighbourAttribute::LinkLayerAddress(bytes) => mac = bytes.try_into().ok().map(Mac),
                _ => {}
            }
        }
        let is_confirmed = match entry.header.state {
            NeighbourState::Reachable => true,
            NeighbourState::Stale | NeighbourState::Delay | NeighbourState::Probe => false,
            _ => continue,
        };
        table.extend(address.zip(mac.map(|mac| Neighbour { mac, is_confirmed })));
    }
    Ok(without_proxies(table))
}

fn without_proxies(mut table: Neighbours) -> Neighbours {
    let mut addresses = HashMap::<Mac, usize>::new();
    table.values().for_each(|neighbour| *addresses.entry(neighbour.mac).or_default() += 1);
    table.retain(|_, neighbour| addresses[&neighbour.mac] <= MOST_ADDRESSES);
    table
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_machine_shows_itself_by_refusing_the_datagram() {
        let found = Prober::default().occupant([127, 0, 0, 77].into(), None).await.unwrap();
        assert!(found.is_some());
    }

    #[test]
    fn a_router_with_proxy_arp_does_not_occupy_the_whole_pool() {
        let entry = |host: u8, mac| {
            ([10, 0, 0, host].into(), Neighbour { mac: Mac([mac; 6]), is_confirmed: true })
        };
        let table = (1..100).map(|host| entry(host, 2)).chain([entry(200, 4)]).collect();
        assert_eq!(without_proxies(table).len(), 1);
    }
}
