//! The workers' socket. A worker sends its name on the first line; all further lines, in both
//! directions, belong to it and the head.

use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::{SinkExt, StreamExt};
use rigboot_formats::wire::{FromAgent, MAX_MESSAGE_BYTES};
use rigboot_formats::{Name, node_paths};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_util::codec::{Framed, LinesCodec};

/// This leaves room for the line's envelope on the link.
const MAX_LINE_BYTES: usize = MAX_MESSAGE_BYTES / 4 * 3;
const QUEUE_LENGTH: usize = 16;

pub fn listen() -> Result<UnixListener> {
    // The socket is made under another name, so that it is never open to other users.
    let private = tempfile::Builder::new()
        .permissions(Permissions::from_mode(0o700))
        .tempdir_in(node_paths::RUN_DIR)?;
    let draft = private.path().join("socket");
    let listener = UnixListener::bind(&draft).context("cannot make the workers' socket")?;
    fs::set_permissions(&draft, Permissions::from_mode(0o600))?;
    fs::rename(draft, node_paths::WORKER_SOCKET)?;
    Ok(listener)
}

enum WorkerEvent {
    Connected(Name, mpsc::Sender<String>),
    Message(FromAgent),
}

pub struct Workers {
    inboxes: HashMap<Name, mpsc::Sender<String>>,
    event_sender: mpsc::Sender<WorkerEvent>,
    events: mpsc::Receiver<WorkerEvent>,
    connections: JoinSet<Option<()>>,
}

impl Default for Workers {
    fn default() -> Self {
        let (event_sender, events) = mpsc::channel(QUEUE_LENGTH);
        Self { inboxes: HashMap::new(), event_sender, events, connections: JoinSet::new() }
    }
}

impl Workers {
    /// Accepts workers until one has something for the head.
    pub async fn next(&mut self, listener: &UnixListener) -> FromAgent {
        loop {
            tokio::select! {
                accepted = listener.accept() => match accepted {
                    Ok((stream, _)) => {
                        self.connections.spawn(relay(stream, self.event_sender.clone()));
                    }
                    Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
                },
                Some(event) = self.events.recv() => match event {
                    WorkerEvent::Connected(name, inbox) => {
                        self.inboxes.insert(name, inbox);
                    }
                    WorkerEvent::Message(message) => return message,
                },
                Some(_) = self.connections.join_next() => {}
            }
        }
    }

    /// A worker that is gone or not reading loses the line, and the head sees its silence.
    pub fn send(&self, worker: &Name, line: String) {
        if let Some(inbox) = self.inboxes.get(worker) {
            let _ = inbox.try_send(line);
        }
    }
}

async fn relay(stream: UnixStream, events: mpsc::Sender<WorkerEvent>) -> Option<()> {
    let mut lines = Framed::new(stream, LinesCodec::new_with_max_length(MAX_LINE_BYTES));
    let worker: Name = lines.next().await?.ok()?.parse().ok()?;
    let (inbox, mut incoming) = mpsc::channel(QUEUE_LENGTH);
    events.send(WorkerEvent::Connected(worker.clone(), inbox)).await.ok()?;
    loop {
        tokio::select! {
            line = lines.next() => {
                let Some(Ok(line)) = line else { break };
                let message = FromAgent::Worker { worker: worker.clone(), line };
                events.send(WorkerEvent::Message(message)).await.ok()?;
            }
            // The inbox closes when a newer worker takes the name.
            line = incoming.recv() => if lines.send(line?).await.is_err() {
                break;
            },
        }
    }
    events.send(WorkerEvent::Message(FromAgent::WorkerGone { worker })).await.ok()
}
