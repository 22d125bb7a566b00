//! Chooses how a rank reaches the others: the provider, the RDMA card, and what to say about TCP.
//!
//! [`cards`] reads what the kernel knows, and libfabric lists what it offers. From those two,
//! [`spread`] and [`fallback`] decide without touching a device.

mod cards;
mod chooser;
mod fallback;
mod spread;

use std::fmt;

pub use chooser::{Chooser, Usable};

use crate::fabric::Provider;

/// What a rank has ended up with.
#[derive(Clone, Debug)]
pub struct Transport {
    pub provider: Provider,
    /// The card or interface, as `fi_info` names its domain.
    pub device: String,
    /// Why the job uses TCP and what to do about it, if the user left the choice to this rank.
    pub warning: Option<String>,
}

impl fmt::Display for Transport {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.provider {
            Provider::Shm => write!(out, "{}", self.provider),
            _ => write!(out, "{} on {}", self.provider, self.device),
        }
    }
}
