//! Takes in one version. One thread polls the network, while others unpack the batches that land.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use parking_lot::Mutex;

use crate::control::CoordinatorClient;
use crate::control::messages::sender_of;
use crate::fabric::{Completion, Endpoint};
use crate::inbox::{Damaged, Inbox};
use crate::memory::Memory;
use crate::rank::Side;
use crate::seal::BatchId;
use crate::tensor::Tensor;
use crate::threads::worker_count;

pub const POLL_TIMEOUT: Duration = Duration::from_millis(50);
/// Polling pauses while this many batches wait to be unpacked. On `tcp` that holds the senders back,
/// and so bounds the memory that the inbox takes.
const MAX_BACKLOG: usize = 64;

pub struct Arrival<'a> {
    pub version: u64,
    pub inbox: &'a Inbox,
    pub tensors: &'a [Tensor],
    /// The memory of each tensor.
    pub buffer: &'a [Memory],
}

impl Arrival<'_> {
    /// Returns once every batch has been checked and is in the buffer.
    pub fn run(&self, client: &mut CoordinatorClient, endpoint: &mut Endpoint) -> Result<()> {
        let (queue, queued) = mpsc::channel();
        let queued = Mutex::new(queued);
        thread::scope(|scope| {
            // The workers end when this closure drops its ends of the two channels.
            let queue = queue;
            let (report, outcomes) = mpsc::channel();
            for report in vec![report; worker_count()] {
                let queued = &queued;
                thread::Builder::new().spawn_scoped(scope, move || -> Option<()> {
                    let mut scratch = Vec::new();
                    loop {
                        let id = queued.lock().recv().ok()?;
                        report.send(self.unpack(id, &mut scratch)).ok()?;
                    }
                })?;
            }
            self.poll(client, endpoint, &queue, &outcomes)
        })
    }

    fn unpack(&self, id: BatchId, scratch: &mut Vec<u8>) -> Result<()> {
        self.inbox.unpack(id, self.buffer, scratch).map_err(|Damaged { tensor }| {
            anyhow!(
                "version {} fails its checksum at tensor {:?}; it was changed on its way from {}",
                self.version,
                self.tensors[tensor].name,
                Side::Sender.rank(id.sender as u32)
            )
        })
    }

    /// A sender rings the doorbell once for each of its batches, in their order. This wait has no
    /// deadline, because the sender notices if its writes are stuck.
    fn poll(
        &self,
        client: &mut CoordinatorClient,
        endpoint: &mut Endpoint,
        queue: &mpsc::Sender<BatchId>,
        outcomes: &mpsc::Receiver<Result<()>>,
    ) -> Result<()> {
        let version = self.version;
        let receiver = client.rank.number as usize;
        let mut due = Vec::from_iter(self.inbox.batch_counts().into_iter().map(|count| 0..count));
        let mut unlanded: usize = due.iter().map(ExactSizeIterator::len).sum();
        let mut backlog = 0;
        let mut completions = Vec::new();
        while unlanded + backlog > 0 {
            if backlog < MAX_BACKLOG {
                let max_wait = if unlanded > 0 { POLL_TIMEOUT } else { Duration::ZERO };
                endpoint.poll(max_wait, &mut completions)?;
            }
            for completion in completions.drain(..) {
                let sender = match completion {
                    Completion::Landed(value) => sender_of(value, version),
                    Completion::Failed(_, cause) => bail!("a write to it failed: {cause}"),
                    Completion::Delivered(_) => None,
                };
                let next = sender.and_then(|sender| Some((sender, due.get_mut(sender)?.next()?)));
                let (sender, number) =
                    next.context("it got a write that is not in the schedule")?;
                queue.send(BatchId { version, sender, receiver, number })?;
                unlanded -= 1;
                backlog += 1;
            }
            let must_wait = unlanded == 0 || backlog >= MAX_BACKLOG;
            let first = must_wait.then(|| outcomes.recv_timeout(POLL_TIMEOUT).ok()).flatten();
            for outcome in first.into_iter().chain(outcomes.try_iter()) {
                outcome?;
                backlog -= 1;
                client.report_progress()?;
            }
            client.check_interrupt()?;
            client.check()?;
        }
        Ok(())
    }
}
