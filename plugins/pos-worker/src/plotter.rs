//! Builds many plots on all cores, within the RAM that can be spared.

use std::ops::Range;

use anyhow::{Context, Result};
use rigboot_proofs::Seed;
use rigboot_proofs::pos::K;

use crate::plot::{Kernel, Plot};
use crate::ram::Ram;
use crate::threads;

#[derive(Clone, Copy)]
pub struct Plotter {
    pub k: K,
    pub kernel: Kernel,
    pub threads: usize,
}

impl Plotter {
    /// Returns the RAM that one plot takes while it is built.
    pub fn peak_bytes(self) -> u64 {
        self.k.held_bytes() + self.k.scratch_bytes()
    }

    /// Refuses to build the plot unless it fits in RAM now.
    pub fn build(self, seed: &Seed) -> Result<Plot> {
        Ram::now()?
            .require(self.peak_bytes())
            .with_context(|| format!("a plot of K = {} does not fit", self.k))?;
        Plot::build(self.k, seed, self.kernel, self.threads)
    }

    /// Hands each plot to `consume`, with its number. Threads scale best with a plot each. They
    /// share a plot only where `at_once` allows fewer plots than threads, and for the last plots.
    pub fn build_all<Output: Send>(
        self,
        count: u32,
        at_once: usize,
        seed_of: impl Fn(u32) -> Seed + Sync,
        consume: impl Fn(u32, Plot) -> Output + Sync,
    ) -> Result<Vec<Output>> {
        let side_by_side = |plots: Range<u32>, builders: usize| {
            let own = Self { threads: self.threads.div_ceil(builders.max(1)), ..self };
            let build = |plot| own.build(&seed_of(plot)).map(|built| consume(plot, built));
            threads::map(builders, plots, || build)
        };
        let builders = at_once.min(self.threads).max(1);
        let last_batch = count - count % builders as u32;
        let mut outputs = side_by_side(0..last_batch, builders);
        outputs.extend(side_by_side(last_batch..count, (count - last_batch) as usize));
        outputs.into_iter().collect()
    }
}
