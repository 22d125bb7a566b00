//! Names the ranks of a job.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The limit for either side, because a write's immediate value has 16 bits for its sender.
pub const MAX_RANKS: u32 = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Side {
    Sender,
    Receiver,
}

impl Side {
    pub fn rank(self, number: u32) -> Rank {
        Rank { side: self, number }
    }
}

impl fmt::Display for Side {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Sender => "sender",
            Self::Receiver => "receiver",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Rank {
    pub side: Side,
    pub number: u32,
}

impl Rank {
    /// The coordinator runs in this rank's process.
    pub const HOST: Self = Self { side: Side::Sender, number: 0 };
}

impl fmt::Display for Rank {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} {}", self.side, self.number)
    }
}

/// Names the first few ranks, and counts the rest.
pub fn list(ranks: impl IntoIterator<Item = Rank>) -> String {
    let mut ranks = ranks.into_iter();
    let named = Vec::from_iter(ranks.by_ref().take(8).map(|rank| rank.to_string())).join(", ");
    match ranks.count() {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}
