//! Sends large files under admission control, with one queue for each of the head's addresses.

use std::collections::{HashMap, VecDeque};
use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Body;
use bytes::Bytes;
use futures_util::stream;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::admission::{Admission, FileKind, TransferId, Turn};
use crate::model::boot::Milestone;
use crate::net::http::Endpoints;
use crate::state::boots::Boots;
use crate::state::nodes::Registry;

/// A response of up to this size is sent without queueing.
const SMALL_BYTES: usize = 128 << 10;
/// Loaders give up on silence, but not on slowness. So a queued loader gets a packet of its file
/// this often, and needs no other way to wait.
const TRICKLE_PERIOD: Duration = Duration::from_secs(4);
const TRICKLE_BYTES: usize = 512;
const SMALLEST_CHUNK_BYTES: usize = 16 << 10;

struct SendQueue {
    admission: Admission,
    wakers: HashMap<TransferId, Arc<Notify>>,
}

impl SendQueue {
    fn join(
        &mut self,
        client: Ipv4Addr,
        kind: FileKind,
        now: Instant,
    ) -> (TransferId, Arc<Notify>) {
        let waker = Arc::new(Notify::new());
        let id = self.admission.join(client, kind, now);
        self.wakers.insert(id, waker.clone());
        self.wake_admitted(now);
        (id, waker)
    }

    fn wake_admitted(&mut self, now: Instant) {
        for id in self.admission.admit(now) {
            self.wakers.get(&id).inspect(|waker| waker.notify_waiters());
        }
    }
}

pub struct FileSender {
    registry: Arc<Registry>,
    boots: Arc<Boots>,
    queues: Mutex<HashMap<Ipv4Addr, Arc<Mutex<SendQueue>>>>,
}

impl FileSender {
    pub fn new(registry: Arc<Registry>, boots: Arc<Boots>) -> Self {
        Self { registry, boots, queues: Mutex::default() }
    }

    /// Returns a body that joins the `parts`. Without `queue_as`, they are sent at once. The
    /// client's boot reaches the `milestone` when the last byte is sent.
    pub(super) fn send(
        &self,
        ends: Endpoints,
        parts: Vec<Bytes>,
        queue_as: Option<FileKind>,
        milestone: Option<Milestone>,
    ) -> Body {
        let now = Instant::now();
        let size: usize = parts.iter().map(Bytes::len).sum();
        let new_queue = || {
            Arc::new(Mutex::new(SendQueue {
                admission: Admission::new(now),
                wakers: HashMap::new(),
            }))
        };
        let queue = self.queues.lock().entry(ends.local).or_insert_with(new_queue).clone();
        let queue_as = queue_as.filter(|_| size > SMALL_BYTES);
        let (id, waker) = queue_as.map(|kind| queue.lock().join(ends.remote, kind, now)).unzip();
        let transfer = OutgoingFile {
            registry: self.registry.clone(),
            boots: self.boots.clone(),
            client: ends.remote,
            waited: Duration::ZERO,
            queue,
            id,
            waker: waker.unwrap_or_default(),
            parts: parts.into(),
            chunk_bytes: (size / 64).clamp(SMALLEST_CHUNK_BYTES, 512 << 10),
            milestone,
        };
        Body::from_stream(stream::unfold(transfer, async |mut transfer| {
            Some((Ok::<_, Infallible>(transfer.next_chunk().await?), transfer))
        }))
    }
}

/// One response. It gives up its place in the queue when it is dropped.
struct OutgoingFile {
    registry: Arc<Registry>,
    boots: Arc<Boots>,
    client: Ipv4Addr,
    waited: Duration,
    queue: Arc<Mutex<SendQueue>>,
    id: Option<TransferId>,
    waker: Arc<Notify>,
    parts: VecDeque<Bytes>,
    chunk_bytes: usize,
    milestone: Option<Milestone>,
}

impl OutgoingFile {
    fn turn(&self) -> Turn {
        self.id.map_or(Turn::Send, |id| self.queue.lock().admission.turn(id))
    }

    async fn next_chunk(&mut self) -> Option<Bytes> {
        let waker = self.waker.clone();
        // This is made before the look at the turn, so that no wake-up falls between the two.
        let woken = waker.notified();
        if self.turn() == Turn::Wait && timeout(TRICKLE_PERIOD, woken).await.is_err() {
            self.note_wait();
        }
        while self.parts.front()?.is_empty() {
            self.parts.pop_front();
        }
        let most = match self.turn() {
            Turn::Send => self.chunk_bytes,
            Turn::Trial => SMALLEST_CHUNK_BYTES,
            Turn::Wait => TRICKLE_BYTES,
        };
        let part = self.parts.front_mut()?;
        let chunk = part.split_to(most.min(part.len()));
        if let Some(milestone) = self.milestone.filter(|_| self.parts.iter().all(Bytes::is_empty))
            && let Some(boot) = self.registry.boot_at(self.client)
        {
            self.boots.set_milestone(boot.number, milestone);
        }
        let mut queue = self.queue.lock();
        let now = Instant::now();
        queue.admission.sent(self.id, chunk.len() as u64, now);
        queue.wake_admitted(now);
        Some(chunk)
    }

    /// A note each minute keeps the boot from being shown as stalled.
    fn note_wait(&mut self) {
        self.waited += TRICKLE_PERIOD;
        let seconds = self.waited.as_secs();
        if seconds.is_multiple_of(60)
            && let Some(boot) = self.registry.boot_at(self.client)
        {
            let detail = format!("has waited {seconds} s for its turn on the head's link");
            let boots = self.boots.clone();
            tokio::spawn(async move { boots.note(boot, detail).await });
        }
    }
}

impl Drop for OutgoingFile {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            let mut queue = self.queue.lock();
            queue.admission.leave(id);
            queue.wakers.remove(&id);
            queue.wake_admitted(Instant::now());
        }
    }
}
