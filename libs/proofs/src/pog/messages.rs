//! What validator and worker say to each other, one JSON object to a line.

use rigboot_formats::{Hash, Hex};
use serde::{Deserialize, Serialize};

use super::task::{Seed, Size};

pub const VERSION: u32 = 1;

pub type RoundId = Hex<8>;
/// 16×16 cells, row by row, as little-endian `i32`.
pub type Tile = Hex<1024>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ToWorker {
    /// A device's place in the list is its `index` in all that follows.
    Challenge {
        round: RoundId,
        version: u32,
        seed: Seed,
        devices: Vec<Assignment>,
    },
    Pick {
        round: RoundId,
        pick: Seed,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    pub device: String,
    pub size: Size,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum FromWorker {
    Ready,
    Answer { round: RoundId, index: u32, answer: Answer },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Root(Hash),
    Openings(Openings),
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
