//! Reads a request. dhcproto's decoder is not used for this: it silently drops every option after
//! one that it dislikes, such as a host name in Latin-1, and panics on some lengths.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use dhcproto::v4::{MessageType, OptionCode};
use rigboot_formats::Mac;

const HEADER_BYTES: usize = 240;
const MAGIC_COOKIE: [u8; 4] = [99, 130, 83, 99];
const SERVER_NAME_FIELD: std::ops::Range<usize> = 44..108;
const FILE_FIELD: std::ops::Range<usize> = 108..236;
/// This is a sub-option of option 82.
const LINK_SELECTION: u8 = 5;
const PAD: u8 = 0;
const END: u8 = 255;

#[derive(Debug)]
pub struct Request {
    pub kind: MessageType,
    pub transaction: u32,
    pub flags: u16,
    pub mac: Mac,
    /// This is `ciaddr`, the address that the client already uses.
    pub client_address: Option<Ipv4Addr>,
    /// This is `giaddr`, the relay's address.
    pub relay: Option<Ipv4Addr>,
    options: DhcpOptions,
}

/// Values by code, with the parts of a long option joined.
#[derive(Debug, Default)]
pub struct DhcpOptions(BTreeMap<u8, Vec<u8>>);

impl DhcpOptions {
    /// Keeps what precedes an option that runs past the end.
    pub fn read(&mut self, mut bytes: &[u8]) {
        loop {
            match bytes {
                [PAD, rest @ ..] => bytes = rest,
                [code, length, rest @ ..] if *code != END => {
                    let Some((value, rest)) = rest.split_at_checked(usize::from(*length)) else {
                        return;
                    };
                    self.0.entry(*code).or_default().extend(value);
                    bytes = rest;
                }
                _ => return,
            }
        }
    }

    pub fn get(&self, code: impl Into<u8>) -> Option<&[u8]> {
        self.0.get(&code.into()).map(Vec::as_slice)
    }
}

impl Request {
    pub fn parse(packet: &[u8]) -> Result<Self, &'static str> {
        let (header, rest) = packet.split_first_chunk::<HEADER_BYTES>().ok_or("it is too short")?;
        let field =
            |offset: usize| -> [u8; 4] { std::array::from_fn(|index| header[offset + index]) };
        if header[..3] != [1, 1, 6] {
            return Err("it is no request from an Ethernet client");
        }
        if field(236) != MAGIC_COOKIE {
            return Err("it lacks DHCP's magic cookie");
        }
        let mut options = DhcpOptions::default();
        options.read(rest);
        let overload =
            options.get(OptionCode::OptionOverload).and_then(<[u8]>::first).copied().unwrap_or(0);
        for (bit, range) in [(1, FILE_FIELD), (2, SERVER_NAME_FIELD)] {
            if overload & bit != 0 {
                options.read(&header[range]);
            }
        }
        let address = |offset| {
            Some(Ipv4Addr::from(field(offset))).filter(|address| !address.is_unspecified())
        };
        Ok(Self {
            kind: (*options
                .get(OptionCode::MessageType)
                .and_then(<[u8]>::first)
                .ok_or("it is BOOTP, not DHCP")?)
            .into(),
            transaction: u32::from_be_bytes(field(4)),
            flags: u16::from_be_bytes([header[10], header[11]]),
            mac: Mac(std::array::from_fn(|index| header[28 + index])),
            client_address: address(12),
            relay: address(24),
            options,
        })
    }

    pub fn option(&self, code: impl Into<u8>) -> Option<&[u8]> {
        self.options.get(code)
    }

    fn relay_options(&self) -> Option<DhcpOptions> {
        let mut parts = DhcpOptions::default();
        parts.read(self.option(OptionCode::RelayAgentInformation)?);
        Some(parts)
    }

    /// Returns an address in the subnet of a client behind a relay. A relay whose own address lies
    /// in another subnet names the client's in an option (RFC 3527, and else RFC 3011).
    pub fn relayed_from(&self) -> Option<Ipv4Addr> {
        let relay = self.relay?;
        let link =
            || Some(<[u8; 4]>::try_from(self.relay_options()?.get(LINK_SELECTION)?).ok()?.into());
        Some(link().or_else(|| self.address_option(OptionCode::SubnetSelection)).unwrap_or(relay))
    }

    /// Returns option 82's circuit ID and remote ID, in hexadecimal where they are not text.
    pub fn relay_port_and_switch(&self) -> Option<[Option<String>; 2]> {
        let parts = self.relay_options()?;
        let readable = |bytes: &[u8]| match bytes.iter().all(|byte| (b' '..=b'~').contains(byte)) {
            true => bytes.iter().map(|&byte| char::from(byte)).take(100).collect(),
            false => {
                Vec::from_iter(bytes.iter().take(32).map(|byte| format!("{byte:02x}"))).join(":")
            }
        };
        Some([1_u8, 2].map(|code| parts.get(code).map(readable)))
    }

    pub fn address_option(&self, code: OptionCode) -> Option<Ipv4Addr> {
        Some(<[u8; 4]>::try_from(self.option(code)?).ok()?.into())
    }
}

#[cfg(test)]
pub mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Returns a request from the MAC 02:00:00:00:00:`client`.
    pub fn packet(kind: MessageType, client: u8, options: &[(u8, &[u8])]) -> Vec<u8> {
        let mut packet = vec![0; 236];
        packet[..3].copy_from_slice(&[1, 1, 6]);
        packet[28..34].copy_from_slice(&[2, 0, 0, 0, 0, client]);
        packet.extend(MAGIC_COOKIE);
        for (code, value) in [(53, &[kind.into()][..])].iter().chain(options) {
            packet.extend([*code, value.len() as u8]);
            packet.extend(*value);
        }
        packet.push(END);
        packet
    }

    #[test]
    fn options_behind_a_malformed_one_survive() {
        let odd: [(u8, &[u8]); 4] = [(12, b"z\xfcrich"), (81, b""), (94, &[1]), (93, &[0, 7])];
        let request = Request::parse(&packet(MessageType::Discover, 1, &odd)).unwrap();
        assert_eq!(request.option(93), Some(&[0, 7][..]));
    }

    #[test]
    fn split_and_overloaded_options_are_joined() {
        let mut packet =
            packet(MessageType::Discover, 1, &[(60, b"PXE"), (52, &[1]), (60, b"Cli")]);
        packet[108..114].copy_from_slice(b"\x3c\x03ent\xff");
        assert_eq!(Request::parse(&packet).unwrap().option(60), Some(&b"PXEClient"[..]));
    }

    #[test]
    fn link_selection_wins_over_subnet_selection_and_both_need_a_relay() {
        let [link, subnet]: [(u8, &[u8]); 2] = [(82, &[5, 4, 10, 5, 0, 1]), (118, &[10, 6, 0, 0])];
        let relayed_from = |relay: [u8; 4], options: &[(u8, &[u8])]| {
            let mut packet = packet(MessageType::Discover, 1, options);
            packet[24..28].copy_from_slice(&relay);
            Request::parse(&packet).unwrap().relayed_from().map(|address| address.octets()[1])
        };
        assert_eq!(relayed_from([10, 4, 0, 1], &[]), Some(4));
        assert_eq!(relayed_from([10, 4, 0, 1], &[subnet]), Some(6));
        assert_eq!(relayed_from([10, 4, 0, 1], &[link, subnet]), Some(5));
        assert_eq!(relayed_from([0; 4], &[link, subnet]), None);
    }

    #[test]
    fn other_packets_are_refused() {
        let good = packet(MessageType::Discover, 1, &[]);
        for (offset, byte) in [(0, 2), (2, 200), (236, 0), (240, 99)] {
            let mut bad = good.clone();
            bad[offset] = byte;
            assert!(Request::parse(&bad).is_err(), "byte {offset}");
        }
        assert!(Request::parse(&good[..239]).is_err());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn junk_after_an_option_does_not_lose_it(junk: Vec<u8>) {
            let mut packet = packet(MessageType::Request, 1, &[(93, &[0, 7])]);
            packet.pop();
            packet.extend(junk);
            let request = Request::parse(&packet).unwrap();
            prop_assert_eq!(request.kind, MessageType::Request);
            prop_assert!(request.option(93).unwrap().starts_with(&[0, 7]));
        }
    }
}
