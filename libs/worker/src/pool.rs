//! Runs each device in its own process, so that a device which hangs or dies stalls no other.

use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use rigboot_proofs::messages::{Facts, FromWorker, Setup, ToWorker};

use crate::busy::{self, BusyCheck};
use crate::device_process::DeviceProcess;
use crate::freeze::FrozenUnits;
use crate::responder::assignment_in;

const START_TIMEOUT: Duration = Duration::from_secs(120);
/// A process that a driver holds may never end, so the wait for killed processes is limited.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);

/// Sends a message to the validator.
pub type Outbox = Arc<dyn Fn(FromWorker) + Send + Sync>;
/// Makes the command for the device with this ID. The pool adds the arguments `device -- ID`.
pub type Launcher = Box<dyn Fn(&str) -> Result<Command>>;

pub fn own_program() -> Result<Command> {
    Ok(Command::new(std::env::current_exe()?))
}

/// Dropping the pool kills the devices' processes, and then lets the operator's work go on.
pub struct DevicePool {
    launcher: Launcher,
    busy_check: BusyCheck,
    outbox: Outbox,
    processes: Vec<DeviceProcess>,
    frozen: Option<FrozenUnits>,
}

impl DevicePool {
    pub fn new(launcher: Launcher, busy_check: BusyCheck, outbox: Outbox) -> Self {
        Self { launcher, busy_check, outbox, processes: Vec::new(), frozen: None }
    }

    /// Only `Prepare` blocks. All other answers go to the outbox when the devices have them.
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
                self.processes.clear();
                self.frozen = None;
            }
            _ => {
                let line = serde_json::to_string(message)? + "\n";
                for process in &mut self.processes {
                    if let Some(assignment) = assignment_in(message, &process.id) {
                        process.assign(assignment);
                    }
                    process.send(&line);
                }
            }
        }
        Ok(())
    }

    /// Waits for the killed processes to end, so that the next ones find the memory free.
    fn stop_processes(&mut self) {
        let monitors = Vec::from_iter(self.processes.drain(..).map(DeviceProcess::kill));
        let deadline = Instant::now() + EXIT_TIMEOUT;
        for monitor in monitors {
            monitor.wait_for_exit(deadline);
        }
    }

    /// Restarts all devices, and returns what each reports. An error says why the node is busy.
    fn prepare(&mut self, setup: &Setup) -> Result<Vec<Result<Facts, String>>, String> {
        self.stop_processes();
        self.frozen.get_or_insert_with(|| FrozenUnits::freeze(&setup.pause));
        let memory_in_use = busy::wait_until_idle(setup, self.busy_check)?;
        let spawn =
            |id: &String| DeviceProcess::spawn(id, (self.launcher)(id)?, self.outbox.clone());
        let spawned = Vec::from_iter(setup.devices.iter().map(spawn));
        let deadline = Instant::now() + START_TIMEOUT;
        let add_to_pool = |(process, memory_in_use): (Result<DeviceProcess>, bool)| {
            let process = process.map_err(|error| format!("cannot run its process: {error:#}"))?;
            let facts = process
                .wait_for_start(deadline)
                .ok_or_else(|| format!("it does not start within {START_TIMEOUT:?}"))??;
            self.processes.push(process);
            Ok(Facts { memory_in_use, ..facts })
        };
        Ok(spawned.into_iter().zip(memory_in_use).map(add_to_pool).collect())
    }
}

#[deprecated(note = "DevicePool")]
pub type Crew = DevicePool;

#[deprecated(note = "busy::never_busy")]
pub fn unshared(setup: &Setup) -> Result<Vec<bool>, String> {
    busy::never_busy(setup)
}
