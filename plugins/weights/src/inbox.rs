//! The memory in which a receiver's batches land, and the check of each batch.
//!
//! The inbox has a place for every batch of a version, so no sender ever waits for room in it.

use anyhow::{Context, Result};

use crate::fabric::Region;
use crate::memory::{Memory, SparseMemory};
use crate::schedule::{Batch, ReceivePlan};
use crate::seal::{BatchId, Sealer, TAG_BYTES};

/// Where senders write a batch's values. Its tag always goes to the inbox.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    /// The values go straight into the tensors, and are checked there.
    Direct,
    /// The values go to the inbox, and the receiver copies them to the tensors once they are checked.
    Inbox,
}

impl Route {
    /// Returns the route to a receiver that has exposed these buffers.
    pub fn to(buffers: &[Vec<Region>]) -> Self {
        if buffers.is_empty() { Self::Inbox } else { Self::Direct }
    }

    /// Returns the room that a batch takes in the inbox.
    pub fn inbox_bytes(self, batch: &Batch) -> usize {
        match self {
            Self::Direct => TAG_BYTES,
            Self::Inbox => batch.sealed_bytes(),
        }
    }
}

pub struct Inbox {
    plan: ReceivePlan,
    route: Route,
    sealer: Sealer,
    memory: SparseMemory,
    /// A card writes to the pages that it has pinned, so those cannot be given back.
    is_pinned: bool,
    /// Where each batch lies, by sender.
    offsets: Vec<Vec<usize>>,
}

/// A batch differs from the one that its sender sealed.
pub struct Damaged {
    /// The index of the first tensor that the batch has values for.
    pub tensor: usize,
}

impl Inbox {
    pub fn new(plan: ReceivePlan, route: Route, sealer: Sealer, is_pinned: bool) -> Result<Self> {
        let mut end = 0;
        let mut place = |batch: &Batch| {
            let offset = end;
            end += route.inbox_bytes(batch);
            offset
        };
        let offsets =
            (plan.batches.iter()).map(|batches| batches.iter().map(&mut place).collect()).collect();
        let memory = SparseMemory::new(end).context("no memory for arriving weights")?;
        Ok(Self { plan, route, sealer, memory, is_pinned, offsets })
    }

    pub fn memory(&self) -> &Memory {
        self.memory.all()
    }

    /// Returns where each sender's batches begin. They follow each other without gaps.
    pub fn starts(&self) -> Vec<u64> {
        self.offsets.iter().map(|offsets| offsets.first().map_or(0, |&at| at as u64)).collect()
    }

    /// Returns the number of batches that each sender has for this receiver.
    pub fn batch_counts(&self) -> Vec<usize> {
        self.offsets.iter().map(Vec::len).collect()
    }

    /// Checks a batch that has landed, and leaves its values in `tensors`. Each batch is unpacked
    /// once in a version.
    pub fn unpack(
        &self,
        id: BatchId,
        tensors: &[Memory],
        scratch: &mut Vec<u8>,
    ) -> Result<(), Damaged> {
        let batch = &self.plan.batches[id.sender][id.number];
        let offset = self.offsets[id.sender][id.number];
        // The check is made on a copy, which the network cannot change before it is used.
        scratch.resize(batch.sealed_bytes(), 0);
        let mut unread = &mut scratch[..];
        if self.route == Route::Direct {
            for extent in batch.extents() {
                let (values, rest) = unread.split_at_mut(extent.bytes as usize);
                tensors[extent.tensor as usize].read(extent.offset as usize, values);
                unread = rest;
            }
        }
        self.memory().read(offset, unread);
        if !self.is_pinned {
            self.memory.release(offset..offset + unread.len());
        }
        let damaged = || Damaged { tensor: batch.pieces[0].to.tensor as usize };
        let mut unwritten = self.sealer.open(id, scratch).ok_or_else(damaged)?;
        if self.route == Route::Inbox {
            for extent in batch.extents() {
                let (values, rest) = unwritten.split_at(extent.bytes as usize);
                tensors[extent.tensor as usize].write(extent.offset as usize, values);
                unwritten = rest;
            }
        }
        Ok(())
    }
}
