//! What is known of a tensor without its values.

use std::fmt;
use std::str::FromStr;

use anyhow::{Result, anyhow, ensure};
use serde::{Deserialize, Serialize};

use crate::area::DIMENSIONS;

/// Keeps every sum and product of sizes far from overflow.
const MAX_ELEMENTS: u64 = 1 << 40;

/// The types have the names that safetensors gives them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dtype {
    Bool,
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    U64,
    I64,
    F8E4M3,
    F8E5M2,
    F8E8M0,
    F8E4M3Fnuz,
    F8E5M2Fnuz,
    F16,
    Bf16,
    F32,
    F64,
}

const NAMES: [(Dtype, &str); 18] = [
    (Dtype::Bool, "BOOL"),
    (Dtype::U8, "U8"),
    (Dtype::I8, "I8"),
    (Dtype::U16, "U16"),
    (Dtype::I16, "I16"),
    (Dtype::U32, "U32"),
    (Dtype::I32, "I32"),
    (Dtype::U64, "U64"),
    (Dtype::I64, "I64"),
    (Dtype::F8E4M3, "F8_E4M3"),
    (Dtype::F8E5M2, "F8_E5M2"),
    (Dtype::F8E8M0, "F8_E8M0"),
    (Dtype::F8E4M3Fnuz, "F8_E4M3FNUZ"),
    (Dtype::F8E5M2Fnuz, "F8_E5M2FNUZ"),
    (Dtype::F16, "F16"),
    (Dtype::Bf16, "BF16"),
    (Dtype::F32, "F32"),
    (Dtype::F64, "F64"),
];

impl Dtype {
    pub fn bytes(self) -> u64 {
        match self {
            Self::Bool | Self::U8 | Self::I8 | Self::F8E4M3 | Self::F8E5M2 => 1,
            Self::F8E8M0 | Self::F8E4M3Fnuz | Self::F8E5M2Fnuz => 1,
            Self::U16 | Self::I16 | Self::F16 | Self::Bf16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 | Self::F64 => 8,
        }
    }

    /// Whether values of this type can be sent as another.
    pub fn is_convertible(self) -> bool {
        matches!(self, Self::F32 | Self::Bf16 | Self::F16)
    }

    pub fn converts_to(self, other: Self) -> bool {
        self == other || self.is_convertible() && (other.is_convertible() || other == Self::F8E4M3)
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(NAMES.iter().find(|(dtype, _)| dtype == self).map_or("", |(_, name)| name))
    }
}

impl FromStr for Dtype {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = NAMES.iter().find(|(_, name)| name.eq_ignore_ascii_case(text));
        found.map(|(dtype, _)| *dtype).ok_or_else(|| {
            anyhow!("type {text:?} is not one of {}", NAMES.map(|(_, name)| name).join(", "))
        })
    }
}

rigboot_formats::serde_as_string!(Dtype);

/// A tensor as one rank holds it, in row-major order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tensor {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<u64>,
}

impl Tensor {
    pub fn check(&self) -> Result<()> {
        let Self { name, shape, .. } = self;
        ensure!(shape.len() <= DIMENSIONS, "tensor {name:?} has over {DIMENSIONS} dimensions");
        let elements = shape.iter().try_fold(1u64, |all, &size| all.checked_mul(size.max(1)));
        ensure!(
            elements.is_some_and(|elements| elements <= MAX_ELEMENTS),
            "tensor {name:?} has over 2^40 elements"
        );
        Ok(())
    }

    /// The tensor must have passed [`Self::check`].
    pub fn bytes(&self) -> u64 {
        self.shape.iter().product::<u64>() * self.dtype.bytes()
    }

    /// Describes the tensor that holds a scale for each block of this one.
    pub fn scales(&self, block: [u64; 2]) -> Self {
        let mut shape = self.shape.clone();
        for (size, edge) in shape.iter_mut().rev().zip(block.into_iter().rev()) {
            *size = size.div_ceil(edge);
        }
        Self { name: format!("{}_scale_inv", self.name), dtype: Dtype::F32, shape }
    }
}

impl fmt::Display for Tensor {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} {:?}", self.dtype, self.shape)
    }
}
