//! Carries out a sender's plan. While the network drains some slots, the next one is filled.
//!
//! Once all of a receiver's bytes have been delivered, one last write with an immediate value rings
//! its doorbell. The other writes carry no such value, because libfabric 1.17's `tcp;ofi_rxm`
//! crashes the receiver if a sender dies in the middle of a write that does.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use crate::control::messages::Destination;
use crate::fabric::{Completion, Endpoint, Peer, Region, Registration, Span};
use crate::memory::Staging;
use crate::rank::{self, Rank, Side};
use crate::schedule::SendPlan;
use crate::stage::stage;

const POLL_TIMEOUT: Duration = Duration::from_millis(50);
/// A provider that refuses a write, as it does while it connects, may wake nobody when it can.
const RETRY: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, PartialEq)]
enum Doorbell {
    Due,
    Posted,
    Delivered,
}

/// The state of the writes to one receiver.
struct Lane {
    peer: Peer,
    buffers: Vec<Vec<Region>>,
    doorbell_region: Region,
    bytes: u64,
    /// This field and the next two start afresh in each version.
    doorbell: Doorbell,
    staged_batches: usize,
    staged_bytes: u64,
    busy_slots: usize,
    /// The slots with writes that the provider has yet to take.
    queue: VecDeque<usize>,
    last_progress: Instant,
}

impl Lane {
    fn is_drained(&self) -> bool {
        self.staged_bytes == self.bytes && self.busy_slots == 0
    }
}

#[derive(Default)]
struct StagingSlot {
    lane: usize,
    spans: Vec<Span>,
    posted_spans: usize,
    posted_bytes: usize,
    undelivered_writes: u64,
}

/// One version's input.
pub struct VersionInput<'a> {
    pub version: u64,
    pub immediate: u32,
    pub tensors: &'a [&'a [u8]],
    pub peaks: &'a [u32],
}

pub struct Pipeline {
    endpoint: Endpoint,
    pub send_plan: SendPlan,
    staging: Staging,
    source: Registration,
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
        send_plan: SendPlan,
        destinations: Vec<Destination>,
        sender: u32,
        staging_bytes: u64,
    ) -> Result<Self> {
        let slots = send_plan.slots(staging_bytes)?;
        let staging = Staging::new(slots, send_plan.slot_bytes as usize)?;
        let source = endpoint.register_source(staging.memory())?;
        let mut lanes = Vec::new();
        for (Destination { address, bell, buffers }, batches) in
            destinations.into_iter().zip(&send_plan.batches)
        {
            lanes.push(Lane {
                peer: endpoint.add_peer(&address).context(receiver(lanes.len()))?,
                buffers,
                doorbell_region: bell,
                doorbell: Doorbell::Delivered,
                bytes: batches.iter().map(|batch| batch.bytes).sum(),
                staged_batches: 0,
                staged_bytes: 0,
                busy_slots: 0,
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
            first_lane: sender as usize % lanes.len(),
            lanes,
            slots: (0..slots).map(|_| StagingSlot::default()).collect(),
            free_slots: (0..slots).rev().collect(),
            // A slow receiver must not take every slot.
            slots_per_lane: slots.div_ceil(used_lanes.max(1)).max(2),
        })
    }

    /// Returns the bytes that each receiver gets in every version.
    pub fn bytes(&self) -> Vec<u64> {
        self.lanes.iter().map(|lane| lane.bytes).collect()
    }

    /// Returns when every write has been delivered. An error from `watch` ends it early.
    pub fn run(
        &mut self,
        input: &VersionInput,
        timeout: Duration,
        mut watch: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        for lane in self.lanes.iter_mut().filter(|lane| lane.bytes > 0) {
            lane.doorbell = Doorbell::Due;
            lane.staged_batches = 0;
            lane.staged_bytes = 0;
        }
        let mut completions = Vec::new();
        let mut last_watch = Instant::now();
        while self.lanes.iter().any(|lane| lane.doorbell != Doorbell::Delivered) {
            let staged = self.stage_next(input);
            let max_wait =
                if self.post()? & self.ring(input.immediate)? { POLL_TIMEOUT } else { RETRY };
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
    fn stage_next(&mut self, input: &VersionInput) -> bool {
        let Some(&number) = self.free_slots.last() else { return false };
        let order = (self.first_lane..self.lanes.len()).chain(0..self.first_lane);
        let waiting = order.filter(|&lane| {
            let Lane { staged_bytes, bytes, busy_slots, .. } = self.lanes[lane];
            staged_bytes < bytes && busy_slots < self.slots_per_lane
        });
        let share = |&at: &usize| self.lanes[at].staged_bytes as f64 / self.lanes[at].bytes as f64;
        let Some(chosen) = waiting.min_by(|a, b| share(a).total_cmp(&share(b))) else {
            return false;
        };
        let batch = &self.send_plan.batches[chosen][self.lanes[chosen].staged_batches];
        stage(&self.send_plan, batch, input.tensors, input.peaks, self.staging.slot(number));

        let writes = batch.extent_count.div_ceil(self.endpoint.max_spans as u64);
        let lane = &mut self.lanes[chosen];
        let slot = &mut self.slots[number];
        let regions = &lane.buffers[(input.version - 1) as usize % lane.buffers.len()];
        slot.spans.clear();
        slot.spans.extend(batch.extents().map(|extent| {
            let Region(start, key) = regions[extent.tensor as usize];
            Span { address: start.wrapping_add(extent.offset), length: extent.bytes as usize, key }
        }));
        slot.lane = chosen;
        slot.undelivered_writes = writes;
        slot.posted_spans = 0;
        slot.posted_bytes = 0;
        if lane.busy_slots == 0 {
            lane.last_progress = Instant::now();
        }
        lane.staged_batches += 1;
        lane.staged_bytes += batch.bytes;
        lane.busy_slots += 1;
        lane.queue.push_back(number);
        self.free_slots.pop();
        true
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

    /// Rings the doorbell of each drained lane. Returns whether the provider took all those writes.
    fn ring(&mut self, immediate: u32) -> Result<bool> {
        let mut took_all = true;
        let lanes = self.lanes.iter_mut().enumerate();
        for (number, lane) in
            lanes.filter(|(_, lane)| lane.doorbell == Doorbell::Due && lane.is_drained())
        {
            let Region(address, key) = lane.doorbell_region;
            let to = &[Span { address, length: 1, key }];
            let tag = self.slots.len() + number;
            let posted =
                self.endpoint.write((self.source, 0..1), (lane.peer, to), Some(immediate), tag);
            match posted.with_context(|| format!("a write to {} failed", receiver(number)))? {
                true => lane.doorbell = Doorbell::Posted,
                false => took_all = false,
            }
        }
        Ok(took_all)
    }

    /// A write's tag is the number of its slot. A doorbell's is that of its lane, plus the number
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
            self.lanes[lane].doorbell = Doorbell::Delivered;
            return Ok(());
        }
        let slot = &mut self.slots[number];
        let lane = &mut self.lanes[slot.lane];
        lane.last_progress = now;
        slot.undelivered_writes =
            slot.undelivered_writes.checked_sub(1).context("a stray completion")?;
        if slot.undelivered_writes == 0 {
            lane.busy_slots -= 1;
            self.free_slots.push(number);
        }
        Ok(())
    }

    fn check_progress(&self, now: Instant, timeout: Duration) -> Result<()> {
        let is_stuck = |lane: &Lane| {
            let has_writes =
                lane.busy_slots > 0 || lane.is_drained() && lane.doorbell != Doorbell::Delivered;
            has_writes && now - lane.last_progress > timeout
        };
        let stuck = (0..self.lanes.len()).filter(|&lane| is_stuck(&self.lanes[lane]));
        let stuck = rank::list(stuck.map(receiver));
        ensure!(stuck.is_empty(), "no write has reached {stuck} for {timeout:?}");
        Ok(())
    }
}
