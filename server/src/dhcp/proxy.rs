//! proxyDHCP: another server gives the addresses, and we add only what to boot.

use anyhow::Result;
use dhcproto::v4::{MessageType, OptionCode};
use rigboot_formats::wire::{Event, Outcome, Stage};

use super::reply::Reply;
use super::{Exchange, Lease, Service};
use crate::fleet::Milestone;
use crate::store;

/// Where firmware asks again once it has its address.
pub const PROXY_PORT: u16 = 4011;

impl Service {
    pub(super) fn answer_as_proxy(&self, exchange: &Exchange<'_>) -> Result<()> {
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
            drop(self.head.store.run(move |database| store::leases::save(database, sighting)));
            self.note_progress(exchange, MessageType::Ack, address);
        }
        let kind = match (request.kind, port) {
            (MessageType::Request | MessageType::Inform, PROXY_PORT) => MessageType::Ack,
            (MessageType::Discover, _) => {
                let event = Event::new(
                    Stage::Dhcp,
                    Outcome::Note,
                    format!("{firmware} was told what to boot"),
                );
                self.head.firmware_event(request.mac, None, event, Some(Milestone::OfferedByProxy));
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
}
