use serde::{Deserialize, Serialize};

/// The `format` field of a stored document. Reading fails on any number but 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "u32", into = "u32")]
pub struct V1;

impl From<V1> for u32 {
    fn from(_: V1) -> u32 {
        1
    }
}

impl TryFrom<u32> for V1 {
    type Error = String;

    fn try_from(number: u32) -> Result<Self, String> {
        match number {
            1 => Ok(Self),
            _ => {
                Err(format!("this is format {number}, and this Rigboot reads format 1; upgrade it"))
            }
        }
    }
}
