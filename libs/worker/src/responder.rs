//! Answers the validator's messages for one device, in that device's own process.

use std::process::Command;

use anyhow::{Result, bail, ensure};
use rigboot_formats::command::output_of;
use rigboot_formats::text::print;
use rigboot_proofs::messages::{Answer, Facts, Figures, FromWorker, RoundId, ToWorker, VERSION};
use rigboot_proofs::problem::Problem;
use rigboot_proofs::{Seed, runs_on_cpu};

/// The work that a device does in each step of a round.
pub trait Prover {
    fn facts(&self) -> Facts;

    /// Commits to a speed round's work, or fills the memory.
    fn begin(&mut self, problem: &Problem) -> Result<Answer>;

    /// Commits to what the device reads from the filled memory.
    fn read_back(&mut self, problem: &Problem, nonce: &Seed) -> Result<Answer>;

    /// Opens the samples of the last commitment.
    fn reveal(&mut self, problem: &Problem, pick: &Seed) -> Result<Answer>;

    fn figures(&mut self) -> Result<Figures> {
        bail!("it has no figures to measure")
    }
}

pub struct Responder {
    id: String,
    prover: Box<dyn Prover>,
    current_round: Option<(RoundId, u32, Problem)>,
}

/// Returns `None` unless the message begins a round. The inner value is the round's ID and this
/// device's index in it, or `None` if the round leaves the device out.
pub(crate) fn assignment_in(message: &ToWorker, id: &str) -> Option<Option<(RoundId, u32)>> {
    let (round, index) = match message {
        ToWorker::Challenge { round, devices, .. } => {
            (round, devices.iter().position(|assignment| assignment.device == id))
        }
        ToWorker::Measure { round, devices } => {
            (round, devices.iter().position(|device| device == id))
        }
        _ => return None,
    };
    Some(index.map(|index| (*round, index as u32)))
}

impl Responder {
    pub fn new(id: &str, prover: impl Prover + 'static) -> Self {
        Self { id: id.into(), prover: Box::new(prover), current_round: None }
    }

    /// Returns `None` for a message that asks nothing of this device.
    pub fn answer(&mut self, message: &ToWorker) -> Option<FromWorker> {
        let (round, index, answer) = match (message, &self.current_round) {
            (ToWorker::Challenge { version, seed, devices, .. }, _) => {
                let (round, index) = assignment_in(message, &self.id)??;
                let problem = Problem::new(seed, index, devices[index as usize].work);
                let answer = self.begin(*version, &problem);
                self.current_round = answer.is_ok().then_some((round, index, problem));
                (round, index, answer)
            }
            (ToWorker::Walk { round, nonce }, Some((own, index, problem))) if round == own => {
                (*round, *index, self.prover.read_back(problem, nonce))
            }
            (ToWorker::Pick { round, pick }, Some((own, index, problem))) if round == own => {
                (*round, *index, self.prover.reveal(problem, pick))
            }
            _ => {
                let (round, index) = assignment_in(message, &self.id)??;
                (round, index, self.prover.figures().map(Answer::Figures))
            }
        };
        Some(FromWorker::Answer {
            round,
            index,
            answer: answer.unwrap_or_else(|error| Answer::Error(format!("{error:#}"))),
        })
    }

    fn begin(&mut self, version: u32, problem: &Problem) -> Result<Answer> {
        ensure!(version == VERSION, "the worker does not speak version {version}");
        self.prover.begin(problem)
    }
}

/// Prints the device's facts, or why it does not start, and then a line for each answer.
pub fn serve<P: Prover + 'static>(id: &str, open: impl FnOnce(&str) -> Result<P>) -> Result<()> {
    // The process must die with its parent. If it hung in a driver call, it would never see its
    // input close.
    nix::sys::prctl::set_pdeathsig(nix::sys::signal::Signal::SIGKILL)?;
    if runs_on_cpu(id) {
        // Work on the CPU should not hold up the GPUs' processes or the link. The proof can still
        // run if the priority cannot be lowered.
        let _ =
            output_of(Command::new("renice").args(["5", "-p", &std::process::id().to_string()]));
    }
    let device = open(id);
    let report = device.as_ref().map(Prover::facts).map_err(|error| format!("{error:#}"));
    print(serde_json::to_string(&report)?)?;
    let Ok(device) = device else { return Ok(()) };
    let mut responder = Responder::new(id, device);
    for line in std::io::stdin().lines() {
        if let Some(answer) = responder.answer(&serde_json::from_str(&line?)?) {
            print(serde_json::to_string(&answer)?)?;
        }
    }
    Ok(())
}
