//! A proof, and its check without any table.

use std::fmt;
use std::str::FromStr;

use anyhow::{Result, anyhow, ensure};

use super::K;
use super::functions::{EXTRA_BITS, Keystream, TABLES, combine, matches, read_bits, write_bits};
use crate::Seed;

/// One entry of table 7 has this many x values under it.
pub const LEAVES: usize = 1 << (TABLES - 1);

/// A proof packs its leaves, left before right, in K bits each.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Proof(Vec<u8>);

impl Proof {
    pub fn length(k: K) -> usize {
        LEAVES * k.get() as usize / 8
    }

    pub fn from_leaves(k: K, leaves: &[u32; LEAVES]) -> Self {
        let mut bytes = vec![0; Self::length(k)];
        for (place, &x) in (0..).zip(leaves) {
            write_bits(&mut bytes, place * k.get(), k.get(), x.into());
        }
        Self(bytes)
    }

    pub fn leaves(&self, k: K) -> Result<[u32; LEAVES]> {
        let digits = 2 * self.0.len();
        let wanted = 2 * Self::length(k);
        ensure!(digits == wanted, "it has {digits} hexadecimal digits, and K = {k} takes {wanted}");
        Ok(std::array::from_fn(|place| read_bits(&self.0, place as u32 * k.get(), k.get()) as u32))
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// The error says why the proof does not answer `index` for this seed.
    pub fn verify(&self, k: K, seed: &Seed, index: u64) -> Result<()> {
        let mut keystream = Keystream::new(seed);
        let mut entries = self.leaves(k)?.map(|x| keystream.entry(k, x));
        for table in 2..=TABLES {
            for pair in 0..LEAVES >> (table - 1) {
                let left = entries[2 * pair];
                let right = entries[2 * pair + 1];
                ensure!(matches(left.y, right.y), "pair {pair} of table {} is no match", table - 1);
                entries[pair] = combine(k, table, left, right);
            }
        }
        let answered = entries[0].y >> EXTRA_BITS;
        ensure!(u64::from(answered) == index, "it answers index {answered}, not {index}");
        Ok(())
    }
}

impl fmt::Display for Proof {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&hex::encode(&self.0))
    }
}

impl FromStr for Proof {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        hex::decode(text).map(Self).map_err(|_| anyhow!("expected 16·K hexadecimal digits"))
    }
}

rigboot_formats::serde_as_string!(Proof);
