//! Sends what a run's command prints to the head, while the command runs.

use std::time::Duration;

use anyhow::Result;
use hyper::{Method, StatusCode};
use rigboot_delivery::client::{Endpoint, Refused};
use rigboot_jobs::logs::LogBuffer;
use rigboot_spool::logs::MAX_LOG_CHUNK_BYTES;
use rigboot_spool::runs::{MAX_LOG_BYTES, TaskSpec};

pub struct LogSender<'a> {
    head: &'a Endpoint,
    path: String,
    buffer: &'a LogBuffer,
    /// These bytes have left the buffer, and the head has not confirmed them.
    unconfirmed: Vec<u8>,
    offset: u64,
    /// The run may fail on another node, which only the head's answers tell.
    has_peers: bool,
    has_begun: bool,
    period: Duration,
}

/// A large job's nodes send less often, so that the head gets about 100 requests a second from it.
fn period_for(task: &TaskSpec) -> Duration {
    let subtasks = task.environment.get("RIGBOOT_SUBTASKS").and_then(|count| count.parse().ok());
    let runners = subtasks.unwrap_or(1_u32).saturating_mul(task.node_count());
    Duration::from_millis(10 * u64::from(runners.clamp(100, 6000)))
}

/// Returns whether the head has said that it no longer wants the run.
pub fn is_gone(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(|refusal: &Refused| refusal.status == StatusCode::GONE)
}

impl<'a> LogSender<'a> {
    pub fn new(
        head: &'a Endpoint,
        run_path: &str,
        rank: u32,
        task: &TaskSpec,
        buffer: &'a LogBuffer,
    ) -> Self {
        Self {
            head,
            path: format!("{run_path}/log?rank={rank}"),
            buffer,
            unconfirmed: Vec::new(),
            offset: 0,
            has_peers: task.node_count() > 1,
            has_begun: false,
            period: period_for(task),
        }
    }

    /// Returns whether the head still wants the run.
    async fn post(&self, bytes: &[u8]) -> Result<bool> {
        let request =
            self.head.request(Method::POST, &format!("{}&offset={}", self.path, self.offset));
        Ok(self.head.send(request, bytes.into()).await?.status() != StatusCode::ACCEPTED)
    }

    /// Sends what is waiting. Dropping this future loses nothing, since a piece may be sent twice.
    async fn send(&mut self) -> Result<bool> {
        if self.unconfirmed.is_empty() {
            self.unconfirmed = self.buffer.take();
        }
        if self.unconfirmed.is_empty() && self.has_peers {
            return self.post(b"").await;
        }
        let mut is_wanted = true;
        while !self.unconfirmed.is_empty() {
            self.has_begun = true;
            let count = self.unconfirmed.len().min(MAX_LOG_CHUNK_BYTES);
            is_wanted = self.post(&self.unconfirmed[..count]).await?;
            self.unconfirmed.drain(..count);
            self.offset += count as u64;
        }
        Ok(is_wanted)
    }

    /// Returns only when the head no longer wants the run.
    pub async fn keep_sending(&mut self) {
        loop {
            tokio::time::sleep(self.period).await;
            if self.send().await.map_or_else(|error| is_gone(&error), |is_wanted| !is_wanted) {
                return;
            }
        }
    }

    /// Returns whether a result that is uploaded now holds all of the output, and none is sent yet.
    pub fn fits_into_result(&self) -> bool {
        !self.has_begun && self.buffer.printed() <= MAX_LOG_BYTES / 4
    }

    /// Sends the rest, once the command has ended.
    pub async fn finish(&mut self) -> Result<()> {
        self.unconfirmed.append(&mut self.buffer.take());
        match self.unconfirmed.is_empty() {
            true => Ok(()),
            false => self.send().await.map(drop),
        }
    }
}
