//! Proves one node for as long as its link lasts: when trials run, and what they add up to.

pub mod hardware;
mod record;
mod workers;

use std::pin::Pin;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use hardware::gpus_among;
pub use record::Record;
use rigboot_formats::pci::PciDevice;
use rigboot_formats::text::printable;
use rigboot_formats::wire::{Event, MAX_DETAIL_CHARS, Outcome, Stage, ToAgent};
use rigboot_formats::{Hex, Name};
use rigboot_proofs::Worker;
use rigboot_proofs::messages::{FromWorker, ToWorker};
use rigboot_proofs::pog::CPU_DEVICE;
use rigboot_proofs::pos::SPACE_DEVICE;
use rigboot_proofs::round::Secrets;
use rigboot_proofs::series::Series;
use rigboot_proofs::standing::Standing;
use rigboot_proofs::trial::Step;
use tokio::sync::{AcquireError, OwnedSemaphorePermit};
use workers::Workers;

use crate::api::types::ProofRequest;
use crate::jobs::Purpose;
use crate::store::boots::{self, Boot, BootKey};
use crate::store::{nodes, proofs};
use crate::{Head, unix_ms};

const WORKER_PATIENCE: Duration = Duration::from_secs(120);
/// So that a change of the schedule applies without a message.
const LONGEST_SLEEP: Duration = Duration::from_secs(20);
const LEAVE_PAUSE: Duration = Duration::from_secs(1);
const JOBS_FIRST_MS: u64 = 24 * 3_600_000;

pub type Turn = Result<OwnedSemaphorePermit, AcquireError>;

enum State {
    Idle,
    /// Holds the node's place among those that wait.
    Queued(Pin<Box<dyn Future<Output = Turn> + Send + Sync>>),
    Admitted(Turn),
    Running {
        series: Box<Series>,
        _turn: Turn,
    },
}

pub enum Next {
    Send(ToAgent),
    WaitUntil(Instant),
}

pub struct Validator<'a> {
    head: &'a Head,
    boot: BootKey,
    /// Its GPUs alone.
    devices: Vec<PciDevice>,
    record: Record,
    state: State,
    /// Until then, systemd's start would slow the rounds.
    ready_since: Option<Instant>,
    workers: Workers,
    complained: bool,
    /// Whether the proof under way began after the request in the record.
    serves_request: bool,
    /// The record's count, when that proof began.
    earlier_picks: usize,
    /// Last first.
    outgoing: Vec<ToAgent>,
}

fn to_worker(worker: Worker, message: &ToWorker) -> Result<ToAgent> {
    Ok(ToAgent::Worker { worker: worker.name().parse()?, line: serde_json::to_string(message)? })
}

fn work_order(passed: bool) -> ToAgent {
    if passed { ToAgent::StartWork } else { ToAgent::StopWork }
}

impl<'a> Validator<'a> {
    pub fn new(head: &'a Head, boot: Boot) -> Self {
        let devices = boot.inventory.as_ref().map_or(&[][..], |inventory| &inventory.pci);
        Self {
            head,
            boot: boot.key(),
            workers: Workers::of(head, &boot, devices),
            devices: gpus_among(devices).cloned().collect(),
            state: State::Idle,
            ready_since: None,
            complained: false,
            serves_request: false,
            earlier_picks: 0,
            // The link may have been lost between the verdict and its order.
            outgoing: boot.proof.passed.map(work_order).into_iter().collect(),
            record: boot.proof,
        }
    }

    pub fn node_is_ready(&mut self, now: Instant) {
        self.ready_since.get_or_insert(now);
    }

    pub fn set_devices(&mut self, devices: &[PciDevice]) {
        self.devices = gpus_among(devices).cloned().collect();
    }

    pub fn series(&mut self) -> Option<&mut Series> {
        if let State::Running { series, .. } = &mut self.state { Some(series) } else { None }
    }

    /// Workers that prove nothing are not heard.
    pub fn hear(&mut self, worker: &Name, line: &str, arrived: Instant) {
        let Some(worker) = Worker::named(worker.as_str()) else { return };
        let message = serde_json::from_str(line).ok();
        if message == Some(FromWorker::Ready) {
            self.workers.connected.insert(worker);
        }
        if let Some(series) = self.series() {
            series.hear(worker, message, arrived);
        }
    }

    pub fn worker_is_gone(&mut self, worker: &Name) {
        self.workers.connected.retain(|connected| connected.name() != worker.as_str());
        if let Some((_, series)) = self.workers.absence(&self.devices).zip(self.series()) {
            series.put_off(&format!("the worker {worker} ended"));
        }
    }

    pub async fn request(&mut self, request: ProofRequest) -> Result<()> {
        (self.record.request, self.record.put_off, self.serves_request) =
            (Some(request), None, false);
        self.save().await
    }

    /// Ends when the node's turn has come. It may be dropped and called again.
    pub async fn admission(&mut self) {
        match &mut self.state {
            State::Queued(waiting) => self.state = State::Admitted(waiting.await),
            _ => std::future::pending().await,
        }
    }

    /// Carries out all that is due, up to the next message or wait.
    pub async fn next(&mut self) -> Result<Next> {
        loop {
            if let Some(message) = self.outgoing.pop() {
                return Ok(Next::Send(message));
            }
            let now = Instant::now();
            if self.series().is_some() {
                // Asking renews it.
                self.has_leave(0);
            }
            match self.series().map(|series| series.next(now, Secrets::fresh)).transpose()? {
                Some(Step::WaitUntil(then)) => return Ok(Next::WaitUntil(then)),
                Some(step) => self.take(step).await?,
                None => {
                    if let Some(pause) = self.begin_if_due(now).await? {
                        return Ok(Next::WaitUntil(now + pause.min(LONGEST_SLEEP)));
                    }
                }
            }
        }
    }

    /// Returns how long there is nothing to do.
    async fn begin_if_due(&mut self, now: Instant) -> Result<Option<Duration>> {
        let Some((ready_since, due_ms)) =
            self.ready_since.zip(self.record.due_ms(&self.head.config().proof))
        else {
            return Ok(Some(LONGEST_SLEEP));
        };
        if due_ms > unix_ms() {
            return Ok(Some(Duration::from_millis(due_ms.saturating_sub(unix_ms()))));
        }
        if let Some(cause) = self.workers.absence(&self.devices) {
            self.state = State::Idle;
            if now > ready_since + WORKER_PATIENCE && !std::mem::replace(&mut self.complained, true)
            {
                self.head
                    .record(self.boot, Event::new(Stage::Proved, Outcome::Failed, &cause))
                    .await?;
                self.record.put_off = Some((unix_ms(), cause));
                self.save().await?;
            }
            return Ok(Some(LONGEST_SLEEP));
        }
        if !self.has_leave(due_ms) {
            self.state = State::Idle;
            return Ok(Some(LEAVE_PAUSE));
        }
        match std::mem::replace(&mut self.state, State::Idle) {
            State::Admitted(turn) => return self.begin(turn).await.map(|()| None),
            State::Idle => {
                self.state = State::Queued(Box::pin(self.head.proof_turns.clone().acquire_owned()))
            }
            waiting => self.state = waiting,
        }
        Ok(Some(LONGEST_SLEEP))
    }

    /// Slurm's jobs come first. A node that is never idle is drained in the end.
    fn has_leave(&self, due_ms: u64) -> bool {
        let insists = self.record.request.is_some() || unix_ms() > due_ms + JOBS_FIRST_MS;
        // Before its first verdict, it has taken no job.
        self.record.passed.is_none() || self.head.take_leave(self.boot.mac, Purpose::Proof, insists)
    }

    async fn begin(&mut self, turn: Turn) -> Result<()> {
        let (mac, devices, config) = (self.boot.mac, self.devices.clone(), self.head.config());
        let seen = move |database: &_| {
            nodes::change_hardware(database, mac, |hardware| {
                hardware.see(&devices);
                Ok(hardware.disabled.clone())
            })
        };
        self.record.disabled = self.head.store.run(seen).await?;
        let group = self.head.group_of(mac);
        let plan =
            |worker| (worker, self.record.plan(worker, &self.devices, &group, &config.proof));
        let plans = self.workers.required(&self.devices).into_iter().map(plan).collect();
        (self.serves_request, self.earlier_picks) = (true, self.record.unanswered_picks);
        match Series::new(plans, Instant::now()).filter(|_| self.record.evasion().is_none()) {
            Some(series) => self.state = State::Running { series: Box::new(series), _turn: turn },
            None => self.conclude(Vec::new()).await?,
        }
        Ok(())
    }

    async fn take(&mut self, step: Step) -> Result<()> {
        // Stored before a pick leaves.
        let unanswered =
            self.earlier_picks + self.series().map_or(0, |series| series.unanswered_picks());
        if std::mem::replace(&mut self.record.unanswered_picks, unanswered) != unanswered {
            self.save().await?;
        }
        match step {
            Step::Send(message) => {
                let worker = self.series().context("no proof is under way")?.worker();
                self.outgoing.push(to_worker(worker, &message)?);
            }
            Step::Record { device, judgement } => {
                let (boot, is_wrong) = (self.boot.number, self.record.note(&device, &judgement));
                self.head
                    .store
                    .run(move |database| {
                        proofs::insert(database, boot, &device, &judgement, unix_ms())
                    })
                    .await?;
                if is_wrong {
                    self.announce(self.record.failures().collect()).await?;
                }
            }
            Step::Judged(standings) => {
                self.record.unanswered_picks = 0;
                self.conclude(standings).await?;
                self.dismiss_workers()?;
            }
            Step::PutOff(why) => {
                self.head
                    .record(
                        self.boot,
                        Event::new(
                            Stage::Proved,
                            Outcome::Note,
                            format!("the proof is put off: {why}"),
                        ),
                    )
                    .await?;
                (self.state, self.record.put_off, self.record.delay) =
                    (State::Idle, Some((unix_ms(), why)), random_share()?);
                self.save().await?;
                self.dismiss_workers()?;
            }
            Step::WaitUntil(_) => {}
        }
        Ok(())
    }

    /// All together at the end, so that the operator's work stays frozen from one trial to the next.
    fn dismiss_workers(&mut self) -> Result<()> {
        self.head.jobs.end_leave(self.boot.mac, Purpose::Proof);
        for &worker in &self.workers.connected {
            self.outgoing.push(to_worker(worker, &ToWorker::Finish)?);
        }
        Ok(())
    }

    async fn conclude(&mut self, standings: Vec<Standing>) -> Result<()> {
        self.state = State::Idle;
        self.record.update(standings);
        let mut faults =
            Vec::from_iter(self.record.evasion().into_iter().chain(self.record.failures()));
        let (mac, devices) = (self.boot.mac, self.devices.clone());
        let setting = self
            .head
            .config()
            .nodes
            .group_of(mac, &self.head.roster.traits(mac))
            .entry
            .and_then(|group| group.gpus);
        let gpus = Vec::from_iter(
            self.record
                .in_use()
                .filter(|own| ![CPU_DEVICE, SPACE_DEVICE].contains(&own.device.as_str()))
                .cloned(),
        );
        let rates = Vec::from_iter(
            gpus_among(&devices)
                .filter_map(|gpu| kind_and_rate(gpu, self.record.standing(&gpu.address)?)),
        );
        let judge = move |database: &_| {
            proofs::replace_rates(database, mac, &rates)?;
            nodes::change_hardware(database, mac, |hardware| {
                faults.extend(hardware.shortfall(&devices, setting.map(usize::from)));
                hardware.add_result(faults.is_empty().then_some(&gpus));
                Ok(faults)
            })
        };
        let faults = self.head.store.run(judge).await?;
        let record = &mut self.record;
        (record.concluded_ms, record.delay, record.put_off, record.unanswered_picks) =
            (Some(unix_ms()), random_share()?, None, 0);
        record.request.take_if(|_| self.serves_request);
        self.announce(faults).await
    }

    /// The node passes if there is no fault.
    async fn announce(&mut self, faults: Vec<String>) -> Result<()> {
        let passed = faults.is_empty();
        let result = |standing: &Standing| {
            Some(format!("{}: {}", standing.device, standing.speed.as_ref()?))
        };
        let results = Vec::from_iter(self.record.in_use().filter_map(result));
        let detail = printable(&if passed { results } else { faults }.join("; "), MAX_DETAIL_CHARS);
        let changed = self.record.passed.replace(passed) != Some(passed);
        if changed {
            let outcome = if passed { Outcome::Reached } else { Outcome::Failed };
            self.head.record(self.boot, Event::new(Stage::Proved, outcome, &detail)).await?;
            self.outgoing.push(work_order(passed));
        }
        let (number, record) = (self.boot.number, self.record.clone());
        let store = move |database: &_| {
            boots::set_proof(database, number, &record)?;
            boots::set_verdict(database, number, (!passed).then_some(&detail))
        };
        self.head.store.run(store).await
    }

    async fn save(&mut self) -> Result<()> {
        let (number, record) = (self.boot.number, self.record.clone());
        self.head.store.run(move |database| boots::set_proof(database, number, &record)).await
    }
}

/// What a card is compared by across the fleet. Several AMD models share one PCI ID, so its name
/// counts too.
pub fn kind_and_rate(gpu: &PciDevice, standing: &Standing) -> Option<(String, f64)> {
    Some((
        format!("{} {}", gpu.model(), standing.facts.as_ref()?.name),
        standing.speed.as_ref()?.rate()?,
    ))
}

fn random_share() -> Result<f64> {
    Ok(f64::from(u16::from_le_bytes(Hex::random()?.0)) / 65_536.0)
}
