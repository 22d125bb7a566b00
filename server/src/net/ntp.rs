//! An SNTP server (RFC 4330) that gives the nodes the head's time.
//!
//! Slurm and munge need the clocks to agree, more than to be right. So the head answers whether or
//! not it has a source of time itself.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use tokio::net::UdpSocket;

use crate::config::Config;
use crate::state::live_config::LiveConfig;

pub const PORT: u16 = 123;
const PACKET_BYTES: usize = 48;
const CLIENT_MODE: u8 = 3;
const SERVER_MODE: u8 = 4;
/// By custom, a server that offers its local clock has this stratum and this reference ID.
const STRATUM: u8 = 10;
const REFERENCE_ID: [u8; 4] = [127, 127, 1, 1];
/// The clock is read to about a microsecond, which is 2^-20 s.
const PRECISION: i8 = -20;
const SECONDS_FROM_1900_TO_1970: u64 = 2_208_988_800;

/// Returns `None` if the port is left to the operator's own time server.
pub async fn bind(head: Ipv4Addr, config: &Config) -> Result<Option<UdpSocket>> {
    if config.names_own_server(|network| &network.ntp) {
        return Ok(None);
    }
    UdpSocket::bind((head, PORT)).await.map(Some).with_context(|| {
        format!(
            "the nodes' clocks will drift: the head cannot serve time on {head}, UDP port {PORT}. \
             Free the port, or let the program that has it serve the nodes and name it in `ntp`"
        )
    })
}

pub async fn serve(socket: UdpSocket, config: Arc<LiveConfig>) {
    let clock = || SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let mut request = [0; PACKET_BYTES];
    loop {
        let Ok((length, SocketAddr::V4(sender))) = socket.recv_from(&mut request).await else {
            continue;
        };
        let received = clock();
        if config.get().network_of(*sender.ip()).is_some()
            && let Some(reply) = reply(&request[..length], received, clock())
        {
            // Clients ask again if this is lost.
            let _ = socket.try_send_to(&reply, sender.into());
        }
    }
}

/// The seconds wrap around in 2036, as the protocol intends.
fn timestamp(since_1970: Duration) -> [u8; 8] {
    let seconds = since_1970.as_secs().wrapping_add(SECONDS_FROM_1900_TO_1970);
    let fraction = (u64::from(since_1970.subsec_nanos()) << 32) / 1_000_000_000;
    (seconds << 32 | fraction).to_be_bytes()
}

/// Only a client's request gets a reply, which is no longer than the request.
fn reply(request: &[u8], received: Duration, now: Duration) -> Option<[u8; PACKET_BYTES]> {
    let request = request.first_chunk::<PACKET_BYTES>()?;
    let version = request[0] >> 3 & 7;
    if request[0] & 7 != CLIENT_MODE || !(1..=4).contains(&version) {
        return None;
    }
    let poll = request[2];
    let mut reply = [0; PACKET_BYTES];
    reply[..4].copy_from_slice(&[version << 3 | SERVER_MODE, STRATUM, poll, PRECISION as u8]);
    reply[12..16].copy_from_slice(&REFERENCE_ID);
    // The timestamps are those of the reference, the origin, the receipt and the transmission.
    reply[16..24].copy_from_slice(&timestamp(received));
    reply[24..32].copy_from_slice(&request[40..]);
    reply[32..40].copy_from_slice(&timestamp(received));
    reply[40..].copy_from_slice(&timestamp(now));
    Some(reply)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn timestamps_count_from_1900_and_wrap_in_2036() {
        assert_eq!(timestamp(Duration::from_millis(500)), [0x83, 0xaa, 0x7e, 0x80, 0x80, 0, 0, 0]);
        assert_eq!(timestamp(Duration::from_secs(2_085_978_497)), [0, 0, 0, 1, 0, 0, 0, 0]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_reply_echoes_its_request_and_gets_no_reply_itself(request in prop::collection::vec(any::<u8>(), 40..60)) {
            let time = Duration::from_secs(1);
            let is_request = request.len() >= 48 && [0x0b, 0x13, 0x1b, 0x23].contains(&(request[0] & 0x3f));
            let answer = reply(&request, time, time);
            prop_assert_eq!(answer.is_some(), is_request);
            if let Some(answer) = answer {
                prop_assert_eq!(&answer[24..32], &request[40..48]);
                prop_assert_eq!(reply(&answer, time, time), None);
            }
        }
    }
}
