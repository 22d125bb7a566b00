//! What a challenge asks of one device. The validator and the worker each derive it from the seed.

use rigboot_formats::Hash;

use crate::Seed;
use crate::messages::{Answer, Work};
use crate::pog::task::ProductTask;
use crate::pog::vram::MemoryTask;
use crate::pos::task::PlotTask;

pub enum Problem {
    Product(ProductTask),
    Memory(MemoryTask),
    Plots(PlotTask),
    HeldPlots(PlotTask),
}

impl Problem {
    /// `index` is the device's place in the challenge.
    pub fn new(seed: &Seed, index: u32, work: Work) -> Self {
        match work {
            Work::Product { size } => Self::Product(ProductTask::new(seed, index, size)),
            Work::Memory { mebibytes, epochs } => {
                Self::Memory(MemoryTask::new(seed, index, mebibytes, epochs))
            }
            Work::Plots(plots) => Self::Plots(PlotTask::new(seed, index, plots)),
            Work::HeldPlots(plots) => Self::HeldPlots(PlotTask::new(seed, index, plots)),
        }
    }

    /// Returns the roots in `answer`, if the answer is this problem's kind of commitment.
    pub(crate) fn roots_in(&self, answer: Answer) -> Option<Vec<Hash>> {
        match (self, answer) {
            (Self::Memory(_), Answer::Roots(roots)) => Some(roots),
            (Self::Product(_) | Self::Plots(_) | Self::HeldPlots(_), Answer::Root(root)) => {
                Some(vec![root])
            }
            _ => None,
        }
    }

    /// Checks the openings, and names the fault if there is one. Returns `None` if `answer` is not
    /// this problem's kind of opening.
    pub(crate) fn check(
        &self,
        nonce: &Seed,
        roots: &[Hash],
        pick: &Seed,
        answer: &Answer,
    ) -> Option<Result<(), String>> {
        Some(match (self, answer, roots) {
            (Self::Product(task), Answer::Openings(openings), &[root]) => {
                task.check_all(root, pick, openings)
            }
            (Self::Memory(task), Answer::Paths(paths), _) => task.check(nonce, roots, pick, paths),
            (Self::Plots(task), Answer::Proofs(openings), &[root]) => {
                task.check(None, root, pick, openings)
            }
            (Self::HeldPlots(task), Answer::Proofs(openings), &[root]) => {
                task.check(Some(nonce), root, pick, openings)
            }
            _ => return None,
        })
    }
}
