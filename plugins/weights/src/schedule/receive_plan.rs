//! One receiver's part of the schedule.

use super::batch::{Batch, pack};
use super::{Links, Model, assign};

pub struct ReceivePlan {
    /// The batches from each sender.
    pub batches: Vec<Vec<Batch>>,
}

impl ReceivePlan {
    /// `batch_bytes` holds the limit that each sender has chosen for its batches.
    pub fn new(
        model: &Model,
        links: &Links,
        receivers: usize,
        receiver: u32,
        batch_bytes: &[u64],
    ) -> Self {
        let mut batches = Vec::from_iter(batch_bytes.iter().map(|_| Vec::new()));
        assign(model, links, receivers, |piece| {
            if piece.to.rank == receiver {
                let sender = piece.from.rank as usize;
                pack(piece, batch_bytes[sender], &mut batches[sender]);
            }
        });
        Self { batches }
    }
}
