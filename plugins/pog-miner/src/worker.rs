//! The conversation with the validator, through the agent's socket.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use rigboot_proofs::pog::WORKER_NAME;
use rigboot_proofs::pog::messages::{Answer, FromWorker, RoundId, ToWorker, VERSION};
use rigboot_proofs::pog::task::Task;

use crate::Device;

/// The agent hangs up whenever it loses the head, so a lost connection is no failure.
pub fn run(socket: &Path, devices: Vec<Box<dyn Device>>) -> ! {
    let mut worker = Worker::new(devices);
    let mut last_complaint = String::new();
    loop {
        let complaint = converse(socket, &mut worker).err().map(|error| format!("{error:#}"));
        if let Some(complaint) = complaint.filter(|complaint| *complaint != last_complaint) {
            eprintln!("{complaint}; trying again");
            last_complaint = complaint;
        }
        std::thread::sleep(Duration::from_secs(1));
    }
}

fn converse(socket: &Path, worker: &mut Worker) -> Result<()> {
    let stream = UnixStream::connect(socket)
        .with_context(|| format!("cannot reach the agent at {}", socket.display()))?;
    let out = Mutex::new(&stream);
    let send = |message: FromWorker| -> Result<()> {
        let line = serde_json::to_string(&message)? + "\n";
        Ok(out.lock().unwrap_or_else(PoisonError::into_inner).write_all(line.as_bytes())?)
    };
    writeln!(&stream, "{WORKER_NAME}")?;
    send(FromWorker::Ready)?;
    for line in BufReader::new(&stream).lines() {
        let message = serde_json::from_str(&line?).context("the head's message is not pog/1")?;
        // A failed write also ends the reading, which is where it is reported.
        worker.handle(message, &|answer| drop(send(answer)));
    }
    Ok(())
}

struct Slot {
    device: Box<dyn Device>,
    job: Option<Job>,
}

struct Job {
    round: RoundId,
    index: u32,
    task: Task,
}

pub struct Worker {
    slots: Vec<Slot>,
}

impl Worker {
    pub fn new(devices: Vec<Box<dyn Device>>) -> Self {
        Self { slots: devices.into_iter().map(|device| Slot { device, job: None }).collect() }
    }

    /// Runs the devices side by side. Each answers through `send` as soon as it has finished.
    pub fn handle(&mut self, message: ToWorker, send: &(dyn Fn(FromWorker) + Sync)) {
        match message {
            ToWorker::Challenge { round, version, seed, devices } => {
                for (index, assignment) in (0..).zip(devices) {
                    let slot =
                        self.slots.iter_mut().find(|slot| slot.device.id() == assignment.device);
                    let refuse =
                        |why| send(FromWorker::Answer { round, index, answer: Answer::Error(why) });
                    match slot {
                        _ if version != VERSION => {
                            refuse(format!("the worker does not speak pog/{version}"))
                        }
                        None => refuse(format!("the worker finds no device {}", assignment.device)),
                        Some(slot) => {
                            slot.job = Some(Job {
                                round,
                                index,
                                task: Task::new(&seed, index, assignment.size),
                            });
                        }
                    }
                }
                self.each(round, send, &|device, task| device.commit(task).map(Answer::Root));
            }
            ToWorker::Pick { round, pick } => {
                self.each(round, send, &|device, task| {
                    device.open(&task.samples(&pick)).map(Answer::Openings)
                });
            }
        }
    }

    fn each(&mut self, round: RoundId, send: &(dyn Fn(FromWorker) + Sync), work: &Work<'_>) {
        std::thread::scope(|scope| {
            for Slot { device, job } in &mut self.slots {
                let Some(job) = job.as_ref().filter(|job| job.round == round) else { continue };
                scope.spawn(move || {
                    let answer = work(device.as_mut(), &job.task)
                        .unwrap_or_else(|error| Answer::Error(format!("{error:#}")));
                    send(FromWorker::Answer { round, index: job.index, answer });
                });
            }
        });
    }
}

type Work<'a> = dyn Fn(&mut dyn Device, &Task) -> Result<Answer> + Sync + 'a;
