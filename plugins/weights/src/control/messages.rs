//! What ranks and the coordinator say to each other, in the order in which they say it.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::fabric::{Provider, Region};
use crate::layout::Inventory;
use crate::rank::Rank;
use crate::schedule::{Census, Links};
use crate::tensor::Tensor;

#[derive(Debug, Serialize, Deserialize)]
pub struct Join {
    pub rank: Rank,
    /// On its side.
    pub ranks: u32,
    /// Those that it can use, best first.
    pub providers: Vec<Provider>,
    /// A receiver's is empty, since it may depend on what the senders have.
    pub inventory: Inventory,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Destination {
    pub address: Vec<u8>,
    /// One byte, to which each sender writes once all its other writes have been delivered.
    pub bell: Region,
    /// By buffer, and then by tensor. Version 1 goes to the first buffer.
    pub buffers: Vec<Vec<Region>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    Join(Join),
    /// A sender's, by name.
    Nic(String),
    Registered(Inventory, Destination),
    Planned {
        /// By receiver, in each version.
        bytes: Vec<u64>,
        shared_blocks: Vec<u32>,
    },
    /// A sender has the next version, with its peak in each of its shared blocks.
    Ready(Vec<u32>),
    /// Nothing reads this receiver's next buffer any more.
    Open,
    /// A sender's own thread is still at work. Heartbeats come from another.
    Working,
    /// All writes from or to this rank have landed.
    Finished,
    Leave,
    Abort(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Welcome {
    pub provider: Provider,
    /// On the other side.
    pub peers: u32,
    /// How other machines reach the coordinator's.
    pub host: Option<IpAddr>,
    /// For receivers: the senders' whole tensors.
    pub catalogue: Vec<Tensor>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Job {
    pub senders: Census,
    pub receivers: Census,
    pub links: Links,
    pub destinations: Vec<Destination>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    Welcome(Welcome),
    /// To senders.
    Plan(Job),
    /// For a receiver, with the bytes of each version, by sender.
    Start(Vec<u64>),
    /// To receivers.
    Offer,
    /// For a sender, with the peak over all senders in each of its shared blocks.
    Go(Vec<u32>),
    /// Every receiver has the whole version.
    Done,
    /// Sender 0 has left between two versions.
    Ended,
    Failed(String),
}

/// What a write to a receiver's bell carries.
pub fn immediate(sender: u32, version: u64) -> u32 {
    (version as u32) << 16 | sender
}

/// The sender of such a write, if that belongs to `version`.
pub fn sender_of(value: u32, version: u64) -> Option<usize> {
    let sender = value & 0xffff;
    (value == immediate(sender, version)).then_some(sender as usize)
}
