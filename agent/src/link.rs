//! One WebSocket to the head, from connecting until it is lost.

use std::convert::Infallible;

use anyhow::{Context, Result, bail};
use futures_util::{SinkExt, StreamExt};
use rigboot_delivery::client::Endpoint;
use rigboot_delivery::link;
use rigboot_formats::node_paths::WORK_TARGET;
use rigboot_formats::wire::{FromAgent, HEARTBEAT, ToAgent};
use tokio::net::UnixListener;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until, timeout};
use tokio_tungstenite::tungstenite::Message;

use crate::startup::{Status, output_of};
use crate::workers::Workers;

/// A target does not stop what it merely wants, and systemd does not stop what a proof has frozen.
const STOP_WORK: &str = r#"systemctl --quiet is-active "$0" || exit 0
units=$(systemctl show --value --property=Wants,Requires "$0")
for unit in $units; do systemctl thaw -- "$unit" 2>/dev/null; done
systemctl stop --no-block -- "$0" $units"#;

pub async fn serve(
    head: &Endpoint,
    mut status: watch::Receiver<Status>,
    listener: &UnixListener,
    log: &mut mpsc::Receiver<String>,
) -> Result<Infallible> {
    let mut socket = link::connect(head).await?;
    // Dropping this hangs up on the workers, so that each starts afresh on the next link.
    let mut workers = Workers::default();
    let mut last_heard = Instant::now();
    status.mark_changed();
    loop {
        let mut outgoing = Vec::new();
        tokio::select! {
            changed = status.changed() => {
                changed?;
                let Status { report, devices } = status.borrow_and_update().clone();
                outgoing.extend(devices.map(|pci| FromAgent::Devices { pci }));
                outgoing.push(FromAgent::Report(report));
            }
            message = workers.next(listener) => outgoing.push(message),
            Some(text) = log.recv() => outgoing.push(FromAgent::Log { text }),
            message = socket.next() => {
                last_heard = Instant::now();
                if let Message::Text(text) = message.context("the head hung up")?? {
                    obey(serde_json::from_str(&text)?, &workers).await;
                }
            }
            () = sleep_until(last_heard + 3 * HEARTBEAT) => bail!("the head has gone silent"),
        }
        for message in outgoing {
            let send = socket.send(Message::text(serde_json::to_string(&message)?));
            timeout(3 * HEARTBEAT, send).await.context("the head has stopped reading")??;
        }
    }
}

async fn obey(command: ToAgent, workers: &Workers) {
    match command {
        ToAgent::Worker { worker, line } => workers.send(&worker, line),
        ToAgent::StartWork => {
            drop(output_of("systemctl", &["start", "--no-block", WORK_TARGET]).await)
        }
        ToAgent::StopWork => drop(output_of("sh", &["-c", STOP_WORK, WORK_TARGET]).await),
        ToAgent::Unknown => {}
    }
}
