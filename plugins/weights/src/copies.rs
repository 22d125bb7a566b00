//! Checks that senders which should hold the same values do.
//!
//! The schedule takes each piece from whichever holder's link is free. If the holders differed, a
//! receiver would get a mixture of them.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::thread;

use anyhow::{Result, bail, ensure};
use rigboot_formats::Hex;
use twox_hash::XxHash3_128;

use crate::rank::Side::Sender;
use crate::threads::worker_count;

pub type Checksum = Hex<16>;

/// A tensor, or a shard of one, that several senders hold and some receiver takes.
pub struct Copies {
    pub name: String,
    pub is_shard: bool,
    /// Each holder's rank, and the tensor's index in that rank's inventory.
    pub holders: Vec<(u32, u32)>,
}

/// Returns the indices of the tensors whose checksums this sender reports, in that order.
pub fn held_by(copies: &[Copies], sender: u32) -> Vec<usize> {
    let holders = copies.iter().flat_map(|copies| &copies.holders);
    holders.filter(|(rank, _)| *rank == sender).map(|&(_, index)| index as usize).collect()
}

/// Calls `progress` after each tensor. An error from it ends the work.
pub fn checksums(
    tensors: &[&[u8]],
    mut progress: impl FnMut() -> Result<()>,
) -> Result<Vec<Checksum>> {
    let next = AtomicUsize::new(0);
    thread::scope(|scope| {
        let (report, reports) = mpsc::channel();
        for report in vec![report; worker_count().min(tensors.len())] {
            let next = &next;
            thread::Builder::new().spawn_scoped(scope, move || -> Option<()> {
                loop {
                    let index = next.fetch_add(1, Ordering::Relaxed);
                    report.send((index, XxHash3_128::oneshot(tensors.get(index)?))).ok()?;
                }
            })?;
        }
        let mut checksums = vec![Hex([0; 16]); tensors.len()];
        for (index, checksum) in reports {
            checksums[index] = Hex(checksum.to_le_bytes());
            progress()?;
        }
        Ok(checksums)
    })
}

/// Fails by the name of the first tensor whose holders differ. `reported` is indexed by sender.
pub fn compare(copies: &[Copies], reported: &[Vec<Checksum>]) -> Result<()> {
    let mut reported = Vec::from_iter(reported.iter().map(|checksums| checksums.iter()));
    for Copies { name, is_shard, holders } in copies {
        let mut first = None;
        for &(rank, _) in holders {
            let sender = Sender.rank(rank);
            let Some(checksum) = reported.get_mut(rank as usize).and_then(Iterator::next) else {
                bail!("{sender} has planned for another job");
            };
            let (first_sender, wanted) = *first.get_or_insert((sender, checksum));
            let remedy = match is_shard {
                true => "check `shards` in the senders' layout",
                false => {
                    "if they hold shards of it, give it a rule with `shard` in the senders' \
                     layout, and otherwise let only one of them send it"
                }
            };
            ensure!(
                checksum == wanted,
                "tensor {name:?}: {first_sender} and {sender} should hold the same values, \
                 but they differ; {remedy}"
            );
        }
    }
    Ok(())
}
