//! One device's side of the conversation, in a process of its own.

use anyhow::{Result, bail, ensure};
use rigboot_formats::text::print;
use rigboot_proofs::Seed;
use rigboot_proofs::messages::{Answer, Facts, Figures, FromWorker, RoundId, ToWorker, VERSION};
use rigboot_proofs::pog::CPU_DEVICE;
use rigboot_proofs::pos::SPACE_DEVICE;
use rigboot_proofs::problem::Problem;

/// A device, as the steps of a round see it.
pub trait Prover {
    fn facts(&self) -> Facts;

    /// Commits to a speed round's work, or fills the memory.
    fn begin(&mut self, problem: &Problem) -> Result<Answer>;

    /// Commits to what it reads from the filled memory.
    fn read_back(&mut self, problem: &Problem, nonce: &Seed) -> Result<Answer>;

    /// Opens the samples of its commitment.
    fn reveal(&mut self, problem: &Problem, pick: &Seed) -> Result<Answer>;

    fn figures(&mut self) -> Result<Figures> {
        bail!("it has no figures to measure")
    }
}

pub struct Responder {
    id: String,
    prover: Box<dyn Prover>,
    job: Option<(RoundId, u32, Problem)>,
}

/// The round that a message begins, and this device's place in it if it has one.
pub(crate) fn place_in(message: &ToWorker, id: &str) -> Option<Option<(RoundId, u32)>> {
    let (round, place) = match message {
        ToWorker::Challenge { round, devices, .. } => {
            (round, devices.iter().position(|assignment| assignment.device == id))
        }
        ToWorker::Measure { round, devices } => {
            (round, devices.iter().position(|device| device == id))
        }
        _ => return None,
    };
    Some(place.map(|index| (*round, index as u32)))
}

impl Responder {
    pub fn new(id: &str, prover: impl Prover + 'static) -> Self {
        Self { id: id.into(), prover: Box::new(prover), job: None }
    }

    /// `None` for a message that asks nothing of this device.
    pub fn answer(&mut self, message: &ToWorker) -> Option<FromWorker> {
        let (round, index, answer) = match (message, &self.job) {
            (ToWorker::Challenge { version, seed, devices, .. }, _) => {
                let (round, index) = place_in(message, &self.id)??;
                let problem = Problem::new(seed, index, devices[index as usize].work);
                let answer = self.begin(*version, &problem);
                self.job = answer.is_ok().then_some((round, index, problem));
                (round, index, answer)
            }
            (ToWorker::Walk { round, nonce }, Some((own, index, problem))) if round == own => {
                (*round, *index, self.prover.read_back(problem, nonce))
            }
            (ToWorker::Pick { round, pick }, Some((own, index, problem))) if round == own => {
                (*round, *index, self.prover.reveal(problem, pick))
            }
            _ => {
                let (round, index) = place_in(message, &self.id)??;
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
    // A driver call that hangs would never see its input close.
    nix::sys::prctl::set_pdeathsig(nix::sys::signal::Signal::SIGKILL)?;
    if [CPU_DEVICE, SPACE_DEVICE].contains(&id) {
        // It must not hold up the GPUs' processes, or the link. Failing that, it only might.
        let _ = std::process::Command::new("renice")
            .args(["5", "-p", &std::process::id().to_string()])
            .output();
    }
    let device = open(id);
    print(serde_json::to_string(
        &device.as_ref().map(|device| device.facts()).map_err(|error| format!("{error:#}")),
    )?)?;
    let Ok(device) = device else { return Ok(()) };
    let mut responder = Responder::new(id, device);
    for line in std::io::stdin().lines() {
        if let Some(answer) = responder.answer(&serde_json::from_str(&line?)?) {
            print(serde_json::to_string(&answer)?)?;
        }
    }
    Ok(())
}
