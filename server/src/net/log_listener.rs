//! Receives the log lines that loaders and kernels send by UDP.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::net::UdpSocket;

use crate::state::logs::NodeLogs;
use crate::state::nodes::Registry;

pub const SYSLOG_PORT: u16 = 514;

#[derive(Clone)]
pub struct LogListener {
    pub registry: Arc<Registry>,
    pub logs: Arc<NodeLogs>,
}

impl LogListener {
    /// Takes datagrams from the addresses of known boots, and drops all others.
    pub async fn listen(
        self,
        address: (Ipv4Addr, u16),
        source: &'static str,
        parse: fn(&[u8]) -> String,
    ) -> Result<impl Future<Output = ()>> {
        let socket = UdpSocket::bind(address)
            .await
            .with_context(|| format!("cannot take {source} logs on UDP port {}", address.1))?;
        socket2::SockRef::from(&socket).set_recv_buffer_size(4 << 20)?;
        Ok(async move {
            let mut datagram = [0; 1500];
            loop {
                if let Ok((length, SocketAddr::V4(sender))) = socket.recv_from(&mut datagram).await
                    && let Some(boot) = self.registry.boot_at(*sender.ip())
                {
                    self.logs.append(boot.mac, boot.number, source, &parse(&datagram[..length]));
                }
            }
        })
    }
}
