//! A load generator: many DHCP, TFTP or HTTP clients at once, in the caller's network namespace.

use std::collections::{BTreeMap, HashMap};
use std::net::{Ipv4Addr, UdpSocket};
use std::ops::Range;
use std::time::{Duration, Instant};

use dhcproto::v4::{DhcpOption, Message, MessageType};
use dhcproto::{Decodable, Encodable};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use rigboot_formats::Mac;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use crate::HEAD_ADDRESS;

/// The generator acts as a DHCP relay at this address, so that replies need no broadcast.
pub const ADDRESS: &str = "10.77.0.2";
/// `Site::relay_host` puts this pool behind the relay, as a hall's racks are.
pub const POOL: [&str; 2] = ["10.77.32.0", "10.77.250.0"];
pub const POOL_SUBNETS: [&str; 3] = ["10.77.32.0/19", "10.77.64.0/18", "10.77.128.0/17"];
const RESEND_AFTER: Duration = Duration::from_secs(1);

pub fn mac(client: u32) -> Mac {
    let [a, b, c, d] = client.to_be_bytes();
    Mac([2, 1, a, b, c, d])
}

fn dhcp_packet(client: u32, offered: Option<Ipv4Addr>) -> Vec<u8> {
    let unset = Ipv4Addr::UNSPECIFIED;
    let mac = mac(client).0;
    let mut message =
        Message::new_with_id(client, unset, unset, unset, ADDRESS.parse().unwrap(), &mac);
    let options = message.set_hops(1).opts_mut();
    options.insert(DhcpOption::MessageType(if offered.is_some() {
        MessageType::Request
    } else {
        MessageType::Discover
    }));
    if let Some(address) = offered {
        options.insert(DhcpOption::RequestedIpAddress(address));
        options.insert(DhcpOption::ServerIdentifier(HEAD_ADDRESS.parse().unwrap()));
    }
    let mut packet = message.to_vec().unwrap();
    packet.resize(300, 0);
    packet
}

/// Sends a DISCOVER for each of these clients as PXE firmware would, and reads no answer.
pub fn flood(clients: Range<u32>) {
    let socket = UdpSocket::bind((ADDRESS, 0)).unwrap();
    for client in clients {
        let mut message = Message::from_bytes(&dhcp_packet(client, None)).unwrap();
        message.opts_mut().insert(DhcpOption::ClassIdentifier(b"PXEClient".into()));
        socket.send_to(&message.to_vec().unwrap(), (HEAD_ADDRESS, 67)).unwrap();
    }
}

#[derive(Clone, Copy, Default)]
pub struct LeaseProgress {
    pub leased: usize,
    /// This counts the clients that started over, because an answer did not come.
    pub resent: usize,
    /// The last read found no reply, so every reply that has arrived is counted.
    pub is_drained: bool,
}

/// Gets leases for numbered clients, `at_once` at a time, until all have one or `give_up` says so.
pub fn lease(
    mut clients: Range<u32>,
    at_once: usize,
    mut give_up: impl FnMut(LeaseProgress) -> bool,
) -> BTreeMap<u32, Ipv4Addr> {
    let socket = UdpSocket::bind((ADDRESS, 67)).unwrap();
    socket.set_read_timeout(Some(RESEND_AFTER / 10)).unwrap();
    let send = |client, offered| {
        socket.send_to(&dhcp_packet(client, offered), (HEAD_ADDRESS, 67)).unwrap();
        Instant::now()
    };
    let mut leased = BTreeMap::new();
    let mut waiting = HashMap::new();
    let mut packet = [0; 1500];
    let mut progress = LeaseProgress::default();
    loop {
        waiting.extend(
            clients
                .by_ref()
                .take(at_once - waiting.len())
                .map(|client| (client, send(client, None))),
        );
        progress.leased = leased.len();
        if waiting.is_empty() || give_up(progress) {
            return leased;
        }
        let received = socket.recv(&mut packet);
        progress.is_drained = received.is_err();
        let Ok(length) = received else {
            let late = waiting.iter_mut().filter(|(_, sent)| sent.elapsed() > RESEND_AFTER);
            for (client, sent) in late {
                *sent = send(*client, None);
                progress.resent += 1;
            }
            continue;
        };
        let reply = Message::from_bytes(&packet[..length]).unwrap();
        match (reply.opts().msg_type(), waiting.get_mut(&reply.xid())) {
            (Some(MessageType::Offer), Some(sent)) => {
                *sent = send(reply.xid(), Some(reply.yiaddr()))
            }
            (Some(MessageType::Ack), Some(_)) => {
                waiting.remove(&reply.xid());
                leased.insert(reply.xid(), reply.yiaddr());
            }
            _ => {}
        }
    }
}

/// Returns how many of `count` simultaneous attempts succeed.
fn successes<F: Future<Output = Option<()>>>(count: usize, attempt: impl Fn() -> F) -> usize {
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files).unwrap();
    crate::runtime()
        .block_on(futures_util::future::join_all((0..count).map(|_| attempt())))
        .into_iter()
        .flatten()
        .count()
}

/// Fetches large blocks one at a time, as UEFI does. Counts the transfers that bring `expected`.
pub fn fetch_by_tftp(count: usize, name: &str, expected: &[u8]) -> usize {
    const BLOCK_BYTES: usize = 1468;
    successes(count, || async {
        let socket = tokio::net::UdpSocket::bind((ADDRESS, 0)).await.ok()?;
        let mut last_sent = format!("\0\x01{name}\0octet\0blksize\0{BLOCK_BYTES}\0").into_bytes();
        let mut server = format!("{HEAD_ADDRESS}:69").parse().ok()?;
        let mut chosen = false;
        let mut packet = [0; 1500];
        let mut blocks = 0;
        let mut silences = 0;
        socket.send_to(&last_sent, server).await.ok()?;
        while silences < 10 {
            match timeout(RESEND_AFTER * 2, socket.recv_from(&mut packet)).await {
                Err(_) => silences += 1,
                Ok(received) => {
                    let (length, from) = received.ok().filter(|_| packet[1] != 5)?;
                    let is_next_block =
                        packet[1] == 3 && packet[2..4] == (blocks as u16 + 1).to_be_bytes();
                    if chosen && from != server {
                        continue;
                    }
                    // A repeated packet gets the last acknowledgement again.
                    if is_next_block {
                        let rest = expected.get(blocks * BLOCK_BYTES..)?;
                        (packet[4..length] == rest[..rest.len().min(BLOCK_BYTES)]).then_some(())?;
                        blocks += 1;
                    }
                    server = from;
                    chosen = true;
                    silences = 0;
                    last_sent = [[0, 4], (blocks as u16).to_be_bytes()].concat();
                }
            }
            socket.send_to(&last_sent, server).await.ok()?;
            if blocks > expected.len() / BLOCK_BYTES {
                return Some(());
            }
        }
        None
    })
}

/// Counts the downloads that bring at least `size` bytes.
pub fn fetch_by_http(count: usize, path: &str, size: u64) -> usize {
    successes(count, || async {
        let mut stream = tokio::net::TcpStream::connect((HEAD_ADDRESS, 8470)).await.ok()?;
        stream
            .write_all(
                format!("GET {path} HTTP/1.1\r\nHost: head\r\nConnection: close\r\n\r\n")
                    .as_bytes(),
            )
            .await
            .ok()?;
        let mut buffer = vec![0; 256 << 10];
        let mut total = 0;
        while let length @ 1.. = stream.read(&mut buffer).await.ok()? {
            total += length as u64;
        }
        (total > size).then_some(())
    })
}
