//! Writes a reply, and says where it goes.

use std::net::{Ipv4Addr, SocketAddrV4};

use anyhow::{Result, ensure};
use dhcproto::v4::{
    CLIENT_PORT, DhcpOption, Flags, Message, MessageType, Opcode, OptionCode, SERVER_PORT,
};
use dhcproto::{Encodable, Encoder};

use super::firmware::Firmware;
use super::network_options;
use super::request::Request;
use crate::config::Network;

/// Relays and old ROMs drop anything shorter than a BOOTP packet.
const MIN_PACKET_BYTES: usize = 300;
const OPTIONS_START: usize = 240;
/// Every client takes a packet of the first size. The second is the most that Ethernet carries.
const PACKET_BYTES: std::ops::RangeInclusive<usize> = 576..=1500;
const IP_AND_UDP_BYTES: usize = 28;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BootFile {
    pub name: String,
    pub firmware: Firmware,
    pub as_proxy: bool,
}

impl BootFile {
    fn options(&self, request: &Request, server: Ipv4Addr) -> Vec<DhcpOption> {
        let mut options = Vec::new();
        match self.firmware {
            // UEFI HTTP boot ignores an offer that does not name its class.
            Firmware::UefiHttp => options.push(DhcpOption::ClassIdentifier(b"HTTPClient".into())),
            // This class sends firmware on to port 4011, which only a proxy answers.
            _ if self.as_proxy => options.push(DhcpOption::ClassIdentifier(b"PXEClient".into())),
            _ => {}
        }
        match self.firmware {
            // This option tells the firmware just to load the file. Some UEFI firmware
            // ignores any offer that has it.
            Firmware::BiosPxe if self.as_proxy => {
                options.push(DhcpOption::VendorExtensions(vec![6, 1, 8, 255]))
            }
            Firmware::Ipxe { .. } => options.push(DhcpOption::LogServer(vec![server])),
            _ => {}
        }
        let machine = request
            .option(OptionCode::ClientMachineIdentifier)
            .filter(|id| self.as_proxy && id.len() == 17);
        options.extend(machine.map(|id| DhcpOption::ClientMachineIdentifier(id.into())));
        options
    }
}

#[derive(Clone, Copy)]
pub struct LeasedNetwork<'a> {
    pub network: &'a Network,
    pub head_serves_dns: bool,
    pub head_serves_time: bool,
}

/// The head stands in where the operator has named no servers.
fn servers(named: &[Ipv4Addr], head: Ipv4Addr, head_serves: bool) -> Vec<Ipv4Addr> {
    if named.is_empty() && head_serves { vec![head] } else { named.into() }
}

/// Returns the size of the longest reply that the client takes.
fn room(request: &Request) -> usize {
    let stated = request.option(OptionCode::MaxMessageSize).and_then(<[u8]>::first_chunk);
    let stated = stated.map_or(0, |bytes| u16::from_be_bytes(*bytes).into());
    usize::clamp(stated, *PACKET_BYTES.start(), *PACKET_BYTES.end()) - IP_AND_UDP_BYTES
}

pub struct Reply<'a> {
    pub kind: MessageType,
    pub server: Ipv4Addr,
    /// This is the address that is leased, if one is.
    pub address: Option<Ipv4Addr>,
    /// The mask, the router and the servers come from this network.
    pub network: Option<LeasedNetwork<'a>>,
    pub boot_file: Option<BootFile>,
}

impl Reply<'_> {
    fn options(&self, request: &Request) -> Vec<DhcpOption> {
        // The message type goes first, where old ROMs look for it.
        let mut options =
            vec![DhcpOption::MessageType(self.kind), DhcpOption::ServerIdentifier(self.server)];
        if let Some(LeasedNetwork { network, head_serves_dns, head_serves_time }) = self.network {
            options
                .extend(self.address.map(|_| DhcpOption::AddressLeaseTime(network.lease_seconds)));
            options.push(DhcpOption::SubnetMask(network.subnet.netmask()));
            options.extend(network.router.map(|router| DhcpOption::Router(vec![router])));
            let dns = servers(&network.dns, self.server, head_serves_dns);
            options.extend((!dns.is_empty()).then_some(DhcpOption::DomainNameServer(dns)));
            let ntp = servers(&network.ntp, self.server, head_serves_time);
            options.extend((!ntp.is_empty()).then_some(DhcpOption::NtpServers(ntp)));
        }
        options.extend(self.boot_file.iter().flat_map(|file| file.options(request, self.server)));
        // A client that has selected a subnet discards a reply without this option.
        let selected = request.relay.and(request.address_option(OptionCode::SubnetSelection));
        options.extend(selected.map(DhcpOption::SubnetSelection));
        let client_id =
            request.option(OptionCode::ClientIdentifier).filter(|id| (1..=128).contains(&id.len()));
        options.extend(client_id.map(|id| DhcpOption::ClientIdentifier(id.into())));
        options
    }

    pub fn encode(&self, request: &Request) -> Result<Vec<u8>> {
        let unset = Ipv4Addr::UNSPECIFIED;
        let client =
            request.client_address.filter(|_| self.kind == MessageType::Ack).unwrap_or(unset);
        let next_server = if self.boot_file.is_some() { self.server } else { unset };
        let yours = self.address.unwrap_or(unset);
        let relay = request.relay.unwrap_or(unset);
        let mut header = Message::new_with_id(
            request.transaction,
            client,
            yours,
            next_server,
            relay,
            &request.mac.0,
        );
        let flags = Flags::new(request.flags);
        header.set_opcode(Opcode::BootReply).set_flags(if self.kind == MessageType::Nak {
            flags.set_broadcast()
        } else {
            flags
        });
        // The name goes into the header, padded with NULs. Some firmware reads past the end of
        // option 67.
        if let Some(BootFile { name, .. }) = &self.boot_file {
            ensure!(name.len() < 128, "the boot file's name is too long: {name}");
            header.set_fname_str(name);
        }
        let mut packet = header.to_vec()?;
        packet.truncate(OPTIONS_START);
        for option in self.options(request) {
            let mut bytes = Vec::new();
            option.encode(&mut Encoder::new(&mut bytes))?;
            packet.extend(bytes);
        }
        // A relay wants its own option back byte for byte, and last. dhcproto would sort it.
        let relay_code = OptionCode::RelayAgentInformation;
        let mut end =
            network_options::in_parts(relay_code, request.option(relay_code).unwrap_or_default());
        end.push(OptionCode::End.into());
        // Firmware needs none of these options, and iPXE would try the MTU on drivers that lack it.
        if let (Some(leased), None) = (self.network, &self.boot_file) {
            let dns = servers(&leased.network.dns, self.server, leased.head_serves_dns);
            for option in network_options::encode(leased.network, dns.contains(&self.server)) {
                if packet.len() + option.len() + end.len() <= room(request) {
                    packet.extend(option);
                }
            }
        }
        packet.extend(end);
        packet.resize(packet.len().max(MIN_PACKET_BYTES), 0);
        Ok(packet)
    }

    pub fn destination(&self, request: &Request) -> SocketAddrV4 {
        match (request.relay, request.client_address) {
            (Some(relay), _) => SocketAddrV4::new(relay, SERVER_PORT),
            (None, Some(client)) if self.kind != MessageType::Nak => {
                SocketAddrV4::new(client, CLIENT_PORT)
            }
            // A client without an address answers no ARP, so this needs no neighbour entry.
            _ => SocketAddrV4::new(Ipv4Addr::BROADCAST, CLIENT_PORT),
        }
    }
}

#[cfg(test)]
mod tests {
    use dhcproto::Decodable;

    use super::super::request::tests::packet;
    use super::*;

    const SERVER: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 1);

    fn leased(config: &crate::config::Config) -> Option<LeasedNetwork<'_>> {
        let network = config.networks.first()?;
        Some(LeasedNetwork { network, head_serves_dns: true, head_serves_time: true })
    }

    #[test]
    fn the_most_routes_fit_any_client_and_a_long_search_list_goes_in_parts_where_it_fits() {
        let routes = Vec::from_iter((0..16).map(|host| format!("192.0.2.{host} via 10.0.0.3")));
        let search = Vec::from_iter((0..6).map(|number| format!("{number:060}.org")));
        let servers = Vec::from_iter((1..7).map(|host| format!("10.0.0.{host}")));
        let config = crate::config::tests::parse(&format!(
            "[[network]]\ninterface = 'lan0'\nrouter = '10.0.0.2'\nmtu = 9000
            routes = {routes:?}\nsearch = {search:?}\ndns = {servers:?}\nntp = {servers:?}"
        ))
        .unwrap();
        for (most, search_bytes) in [(576_u16, None), (1472, Some(18 + 6 * 66))] {
            let asked = [(57, &most.to_be_bytes()[..]), (61, &[1; 7]), (82, &[1; 40])];
            let request = Request::parse(&packet(MessageType::Request, 1, &asked)).unwrap();
            let reply = Reply {
                kind: MessageType::Ack,
                server: SERVER,
                address: Some([10, 0, 0, 10].into()),
                network: leased(&config),
                boot_file: None,
            };
            let bytes = reply.encode(&request).unwrap();
            assert!(bytes.len() + IP_AND_UDP_BYTES <= most.into());
            let mut options = super::super::request::DhcpOptions::default();
            options.read(&bytes[OPTIONS_START..]);
            let last_routes = [32, 192, 0, 2, 15, 10, 0, 0, 3, 0, 10, 0, 0, 2];
            assert!(options.get(121).unwrap().ends_with(&last_routes));
            assert_eq!(options.get(26), Some(&9000_u16.to_be_bytes()[..]));
            assert_eq!(options.get(119).map(<[u8]>::len), search_bytes);
        }
    }

    #[test]
    fn an_offer_has_the_boot_file_in_its_header_and_the_networks_servers() {
        let settings =
            "[[network]]\ninterface='lan0'\nrouter='10.0.0.2'\ndns=['10.0.0.3']\nntp=['10.0.0.4']";
        let config = crate::config::tests::parse(settings).unwrap();
        let request = Request::parse(&packet(MessageType::Discover, 1, &[])).unwrap();
        let reply = Reply {
            kind: MessageType::Offer,
            server: SERVER,
            address: Some([10, 0, 0, 10].into()),
            network: leased(&config),
            boot_file: Some(BootFile {
                name: "snponly.efi".into(),
                firmware: Firmware::UefiPxe,
                as_proxy: false,
            }),
        };
        let bytes = reply.encode(&request).unwrap();
        assert_eq!(
            (bytes.len(), &bytes[108..121], &bytes[240..243]),
            (300, &b"snponly.efi\0\0"[..], &[53, 1, 2][..])
        );
        let message = Message::from_bytes(&bytes).unwrap();
        assert_eq!((message.siaddr(), message.yiaddr()), (SERVER, [10, 0, 0, 10].into()));
        let options =
            Vec::from_iter(message.opts().iter().map(|(_, option)| format!("{option:?}")));
        let expected = "SubnetMask(255.255.255.0) Router([10.0.0.2]) DomainNameServer([10.0.0.3]) NtpServers([10.0.0.4]) \
            AddressLeaseTime(43200) MessageType(Offer) ServerIdentifier(10.0.0.1)";
        assert_eq!(options.join(" "), expected);
        assert_eq!(reply.destination(&request).to_string(), "255.255.255.255:68");
    }

    #[test]
    fn a_relay_gets_its_option_back_unchanged_and_last_even_in_a_refusal() {
        let mut packet =
            packet(MessageType::Request, 1, &[(82, b"\x02\x01b\x01\x01a"), (61, b"id")]);
        packet[24..28].copy_from_slice(&[10, 5, 0, 1]);
        let request = Request::parse(&packet).unwrap();
        let reply = Reply {
            kind: MessageType::Nak,
            server: SERVER,
            address: None,
            network: None,
            boot_file: None,
        };
        assert!(
            reply
                .encode(&request)
                .unwrap()
                .windows(9)
                .any(|bytes| bytes == b"\x52\x06\x02\x01b\x01\x01a\xff")
        );
        assert_eq!(reply.destination(&request).to_string(), "10.5.0.1:67");
    }
}
