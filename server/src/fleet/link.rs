//! One agent's WebSocket: heartbeats, reports, and the validator's talk with the worker.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use axum::Extension;
use axum::extract::State;
use axum::extract::ws::{Message, WebSocket, WebSocketUpgrade};
use axum::response::Response;
use rigboot_formats::pci::PciDevice;
use rigboot_formats::wire::{
    Event, FromAgent, HEARTBEAT, Inventory, MAX_MESSAGE_BYTES, Outcome, Stage, ToAgent,
};
use rigboot_proofs::pog::messages::ToWorker;
use rigboot_proofs::pog::{CPU_DEVICE, WORKER_NAME};
use tokio::sync::mpsc;
use tokio::time::{sleep_until, timeout};

use super::Caller;
use super::links::Probe;
use super::registration::tame;
use crate::http::Peer;
use crate::store::boots::{self, Boot};
use crate::store::proofs;
use crate::validator::{Action, Record, Validator};
use crate::{Head, unix_ms};

/// An honest agent sends two batches of log lines a second, and little else.
const MAX_MESSAGES_PER_HEARTBEAT: u32 = 500;

pub async fn open(
    State(head): State<Arc<Head>>,
    Extension(peer): Extension<Peer>,
    Caller(boot): Caller,
    upgrade: WebSocketUpgrade,
) -> Response {
    let upgrade = upgrade
        .max_message_size(MAX_MESSAGE_BYTES)
        .max_frame_size(MAX_MESSAGE_BYTES)
        .read_buffer_size(4096);
    upgrade.on_upgrade(move |socket| async move {
        let (mac, probes) = (boot.mac, head.links.open(boot.mac, boot.number));
        let Err(error) =
            async { Session::start(&head, boot, peer.remote, socket).await?.run(probes).await }
                .await;
        tracing::info!("{}: its agent is gone: {error:#}", head.config().nodes.name_of(mac));
    })
}

struct Session<'a> {
    head: &'a Head,
    boot: Boot,
    socket: WebSocket,
    validator: Validator,
}

impl<'a> Session<'a> {
    async fn start(
        head: &'a Head,
        boot: Boot,
        address: Ipv4Addr,
        socket: WebSocket,
    ) -> Result<Self> {
        head.follow_address(&boot, address).await?;
        let number = boot.number;
        let (boot, attempts) = (head.store.run(move |database| {
            Ok((boots::by_number(database, number)?, proofs::of_boot(database, number)?))
        }))
        .await?;
        let proved = boot.stage == Some(Stage::Proved);
        let verdicts = attempts.iter().map(|attempt| attempt.verdict).collect();
        let validator = Validator::resume(
            &Record { proved, verdicts, picks: boot.picks },
            head.config().expected_cpu_rate,
        );
        let mut session = Self { head, boot, socket, validator };
        if proved {
            session.send(ToAgent::StartWork).await?;
        }
        Ok(session)
    }

    async fn run(&mut self, mut probes: mpsc::Receiver<Probe>) -> Result<std::convert::Infallible> {
        let mut heartbeat = tokio::time::interval(HEARTBEAT);
        let (mut last_heard, mut messages, mut waiting) = (Instant::now(), 0, Vec::new());
        loop {
            let wake = self.drive_validator().await?;
            tokio::select! {
                // What has arrived counts before any deadline does.
                biased;
                message = self.socket.recv() => {
                    (last_heard, messages) = (Instant::now(), messages + 1);
                    ensure!(messages <= MAX_MESSAGES_PER_HEARTBEAT, "it sends too much");
                    waiting.drain(..).for_each(|probe: Probe| probe.send(()).unwrap_or_default());
                    if let Message::Text(text) = message.context("it hung up")?? {
                        self.receive(serde_json::from_str(&text).context("it sent nonsense")?, last_heard).await?;
                    }
                }
                probe = probes.recv() => {
                    waiting.push(probe.context("it was replaced, or did not answer")?);
                    self.transmit(Message::Ping(Default::default())).await?;
                }
                _ = heartbeat.tick() => {
                    ensure!(last_heard.elapsed() < 3 * HEARTBEAT, "it has gone silent");
                    messages = 0;
                    self.transmit(Message::Ping(Default::default())).await?;
                }
                () = sleep_until(wake.into()) => {}
            }
        }
    }

    async fn transmit(&mut self, message: Message) -> Result<()> {
        Ok(timeout(3 * HEARTBEAT, self.socket.send(message))
            .await
            .context("it has stopped reading")??)
    }

    async fn send(&mut self, command: ToAgent) -> Result<()> {
        self.transmit(Message::text(serde_json::to_string(&command)?)).await
    }

    async fn receive(&mut self, message: FromAgent, arrived: Instant) -> Result<()> {
        match message {
            FromAgent::Report(report) => {
                let ready = report
                    .events
                    .iter()
                    .any(|event| (event.stage, event.outcome) == (Stage::Ready, Outcome::Reached));
                self.head.take_report(&self.boot, report, Stage::Ready).await?;
                if ready {
                    self.validator.node_is_ready(arrived);
                }
            }
            FromAgent::Log { text } => {
                self.head.logs.append(self.boot.mac, self.boot.number, "journal", &text)
            }
            FromAgent::Devices { pci } => self.update_devices(pci).await?,
            FromAgent::Worker { worker, line } if worker.as_str() == WORKER_NAME => {
                self.validator.hear(&line, arrived)
            }
            FromAgent::WorkerGone { worker } if worker.as_str() == WORKER_NAME => {
                self.validator.worker_is_gone()
            }
            _ => {}
        }
        Ok(())
    }

    async fn update_devices(&mut self, pci: Vec<PciDevice>) -> Result<()> {
        let inventory =
            tame(Inventory { pci, ..self.boot.inventory.clone().context("it never registered")? });
        for gpu in inventory
            .pci
            .iter()
            .filter(|device| device.gpu_vendor().is_some() && device.driver.is_none())
            .take(32)
        {
            let detail = format!(
                "no driver took the GPU {:04x}:{:04x} at {}",
                gpu.vendor, gpu.device, gpu.address
            );
            self.head.record(&self.boot, Event::new(Stage::Ready, Outcome::Note, detail)).await?;
        }
        let number = self.boot.number;
        self.head
            .store
            .run(move |database| boots::set_inventory(database, number, &inventory))
            .await
    }

    /// Carries out all that is due, and returns when to ask again.
    async fn drive_validator(&mut self) -> Result<Instant> {
        loop {
            match self.validator.next(Instant::now())? {
                Action::WaitUntil(then) => {
                    return Ok(then.unwrap_or_else(|| Instant::now() + Duration::from_secs(3600)));
                }
                Action::Tell(message) => {
                    if let ToWorker::Pick { .. } = message {
                        let number = self.boot.number;
                        self.head
                            .store
                            .run(move |database| boots::count_pick(database, number))
                            .await?;
                    }
                    self.send(ToAgent::Worker {
                        worker: WORKER_NAME.parse()?,
                        line: serde_json::to_string(&message)?,
                    })
                    .await?;
                }
                Action::Store { judgement, deadline } => {
                    let number = self.boot.number;
                    self.head
                        .store
                        .run(move |database| {
                            proofs::insert(
                                database,
                                number,
                                CPU_DEVICE,
                                &judgement,
                                deadline,
                                unix_ms(),
                            )
                        })
                        .await?;
                }
                Action::Announce(outcome, detail) => {
                    self.head
                        .record(&self.boot, Event::new(Stage::Proved, outcome, detail))
                        .await?;
                    if outcome == Outcome::Reached {
                        self.send(ToAgent::StartWork).await?;
                    }
                }
            }
        }
    }
}
