//! Answers the validator's rounds with this machine's cores and RAM.

use anyhow::{Context, Result, bail, ensure};
use rigboot_formats::Hash;
use rigboot_proofs::Seed;
use rigboot_proofs::messages::{Answer, Facts, PlotOpenings, Work};
use rigboot_proofs::pos::SPACE_DEVICE;
use rigboot_proofs::pos::task::{Commitment, PlotTask, Proofs};
use rigboot_proofs::problem::Problem;
use rigboot_worker::responder::Prover;

use crate::plot::{Kernel, Plot};
use crate::plotter::Plotter;
use crate::ram::Ram;
use crate::threads;

pub struct SpaceProver {
    threads: usize,
    /// Each plot is held with the fingerprint that it had when it was built.
    pub held: Vec<(Plot, Hash)>,
    commitment: Option<Commitment>,
}

pub fn proofs_in(plot: &Plot, indices: impl Iterator<Item = u32>) -> Proofs {
    indices.map(|index| plot.prove(index)).collect()
}

impl SpaceProver {
    pub fn open(id: &str) -> Result<Self> {
        ensure!(id == SPACE_DEVICE, "there is no such device");
        Ram::now()?;
        Ok(Self { threads: threads::cores().get(), held: Vec::new(), commitment: None })
    }

    /// Refuses the whole round unless it fits, before any plot is built.
    fn build<Output: Send>(
        &self,
        task: &PlotTask,
        work: Work,
        consume: impl Fn(u32, Plot) -> Output + Sync,
    ) -> Result<Vec<Output>> {
        let plotter =
            Plotter { k: task.plots.k(), kernel: Kernel::fastest(), threads: self.threads };
        let ram = Ram::now()?;
        let least = work.least_ram_bytes().unwrap_or_default();
        let setting = if work.fills_memory() { "memory_percent" } else { "k" };
        ram.require(least)
            .with_context(|| format!("this node cannot meet proof.space.{setting}"))?;
        let at_once = 1 + (ram.spare_bytes - least) / plotter.peak_bytes();
        plotter.build_all(task.plots.count(), at_once as usize, |plot| task.seed_of(plot), consume)
    }

    fn commit(&mut self, task: &PlotTask, proofs: Vec<Proofs>) -> Result<Answer> {
        let commitment = Commitment::new(task, proofs).context("it holds no such plots")?;
        Ok(Answer::Root(self.commitment.insert(commitment).root()))
    }
}

fn task_of(problem: &Problem) -> Result<&PlotTask> {
    match problem {
        Problem::Plots(task) | Problem::HeldPlots(task) => Ok(task),
        Problem::Product(_) | Problem::Memory(_) => bail!("that is another worker's job"),
    }
}

impl Prover for SpaceProver {
    fn facts(&self) -> Facts {
        let ram = Ram::now().ok();
        Facts {
            name: format!("{} threads", self.threads),
            backend: Kernel::fastest().name(),
            memory_bytes: ram.map(|ram| ram.total_bytes),
            spare_bytes: ram.map(|ram| ram.spare_bytes),
            ..Facts::default()
        }
    }

    fn begin(&mut self, problem: &Problem) -> Result<Answer> {
        self.held = Vec::new();
        self.commitment = None;
        let task = task_of(problem)?;
        if let Problem::HeldPlots(_) = problem {
            let keep = |_, plot: Plot| {
                let fingerprint = plot.fingerprint();
                (plot, fingerprint)
            };
            self.held = self.build(task, Work::HeldPlots(task.plots), keep)?;
            return Ok(Answer::Filled);
        }
        let ask = |number, plot| proofs_in(&plot, task.indices(None, number));
        let proofs = self.build(task, Work::Plots(task.plots), ask)?;
        self.commit(task, proofs)
    }

    fn read_back(&mut self, problem: &Problem, nonce: &Seed) -> Result<Answer> {
        let task = task_of(problem)?;
        let ask = |(number, (plot, _)): (usize, &(Plot, Hash))| {
            proofs_in(plot, task.indices(Some(nonce), number as u32))
        };
        let proofs = threads::map(self.threads, self.held.iter().enumerate(), || ask);
        self.commit(task, proofs)
    }

    /// The samples cover a tiny part of the plots, so every byte is also checked as the plots are
    /// freed.
    fn reveal(&mut self, problem: &Problem, pick: &Seed) -> Result<Answer> {
        let commitment = self.commitment.take().context("it has committed to nothing")?;
        let check = |(number, (plot, built)): (usize, (Plot, Hash))| {
            (plot.fingerprint() != built).then_some(number as u32)
        };
        let altered = threads::map(self.threads, self.held.drain(..).enumerate(), || check);
        Ok(Answer::Proofs(PlotOpenings {
            samples: commitment.open(task_of(problem)?, pick),
            altered: altered.into_iter().flatten().collect(),
        }))
    }
}
