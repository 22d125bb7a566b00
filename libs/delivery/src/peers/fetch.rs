//! Fetches a blob from wherever the head says.
//!
//! The node does not judge a source's speed: it cannot tell a slow source from one that waits for
//! its own. It reports its offset each second, and the head, which sees all, names another.

use std::fmt;
use std::fs::File;
use std::io;
use std::time::Duration;

use anyhow::{Context, Result};
use rigboot_formats::peers::{
    BlobSource, FetchProgress, PROGRESS_PATH, PROGRESS_PERIOD, ProgressReply,
};
use rigboot_formats::{Blob, megabytes};
use tokio::time::{sleep, timeout};

use super::BlobCache;
use super::transfer::Transfer;
use crate::client::{Endpoint, Refused};
use crate::download::DownloadError;
use crate::retry::Delays;

const ANSWER_TIME: Duration = Duration::from_secs(4);
const HEAD: &str = "the head";

pub struct Fetcher {
    pub head: Endpoint,
    cache: BlobCache,
    /// The port on which this node's relay listens.
    pub port: u16,
}

/// A source has failed. The fetch goes on, from the same source or another.
pub enum FetchFailure {
    Head(DownloadError),
    /// A sentence that names the node.
    Node(String),
}

/// How many bytes came from each source, in the order of first use.
#[derive(Debug, Default)]
pub struct BytesBySource(pub Vec<(String, u64)>);

impl BytesBySource {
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

impl fmt::Display for BytesBySource {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let share = |(name, bytes): &(String, u64)| format!("{} from {name}", megabytes(*bytes));
        out.write_str(&Vec::from_iter(self.0.iter().map(share)).join(", "))
    }
}

impl Fetcher {
    pub fn new(head: Endpoint, cache: BlobCache, port: u16) -> Self {
        Self { head, cache, port }
    }

    /// Fetches the blob, and gives up only if it cannot be stored. The file holds exactly the blob.
    pub async fn fetch(
        &self,
        blob: Blob,
        on_failure: impl Fn(FetchFailure),
    ) -> io::Result<(File, BytesBySource)> {
        let transfer = Transfer::new(blob, self.cache.begin(blob.hash)?);
        let progress = |source, failed| FetchProgress {
            port: self.port,
            blob: blob.hash,
            offset: transfer.offset(),
            source,
            failed,
        };
        let mut sources = BytesBySource::default();
        let mut delays = Delays::default();
        let mut reply = self.report_until_answered(progress(None, false), &on_failure).await;
        while transfer.offset() < blob.size {
            let source = reply.source;
            let start = transfer.offset();
            let (endpoint, name) = match source {
                BlobSource::Head => (self.head.clone(), HEAD.into()),
                BlobSource::Node(address) => (
                    Endpoint::Plain(address.into()),
                    reply.name.as_ref().map_or(address.ip().to_string(), ToString::to_string),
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
                    reply = other;
                    Ok(())
                }
            };
            sources.add(&name, transfer.offset() - start);
            match (outcome, source) {
                (Ok(()), _) => continue,
                (Err(DownloadError::Storage(error)), _) => return Err(error),
                (Err(error), BlobSource::Head) => {
                    on_failure(FetchFailure::Head(error));
                    delays.wait().await;
                }
                (Err(error), BlobSource::Node(_)) => on_failure(FetchFailure::Node(match error {
                    DownloadError::Interrupted(_) => format!("{name} broke off"),
                    DownloadError::Refused(_) => format!("{name} no longer has it"),
                    _ => format!("{name} sent wrong bytes"),
                })),
            }
            reply = self.report_until_answered(progress(Some(source), true), &on_failure).await;
        }
        // The last report frees this node's slot at the source, and lets the head prefer this node
        // as a source. The boot does not wait for it.
        let head = self.head.clone();
        let done = progress(Some(reply.source), false);
        tokio::spawn(async move { report(&head, done).await });
        Ok((transfer.partial.file, sources))
    }

    /// Repeats the report until the head answers. While the head is away, there is no point in
    /// asking it for the blob.
    async fn report_until_answered(
        &self,
        progress: FetchProgress,
        on_failure: &impl Fn(FetchFailure),
    ) -> ProgressReply {
        // This period does not back off, so that a restarted head soon knows of every fetch again.
        loop {
            match report(&self.head, progress).await {
                Ok(reply) => return reply,
                Err(error) => on_failure(FetchFailure::Head(error.into())),
            }
            sleep(PROGRESS_PERIOD.mul_f64(0.5 + fastrand::f64())).await;
        }
    }
}

/// Reports the progress. A head that refuses to name a source may still serve the blob itself.
async fn report(head: &Endpoint, progress: FetchProgress) -> Result<ProgressReply> {
    let answer = timeout(ANSWER_TIME, head.post(PROGRESS_PATH, &progress)).await;
    match answer.context("the head does not answer")? {
        Err(error) if error.is::<Refused>() => {
            Ok(ProgressReply { source: BlobSource::Head, name: None })
        }
        answer => answer,
    }
}
