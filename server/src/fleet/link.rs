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
use rigboot_formats::text::printable;
use rigboot_formats::wire::{
    Event, FromAgent, HEARTBEAT, Inventory, MAX_DETAIL_CHARS, MAX_MESSAGE_BYTES, Outcome, Reading,
    Stage, ToAgent, Unit,
};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep_until, timeout};

use super::Caller;
use super::links::Command;
use super::registration::tame;
use crate::http::Peer;
use crate::store::boots::{self, BootKey};
use crate::store::readings::SLOT_MS;
use crate::validator::hardware::MAX_GPUS;
use crate::validator::{Next, Validator};
use crate::{Head, store, unix_ms};

/// Several times what the log and the proof of a node with many GPUs take.
const MAX_MESSAGES_PER_HEARTBEAT: u32 = 2000;
const MAX_UNITS: usize = 64;
/// During a proof the link is timed this often, so that its delays never count against a card.
const STOPWATCH_PAUSE: Duration = Duration::from_millis(250);

pub async fn open(
    State(head): State<Arc<Head>>,
    Extension(peer): Extension<Peer>,
    Caller(boot): Caller,
    upgrade: WebSocketUpgrade,
) -> Response {
    let upgrade = upgrade
        .max_message_size(MAX_MESSAGE_BYTES)
        .max_frame_size(MAX_MESSAGE_BYTES)
        .read_buffer_size(rigboot_delivery::link::FRAME_BYTES)
        .write_buffer_size(0);
    let boot = boot.key();
    upgrade.on_upgrade(move |socket| async move {
        let (mac, commands) = (boot.mac, head.links.open(boot.mac, boot.number));
        head.overview.touch(mac);
        let Err(error) = match Box::pin(Session::start(&head, boot, peer.remote, socket)).await {
            Ok(mut session) => session.run(commands).await,
            Err(error) => Err(error),
        };
        head.overview.touch(mac);
        tracing::info!("{}: its agent is gone: {error:#}", head.config().nodes.name_of(mac));
    })
}

/// It lasts as long as its node runs. So that it holds little while it waits, what it does now and
/// then is boxed.
struct Session<'a> {
    head: &'a Head,
    boot: BootKey,
    socket: WebSocket,
    validator: Validator<'a>,
    /// When the next timed ping is due. Lag counts from then, so that it includes the head's own.
    ping_due: Option<Instant>,
    ping_sent: bool,
    applying: Option<oneshot::Sender<Result<(), String>>>,
}

impl<'a> Session<'a> {
    async fn start(
        head: &'a Head,
        key: BootKey,
        address: Ipv4Addr,
        socket: WebSocket,
    ) -> Result<Box<Self>> {
        head.follow_address(key, address).await?;
        let boot = head.store.run(move |database| boots::by_number(database, key.number)).await?;
        let (ending, validator) = (boot.ending, Validator::new(head, boot));
        let mut session = Box::new(Self {
            head,
            boot: key,
            socket,
            validator,
            ping_due: None,
            ping_sent: false,
            applying: None,
        });
        match ending {
            Some(ending) if ending.is_due(unix_ms()) => session.send(ending.how.into()).await?,
            // The order has lapsed, and the node runs on.
            Some(_) => {
                head.store
                    .run(move |database| boots::set_ending(database, key.number, None))
                    .await?
            }
            None => {}
        }
        Ok(session)
    }

    async fn run(
        &mut self,
        mut commands: mpsc::Receiver<Command>,
    ) -> Result<std::convert::Infallible> {
        let mut heartbeat = tokio::time::interval(HEARTBEAT);
        let (mut last_heard, mut messages, mut waiting) =
            (Instant::now(), 0, Vec::<oneshot::Sender<()>>::new());
        loop {
            let wake = Box::pin(self.drive_validator()).await?;
            tokio::select! {
                // What has arrived counts before any deadline does.
                biased;
                message = self.socket.recv() => {
                    (last_heard, messages) = (Instant::now(), messages + 1);
                    ensure!(messages <= MAX_MESSAGES_PER_HEARTBEAT, "it sends too much");
                    waiting.drain(..).for_each(|probe| probe.send(()).unwrap_or_default());
                    match message.context("it hung up")?.ok().context("its connection broke")? {
                        Message::Text(text) => {
                            let message = serde_json::from_str(&text).context("it sent nonsense")?;
                            Box::pin(self.receive(message, last_heard)).await?;
                        }
                        Message::Pong(_) => {
                            self.note_lag();
                            (self.ping_due, self.ping_sent) = (None, false);
                        }
                        _ => {}
                    }
                }
                command = commands.recv() => match command.context("it was replaced, or did not answer")? {
                    Command::Probe(probe) => {
                        waiting.push(probe);
                        self.ping().await?;
                    }
                    Command::Prove(request, stored) => {
                        Box::pin(self.validator.request(request)).await?;
                        let _ = stored.send(());
                    }
                    Command::Apply(_, reply) if self.applying.is_some() => {
                        let _ = reply.send(Err("it is still applying the settings before these".into()));
                    }
                    Command::Apply(restart, reply) => {
                        self.applying = Some(reply);
                        self.send(ToAgent::Apply { restart }).await?;
                    }
                    Command::ShutDown(how) => self.send(how.into()).await?,
                },
                () = self.validator.admission() => {}
                _ = heartbeat.tick() => {
                    ensure!(last_heard.elapsed() < 3 * HEARTBEAT, "it has gone silent");
                    messages = 0;
                    self.ping().await?;
                }
                () = sleep_until(wake.into()) => {}
            }
        }
    }

    async fn ping(&mut self) -> Result<()> {
        self.ping_sent = true;
        self.transmit(Message::Ping(Default::default())).await
    }

    fn note_lag(&mut self) {
        if let Some((series, due)) = self.validator.series().zip(self.ping_due) {
            series.note_lag(due.elapsed());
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
                self.head.take_report(self.boot, report, Stage::Ready).await?;
                if ready {
                    self.validator.node_is_ready(arrived);
                }
            }
            FromAgent::Log { text } => {
                self.head.logs.append(self.boot.mac, self.boot.number, "journal", &text)
            }
            FromAgent::Devices { pci } => self.update_devices(pci).await?,
            FromAgent::Units { units } => self.update_units(units).await?,
            FromAgent::Readings { readings } => self.keep_readings(readings),
            FromAgent::Applied { error } => self.finish_applying(error).await?,
            FromAgent::Worker { worker, line } => self.validator.hear(&worker, &line, arrived),
            FromAgent::WorkerGone { worker } => self.validator.worker_is_gone(&worker),
            _ => {}
        }
        Ok(())
    }

    async fn update_units(&mut self, mut units: Vec<Unit>) -> Result<()> {
        units.truncate(MAX_UNITS);
        for unit in &mut units {
            (unit.name, unit.state) = (printable(&unit.name, 100), printable(&unit.state, 30));
        }
        let number = self.boot.number;
        self.head.store.run(move |database| boots::set_units(database, number, &units)).await
    }

    fn keep_readings(&self, mut readings: Vec<Reading>) {
        readings.truncate(MAX_GPUS + 1);
        for reading in &mut readings {
            reading.device = printable(&reading.device, 20);
            for value in [&mut reading.celsius, &mut reading.watts] {
                value.take_if(|value| !(-100.0..=10_000.0).contains(value));
            }
        }
        let (mac, now_ms, readings) = (self.boot.mac, unix_ms(), Arc::<[Reading]>::from(readings));
        let before = self.head.links.set_readings(mac, (now_ms, readings.clone()));
        if !readings.is_empty()
            && before.is_none_or(|(then_ms, _)| then_ms / SLOT_MS != now_ms / SLOT_MS)
        {
            drop(
                self.head
                    .store
                    .run(move |database| store::readings::save(database, mac, &readings, now_ms)),
            );
        }
    }

    async fn finish_applying(&mut self, error: Option<String>) -> Result<()> {
        let Some(reply) = self.applying.take() else { return Ok(()) };
        let (number, error) =
            (self.boot.number, error.map(|error| printable(&error, MAX_DETAIL_CHARS)));
        let stored = error.clone();
        self.head
            .store
            .run(move |database| boots::set_unapplied(database, number, stored.as_deref()))
            .await?;
        let _ = reply.send(error.map_or(Ok(()), Err));
        Ok(())
    }

    async fn update_devices(&mut self, pci: Vec<PciDevice>) -> Result<()> {
        let number = self.boot.number;
        let boot = self.head.store.run(move |database| boots::by_number(database, number)).await?;
        let inventory = tame(Inventory { pci, ..boot.inventory.context("it never registered")? });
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
            self.head.record(self.boot, Event::new(Stage::Ready, Outcome::Note, detail)).await?;
        }
        self.validator.set_devices(&inventory.pci);
        self.head
            .store
            .run(move |database| boots::set_inventory(database, number, &inventory))
            .await
    }

    /// Carries out all that is due, and returns when to ask again.
    async fn drive_validator(&mut self) -> Result<Instant> {
        let wake = loop {
            self.note_lag();
            match self.validator.next().await? {
                Next::Send(message) => self.send(message).await?,
                Next::WaitUntil(then) => break then,
            }
        };
        if self.validator.series().is_none() {
            self.ping_due = None;
            return Ok(wake);
        }
        let due = *self.ping_due.get_or_insert(Instant::now() + STOPWATCH_PAUSE);
        if !self.ping_sent && Instant::now() >= due {
            self.ping().await?;
        }
        Ok(if self.ping_sent { wake } else { wake.min(due) })
    }
}
