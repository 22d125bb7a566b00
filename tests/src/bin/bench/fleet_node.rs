//! One simulated node with six GPUs, from its script to its agent's link, all from its own address.
//!
//! Its worker says that no device starts: real proofs for so many would take the machine hours.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::StreamExt;
use rigboot_delivery::client::{ROOT_PORTS, Stream};
use rigboot_delivery::{link, pinned_tls};
use rigboot_formats::Mac;
use rigboot_formats::kernel_args::KernelArgs;
use rigboot_formats::pci::PciDevice;
use rigboot_formats::wire::{
    self, BootEvent, BootReport, FromAgent, Inventory, Reading, Registration, RegistrationReply,
    Stage, StageOutcome, ToAgent, Unit,
};
use rigboot_proofs::Worker;
use rigboot_proofs::messages::{FromWorker, READS_MEMORY_BACK, ToWorker};
use rigboot_tests::HEAD_ADDRESS;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio_rustls::TlsConnector;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;

/// A boot causes these events: loader, kernel, root, plugins, ready, and the verdict.
pub const EVENTS: usize = 6;
/// A node sends one message as large as a real proof's, which must leave nothing behind in the head.
const OPENINGS_BYTES: usize = 100_000;
const READINGS_EVERY: Duration = Duration::from_secs(60);

async fn connect(from: (Ipv4Addr, u16), to: SocketAddr) -> Result<TcpStream> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.set_nodelay(true)?;
    socket.bind(from.into())?;
    Ok(socket.connect(to).await?)
}

/// Returns the answer's body. Without a body of its own, it is a GET.
async fn exchange(mut stream: impl Stream, path: &str, token: &str, body: &str) -> Result<String> {
    let method = if body.is_empty() { "GET" } else { "POST" };
    let length = body.len();
    let request = format!(
        "{method} {path} HTTP/1.1\r\nHost: head\r\nConnection: close\r\nAuthorization: Bearer {token}\r\n\
         Content-Type: application/json\r\nContent-Length: {length}\r\n\r\n{body}"
    );
    let mut answer = String::new();
    stream.write_all(request.as_bytes()).await?;
    stream.read_to_string(&mut answer).await?;
    ensure!(answer.starts_with("HTTP/1.1 200"), "{path}: {answer}");
    Ok(answer.split_once("\r\n\r\n").context("no body")?.1.into())
}

fn gpus() -> impl Iterator<Item = String> {
    (1..=6).map(|bus| format!("0000:0{bus}:00.0"))
}

fn from_worker(message: &FromWorker) -> Result<FromAgent> {
    Ok(FromAgent::Worker {
        worker: Worker::Gpu.name().parse()?,
        line: serde_json::to_string(message)?,
    })
}

pub struct Node(WebSocketStream<Box<dyn Stream>>);

impl Node {
    /// Returns once the head has given its verdict.
    pub async fn boot(mac: Mac, address: Ipv4Addr) -> Result<Self> {
        let plain = connect((address, 0), (HEAD_ADDRESS.parse::<Ipv4Addr>()?, 8470).into()).await?;
        let script =
            exchange(plain, &format!("/boot/v1/scripts/ipxe/{}", mac.dashed()), "", "").await?;
        let boot = script.parse::<KernelArgs>()?.head.with_context(|| script.clone())?;
        let tls = async |port| -> Result<Box<dyn Stream>> {
            // Nothing is kept to resume with, as on a node.
            let connector = TlsConnector::from(Arc::new(pinned_tls::client_config(boot.tls_pin)?));
            let stream = connect((address, port), boot.tls()).await?;
            Ok(Box::new(connector.connect(boot.tls().ip().into(), stream).await?)
                as Box<dyn Stream>)
        };
        let card = |address| PciDevice {
            address,
            vendor: 0x1002,
            device: 0x67df,
            class: 0x0300,
            driver: Some("amdgpu".into()),
            fault: None,
        };
        let chipset = (0..20).map(|slot| PciDevice {
            vendor: 0x8086,
            class: 0x0604,
            driver: Some("pcieport".into()),
            ..card(format!("0000:00:{slot:02x}.0"))
        });
        let pci = Vec::from_iter(chipset.chain(gpus().map(card)));
        let inventory = Inventory {
            cpu_signature: None,
            machine: None,
            cpu: "Intel(R) Celeron(R) CPU G3930 @ 2.90GHz".into(),
            memory_bytes: 4 << 30,
            nic_mbps: Some(1000),
            pci: pci.clone(),
        };
        let board_serials = vec![rigboot_formats::Hash::of(&mac.0).short()];
        let evidence = Some(wire::Evidence { board_serials, ..Default::default() });
        let registration =
            serde_json::to_string(&Registration { boot: boot.boot, mac, inventory, evidence })?;
        let reply: RegistrationReply = serde_json::from_str(
            &exchange(tls(ROOT_PORTS.start).await?, wire::REGISTER_PATH, "", &registration).await?,
        )?;
        exchange(tls(0).await?, wire::SETTINGS_PATH, &reply.token.to_string(), "").await?;

        let mut request = format!("ws://head{}", wire::LINK_PATH).into_client_request()?;
        request.headers_mut().insert("authorization", format!("Bearer {}", reply.token).parse()?);
        let config = Some(WebSocketConfig::default().read_buffer_size(4096));
        let mut node = Self(
            tokio_tungstenite::client_async_with_config(request, tls(0).await?, config).await?.0,
        );
        let stages = [Stage::Kernel, Stage::Root, Stage::Plugins, Stage::Ready];
        let report = BootReport {
            is_progressing: false,
            events: stages
                .map(|stage| {
                    BootEvent::new(stage, StageOutcome::Reached, "as far as a simulation gets")
                })
                .into(),
        };
        let unit = |name: &str| Unit {
            name: name.into(),
            state: "running".into(),
            restarts: 0,
            crash_looping: false,
        };
        let units =
            ["miner.service", "rigboot-agent.service", "rigboot-pog.service"].map(unit).into();
        for message in [
            FromAgent::Devices { pci },
            FromAgent::Report(report),
            FromAgent::Units { units },
            FromAgent::Worker { worker: "other".parse()?, line: "0".repeat(OPENINGS_BYTES) },
            from_worker(&FromWorker::Ready { features: vec![READS_MEMORY_BACK.into()] })?,
        ] {
            node.send(&message).await?;
        }
        while !matches!(node.obey().await?, ToAgent::StopWork) {}
        Ok(node)
    }

    async fn send(&mut self, message: &FromAgent) -> Result<()> {
        link::send(&mut self.0, message).await
    }

    async fn obey(&mut self) -> Result<ToAgent> {
        let order =
            serde_json::from_slice(&self.0.next().await.context("the head hung up")??.into_data());
        if let Ok(ToAgent::Worker { line, .. }) = &order
            && let ToWorker::Prepare { round, setup } = serde_json::from_str(line)?
        {
            let devices =
                setup.devices.iter().map(|_| Err("this device is only simulated".into())).collect();
            self.send(&from_worker(&FromWorker::Prepared { round, devices })?).await?;
        }
        Ok(order.unwrap_or(ToAgent::Unknown))
    }

    /// Answers pings, and sends its sensors' readings as the agent does.
    pub async fn idle(mut self) -> Result<()> {
        let mut minutes = tokio::time::interval(READINGS_EVERY);
        loop {
            tokio::select! {
                order = self.obey() => { order?; }
                _ = minutes.tick() => {
                    let readings = gpus().map(|device| Reading { device, celsius: Some(71.0), watts: Some(144.5) }).collect();
                    self.send(&FromAgent::Readings { readings }).await?;
                }
            }
        }
    }
}
