//! Looks for another DHCP server. Two that both hand out addresses break a network.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use dhcproto::Encodable;
use dhcproto::v4::{CLIENT_PORT, DhcpOption, Flags, Message, MessageType, OptionCode, SERVER_PORT};
use rigboot_formats::Hex;
use tokio::time::timeout;

use super::request::DhcpOptions;
use crate::config::{Config, Interface};

/// dnsmasq pings an address for three seconds before it offers it.
const LISTEN_SECONDS: u32 = 4;

/// Returns the server behind an offer of an address. A proxy's offer has none, and does no harm.
pub(super) fn offering_server(packet: &[u8], transaction: u32) -> Option<Ipv4Addr> {
    let (header, rest) = packet.split_first_chunk::<240>()?;
    let mut options = DhcpOptions::default();
    options.read(rest);
    let offers_address =
        header[0] == 2 && header[4..8] == transaction.to_be_bytes() && header[16..20] != [0; 4];
    let server = <[u8; 4]>::try_from(options.get(OptionCode::ServerIdentifier)?).ok()?;
    offers_address.then_some(server.into())
}

pub async fn require_none(interface: &Interface, config: &Config) -> Result<String> {
    let name = &interface.name;
    if config
        .network_of(interface.address.addr())
        .is_some_and(|network| network.proxy || network.allow_other_dhcp)
    {
        return Ok(format!("another DHCP server on {name} is allowed"));
    }
    let own = Vec::from_iter(config.interfaces.iter().map(|interface| interface.address.addr()));
    match find(interface, &own).await? {
        None => Ok(format!("no other DHCP server answers on {name}")),
        Some(other) => bail!(
            "the DHCP server {other} already hands out addresses on {name}; use --proxy to leave that to it, \
             or --allow-other-dhcp to serve leases all the same"
        ),
    }
}

/// Asks for an address, and takes none. `own` are the head's addresses.
async fn find(interface: &Interface, own: &[Ipv4Addr]) -> Result<Option<Ipv4Addr>> {
    let socket = super::bind(&interface.name, CLIENT_PORT)
        .with_context(|| format!("cannot look for another DHCP server on {}", interface.name))?;
    let transaction = u32::from_be_bytes(Hex::random()?.0);
    let unset = Ipv4Addr::UNSPECIFIED;
    // The made-up MAC is the same each time, so that another server sets aside one address at most.
    let mac = [[0x02, 0x72].as_slice(), &interface.address.addr().octets()].concat();
    let mut discover = Message::new_with_id(transaction, unset, unset, unset, unset, &mac);
    discover
        .set_flags(Flags::default().set_broadcast())
        .opts_mut()
        .insert(DhcpOption::MessageType(MessageType::Discover));
    let mut discover = discover.to_vec()?;
    discover.resize(300, 0);

    let listen = async || -> Result<Ipv4Addr> {
        let mut packet = [0; 1500];
        loop {
            let length = socket.recv(&mut packet).await?;
            if let Some(server) = offering_server(&packet[..length], transaction)
                .filter(|server| !own.contains(server))
            {
                return Ok(server);
            }
        }
    };
    for _ in 0..LISTEN_SECONDS {
        socket
            .send_to(&discover, (Ipv4Addr::BROADCAST, SERVER_PORT))
            .await
            .with_context(|| format!("cannot send on {}; is it up?", interface.name))?;
        if let Ok(server) = timeout(Duration::from_secs(1), listen()).await {
            return server.map(Some);
        }
    }
    Ok(None)
}
