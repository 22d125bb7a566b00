//! A round of plots: their seeds, the indices asked of each, the commitment, and its check.
//!
//! A plot is the seven tables of one seed. The worker commits to its proofs for every plot, and
//! learns only then which plots it must open.

use std::collections::BTreeSet;

use rigboot_formats::Hash;
use serde::{Deserialize, Serialize};

use super::{K, Proof};
use crate::Seed;
use crate::messages::{PlotOpening, PlotOpenings};
use crate::tree::{self, Key, Tree, draws};

/// This many plots are opened, unless the round has fewer.
pub const SAMPLES: usize = 32;
/// This many indices are asked of the opened plots together. Their proofs fit in one message.
pub const INDICES: usize = 1536;
const MAX_PLOTS: u32 = 1 << 14;

/// Has an item for each index asked of one plot, with the proof if the plot has one.
pub type Proofs = Vec<Option<Proof>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "(K, u32)", into = "(K, u32)")]
pub struct Plots {
    k: K,
    count: u32,
}

impl Plots {
    /// Takes the valid count that is nearest to `count`.
    pub fn about(k: K, count: u64) -> Self {
        Self { k, count: count.clamp(1, MAX_PLOTS.into()) as u32 }
    }

    pub fn k(self) -> K {
        self.k
    }

    pub fn count(self) -> u32 {
        self.count
    }

    pub fn held_bytes(self) -> u64 {
        u64::from(self.count) * self.k.held_bytes()
    }

    fn samples(self) -> usize {
        SAMPLES.min(self.count as usize)
    }

    pub fn indices_per_plot(self) -> usize {
        INDICES / self.samples()
    }

    /// Returns an upper bound on the RAM that the proofs of all plots take.
    pub fn proofs_bytes(self) -> u64 {
        u64::from(self.count) * (self.indices_per_plot() * (Proof::length(self.k) + 40)) as u64
    }
}

impl TryFrom<(K, u32)> for Plots {
    type Error = &'static str;

    fn try_from((k, count): (K, u32)) -> Result<Self, Self::Error> {
        let plots = Self::about(k, count.into());
        if plots.count == count { Ok(plots) } else { Err("a round has from 1 to 16384 plots") }
    }
}

impl From<Plots> for (K, u32) {
    fn from(plots: Plots) -> Self {
        (plots.k, plots.count)
    }
}

/// Returns the share of the opened indices that must have a proof. Small tables answer fewer, and
/// vary far more from seed to seed.
pub fn required_percent(k: K) -> usize {
    [15, 25, 35, 42, 47].get((k.get() - K::MIN.get()) as usize).copied().unwrap_or(50)
}

#[derive(Clone, Debug)]
pub struct PlotTask {
    pub plots: Plots,
    seed: Seed,
    index: u32,
}

impl PlotTask {
    /// `index` is the device's place in the challenge.
    pub fn new(seed: &Seed, index: u32, plots: Plots) -> Self {
        Self { plots, seed: *seed, index }
    }

    fn key(&self, label: &str, random: &Seed, plot: u32) -> Key {
        let numbers = [self.index, self.plots.k.get(), self.plots.count, plot];
        let material = [&random.0[..], numbers.map(u32::to_le_bytes).as_flattened()].concat();
        blake3::derive_key(&format!("pos/1 {label}"), &material)
    }

    /// Chia's own verifier covers just the seeds that begin with 1.
    pub fn seed_of(&self, plot: u32) -> Seed {
        let mut seed = self.key("seed", &self.seed, plot);
        seed[0] = 1;
        rigboot_formats::Hex(seed)
    }

    /// Only a memory round has a nonce.
    pub fn indices(&self, nonce: Option<&Seed>, plot: u32) -> impl Iterator<Item = u32> + use<> {
        let mut draw = draws(&self.key("indices", nonce.unwrap_or(&self.seed), plot));
        let indices = u64::from(self.plots.k.indices());
        let asked = self.plots.indices_per_plot();
        std::iter::repeat_with(move || (draw() % indices) as u32).take(asked)
    }

    /// Returns the plots to open. They are all different, and in ascending order.
    pub fn samples(&self, pick: &Seed) -> BTreeSet<u32> {
        let mut draw = draws(&self.key("pick", pick, 0));
        let mut samples = BTreeSet::new();
        while samples.len() < self.plots.samples() {
            samples.insert((draw() % u64::from(self.plots.count)) as u32);
        }
        samples
    }

    fn leaf(&self, proofs: &[Option<Proof>]) -> Hash {
        let mut bytes = Vec::new();
        for proof in proofs {
            bytes.push(proof.is_some().into());
            bytes.extend(proof.as_ref().map(Proof::as_bytes).unwrap_or_default());
        }
        blake3::keyed_hash(&self.key("leaf", &self.seed, 0), &bytes).into()
    }

    fn node_key(&self) -> Key {
        self.key("node", &self.seed, 0)
    }

    /// Returns the number of indices that the plot answers.
    fn check_plot(
        &self,
        nonce: Option<&Seed>,
        root: Hash,
        plot: u32,
        PlotOpening { proofs, path }: &PlotOpening,
    ) -> Result<usize, String> {
        let Plots { k, count } = self.plots;
        let asked = self.plots.indices_per_plot();
        if proofs.len() != asked {
            return Err(format!("plot {plot} has {} answers, not {asked}", proofs.len()));
        }
        let key = self.node_key();
        let leaf = self.leaf(proofs);
        if tree::root_from_path(&key, leaf, plot.into(), count.into(), path) != Some(root) {
            return Err(format!("the proofs of plot {plot} are not what it committed to"));
        }
        let seed = self.seed_of(plot);
        for (index, proof) in self.indices(nonce, plot).zip(proofs) {
            proof.iter().try_for_each(|proof| proof.verify(k, &seed, index.into())).map_err(
                |fault| format!("the proof of index {index} in plot {plot} is invalid: {fault}"),
            )?;
        }
        match proofs.iter().flatten().count() {
            0 => Err(format!("plot {plot} answers none of its {asked} indices")),
            answered => Ok(answered),
        }
    }

    /// Checks the openings, and names the fault if there is one.
    pub fn check(
        &self,
        nonce: Option<&Seed>,
        root: Hash,
        pick: &Seed,
        PlotOpenings { samples, altered }: &PlotOpenings,
    ) -> Result<(), String> {
        if !altered.is_empty() {
            let first = &altered[..altered.len().min(8)];
            return Err(format!("its self-check found that plots {first:?} changed in RAM"));
        }
        let wanted = self.plots.samples();
        if samples.len() != wanted {
            return Err(format!("it opened {} plots, not {wanted}", samples.len()));
        }
        let each = |(plot, opening)| self.check_plot(nonce, root, plot, opening);
        let answered: usize =
            self.samples(pick).into_iter().zip(samples).map(each).sum::<Result<_, _>>()?;
        let asked = wanted * self.plots.indices_per_plot();
        let percent = required_percent(self.plots.k);
        if 100 * answered < percent * asked {
            return Err(format!("it answered {answered} of {asked} indices, under {percent}%"));
        }
        Ok(())
    }
}

/// The worker's proofs for all plots, and their tree.
pub struct Commitment {
    proofs: Vec<Proofs>,
    tree: Tree,
}

impl Commitment {
    /// Returns `None` unless there are proofs for exactly the task's plots.
    pub fn new(task: &PlotTask, proofs: Vec<Proofs>) -> Option<Self> {
        let leaves = proofs.iter().map(|proofs| task.leaf(proofs)).collect();
        let tree = Tree::new(&task.node_key(), leaves)?;
        (proofs.len() == task.plots.count as usize).then_some(Self { proofs, tree })
    }

    pub fn root(&self) -> Hash {
        self.tree.root()
    }

    pub fn open(&self, task: &PlotTask, pick: &Seed) -> Vec<PlotOpening> {
        let opening = |plot: u32| {
            let proofs = self.proofs.get(plot as usize)?.clone();
            Some(PlotOpening { proofs, path: self.tree.path(plot as usize) })
        };
        task.samples(pick).into_iter().filter_map(opening).collect()
    }
}
