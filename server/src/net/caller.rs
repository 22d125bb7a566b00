//! Checks who is calling, for the routes that a node uses before it has a token.

use std::net::Ipv4Addr;

use axum::http::StatusCode;
use rigboot_formats::{BootId, Mac};

use super::http::HttpError;
use crate::config::{Config, Network};
use crate::model::boot::Boot;
use crate::state::boots::Boots;
use crate::state::leases::Leases;

/// Returns the network on which `mac` may be using `address`. Where the head is only a proxy, it
/// cannot tell whose address it is.
pub async fn require_address<'a>(
    config: &'a Config,
    leases: &Leases,
    mac: Mac,
    address: Ipv4Addr,
) -> Result<&'a Network, HttpError> {
    match config.network_of(address) {
        Some(network) if network.proxy || leases.holder(address).await? == Some(mac) => Ok(network),
        _ => Err(HttpError::forbidden(format!("{address} is not leased to {mac}"))),
    }
}

pub async fn require_boot(boots: &Boots, id: BootId) -> Result<Boot, HttpError> {
    boots.by_id(id).await?.ok_or_else(|| {
        HttpError(StatusCode::GONE, "the head does not know this boot; reboot the node".into())
    })
}
