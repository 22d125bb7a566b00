//! Challenges, commitments and verifiers. Nothing here does I/O: callers pass in time and
//! randomness.
//!
//! [`pog`] and [`pos`] have the arithmetic of the two proofs, and all else serves both. A
//! [`series`] holds one [`trial`] for each worker, which in turn holds [`round`]s.

pub mod messages;
pub mod plan;
pub mod pog;
pub mod pos;
pub mod problem;
pub mod round;
pub mod series;
pub mod sizing;
pub mod standing;
pub mod timeouts;
pub mod tree;
pub mod trial;

pub type Seed = rigboot_formats::Hex<32>;

/// Returns whether the device with this ID does its work on the node's CPU.
pub fn runs_on_cpu(device: &str) -> bool {
    [pog::CPU_DEVICE, pos::SPACE_DEVICE].contains(&device)
}

/// In the order of their trials. RAM is filled before the GPUs' drivers take their part of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Worker {
    Space,
    Gpu,
}

impl Worker {
    pub const ALL: [Self; 2] = [Self::Space, Self::Gpu];

    /// Under which it connects to the agent, and of its plugin.
    pub fn name(self) -> &'static str {
        match self {
            Self::Space => "pos-worker",
            Self::Gpu => "pog-miner",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|worker| worker.name() == name)
    }
}
