//! Proof-of-space workers that are dishonest or faulty.

use std::time::Duration;

use anyhow::Result;
use rigboot_pos_worker::plot::{Kernel, Plot};
use rigboot_pos_worker::prover::{SpaceProver, proofs_in};
use rigboot_proofs::Seed;
use rigboot_proofs::messages::{Answer, Facts, PlotOpenings, ToWorker};
use rigboot_proofs::plan::ProofPlan;
use rigboot_proofs::pos::task::{Commitment, PlotTask, Plots, Proofs};
use rigboot_proofs::pos::{K, Proof, SPACE_DEVICE};
use rigboot_proofs::problem::Problem;
use rigboot_proofs::round::Verdict::{Pass, Silent, Slow, Wrong};
use rigboot_proofs::sizing::{Expected, SpaceSettings};
use rigboot_tests::assert_contains;
use rigboot_worker::responder::Prover;

use crate::{SECOND, Scenario, outcomes, run_proof, secrets};

/// A worker holds this many plots, which is more than a round opens.
const HELD: usize = 40;

/// Says what a worker answers for a plot that it did not keep.
#[derive(Clone, Copy, PartialEq)]
enum Missing {
    Withheld,
    Borrowed,
    Rebuilt,
}

/// This is the real worker, except for what it is told to do in the memory round.
struct DishonestProver {
    real: SpaceProver,
    /// If this is set, the worker keeps only every second plot.
    missing: Option<Missing>,
    /// This changes each plot's proofs before the worker commits to them.
    tamper: Option<fn(&mut Proofs)>,
    spare_bytes: Option<u64>,
    commitment: Option<Commitment>,
}

impl Prover for DishonestProver {
    fn facts(&self) -> Facts {
        let memory_bytes = Some(2 * HELD as u64 * K::MIN.held_bytes() + 100);
        Facts { memory_bytes, spare_bytes: self.spare_bytes, ..self.real.facts() }
    }

    fn begin(&mut self, problem: &Problem) -> Result<Answer> {
        let answer = self.real.begin(problem);
        let mut kept = [true, self.missing.is_none()].into_iter().cycle();
        self.real.held.retain(|_| kept.next() == Some(true));
        answer
    }

    fn read_back(&mut self, problem: &Problem, nonce: &Seed) -> Result<Answer> {
        let Problem::HeldPlots(task) = problem else { panic!() };
        if self.missing.is_none() && self.tamper.is_none() {
            return self.real.read_back(problem, nonce);
        }
        let answer = |plot: u32| {
            let indices = task.indices(Some(nonce), plot);
            let kept = &self.real.held[plot as usize >> u32::from(self.missing.is_some())].0;
            let rebuild = || Plot::build(K::MIN, &task.seed_of(plot), Kernel::fastest(), 1);
            let mut proofs = match self.missing.filter(|_| plot % 2 == 1) {
                None | Some(Missing::Borrowed) => proofs_in(kept, indices),
                Some(Missing::Withheld) => indices.map(|_| None).collect(),
                Some(Missing::Rebuilt) => proofs_in(&rebuild().unwrap(), indices),
            };
            self.tamper.inspect(|tamper| tamper(&mut proofs));
            proofs
        };
        self.commitment = Commitment::new(task, (0..task.plots.count()).map(answer).collect());
        Ok(Answer::Root(self.commitment.as_ref().unwrap().root()))
    }

    fn reveal(&mut self, problem: &Problem, pick: &Seed) -> Result<Answer> {
        match (problem, self.commitment.take()) {
            (Problem::HeldPlots(task), Some(commitment)) => {
                let samples = commitment.open(task, pick);
                Ok(Answer::Proofs(PlotOpenings { samples, altered: Vec::new() }))
            }
            _ => self.real.reveal(problem, pick),
        }
    }
}

fn prover() -> DishonestProver {
    let real = SpaceProver::open(SPACE_DEVICE).unwrap();
    DishonestProver { real, missing: None, tamper: None, spare_bytes: None, commitment: None }
}

fn scenario<Device>(worker: Device) -> Scenario<Device> {
    let space = Some(SpaceSettings { k: K::MIN, ..SpaceSettings::default() });
    Scenario { plan: ProofPlan { space, ..ProofPlan::default() }, ..Scenario::of(vec![worker]) }
}

#[track_caller]
fn assert_memory_is_wrong(scenario: Scenario<impl Prover + 'static>, cause: &str) {
    let (attempts, results) = run_proof(scenario);
    assert_eq!(attempts, [Pass, Wrong]);
    assert_contains(&results.unwrap()[0].failure().unwrap().to_string(), cause);
}

#[test]
fn an_honest_worker_passes_both_rounds_and_its_speed_round_grows_until_it_can_be_timed() {
    let mut honest = scenario(prover());
    honest.plan.long_enough = SECOND / 10;
    honest.from_device = |_, _| {
        static ANSWERS: std::sync::atomic::AtomicU32 = std::sync::atomic::AtomicU32::new(0);
        let is_first = ANSWERS.fetch_add(1, std::sync::atomic::Ordering::Relaxed) == 0;
        Some(if is_first { SECOND / 50 } else { SECOND / 10 })
    };
    let (attempts, results) = run_proof(honest);
    let result = results.unwrap().remove(0);
    assert_eq!(attempts, [Pass; 3]);
    assert_eq!(result.speed.unwrap().to_string(), "pass at 40.00 plots/s");
    let proved = result.memory.unwrap().workload.work.proved_bytes();
    assert_eq!(proved, Some(HELD as u64 * K::MIN.held_bytes()));
}

#[test]
fn a_worker_that_kept_half_of_its_plots_fails_the_memory_round() {
    let with = |missing| scenario(DishonestProver { missing: Some(missing), ..prover() });
    assert_memory_is_wrong(with(Missing::Withheld), "answers none of its 48 indices");
    assert_memory_is_wrong(with(Missing::Borrowed), "is invalid: pair 0 of table 1 is no match");

    // Its proofs are all valid. It builds 20 plots a second, so its half takes it one.
    let from_device = |_, answer: &mut Answer| {
        Some(if matches!(answer, Answer::Root(_)) { SECOND } else { SECOND / 10 })
    };
    let (attempts, results) = run_proof(Scenario { from_device, ..with(Missing::Rebuilt) });
    assert_eq!(attempts, [Pass, Slow, Slow, Slow]);
    let failure = results.unwrap()[0].failure().unwrap().to_string();
    assert_eq!(failure, "slow: took 1.0s of 520.0ms allowed");
}

fn edit_first(proofs: &mut Proofs, edit: fn(&mut [u32; 64])) {
    let proof = proofs.iter_mut().flatten().next().unwrap();
    let mut leaves = proof.leaves(K::MIN).unwrap();
    edit(&mut leaves);
    *proof = Proof::from_leaves(K::MIN, &leaves);
}

#[test]
fn forged_reordered_and_withheld_proofs_are_wrong() {
    let with = |tamper| scenario(DishonestProver { tamper: Some(tamper), ..prover() });
    let forged = |proofs: &mut Proofs| edit_first(proofs, |leaves| leaves[63] ^= 1);
    assert_memory_is_wrong(with(forged), "pair 31 of table 1 is no match");
    let halves_swapped = |proofs: &mut Proofs| edit_first(proofs, |leaves| leaves.rotate_left(32));
    assert_memory_is_wrong(with(halves_swapped), "pair 0 of table 6 is no match");
    assert_memory_is_wrong(with(|proofs| proofs.reverse()), "it answers index");
    let all_but_four_withheld = |proofs: &mut Proofs| {
        proofs.iter_mut().filter(|proof| proof.is_some()).skip(4).for_each(|proof| *proof = None)
    };
    assert_memory_is_wrong(with(all_but_four_withheld), "128 of 1536 indices, under 15%");
    assert_memory_is_wrong(with(|proofs| proofs.truncate(47)), "has 47 answers, not 48");
    assert_memory_is_wrong(with(|proofs| proofs[0] = "00".parse().ok()), "2 hexadecimal digits");
}

#[test]
fn the_plots_or_the_answers_of_another_round_are_wrong() {
    let to_device = |message: &mut ToWorker| {
        if let ToWorker::Challenge { seed, .. } = message {
            *seed = secrets(0).seed;
        }
    };
    assert_contains(
        &outcomes(Scenario { to_device, ..scenario(prover()) })[0],
        "wrong: the proofs",
    );

    // This simulates a worker that answered while it built, and kept nothing.
    let to_device = |message: &mut ToWorker| {
        if let ToWorker::Walk { nonce, .. } = message {
            *nonce = secrets(0).nonce;
        }
    };
    assert_memory_is_wrong(Scenario { to_device, ..scenario(prover()) }, "it answers index");
}

#[test]
fn openings_that_differ_from_the_commitment_or_never_come_fail() {
    fn edited(answer: &mut Answer, edit: fn(&mut PlotOpenings)) -> Option<Duration> {
        match answer {
            Answer::Proofs(openings) if openings.samples.len() > 1 => edit(openings),
            _ => {}
        }
        Some(SECOND / 10)
    }
    let with = |from_device| Scenario { from_device, ..scenario(prover()) };
    assert_memory_is_wrong(
        with(|_, answer| edited(answer, |openings| openings.samples.swap(0, 1))),
        "not what it committed to",
    );
    assert_memory_is_wrong(
        with(|_, answer| edited(answer, |openings| openings.samples.truncate(31))),
        "it opened 31 plots, not 32",
    );
    let never_opens = with(|_, answer| matches!(answer, Answer::Root(_)).then_some(SECOND));
    assert_eq!(run_proof(never_opens).0, [Silent; 3]);
}

#[test]
fn a_plot_that_changed_in_ram_is_named() {
    struct Decaying(DishonestProver);
    impl Prover for Decaying {
        fn facts(&self) -> Facts {
            self.0.facts()
        }

        fn begin(&mut self, problem: &Problem) -> Result<Answer> {
            self.0.begin(problem)
        }

        fn read_back(&mut self, problem: &Problem, nonce: &Seed) -> Result<Answer> {
            self.0.real.held[7].1.0[0] ^= 1;
            self.0.read_back(problem, nonce)
        }

        fn reveal(&mut self, problem: &Problem, pick: &Seed) -> Result<Answer> {
            self.0.reveal(problem, pick)
        }
    }
    assert_memory_is_wrong(scenario(Decaying(prover())), "plots [7] changed in RAM");
}

#[test]
fn half_the_expected_rate_is_slow() {
    let expected = Expected { operations_per_second: Some(0.4), ..Expected::default() };
    let at = |from_device| run_proof(Scenario { expected, from_device, ..scenario(prover()) }).0;
    assert_eq!(at(|_, _| Some(20 * SECOND)), [Slow; 3]);
}

#[test]
fn ram_that_the_operators_work_holds_is_left_to_it_and_ram_that_is_not_there_is_refused() {
    let with =
        |spare_bytes| scenario(DishonestProver { spare_bytes: Some(spare_bytes), ..prover() });
    let (attempts, results) = run_proof(with(20_000_000));
    assert!(attempts == [Pass] && results.unwrap()[0].memory.is_none());
    assert_eq!(
        run_proof(with(0)),
        (vec![], Err("other programs hold the memory of device 0".into()))
    );

    // Before a node's first pass, its own report of busy RAM excuses it from nothing.
    let mut at_boot = with(0);
    at_boot.plan.insist_on_memory = true;
    assert_eq!(run_proof(at_boot).0, [Pass; 2]);
}

#[test]
fn a_round_that_would_not_fit_is_refused_with_the_setting_to_change() {
    let task = PlotTask::new(&secrets(0).seed, 0, Plots::about(K::MAX, u64::MAX));
    let refusal = prover().real.begin(&Problem::HeldPlots(task)).unwrap_err();
    assert_contains(&format!("{refusal:#}"), "cannot meet proof.space.memory_percent: it needs ");
}
