//! Which nodes have an agent connected.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use rigboot_formats::Mac;
use rigboot_formats::wire::Reading;
use tokio::sync::{mpsc, oneshot};

use crate::api::types::ProofRequest;
use crate::power::Shutdown;
use crate::store::boots::BootNumber;

const PROBE_TIME: Duration = Duration::from_secs(5);

pub enum Command {
    /// Pings the agent, and is answered when that is heard.
    Probe(oneshot::Sender<()>),
    /// Is answered when the request is stored.
    Prove(ProofRequest, oneshot::Sender<()>),
    /// With the units to restart. Is answered when the agent has done so.
    Apply(Vec<String>, oneshot::Sender<Result<(), String>>),
    ShutDown(Shutdown),
}

/// The last that a node sent, and when.
pub type Readings = (u64, Arc<[Reading]>);

struct Link {
    boot: BootNumber,
    /// The link ends when this is dropped.
    commands: mpsc::Sender<Command>,
    readings: Option<Readings>,
}

#[derive(Default)]
pub struct Links(Mutex<HashMap<Mac, Link>>);

impl Links {
    fn table(&self) -> MutexGuard<'_, HashMap<Mac, Link>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Ends the node's earlier link, so that it never has two.
    pub fn open(&self, mac: Mac, boot: BootNumber) -> mpsc::Receiver<Command> {
        let (commands, receiver) = mpsc::channel(16);
        self.table().insert(mac, Link { boot, commands, readings: None });
        receiver
    }

    pub fn close(&self, mac: Mac) {
        self.table().remove(&mac);
    }

    /// The boot whose agent is connected.
    pub fn connected(&self, mac: Mac) -> Option<BootNumber> {
        self.table().get(&mac).filter(|link| !link.commands.is_closed()).map(|link| link.boot)
    }

    pub fn readings(&self, mac: Mac) -> Option<Readings> {
        self.table().get(&mac).filter(|link| !link.commands.is_closed())?.readings.clone()
    }

    /// Returns those before.
    pub fn set_readings(&self, mac: Mac, readings: Readings) -> Option<Readings> {
        self.table().get_mut(&mac)?.readings.replace(readings)
    }

    async fn ask<T>(
        &self,
        mac: Mac,
        command: impl FnOnce(oneshot::Sender<T>) -> Command,
    ) -> Option<T> {
        let (commands, (reply, answer)) =
            (self.table().get(&mac)?.commands.clone(), oneshot::channel());
        commands.send(command(reply)).await.ok()?;
        drop(commands);
        answer.await.ok()
    }

    /// `None` if the node is not connected.
    pub async fn request_proof(&self, mac: Mac, request: ProofRequest) -> Option<()> {
        self.ask(mac, |stored| Command::Prove(request, stored)).await
    }

    pub async fn apply(&self, mac: Mac, restart: Vec<String>) -> Result<()> {
        let answer = self.ask(mac, |reply| Command::Apply(restart, reply)).await;
        answer.context("its link was lost before it answered")?.map_err(anyhow::Error::msg)
    }

    /// A link that opens later finds the order in the boot's record.
    pub fn shut_down(&self, mac: Mac, how: Shutdown) {
        if let Some(link) = self.table().get(&mac) {
            let _ = link.commands.try_send(Command::ShutDown(how));
        }
    }

    /// The boot whose agent answers right now. A link that does not is ended.
    pub async fn answering(&self, mac: Mac) -> Option<BootNumber> {
        let (boot, commands) =
            self.table().get(&mac).map(|link| (link.boot, link.commands.clone()))?;
        let ask = async {
            let (probe, answer) = oneshot::channel();
            commands.send(Command::Probe(probe)).await.ok()?;
            answer.await.ok()
        };
        if let Ok(Some(())) = tokio::time::timeout(PROBE_TIME, ask).await {
            return Some(boot);
        }
        let mut table = self.table();
        if table.get(&mac).is_some_and(|link| link.commands.same_channel(&commands)) {
            table.remove(&mac);
        }
        // An agent that reconnected meanwhile has answered too.
        table.get(&mac).map(|link| link.boot)
    }
}
