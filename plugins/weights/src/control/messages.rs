//! What ranks and the coordinator say to each other, in the order in which they say it.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::fabric::{Provider, Region};
use crate::layout::Inventory;
use crate::rank::Rank;
use crate::schedule::{Links, TensorTable};
use crate::tensor::Tensor;

#[derive(Debug, Serialize, Deserialize)]
pub struct Join {
    pub rank: Rank,
    /// The number of ranks on this rank's side.
    pub ranks: u32,
    /// The providers that the rank can use, best first.
    pub providers: Vec<Provider>,
    /// A receiver's inventory is empty here, since it may depend on what the senders have.
    pub inventory: Inventory,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Destination {
    pub address: Vec<u8>,
    /// The doorbell: one byte, to which each sender writes once all its other writes have been
    /// delivered.
    pub bell: Region,
    /// The regions are indexed by buffer, and then by tensor. Version 1 goes to the first buffer.
    pub buffers: Vec<Vec<Region>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum RankMessage {
    Join(Join),
    /// The name of a sender's NIC.
    Nic(String),
    Registered(Inventory, Destination),
    Planned {
        /// The bytes that the sender writes to each receiver in every version.
        bytes: Vec<u64>,
        shared_blocks: Vec<u32>,
    },
    /// A sender has the next version, with its peak in each of its shared blocks.
    Ready(Vec<u32>),
    /// Nothing reads this receiver's next buffer any more.
    Open,
    /// A sender's own thread is still at work. Heartbeats cannot show that, as another thread sends
    /// them.
    Working,
    /// All writes from or to this rank have landed.
    Finished,
    Leave,
    Abort(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Welcome {
    pub provider: Provider,
    /// The number of ranks on the other side.
    pub peers: u32,
    /// The address at which other machines reach the coordinator's machine.
    pub host: Option<IpAddr>,
    /// The senders' whole tensors. Only receivers get them.
    pub catalogue: Vec<Tensor>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct JobPlan {
    pub senders: TensorTable,
    pub receivers: TensorTable,
    pub links: Links,
    pub destinations: Vec<Destination>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum CoordinatorMessage {
    Welcome(Welcome),
    /// Gives the senders all that they need to compute the schedule.
    Plan(JobPlan),
    /// Planning is over. A receiver learns how many bytes each sender writes to it in every
    /// version.
    Start(Vec<u64>),
    /// Tells the receivers that all senders have the next version.
    Offer,
    /// Writing may begin. A sender learns the peak over all senders in each of its shared blocks.
    Go(Vec<u32>),
    /// Every receiver has the whole version.
    Done,
    /// Sender 0 has left between two versions.
    Ended,
    Failed(String),
}

/// Returns the immediate value that a write to a receiver's doorbell carries.
pub fn immediate(sender: u32, version: u64) -> u32 {
    (version as u32) << 16 | sender
}

/// Returns the sender of a write to the doorbell, if that write belongs to `version`.
pub fn sender_of(value: u32, version: u64) -> Option<usize> {
    let sender = value & 0xffff;
    (value == immediate(sender, version)).then_some(sender as usize)
}
