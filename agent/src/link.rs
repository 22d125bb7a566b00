//! One WebSocket to the head, from connecting until it is lost.

use std::convert::Infallible;

use anyhow::{Context, Result, bail};
use futures_util::StreamExt;
use rigboot_delivery::client::Endpoint;
use rigboot_delivery::link;
use rigboot_formats::wire::{FromAgent, HEARTBEAT, ToAgent, Unit};
use tokio::net::UnixListener;
use tokio::sync::{Notify, mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_tungstenite::tungstenite::Message;

use crate::commands;
use crate::console::Standing;
use crate::startup::StartupStatus;
use crate::workers::Workers;

/// What the agent's other tasks have for the head.
pub struct News<'a> {
    pub status: watch::Receiver<StartupStatus>,
    pub units: watch::Receiver<Vec<Unit>>,
    pub problems: watch::Receiver<Vec<String>>,
    pub outbox: &'a mut mpsc::Receiver<FromAgent>,
}

pub async fn serve(
    head: &Endpoint,
    News { mut status, mut units, mut problems, outbox }: News<'_>,
    standing: &watch::Sender<Standing>,
    team_changed: &Notify,
    listener: &UnixListener,
) -> Result<Infallible> {
    let mut socket = link::connect(head).await?;
    standing.send_replace(Standing::Unproved);
    // Dropping `workers` closes their connections, so that each worker starts afresh on the next
    // link.
    let mut workers = Workers::default();
    let mut last_heard = Instant::now();
    let mut applying = JoinSet::new();
    let mut has_sent_devices = false;
    status.mark_changed();
    units.mark_changed();
    problems.mark_changed();
    team_changed.notify_one();
    loop {
        let mut outgoing = Vec::new();
        tokio::select! {
            changed = status.changed() => {
                changed?;
                let StartupStatus { report, devices, machine } = status.borrow_and_update().clone();
                if !has_sent_devices && let Some(pci) = devices {
                    has_sent_devices = true;
                    outgoing.push(FromAgent::Devices { pci });
                }
                outgoing.extend(machine.map(FromAgent::Machine));
                outgoing.push(FromAgent::Report(report));
            }
            message = workers.next(listener) => outgoing.push(message),
            Ok(()) = units.changed() => {
                outgoing.push(FromAgent::Units { units: units.borrow_and_update().clone() });
            }
            Ok(()) = problems.changed() => {
                outgoing.push(FromAgent::Problems { problems: problems.borrow_and_update().clone() });
            }
            Some(message) = outbox.recv() => outgoing.push(message),
            Some(answer) = applying.join_next() => outgoing.push(answer?),
            message = socket.next() => {
                last_heard = Instant::now();
                if let Message::Text(text) = message.context("the head hung up")?? {
                    execute(serde_json::from_str(&text)?, &workers, standing, team_changed, &mut applying).await;
                }
            }
            () = sleep_until(last_heard + 3 * HEARTBEAT) => bail!("the head has gone silent"),
        }
        for message in outgoing {
            let send = link::send(&mut socket, &message);
            timeout(3 * HEARTBEAT, send).await.context("the head has stopped reading")??;
        }
    }
}

async fn execute(
    command: ToAgent,
    workers: &Workers,
    standing: &watch::Sender<Standing>,
    team_changed: &Notify,
    applying: &mut JoinSet<FromAgent>,
) {
    match command {
        ToAgent::Worker { worker, line } => workers.send(&worker, line),
        ToAgent::StartWork => {
            standing.send_replace(Standing::Working);
            commands::start_work().await;
        }
        ToAgent::StopWork => {
            standing.send_replace(Standing::Stopped);
            commands::stop_work().await;
        }
        // The head waits for one answer before it asks again.
        ToAgent::Apply { restart } => {
            applying.spawn(commands::apply(restart));
        }
        ToAgent::TeamChanged => team_changed.notify_one(),
        ToAgent::Reboot => commands::shut_down("reboot").await,
        ToAgent::PowerOff => commands::shut_down("poweroff").await,
        ToAgent::Unknown => {}
    }
}
