//! Fetches a blob from wherever the head says.
//!
//! The node does not judge a source's speed: it cannot tell a slow source from one that waits for
//! its own. It reports its offset each second, and the head, which sees all, names another.

use std::fmt;
use std::fs::File;
use std::io;
use std::time::Duration;

use anyhow::{Context, Result};
use rigboot_formats::peers::{Direction, PROGRESS_PATH, PROGRESS_PERIOD, Progress, Source};
use rigboot_formats::{Blob, megabytes};
use tokio::time::{sleep, timeout};

use super::Shelf;
use super::transfer::Transfer;
use crate::client::{Endpoint, Refused};
use crate::download::DownloadError;
use crate::retry::Delays;

const ANSWER_TIME: Duration = Duration::from_secs(4);
const HEAD: &str = "the head";

pub struct Fetcher {
    pub head: Endpoint,
    pub shelf: Shelf,
    /// Where this node's relay listens.
    pub port: u16,
}

/// A fetch goes on after each of these.
pub enum Setback {
    Head(DownloadError),
    /// A sentence that names the node.
    Node(String),
}

/// How many bytes came from each source, in the order of first use.
#[derive(Debug, Default)]
pub struct Origins(pub Vec<(String, u64)>);

impl Origins {
    pub fn head_alone(blob: Blob) -> Self {
        Self(vec![(HEAD.into(), blob.size)])
    }

    fn add(&mut self, name: &str, bytes: u64) {
        match self.0.iter_mut().find(|(known, _)| known == name) {
            Some((_, total)) => *total += bytes,
            None if bytes > 0 => self.0.push((name.into(), bytes)),
            None => {}
        }
    }
}

impl fmt::Display for Origins {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let share = |(name, bytes): &(String, u64)| format!("{} from {name}", megabytes(*bytes));
        out.write_str(&Vec::from_iter(self.0.iter().map(share)).join(", "))
    }
}

impl Fetcher {
    /// Never gives up, unless the blob cannot be stored. The file holds exactly the blob.
    pub async fn fetch(&self, blob: Blob, tell: impl Fn(Setback)) -> io::Result<(File, Origins)> {
        let transfer = Transfer::new(blob, self.shelf.begin(blob.hash)?);
        let progress = |source, failed| Progress {
            port: self.port,
            blob: blob.hash,
            offset: transfer.offset(),
            source,
            failed,
        };
        let (mut origins, mut backoff) = (Origins::default(), Delays::default());
        let mut direction = self.insist(progress(None, false), &tell).await;
        while transfer.offset() < blob.size {
            let (source, start) = (direction.source, transfer.offset());
            let (endpoint, name) = match source {
                Source::Head => (self.head.clone(), HEAD.into()),
                Source::Node(address) => (
                    Endpoint::Plain(address.into()),
                    direction.name.as_ref().map_or(address.ip().to_string(), ToString::to_string),
                ),
            };
            let redirected = async {
                loop {
                    sleep(PROGRESS_PERIOD).await;
                    match report(&self.head, progress(Some(source), false)).await {
                        Ok(other) if other.source != source => return other,
                        _ => {}
                    }
                }
            };
            let outcome = tokio::select! {
                outcome = transfer.attempt(&endpoint) => outcome,
                other = redirected => {
                    direction = other;
                    Ok(())
                }
            };
            origins.add(&name, transfer.offset() - start);
            match (outcome, source) {
                (Ok(()), _) => continue,
                (Err(DownloadError::Storage(error)), _) => return Err(error),
                (Err(error), Source::Head) => {
                    tell(Setback::Head(error));
                    backoff.wait().await;
                }
                (Err(error), Source::Node(_)) => tell(Setback::Node(match error {
                    DownloadError::Interrupted(_) => format!("{name} broke off"),
                    DownloadError::Refused(_) => format!("{name} no longer has it"),
                    _ => format!("{name} sent wrong bytes"),
                })),
            }
            direction = self.insist(progress(Some(source), true), &tell).await;
        }
        // This frees our place at the source, and makes us a better one. The boot does not wait.
        let (head, done) = (self.head.clone(), progress(Some(direction.source), false));
        tokio::spawn(async move { report(&head, done).await });
        Ok((transfer.slot.file, origins))
    }

    /// While the head is away, there is no point in trying it for the blob.
    async fn insist(&self, progress: Progress, tell: &impl Fn(Setback)) -> Direction {
        loop {
            match report(&self.head, progress).await {
                Ok(direction) => return direction,
                Err(error) => tell(Setback::Head(error.into())),
            }
            sleep(PROGRESS_PERIOD.mul_f64(0.5 + fastrand::f64())).await;
        }
    }
}

/// A head that will not direct this node may still serve it.
async fn report(head: &Endpoint, progress: Progress) -> Result<Direction> {
    let answer = timeout(ANSWER_TIME, head.post(PROGRESS_PATH, &progress)).await;
    match answer.context("the head does not answer")? {
        Err(error) if error.is::<Refused>() => Ok(Direction { source: Source::Head, name: None }),
        answer => answer,
    }
}
