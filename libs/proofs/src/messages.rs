//! What the validator and either worker say to each other, one JSON object to a line.

use std::num::NonZeroU32;

use rigboot_formats::{Hash, Hex};
use serde::{Deserialize, Serialize};

use crate::Seed;
use crate::pog::task::Size;
use crate::pos::task::{Plots, Proofs};

pub const VERSION: u32 = 1;

pub type RoundId = Hex<8>;
/// 16×16 cells, row by row, as little-endian `i32`.
pub type Tile = Hex<1024>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ToWorker {
    /// Starts these devices afresh. It comes first, and again after a failure.
    Prepare {
        round: RoundId,
        setup: Setup,
    },
    /// A device's place in the list is its `index` in all that follows.
    Challenge {
        round: RoundId,
        version: u32,
        seed: Seed,
        devices: Vec<Assignment>,
    },
    /// Ends the filling of memory, and starts the clock.
    Walk {
        round: RoundId,
        nonce: Seed,
    },
    Pick {
        round: RoundId,
        pick: Seed,
    },
    Measure {
        round: RoundId,
        devices: Vec<String>,
    },
    /// Gives the devices back to the operator's work.
    Finish,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Setup {
    /// `cpu` and PCI addresses, or `space`.
    pub devices: Vec<String>,
    /// The systemd units to freeze meanwhile. A target stands for the units that it wants.
    pub pause: Vec<String>,
    /// Only then does other work on the CPU matter.
    pub cpu_is_timed: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    pub device: String,
    pub work: Work,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Work {
    Product {
        size: Size,
    },
    Memory {
        mebibytes: NonZeroU32,
        epochs: NonZeroU32,
    },
    /// Each is built, asked and dropped.
    Plots(Plots),
    /// All are built first, and then asked.
    HeldPlots(Plots),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum FromWorker {
    Ready,
    /// For each device, what it says of itself or why it does not start.
    Prepared {
        round: RoundId,
        devices: Vec<Result<Facts, String>>,
    },
    Busy {
        round: RoundId,
        why: String,
    },
    Answer {
        round: RoundId,
        index: u32,
        answer: Answer,
    },
}

/// The node's word, like [`Figures`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Facts {
    pub name: String,
    /// Such as `cuda int8`.
    pub backend: String,
    /// `None` for a device without memory of its own.
    pub memory_bytes: Option<u64>,
    /// Other programs hold so much of it that it can be neither proved nor measured.
    pub memory_in_use: bool,
    /// The RAM that the proof of space may take now.
    pub spare_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Figures {
    /// `None` on a card without FP16.
    pub fp16_tflops: Option<f64>,
    pub fp32_tflops: f64,
    /// In the coarse steps of the reference protocol.
    pub usable_vram_gb: f64,
    /// The tables of models assume cuBLAS.
    pub by_cublas: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Root(Hash),
    Openings(Openings),
    Filled,
    /// One for each epoch.
    Roots(Vec<Hash>),
    /// One for each sampled walk.
    Paths(Vec<Vec<Hash>>),
    Proofs(PlotOpenings),
    Figures(Figures),
    /// The device could not do the work, for this reason.
    Error(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Openings {
    pub samples: Vec<Opening>,
    /// What the device's own check of the whole product found.
    pub bad_rows: Vec<u32>,
    pub bad_columns: Vec<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Opening {
    pub tile: Tile,
    pub path: Vec<Hash>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlotOpenings {
    pub samples: Vec<PlotOpening>,
    /// The plots whose bytes the worker itself found changed since it built them.
    pub altered: Vec<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlotOpening {
    pub proofs: Proofs,
    pub path: Vec<Hash>,
}
