//! One device's side of the conversation, in a process of its own.

use anyhow::{Result, ensure};
use rigboot_proofs::pog::CPU_DEVICE;
use rigboot_proofs::pog::messages::{Answer, FromWorker, RoundId, ToWorker, VERSION, Work};
use rigboot_proofs::pog::task::Task;
use rigboot_proofs::pog::vram::MemoryTask;

use crate::device::{Device, Opener};

enum Problem {
    Product(Task),
    Memory(MemoryTask),
}

pub struct Responder {
    id: String,
    device: Box<dyn Device>,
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
    pub fn new(id: &str, device: Box<dyn Device>) -> Self {
        Self { id: id.into(), device, job: None }
    }

    /// `None` for a message that asks nothing of this device.
    pub fn answer(&mut self, message: &ToWorker) -> Option<FromWorker> {
        let (round, index, answer) = match (message, &self.job) {
            (ToWorker::Challenge { version, seed, devices, .. }, _) => {
                let (round, index) = place_in(message, &self.id)??;
                let problem = match devices[index as usize].work {
                    Work::Product { size } => Problem::Product(Task::new(seed, index, size)),
                    Work::Memory { mebibytes, epochs } => {
                        Problem::Memory(MemoryTask::new(seed, index, mebibytes, epochs))
                    }
                };
                let answer = self.begin(*version, &problem);
                self.job = answer.is_ok().then_some((round, index, problem));
                (round, index, answer)
            }
            (ToWorker::Walk { round, nonce }, Some((own, index, _))) if round == own => {
                (*round, *index, self.device.walk(nonce).map(Answer::Roots))
            }
            (ToWorker::Pick { round, pick }, Some((own, index, problem))) if round == own => {
                let answer = match problem {
                    Problem::Product(task) => {
                        self.device.open(&task.samples(pick)).map(Answer::Openings)
                    }
                    Problem::Memory(task) => {
                        self.device.open_walks(&task.samples(pick)).map(Answer::Paths)
                    }
                };
                (*round, *index, answer)
            }
            _ => {
                let (round, index) = place_in(message, &self.id)??;
                (round, index, self.device.measure().map(Answer::Figures))
            }
        };
        Some(FromWorker::Answer {
            round,
            index,
            answer: answer.unwrap_or_else(|error| Answer::Error(format!("{error:#}"))),
        })
    }

    fn begin(&mut self, version: u32, problem: &Problem) -> Result<Answer> {
        ensure!(version == VERSION, "the worker does not speak pog/{version}");
        match problem {
            Problem::Product(task) => self.device.commit(task).map(Answer::Root),
            Problem::Memory(task) => self.device.fill(task).map(|()| Answer::Filled),
        }
    }
}

/// Prints the device's facts, or why it does not start, and then a line for each answer.
pub(crate) fn serve(id: &str, open: Opener) -> Result<()> {
    // A driver call that hangs would never see its input close.
    nix::sys::prctl::set_pdeathsig(nix::sys::signal::Signal::SIGKILL)?;
    if id == CPU_DEVICE {
        // It must not hold up the GPUs' processes, or the link. Failing that, it only might.
        let _ = std::process::Command::new("renice")
            .args(["5", "-p", &std::process::id().to_string()])
            .output();
    }
    let device = open(id);
    crate::print(serde_json::to_string(
        &device.as_ref().map(|device| device.facts()).map_err(|error| format!("{error:#}")),
    )?)?;
    let Ok(device) = device else { return Ok(()) };
    let mut responder = Responder::new(id, device);
    for line in std::io::stdin().lines() {
        if let Some(answer) = responder.answer(&serde_json::from_str(&line?)?) {
            crate::print(serde_json::to_string(&answer)?)?;
        }
    }
    Ok(())
}
