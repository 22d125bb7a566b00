//! One agent's WebSocket: heartbeats, reports, and the validator's messages to the workers.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use axum::Extension;
use axum::extract::State;
use axum::extract::ws::{Message, WebSocket, WebSocketUpgrade};
use axum::response::Response;
use rigboot_formats::Hash;
use rigboot_formats::pci::PciDevice;
use rigboot_formats::text::printable;
use rigboot_formats::wire::MachineState;
use rigboot_formats::wire::{
    BootEvent, FromAgent, HEARTBEAT, Inventory, MAX_DETAIL_CHARS, MAX_MESSAGE_BYTES, Reading,
    Stage, StageOutcome, ToAgent, Unit,
};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep_until, timeout};

use super::link_limits::{self, Allowance};
use super::reports::{self, sanitise};
use super::token::CallingBoot;
use crate::clock::unix_ms;
use crate::control::proofs::Proofs;
use crate::control::proofs::validator::{Validator, ValidatorAction};
use crate::model::boot::BootKey;
use crate::net::http::Endpoints;
use crate::state::boots::Boots;
use crate::state::changes::ChangedNodes;
use crate::state::links::{LinkCommand, Links};
use crate::state::live_config::LiveConfig;
use crate::state::logs::NodeLogs;
use crate::store::readings::SLOT_MS;
use crate::store::{self, Store, boots};

/// During a proof the link is timed this often, so that its delays never count against a card.
const TIMED_PING_PERIOD: Duration = Duration::from_millis(250);

pub struct LinkServer {
    pub config: Arc<LiveConfig>,
    pub store: Store,
    pub boots: Arc<Boots>,
    pub links: Arc<Links>,
    pub logs: Arc<NodeLogs>,
    pub changed: Arc<ChangedNodes>,
    pub proofs: Arc<Proofs>,
}

pub(super) async fn open(
    State(server): State<Arc<LinkServer>>,
    Extension(ends): Extension<Endpoints>,
    CallingBoot(boot): CallingBoot,
    upgrade: WebSocketUpgrade,
) -> Response {
    let upgrade = upgrade
        .max_message_size(MAX_MESSAGE_BYTES)
        .max_frame_size(MAX_MESSAGE_BYTES)
        .read_buffer_size(rigboot_delivery::link::FRAME_BYTES)
        .write_buffer_size(0);
    let boot = boot.key();
    upgrade.on_upgrade(move |socket| async move {
        let mac = boot.mac;
        let commands = server.links.open(mac, boot.number);
        server.changed.mark(mac);
        let Err(error) =
            match Box::pin(AgentSession::start(&server, boot, ends.remote, socket)).await {
                Ok(mut session) => session.run(commands).await,
                Err(error) => Err(error),
            };
        server.changed.mark(mac);
        tracing::info!("{}: its agent is gone: {error:#}", server.config.name_of(mac));
    })
}

/// A session lasts as long as its node runs. Its rarely used futures are boxed, so that it holds
/// little memory while it waits.
struct AgentSession<'a> {
    server: &'a LinkServer,
    boot: BootKey,
    socket: WebSocket,
    validator: Validator<'a>,
    /// The next timed ping is due at this time. Lag counts from then, so it includes the head's own.
    ping_due: Option<Instant>,
    ping_sent: bool,
    applying: Option<oneshot::Sender<Result<(), String>>>,
    allowance: Allowance,
    /// The agent repeats this with each report, so the hash of the last one is kept.
    machine: Option<Hash>,
}

impl<'a> AgentSession<'a> {
    async fn start(
        server: &'a LinkServer,
        key: BootKey,
        address: Ipv4Addr,
        socket: WebSocket,
    ) -> Result<Box<Self>> {
        server.boots.set_address(key, address).await?;
        let boot = server.boots.by_number(key.number).await?;
        let shutdown = boot.shutdown;
        let validator = Validator::new(&server.proofs, boot);
        let mut session = Box::new(Self {
            server,
            boot: key,
            socket,
            validator,
            ping_due: None,
            ping_sent: false,
            applying: None,
            allowance: Allowance::default(),
            machine: None,
        });
        match shutdown {
            Some(order) if order.is_in_force(unix_ms()) => session.send(order.how.into()).await?,
            // The order has expired, and the node runs on.
            Some(_) => {
                server
                    .store
                    .run(move |database| boots::set_shutdown(database, key.number, None))
                    .await?
            }
            None => {}
        }
        Ok(session)
    }

    async fn run(
        &mut self,
        mut commands: mpsc::Receiver<LinkCommand>,
    ) -> Result<std::convert::Infallible> {
        let mut heartbeat = tokio::time::interval(HEARTBEAT);
        let mut last_heard = Instant::now();
        let mut waiting = Vec::<oneshot::Sender<()>>::new();
        loop {
            let wake = Box::pin(self.drive_validator()).await?;
            tokio::select! {
                // What has arrived counts before any deadline does.
                biased;
                message = self.socket.recv() => {
                    last_heard = Instant::now();
                    self.allowance.spend_message()?;
                    waiting.drain(..).for_each(|probe| probe.send(()).unwrap_or_default());
                    match message.context("it hung up")?.ok().context("its connection broke")? {
                        Message::Text(text) => {
                            let message = link_limits::parse(&text, &mut self.allowance)?;
                            Box::pin(self.receive(message, last_heard)).await?;
                        }
                        Message::Pong(_) => {
                            self.note_lag();
                            self.ping_due = None;
                            self.ping_sent = false;
                        }
                        _ => {}
                    }
                }
                command = commands.recv() => match command.context("it was replaced, or did not answer")? {
                    LinkCommand::Probe(probe) => {
                        waiting.push(probe);
                        self.ping().await?;
                    }
                    LinkCommand::Prove(request, stored) => {
                        Box::pin(self.validator.request(request)).await?;
                        let _ = stored.send(());
                    }
                    LinkCommand::CardsChanged(stored) => {
                        Box::pin(self.validator.cards_have_changed()).await?;
                        let _ = stored.send(());
                    }
                    LinkCommand::Apply(_, reply) if self.applying.is_some() => {
                        let _ = reply.send(Err("it is still applying the settings before these".into()));
                    }
                    LinkCommand::Apply(restart, reply) => {
                        self.applying = Some(reply);
                        self.send(ToAgent::Apply { restart }).await?;
                    }
                    LinkCommand::ShutDown(how) => self.send(how.into()).await?,
                    LinkCommand::TeamChanged => self.send(ToAgent::TeamChanged).await?,
                },
                () = self.validator.admission() => {}
                _ = heartbeat.tick() => {
                    ensure!(last_heard.elapsed() < 3 * HEARTBEAT, "it has gone silent");
                    self.allowance = Allowance::default();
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
        if let Some((proof, due)) = self.validator.running_proof().zip(self.ping_due) {
            proof.note_lag(due.elapsed());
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
                let ready = report.events.iter().any(|event| {
                    (event.stage, event.outcome) == (Stage::Ready, StageOutcome::Reached)
                });
                self.server.boots.record_report(self.boot, report, Stage::Ready).await?;
                if ready {
                    self.validator.node_is_ready(arrived);
                }
            }
            FromAgent::Log { text } => self.server.logs.append(
                self.boot.mac,
                self.boot.number,
                "journal",
                reports::log(&text),
            ),
            FromAgent::Devices { pci } => self.update_devices(pci).await?,
            FromAgent::Machine(machine) => self.update_machine(machine).await?,
            FromAgent::Units { units } => self.update_units(units).await?,
            FromAgent::Readings { readings } => self.keep_readings(readings),
            FromAgent::Problems { problems } => self.keep_problems(&problems),
            FromAgent::Applied { error } => self.finish_applying(error).await?,
            FromAgent::Worker { worker, line } => self.validator.receive(&worker, &line, arrived),
            FromAgent::WorkerGone { worker } => self.validator.worker_is_gone(&worker),
            _ => {}
        }
        Ok(())
    }

    async fn update_machine(&mut self, machine: MachineState) -> Result<()> {
        let hash = Hash::of(&serde_json::to_vec(&machine)?);
        if self.machine.replace(hash) == Some(hash) {
            return Ok(());
        }
        self.allowance.spend_hardware_change()?;
        let number = self.boot.number;
        let update = self.server.store.run(move |database| {
            let before =
                boots::by_number(database, number)?.inventory.context("it never registered")?;
            let inventory = sanitise(Inventory { machine: Some(machine), ..before });
            boots::set_inventory(database, number, &inventory)
        });
        update.await
    }

    async fn update_units(&mut self, units: Vec<Unit>) -> Result<()> {
        let units = reports::units(units);
        let number = self.boot.number;
        self.server.store.run(move |database| boots::set_units(database, number, &units)).await
    }

    fn keep_problems(&self, problems: &[String]) {
        self.server.links.set_problems(self.boot.mac, reports::problems(problems));
        self.server.changed.mark(self.boot.mac);
    }

    fn keep_readings(&mut self, readings: Vec<Reading>) {
        let readings = reports::readings(readings);
        self.validator.note_readings(&readings);
        let mac = self.boot.mac;
        let now_ms = unix_ms();
        let readings = Arc::<[Reading]>::from(readings);
        let before = self.server.links.set_readings(mac, (now_ms, readings.clone()));
        if !readings.is_empty()
            && before.is_none_or(|(then_ms, _)| then_ms / SLOT_MS != now_ms / SLOT_MS)
        {
            self.server
                .store
                .submit(move |database| store::readings::save(database, mac, &readings, now_ms));
        }
    }

    async fn finish_applying(&mut self, error: Option<String>) -> Result<()> {
        let Some(reply) = self.applying.take() else { return Ok(()) };
        let number = self.boot.number;
        let error = error.map(|error| printable(&error, MAX_DETAIL_CHARS));
        let stored = error.clone();
        self.server
            .store
            .run(move |database| boots::set_unapplied(database, number, stored.as_deref()))
            .await?;
        let _ = reply.send(error.map_or(Ok(()), Err));
        Ok(())
    }

    async fn update_devices(&mut self, pci: Vec<PciDevice>) -> Result<()> {
        self.allowance.spend_hardware_change()?;
        let number = self.boot.number;
        let boot = self.server.boots.by_number(number).await?;
        let inventory =
            sanitise(Inventory { pci, ..boot.inventory.context("it never registered")? });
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
            self.server
                .boots
                .record(self.boot, BootEvent::new(Stage::Ready, StageOutcome::Note, detail))
                .await?;
        }
        self.validator.set_devices(&inventory.pci);
        self.server
            .store
            .run(move |database| boots::set_inventory(database, number, &inventory))
            .await
    }

    /// Carries out all that is due, and returns when to ask again.
    async fn drive_validator(&mut self) -> Result<Instant> {
        let wake = loop {
            self.note_lag();
            match self.validator.next().await? {
                ValidatorAction::Send(message) => self.send(message).await?,
                ValidatorAction::WaitUntil(then) => break then,
            }
        };
        if self.validator.running_proof().is_none() {
            self.ping_due = None;
            return Ok(wake);
        }
        let due = *self.ping_due.get_or_insert(Instant::now() + TIMED_PING_PERIOD);
        if !self.ping_sent && Instant::now() >= due {
            self.ping().await?;
        }
        Ok(if self.ping_sent { wake } else { wake.min(due) })
    }
}
