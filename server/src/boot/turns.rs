//! Sends large files in turn, over each of the head's links.

use std::collections::{HashMap, VecDeque};
use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::body::Body;
use bytes::Bytes;
use futures_util::stream;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::admission::{Admission, Cargo, Ticket};
use crate::Head;
use crate::fleet::Milestone;
use crate::http::Peer;
use crate::store::boots;

/// A smaller answer is not worth a wait.
const SMALL_BYTES: usize = 128 << 10;
/// Loaders give up on silence, not on slowness. So one that waits gets a packet of its file this
/// often, and needs no other way to wait.
const TRICKLE_PERIOD: Duration = Duration::from_secs(4);
const TRICKLE_BYTES: usize = 512;

struct Gate {
    admission: Admission,
    calls: HashMap<Ticket, oneshot::Sender<()>>,
}

/// By the head's own address.
#[derive(Default)]
pub struct Gates(Mutex<HashMap<Ipv4Addr, Arc<Mutex<Gate>>>>);

/// Gives up its place when it is dropped.
struct Sending {
    head: Arc<Head>,
    client: Ipv4Addr,
    waited: Duration,
    gate: Arc<Mutex<Gate>>,
    ticket: Option<Ticket>,
    call: Option<oneshot::Receiver<()>>,
    parts: VecDeque<Bytes>,
    chunk_bytes: usize,
    milestone: Option<Milestone>,
}

fn lock<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Head {
    /// The parts, joined. With no `cargo` they go at once. The `milestone` is reached with the last.
    pub(super) fn send_in_turn(
        self: &Arc<Self>,
        peer: Peer,
        parts: Vec<Bytes>,
        cargo: Option<Cargo>,
        milestone: Option<Milestone>,
    ) -> Body {
        let (now, size) = (Instant::now(), parts.iter().map(Bytes::len).sum::<usize>());
        let new_gate = || Gate { admission: Admission::new(now), calls: HashMap::new() };
        let gate = lock(&self.gates.0)
            .entry(peer.local)
            .or_insert_with(|| Mutex::new(new_gate()).into())
            .clone();
        let (ticket, call) = (cargo.filter(|_| size > SMALL_BYTES))
            .map(|cargo| {
                let (mut gate, (caller, call)) = (lock(&gate), oneshot::channel());
                let ticket = gate.admission.join(peer.remote, cargo, now);
                gate.calls.insert(ticket, caller);
                gate.call_next(now);
                (ticket, call)
            })
            .unzip();
        let chunk_bytes = (size / 64).clamp(16 << 10, 512 << 10);
        let sending = Sending {
            head: self.clone(),
            client: peer.remote,
            waited: Duration::ZERO,
            gate,
            ticket,
            call,
            parts: parts.into(),
            chunk_bytes,
            milestone,
        };
        Body::from_stream(stream::unfold(sending, async |mut sending| {
            Some((Ok::<_, Infallible>(sending.next_chunk().await?), sending))
        }))
    }
}

impl Gate {
    fn call_next(&mut self, now: Instant) {
        for ticket in self.admission.admit(now) {
            self.calls.remove(&ticket).map(|caller| caller.send(()));
        }
    }
}

impl Sending {
    async fn next_chunk(&mut self) -> Option<Bytes> {
        if let Some(call) = &mut self.call {
            match timeout(TRICKLE_PERIOD, call).await {
                Ok(_) => self.call = None,
                Err(_) => self.note_wait(),
            }
        }
        while self.parts.front()?.is_empty() {
            self.parts.pop_front();
        }
        let most = if self.call.is_some() { TRICKLE_BYTES } else { self.chunk_bytes };
        let part = self.parts.front_mut()?;
        let chunk = part.split_to(most.min(part.len()));
        if let Some(milestone) = self.milestone.filter(|_| self.parts.iter().all(Bytes::is_empty))
            && let Some((_, boot)) = self.head.roster.boot_at(self.client)
        {
            drop(
                self.head
                    .store
                    .run(move |database| boots::set_milestone(database, boot, milestone)),
            );
        }
        let (mut gate, now) = (lock(&self.gate), Instant::now());
        gate.admission.sent(self.ticket, chunk.len() as u64, now);
        gate.call_next(now);
        Some(chunk)
    }

    /// A note each minute keeps the boot from being shown as stalled.
    fn note_wait(&mut self) {
        self.waited += TRICKLE_PERIOD;
        let seconds = self.waited.as_secs();
        if let (0, Some((_, boot))) = (seconds % 60, self.head.roster.boot_at(self.client)) {
            let detail = format!("has waited {seconds} s for its turn on the head's link");
            let head = self.head.clone();
            tokio::spawn(async move { head.note(boot, detail).await });
        }
    }
}

impl Drop for Sending {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            let mut gate = lock(&self.gate);
            gate.admission.leave(ticket);
            gate.calls.remove(&ticket);
            gate.call_next(Instant::now());
        }
    }
}
