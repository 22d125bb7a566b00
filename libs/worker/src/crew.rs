//! Runs each device in its own process, so that one which hangs or dies stalls no other.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rigboot_proofs::messages::{Answer, Facts, FromWorker, RoundId, Setup, ToWorker};

use crate::busy::{self, Pause};
use crate::responder::place_in;

const STARTING_TIME: Duration = Duration::from_secs(120);
/// For killed processes to give their memory back. One that a driver holds may never end.
const ENDING_TIME: Duration = Duration::from_secs(10);

pub type Outbox = Arc<dyn Fn(FromWorker) + Send + Sync>;
/// Makes the command for the device with this ID. It gets the words `device ID` added.
pub type Launcher = Box<dyn Fn(&str) -> Result<Command>>;
/// For each device, whether others hold much of its memory; or why the proof must wait.
pub type Look = fn(&Setup) -> Result<Vec<bool>, String>;

pub fn own_program() -> Result<Command> {
    Ok(Command::new(std::env::current_exe()?))
}

/// The [`Look`] for devices that no other program uses.
pub fn unshared(setup: &Setup) -> Result<Vec<bool>, String> {
    Ok(vec![false; setup.devices.len()])
}

struct Process {
    child: Child,
    /// Its place in the round under way.
    place: Option<(RoundId, u32)>,
    /// How it ended.
    end: Option<String>,
}

/// Dropping it kills its process.
struct Member {
    id: String,
    input: ChildStdin,
    process: Arc<Mutex<Process>>,
    started: mpsc::Receiver<Result<Facts, String>>,
}

fn lock(process: &Mutex<Process>) -> MutexGuard<'_, Process> {
    process.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Process {
    fn report_end(&mut self, outbox: &Outbox) {
        if let Some(((round, index), end)) = self.place.zip(self.end.clone()) {
            outbox(FromWorker::Answer { round, index, answer: Answer::Error(end) });
        }
    }
}

impl Member {
    fn start(id: &str, mut command: Command, outbox: Outbox) -> Result<Self> {
        let mut child = command
            .args(["device", "--", id])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let (input, output) = child.stdin.take().zip(child.stdout.take()).context("no pipes")?;
        let (process, (announce, started)) =
            (Arc::new(Mutex::new(Process { child, place: None, end: None })), mpsc::channel());
        let shared = process.clone();
        std::thread::spawn(move || {
            // Drivers print here too.
            for line in BufReader::new(output).split(b'\n').map_while(Result::ok) {
                match (serde_json::from_slice(&line), serde_json::from_slice(&line)) {
                    (Ok(answer), _) => outbox(answer),
                    (_, Ok(facts)) => drop(announce.send(facts)),
                    _ => {}
                }
            }
            // Not `wait`, which would hold the lock for as long as a driver holds the process.
            let status = loop {
                let status = lock(&shared).child.try_wait();
                match status.transpose() {
                    Some(status) => {
                        break status
                            .map_or_else(|error| error.to_string(), |status| status.to_string());
                    }
                    None => std::thread::sleep(Duration::from_millis(50)),
                }
            };
            let (mut process, end) = (lock(&shared), format!("its process ended ({status})"));
            let _ = announce.send(Err(end.clone()));
            process.end = Some(end);
            process.report_end(&outbox);
        });
        Ok(Self { id: id.into(), input, process, started })
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let mut process = lock(&self.process);
        process.place = None;
        let _ = process.child.kill();
    }
}

/// Dropping it ends the devices' processes, and then lets the operator's work go on.
pub struct Crew {
    launcher: Launcher,
    look: Look,
    outbox: Outbox,
    members: Vec<Member>,
    pause: Option<Pause>,
}

impl Crew {
    pub fn new(launcher: Launcher, look: Look, outbox: Outbox) -> Self {
        Self { launcher, look, outbox, members: Vec::new(), pause: None }
    }

    /// Only preparing takes time. All other answers come when the devices have them.
    pub fn handle(&mut self, message: &ToWorker) -> Result<()> {
        match message {
            ToWorker::Prepare { round, setup } => {
                let reply = match self.prepare(setup) {
                    Ok(devices) => FromWorker::Prepared { round: *round, devices },
                    Err(why) => FromWorker::Busy { round: *round, why },
                };
                (self.outbox)(reply);
            }
            ToWorker::Finish => {
                self.members.clear();
                self.pause = None;
            }
            _ => {
                let line = serde_json::to_string(message)? + "\n";
                for member in &mut self.members {
                    if let Some(place) = place_in(message, &member.id) {
                        let mut process = lock(&member.process);
                        process.place = place;
                        process.report_end(&self.outbox);
                    }
                    // If it has ended, that is reported.
                    let _ = member.input.write_all(line.as_bytes());
                }
            }
        }
        Ok(())
    }

    /// Waits a while, lest the next processes find the memory still taken.
    fn dismiss(&mut self) {
        let processes = Vec::from_iter(self.members.drain(..).map(|member| member.process.clone()));
        let deadline = Instant::now() + ENDING_TIME;
        while processes.iter().any(|process| lock(process).end.is_none())
            && Instant::now() < deadline
        {
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    fn prepare(&mut self, setup: &Setup) -> Result<Vec<Result<Facts, String>>, String> {
        self.dismiss();
        self.pause.get_or_insert_with(|| Pause::begin(&setup.pause));
        let memory_in_use = busy::survey(setup, self.look)?;
        let start = |id: &String| {
            (self.launcher)(id).and_then(|command| Member::start(id, command, self.outbox.clone()))
        };
        let (members, deadline) =
            (Vec::from_iter(setup.devices.iter().map(start)), Instant::now() + STARTING_TIME);
        let mut admit = |member: Result<Member>, memory_in_use| {
            let member = member.map_err(|error| format!("cannot run its process: {error:#}"))?;
            let started =
                member.started.recv_timeout(deadline.saturating_duration_since(Instant::now()));
            let facts =
                started.map_err(|_| format!("it does not start within {STARTING_TIME:?}"))??;
            self.members.push(member);
            Ok(Facts { memory_in_use, ..facts })
        };
        Ok(members
            .into_iter()
            .zip(memory_in_use)
            .map(|(member, in_use)| admit(member, in_use))
            .collect())
    }
}
