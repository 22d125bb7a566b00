//! What ranks and the coordinator say to each other, in the order in which they say it.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::copies::Checksum;
use crate::fabric::{Provider, Region};
use crate::layout::Inventory;
use crate::rank::Rank;
use crate::schedule::{Links, TensorTable};
use crate::seal::JobSecret;
use crate::tensor::Tensor;

#[derive(Debug, Serialize, Deserialize)]
pub struct Join {
    pub rank: Rank,
    /// The number of ranks on this rank's side.
    pub ranks: u32,
    /// The providers that the rank can use, best first.
    pub providers: Vec<Provider>,
    /// Why none of them is RDMA, with the remedy.
    pub without_rdma: Option<String>,
    /// A receiver's inventory is empty here, since it may depend on what the senders have.
    pub inventory: Inventory,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Destination {
    pub address: Vec<u8>,
    /// The doorbell: one byte, to which a sender writes after each of its batches.
    pub bell: Region,
    pub inbox: Region,
    /// Where each sender's batches begin in the inbox.
    pub inbox_starts: Vec<u64>,
    /// The regions are indexed by buffer, and then by tensor. Version 1 goes to the first buffer.
    /// There are none if the values go to the inbox.
    pub buffers: Vec<Vec<Region>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum RankMessage {
    Join(Join),
    Sends {
        nic: String,
        /// The sender's limit for one batch.
        batch_bytes: u64,
    },
    /// What a receiver holds.
    Holds(Inventory),
    Planned {
        /// The bytes that the sender writes to each receiver in every version.
        bytes: Vec<u64>,
        shared_blocks: Vec<u32>,
    },
    /// A receiver has planned, and has registered its memory.
    Registered(Destination),
    /// A sender has the next version.
    Ready {
        /// Its peak in each of its shared blocks.
        peaks: Vec<u32>,
        /// The checksum of each of its tensors that another sender holds too.
        copies: Vec<Checksum>,
    },
    /// Nothing reads this receiver's next buffer any more.
    Open,
    /// A rank's own thread is still at work. Heartbeats cannot show that, as another thread sends
    /// them.
    Working,
    /// A sender's writes have all landed, or a receiver has checked and stored all of the version.
    Finished,
    Leave,
    Abort(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Welcome {
    pub provider: Provider,
    /// The first rank that has no RDMA, and its reason.
    pub without_rdma: Option<String>,
    pub secret: JobSecret,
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
    /// Each sender's limit for one batch.
    pub batch_bytes: Vec<u64>,
    pub receiver_count: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum CoordinatorMessage {
    Welcome(Welcome),
    /// Gives each rank all that it needs to compute the schedule.
    Plan(JobPlan),
    /// Planning is over. The senders learn where to write.
    WriteTo(Vec<Destination>),
    /// Planning is over. A receiver learns how many bytes each sender writes to it in every
    /// version.
    Expect(Vec<u64>),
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
