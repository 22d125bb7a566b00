//! Carries out a sender's plan. While the network drains some slots, the next one is filled.
//!
//! After each batch, a write of one byte with an immediate value rings the receiver's doorbell. The
//! other writes carry no such value, because libfabric 1.17's `tcp;ofi_rxm` crashes the receiver if a
//! sender dies in the middle of a write that does.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use crate::control::messages::{Destination, Welcome, immediate};
use crate::fabric::{Completion, Endpoint, Peer, Region, Registration, Span};
use crate::inbox::Route;
use crate::memory::{Memory, Staging};
use crate::rank::{self, Rank, Side};
use crate::schedule::{Batch, SendPlan, total_bytes};
use crate::seal::{BatchId, Sealer};
use crate::stage::stage;

const POLL_TIMEOUT: Duration = Duration::from_millis(50);
/// A provider that refuses a write, as it does while it connects, may wake nobody when it can.
const RETRY: Duration = Duration::from_millis(1);

/// The state of the writes to one receiver.
struct Lane {
    peer: Peer,
    destination: Destination,
    bytes: u64,
    batches: usize,
    progress: LaneProgress,
    /// The numbers of the batches that are in a slot.
    undelivered: BTreeSet<usize>,
    /// The slots with writes that the provider has yet to take.
    queue: VecDeque<usize>,
    last_progress: Instant,
}

/// How far a lane has come in the present version.
#[derive(Default)]
struct LaneProgress {
    staged_batches: usize,
    staged_bytes: u64,
    /// The room that the staged batches take in the receiver's inbox.
    inbox_bytes: u64,
    posted_rings: usize,
    delivered_rings: usize,
}

impl Lane {
    fn has_writes(&self) -> bool {
        !self.undelivered.is_empty() || self.progress.delivered_rings < self.progress.staged_batches
    }

    fn is_done(&self) -> bool {
        self.progress.staged_batches == self.batches && !self.has_writes()
    }

    /// Returns the number of batches that are sure to land before a ring that is posted now.
    fn batches_to_ring(&self, keeps_order: bool) -> usize {
        match keeps_order {
            true => self.progress.staged_batches - self.queue.len(),
            false => self.undelivered.first().copied().unwrap_or(self.progress.staged_batches),
        }
    }

    /// Lists where the lane's next batch goes, in the order of its bytes.
    fn address(&mut self, id: BatchId, batch: &Batch, spans: &mut Vec<Span>) {
        let Destination { inbox: Region(inbox, key), inbox_starts, buffers, .. } =
            &self.destination;
        let route = Route::to(buffers);
        spans.clear();
        if route == Route::Direct {
            let regions = &buffers[(id.version - 1) as usize % buffers.len()];
            spans.extend(batch.extents().map(|extent| {
                let Region(start, key) = regions[extent.tensor as usize];
                let address = start.wrapping_add(extent.offset);
                Span { address, length: extent.bytes as usize, key }
            }));
        }
        let start = inbox.wrapping_add(inbox_starts[id.sender]);
        let length = route.inbox_bytes(batch);
        let address = start.wrapping_add(self.progress.inbox_bytes);
        spans.push(Span { address, length, key: *key });
        self.progress.inbox_bytes += length as u64;
    }
}

#[derive(Default)]
struct StagingSlot {
    lane: usize,
    batch: usize,
    spans: Vec<Span>,
    posted_spans: usize,
    posted_bytes: usize,
    undelivered_writes: u64,
}

/// One version's input.
pub struct VersionInput<'a> {
    pub version: u64,
    pub tensors: &'a [&'a [u8]],
    pub peaks: &'a [u32],
}

pub struct Pipeline {
    endpoint: Endpoint,
    pub send_plan: SendPlan,
    staging: Staging,
    source: Registration,
    /// The byte that is written to doorbells.
    ring_source: Registration,
    sender: u32,
    sealer: Sealer,
    keeps_order: bool,
    lanes: Vec<Lane>,
    /// Senders begin at different receivers.
    first_lane: usize,
    slots: Vec<StagingSlot>,
    free_slots: Vec<usize>,
    slots_per_lane: usize,
}

fn receiver(lane: usize) -> Rank {
    Side::Receiver.rank(lane as u32)
}

impl Pipeline {
    pub fn new(
        mut endpoint: Endpoint,
        welcome: &Welcome,
        send_plan: SendPlan,
        destinations: Vec<Destination>,
        sender: u32,
        staging_bytes: u64,
    ) -> Result<Self> {
        let slots = send_plan.slots(staging_bytes)?;
        let staging = Staging::new(slots, send_plan.slot_bytes as usize)?;
        let source = endpoint.register_source(staging.memory())?;
        let ring_source = endpoint.register_source(&Memory::zeroed(1)?)?;
        let mut lanes = Vec::new();
        for (destination, batches) in destinations.into_iter().zip(&send_plan.batches) {
            lanes.push(Lane {
                peer: endpoint.add_peer(&destination.address).context(receiver(lanes.len()))?,
                destination,
                bytes: total_bytes(batches),
                batches: batches.len(),
                progress: LaneProgress::default(),
                undelivered: BTreeSet::new(),
                queue: VecDeque::new(),
                last_progress: Instant::now(),
            });
        }
        let used_lanes = lanes.iter().filter(|lane| lane.bytes > 0).count();
        Ok(Self {
            endpoint,
            send_plan,
            staging,
            source,
            ring_source,
            sender,
            sealer: Sealer::new(welcome.secret, welcome.provider),
            keeps_order: welcome.provider.keeps_order(),
            first_lane: sender as usize % lanes.len(),
            lanes,
            slots: (0..slots).map(|_| StagingSlot::default()).collect(),
            free_slots: (0..slots).rev().collect(),
            // A slow receiver must not take every slot.
            slots_per_lane: slots.div_ceil(used_lanes.max(1)).max(2),
        })
    }

    /// Returns when every write has been delivered. An error from `watch` ends it early.
    pub fn run(
        &mut self,
        input: &VersionInput,
        timeout: Duration,
        mut watch: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        self.lanes.iter_mut().for_each(|lane| lane.progress = LaneProgress::default());
        let immediate = immediate(self.sender, input.version);
        let mut completions = Vec::new();
        let mut last_watch = Instant::now();
        while !self.lanes.iter().all(Lane::is_done) {
            let staged = self.stage_next(input)?;
            let max_wait = if self.post()? & self.ring(immediate)? { POLL_TIMEOUT } else { RETRY };
            self.endpoint.poll(if staged { Duration::ZERO } else { max_wait }, &mut completions)?;
            let now = Instant::now();
            completions.drain(..).try_for_each(|completion| self.complete(completion, now))?;
            if now - last_watch >= POLL_TIMEOUT {
                last_watch = now;
                watch()?;
                self.check_progress(now, timeout)?;
            }
        }
        Ok(())
    }

    /// Serves the lane that is furthest behind, so that all end together.
    fn stage_next(&mut self, input: &VersionInput) -> Result<bool> {
        let Some(&number) = self.free_slots.last() else { return Ok(false) };
        let order = (self.first_lane..self.lanes.len()).chain(0..self.first_lane);
        let waiting = order.filter(|&lane| {
            let Lane { progress, batches, undelivered, .. } = &self.lanes[lane];
            progress.staged_batches < *batches && undelivered.len() < self.slots_per_lane
        });
        let share =
            |&at: &usize| self.lanes[at].progress.staged_bytes as f64 / self.lanes[at].bytes as f64;
        let Some(chosen) = waiting.min_by(|a, b| share(a).total_cmp(&share(b))) else {
            return Ok(false);
        };
        let lane = &mut self.lanes[chosen];
        let id = BatchId {
            version: input.version,
            sender: self.sender as usize,
            receiver: chosen,
            number: lane.progress.staged_batches,
        };
        let batch = &self.send_plan.batches[chosen][id.number];
        let bytes = &mut self.staging.slot(number)[..batch.sealed_bytes()];
        stage(&self.send_plan, batch, input.tensors, input.peaks, bytes);
        self.sealer.seal(id, bytes)?;

        let slot = &mut self.slots[number];
        lane.address(id, batch, &mut slot.spans);
        slot.lane = chosen;
        slot.batch = id.number;
        slot.undelivered_writes = slot.spans.len().div_ceil(self.endpoint.max_spans) as u64;
        slot.posted_spans = 0;
        slot.posted_bytes = 0;
        if !lane.has_writes() {
            lane.last_progress = Instant::now();
        }
        lane.progress.staged_batches += 1;
        lane.progress.staged_bytes += batch.bytes;
        lane.undelivered.insert(id.number);
        lane.queue.push_back(number);
        self.free_slots.pop();
        Ok(true)
    }

    /// Gives the provider a write from each lane in turn. Returns whether it took them all.
    fn post(&mut self) -> Result<bool> {
        let order = (self.first_lane..self.lanes.len()).chain(0..self.first_lane);
        let mut turns = VecDeque::from_iter(order.filter(|&at| !self.lanes[at].queue.is_empty()));
        let mut took_all = true;
        while let Some(turn) = turns.pop_front() {
            let lane = &mut self.lanes[turn];
            let Some(&number) = lane.queue.front() else { continue };
            let slot = &mut self.slots[number];
            let spans = &slot.spans[slot.posted_spans..];
            let spans = &spans[..spans.len().min(self.endpoint.max_spans)];
            let start = self.staging.offset_of(number) + slot.posted_bytes;
            let bytes = start..start + spans.iter().map(|span| span.length).sum::<usize>();
            let posted =
                self.endpoint.write((self.source, bytes.clone()), (lane.peer, spans), None, number);
            if !posted.with_context(|| format!("a write to {} failed", receiver(turn)))? {
                took_all = false;
                continue;
            }
            slot.posted_spans += spans.len();
            slot.posted_bytes += bytes.len();
            if slot.posted_spans == slot.spans.len() {
                lane.queue.pop_front();
            }
            turns.push_back(turn);
            // The lane that was served last goes last next time, or short queues would starve some
            // lanes.
            self.first_lane = (turn + 1) % self.send_plan.batches.len();
        }
        Ok(took_all)
    }

    /// Posts the rings that are due. Returns whether the provider took them all.
    fn ring(&mut self, immediate: u32) -> Result<bool> {
        let mut took_all = true;
        for (number, lane) in self.lanes.iter_mut().enumerate() {
            let Region(address, key) = lane.destination.bell;
            let to = (lane.peer, &[Span { address, length: 1, key }][..]);
            let tag = self.slots.len() + number;
            while lane.progress.posted_rings < lane.batches_to_ring(self.keeps_order) {
                let posted =
                    self.endpoint.write((self.ring_source, 0..1), to, Some(immediate), tag);
                if !posted.with_context(|| format!("a write to {} failed", receiver(number)))? {
                    took_all = false;
                    break;
                }
                lane.progress.posted_rings += 1;
            }
        }
        Ok(took_all)
    }

    /// A write's tag is the number of its slot. A ring's is that of its lane, plus the number
    /// of slots.
    fn complete(&mut self, completion: Completion, now: Instant) -> Result<()> {
        let number = match completion {
            Completion::Delivered(tag) => tag,
            Completion::Failed(Some(tag), cause) => {
                let lane =
                    tag.checked_sub(self.slots.len()).unwrap_or_else(|| self.slots[tag].lane);
                bail!("a write to {} failed: {cause}", receiver(lane))
            }
            Completion::Failed(None, cause) => bail!("a write failed: {cause}"),
            Completion::Landed(_) => bail!("something wrote to a sender"),
        };
        if let Some(lane) = number.checked_sub(self.slots.len()) {
            self.lanes[lane].progress.delivered_rings += 1;
            self.lanes[lane].last_progress = now;
            return Ok(());
        }
        let slot = &mut self.slots[number];
        let lane = &mut self.lanes[slot.lane];
        lane.last_progress = now;
        slot.undelivered_writes =
            slot.undelivered_writes.checked_sub(1).context("a stray completion")?;
        if slot.undelivered_writes == 0 {
            lane.undelivered.remove(&slot.batch);
            self.free_slots.push(number);
        }
        Ok(())
    }

    fn check_progress(&self, now: Instant, timeout: Duration) -> Result<()> {
        let is_stuck = |lane: &Lane| lane.has_writes() && now - lane.last_progress > timeout;
        let stuck = (0..self.lanes.len()).filter(|&lane| is_stuck(&self.lanes[lane]));
        let stuck = rank::list(stuck.map(receiver));
        ensure!(stuck.is_empty(), "no write has reached {stuck} for {timeout:?}");
        Ok(())
    }
}
