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

/// Leaves room for the line's envelope on the link.
const MAX_LINE_BYTES: usize = MAX_MESSAGE_BYTES / 4 * 3;
const QUEUE_LENGTH: usize = 16;

pub fn listen() -> Result<UnixListener> {
    // It is made under another name, so that it is never open to other users.
    let private = tempfile::Builder::new()
        .permissions(Permissions::from_mode(0o700))
        .tempdir_in(node_paths::RUN_DIR)?;
    let draft = private.path().join("socket");
    let listener = UnixListener::bind(&draft).context("cannot make the workers' socket")?;
    fs::set_permissions(&draft, Permissions::from_mode(0o600))?;
    fs::rename(draft, node_paths::WORKER_SOCKET)?;
    Ok(listener)
}

enum News {
    Joined(Name, mpsc::Sender<String>),
    Said(FromAgent),
}

pub struct Workers {
    inboxes: HashMap<Name, mpsc::Sender<String>>,
    news: (mpsc::Sender<News>, mpsc::Receiver<News>),
    connections: JoinSet<Option<()>>,
}

impl Default for Workers {
    fn default() -> Self {
        Self {
            inboxes: HashMap::new(),
            news: mpsc::channel(QUEUE_LENGTH),
            connections: JoinSet::new(),
        }
    }
}

impl Workers {
    /// Accepts workers until one has something for the head.
    pub async fn next(&mut self, listener: &UnixListener) -> FromAgent {
        loop {
            tokio::select! {
                accepted = listener.accept() => match accepted {
                    Ok((stream, _)) => drop(self.connections.spawn(relay(stream, self.news.0.clone()))),
                    Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
                },
                Some(news) = self.news.1.recv() => match news {
                    News::Joined(name, inbox) => drop(self.inboxes.insert(name, inbox)),
                    News::Said(message) => return message,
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

async fn relay(stream: UnixStream, news: mpsc::Sender<News>) -> Option<()> {
    let mut lines = Framed::new(stream, LinesCodec::new_with_max_length(MAX_LINE_BYTES));
    let worker: Name = lines.next().await?.ok()?.parse().ok()?;
    let (inbox, mut incoming) = mpsc::channel(QUEUE_LENGTH);
    news.send(News::Joined(worker.clone(), inbox)).await.ok()?;
    loop {
        tokio::select! {
            line = lines.next() => {
                let Some(Ok(line)) = line else { break };
                news.send(News::Said(FromAgent::Worker { worker: worker.clone(), line })).await.ok()?;
            }
            // The inbox closes when a newer worker takes the name.
            line = incoming.recv() => if lines.send(line?).await.is_err() {
                break;
            },
        }
    }
    news.send(News::Said(FromAgent::WorkerGone { worker })).await.ok()
}
