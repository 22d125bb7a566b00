//! The `[ports]` and `[api]` tables, which say where the head and the nodes listen.

use std::net::{Ipv4Addr, SocketAddrV4};

use schemars::JsonSchema;
use serde::Deserialize;

/// These are the ports of Rigboot's own services. A change to any of them takes a restart of the
/// head.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Ports {
    /// The head serves boot files by HTTP on this TCP port.
    pub http: u16,
    /// Nodes talk to the head by TLS on this TCP port.
    pub tls: u16,
    /// The head receives the logs of the nodes' kernels on this UDP port.
    pub netconsole: u16,
    /// Each node serves boot files to other nodes on this TCP port. Peer delivery needs the nodes
    /// to reach each other there.
    pub peers: u16,
}

impl Default for Ports {
    fn default() -> Self {
        Self { http: 8470, tls: 8471, netconsole: 8472, peers: 8473 }
    }
}

/// The dashboard and the API share one address, and both need a token.
#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ApiSettings {
    /// The head serves the dashboard and the API at this address. It speaks plain HTTP there, so
    /// put a proxy with TLS in front of it before you open it to a network. Never open it to the
    /// nodes' network. A change takes a restart of the head.
    #[schemars(extend("x-limits" = "an IPv4 address and a port"))]
    pub listen: SocketAddrV4,
}

impl Default for ApiSettings {
    fn default() -> Self {
        Self { listen: SocketAddrV4::new(Ipv4Addr::LOCALHOST, 8473) }
    }
}
