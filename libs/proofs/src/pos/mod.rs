//! Proof of space, with Chia's first tables, as the manual defines it.

pub mod functions;
pub mod layout;
mod proof;
pub mod task;

use std::fmt;
use std::str::FromStr;

use anyhow::{Result, anyhow};
pub use proof::{LEAVES, Proof};
use serde::{Deserialize, Serialize};

/// This proof has one device, which stands for all of a node's cores and its RAM.
pub const SPACE_DEVICE: &str = "space";

/// K is the number of bits in an x. Each table has about 2^K entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "i64")]
pub struct K(u32);

impl K {
    pub const MIN: Self = Self(15);
    pub const MAX: Self = Self(25);

    pub fn get(self) -> u32 {
        self.0
    }

    /// Returns the number of x values, which is also the number of challenge indices.
    pub fn indices(self) -> u32 {
        1 << self.0
    }

    pub fn y_bits(self) -> u32 {
        self.0 + functions::EXTRA_BITS
    }

    /// Tables count from 1 to 7.
    pub fn metadata_bits(self, table: usize) -> u32 {
        self.0 * [1, 2, 4, 4, 3, 2, 0][table - 1]
    }
}

impl Default for K {
    fn default() -> Self {
        Self(20)
    }
}

const K_FAULT: &str = "K must be a whole number from 15 to 25";

impl TryFrom<i64> for K {
    type Error = &'static str;

    fn try_from(k: i64) -> Result<Self, Self::Error> {
        let in_range = |k: &u32| (Self::MIN.0..=Self::MAX.0).contains(k);
        u32::try_from(k).ok().filter(in_range).map(Self).ok_or(K_FAULT)
    }
}

impl FromStr for K {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        text.parse::<i64>().ok().and_then(|k| k.try_into().ok()).ok_or(anyhow!(K_FAULT))
    }
}

impl fmt::Display for K {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(out)
    }
}
