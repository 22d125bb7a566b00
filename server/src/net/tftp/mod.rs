//! A read-only TFTP server for the boot loaders.
//!
//! `docs/concepts/architecture.md` says why it is our own.

mod packet;
mod transfer;

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::sync::Arc;

use anyhow::{Context, Result};
use packet::{Packet, ReadRequest};
use tokio::net::UdpSocket;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, timeout_at};
use transfer::{Transfer, TransferEnd, TransferStep};

use super::boot::loaders::Loaders;

pub const PORT: u16 = 69;
const MAX_TRANSFERS: usize = 20_000;
const MAX_TRANSFERS_PER_ADDRESS: usize = 2_000;

type Running = BTreeMap<SocketAddrV4, (ReadRequest, AbortHandle)>;

fn is_full(running: &Running, client: Ipv4Addr) -> bool {
    let own = running.range(SocketAddrV4::new(client, 0)..=SocketAddrV4::new(client, u16::MAX));
    running.len() >= MAX_TRANSFERS || own.count() >= MAX_TRANSFERS_PER_ADDRESS
}

/// The socket is bound to one address, so that replies come from the address that was asked.
pub async fn listen(loaders: Arc<Loaders>, address: Ipv4Addr) -> Result<impl Future<Output = ()>> {
    let socket = (UdpSocket::bind((address, PORT)).await).with_context(|| {
        format!("cannot serve TFTP on {address}; stop any other TFTP server here")
    })?;
    socket2::SockRef::from(&socket).set_recv_buffer_size(4 << 20)?;
    Ok(async move {
        let mut running = Running::new();
        let mut tasks = JoinSet::new();
        let mut buffer = [0; 1500];
        loop {
            let (length, client) = tokio::select! {
                Ok((length, SocketAddr::V4(client))) = socket.recv_from(&mut buffer) => (length, client),
                Some(Ok(client)) = tasks.join_next() => {
                    if running.get(&client).is_some_and(|(_, task)| task.is_finished()) {
                        running.remove(&client);
                    }
                    continue;
                }
                else => continue,
            };
            let refusal = match Packet::parse(&buffer[..length]) {
                Some(Packet::Write) => {
                    packet::error(packet::ACCESS_VIOLATION, "this server is read-only")
                }
                Some(Packet::Read(_)) if is_full(&running, *client.ip()) => continue,
                Some(Packet::Read(request)) => {
                    // Firmware reuses its port. The same request is a repeat; another replaces it.
                    match running.get(&client) {
                        Some((earlier, task)) if *earlier == request && !task.is_finished() => {
                            continue;
                        }
                        Some((_, task)) => task.abort(),
                        None => {}
                    }
                    let loaders = loaders.clone();
                    let wanted = request.clone();
                    let task = tasks.spawn(async move {
                        if let Err(error) = serve(&loaders, address, client, &wanted).await {
                            tracing::debug!("TFTP to {client}: {error:#}");
                        }
                        client
                    });
                    running.insert(client, (request, task));
                    continue;
                }
                _ => continue,
            };
            let _ = socket.try_send_to(&refusal, client.into());
        }
    })
}

async fn serve(
    loaders: &Loaders,
    local: Ipv4Addr,
    remote: SocketAddrV4,
    request: &ReadRequest,
) -> Result<()> {
    let socket = UdpSocket::bind((local, 0)).await?;
    socket.connect(remote).await?;
    let client = loaders.client(local, *remote.ip()).await;
    let Some(file) = client.file(request.file_name(), &request.name).await else {
        socket.send(&packet::error(packet::NOT_FOUND, "no such file")).await?;
        return Ok(());
    };
    let fetched = || client.fetched(request.file_name(), "TFTP");
    match run(&socket, Transfer::new(request, file), fetched).await? {
        TransferEnd::Complete | TransferEnd::Unconfirmed | TransferEnd::SizeProbe => {}
        TransferEnd::Aborted | TransferEnd::TimedOut => client.broke_off(request.file_name()),
    }
    Ok(())
}

/// Calls `fetched` as the last block first goes out. The last ACK may never come, and by the time
/// that is clear the loader is long running.
async fn run(
    socket: &UdpSocket,
    mut transfer: Transfer,
    fetched: impl FnOnce(),
) -> Result<TransferEnd> {
    let mut fetched = Some(fetched);
    let mut step = transfer.pending();
    let mut deadline = Instant::now();
    let mut buffer = [0; 64];
    loop {
        match step {
            TransferStep::End(ending) => return Ok(ending),
            TransferStep::Wait => {}
            TransferStep::Send(packets) => {
                if let Some(fetched) = fetched.take_if(|_| transfer.is_at_last_window()) {
                    fetched();
                }
                for packet in packets {
                    // A full neighbour table or a firewall fails a send. That is one more lost packet.
                    let _ = socket.send(&packet).await;
                }
                deadline = Instant::now() + transfer.timeout;
            }
        }
        step = match timeout_at(deadline, socket.recv(&mut buffer)).await {
            Ok(length) => Packet::parse(&buffer[..length?])
                .map_or(TransferStep::Wait, |packet| transfer.receive(&packet)),
            Err(_) => transfer.time_out(),
        };
    }
}

/// Takes the bytes as a request, and then as the client's packets in a transfer.
#[cfg(feature = "fuzzing")]
pub fn fuzz(bytes: &[u8]) {
    if let Some(Packet::Read(request)) = Packet::parse(bytes) {
        assert!(!request.file_name().contains('/'));
        let mut transfer = Transfer::new(&request, vec![0; 3000].into());
        let mut steps =
            bytes.chunks(4).filter_map(Packet::parse).map(|packet| transfer.receive(&packet));
        steps.any(|step| matches!(step, TransferStep::End(_)));
    }
}
