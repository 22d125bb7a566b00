//! Proves one node for as long as its link lasts: when proofs run, and what their verdict is.

use std::pin::Pin;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rigboot_api::ProofRequest;
use rigboot_formats::pci::PciDevice;
use rigboot_formats::text::printable;
use rigboot_formats::wire::{BootEvent, MAX_DETAIL_CHARS, Stage, StageOutcome, ToAgent};
use rigboot_formats::{Hex, Name};
use rigboot_proofs::Worker;
use rigboot_proofs::device_result::DeviceResult;
use rigboot_proofs::messages::{FromWorker, ToWorker};
use rigboot_proofs::node_proof::NodeProof;
use rigboot_proofs::pog::CPU_DEVICE;
use rigboot_proofs::pos::SPACE_DEVICE;
use rigboot_proofs::round::RoundSecrets;
use rigboot_proofs::worker_proof::ProofAction;
use tokio::sync::{AcquireError, OwnedSemaphorePermit};

use super::workers::ProofWorkers;
use super::{Proofs, schedule};
use crate::clock::unix_ms;
use crate::model::boot::{Boot, BootKey};
use crate::model::hardware::gpus_among;
use crate::model::proof::{ProofRecord, kind_and_rate};
use crate::state::drains::{DrainCause, DrainRequest};
use crate::store::{boots, nodes, proofs};

const WORKER_TIMEOUT: Duration = Duration::from_secs(120);
/// Waking this often lets a change of the schedule apply without a message.
const LONGEST_SLEEP: Duration = Duration::from_secs(20);
const DRAIN_POLL_PERIOD: Duration = Duration::from_secs(1);
/// Slurm's jobs can postpone a scheduled proof for this long.
const JOBS_FIRST_MS: u64 = 24 * 3_600_000;

type Permit = Result<OwnedSemaphorePermit, AcquireError>;

enum ProofPhase {
    Idle,
    /// The future holds the node's place among those that wait.
    Queued(Pin<Box<dyn Future<Output = Permit> + Send + Sync>>),
    Admitted(Permit),
    Running {
        proof: Box<NodeProof>,
        _permit: Permit,
    },
}

pub enum ValidatorAction {
    Send(ToAgent),
    WaitUntil(Instant),
}

pub struct Validator<'a> {
    proofs: &'a Proofs,
    boot: BootKey,
    /// These are only the node's GPUs.
    devices: Vec<PciDevice>,
    record: ProofRecord,
    phase: ProofPhase,
    /// No proof starts before the node is ready, since systemd's start would slow the rounds.
    ready_since: Option<Instant>,
    workers: ProofWorkers,
    reported_missing_worker: bool,
    /// The proof under way began after the request in the record.
    serves_request: bool,
    /// The record had this many unanswered picks when that proof began.
    earlier_picks: usize,
    /// Messages are sent from the end of this list.
    outgoing: Vec<ToAgent>,
}

fn to_worker(worker: Worker, message: &ToWorker) -> Result<ToAgent> {
    Ok(ToAgent::Worker { worker: worker.name().parse()?, line: serde_json::to_string(message)? })
}

fn work_order(passed: bool) -> ToAgent {
    if passed { ToAgent::StartWork } else { ToAgent::StopWork }
}

impl<'a> Validator<'a> {
    pub fn new(proofs: &'a Proofs, boot: Boot) -> Self {
        Self {
            proofs,
            boot: boot.key(),
            workers: ProofWorkers::of(&proofs.booter.site_inputs().catalog, &boot),
            devices: gpus_among(boot.devices()).cloned().collect(),
            phase: ProofPhase::Idle,
            ready_since: None,
            reported_missing_worker: false,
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

    pub fn running_proof(&mut self) -> Option<&mut NodeProof> {
        if let ProofPhase::Running { proof, .. } = &mut self.phase { Some(proof) } else { None }
    }

    /// Messages from workers that prove nothing are ignored.
    pub fn receive(&mut self, worker: &Name, line: &str, arrived: Instant) {
        let Some(worker) = Worker::named(worker.as_str()) else { return };
        let message = serde_json::from_str(line).ok();
        if message == Some(FromWorker::Ready) {
            self.workers.connected.insert(worker);
        }
        if let Some(proof) = self.running_proof() {
            proof.receive(worker, message, arrived);
        }
    }

    pub fn worker_is_gone(&mut self, worker: &Name) {
        self.workers.connected.retain(|connected| connected.name() != worker.as_str());
        if let Some((_, proof)) = self.workers.absence(&self.devices).zip(self.running_proof()) {
            proof.put_off(&format!("the worker {worker} ended"));
        }
    }

    pub async fn request(&mut self, request: ProofRequest) -> Result<()> {
        self.record.request = Some(request);
        self.record.put_off = None;
        self.serves_request = false;
        self.save().await
    }

    /// Ends when the node has its permit. It may be dropped and called again.
    pub async fn admission(&mut self) {
        match &mut self.phase {
            ProofPhase::Queued(waiting) => self.phase = ProofPhase::Admitted(waiting.await),
            _ => std::future::pending().await,
        }
    }

    /// Carries out all that is due, up to the next message or wait.
    pub async fn next(&mut self) -> Result<ValidatorAction> {
        loop {
            if let Some(message) = self.outgoing.pop() {
                return Ok(ValidatorAction::Send(message));
            }
            let now = Instant::now();
            if self.running_proof().is_some() {
                // Repeating the request keeps the node drained.
                self.request_drain(0);
            }
            match self
                .running_proof()
                .map(|proof| proof.next(now, RoundSecrets::fresh))
                .transpose()?
            {
                Some(ProofAction::WaitUntil(then)) => return Ok(ValidatorAction::WaitUntil(then)),
                Some(action) => self.carry_out(action).await?,
                None => {
                    if let Some(pause) = self.begin_if_due(now).await? {
                        return Ok(ValidatorAction::WaitUntil(now + pause.min(LONGEST_SLEEP)));
                    }
                }
            }
        }
    }

    /// Returns how long there is nothing to do.
    async fn begin_if_due(&mut self, now: Instant) -> Result<Option<Duration>> {
        let Some((ready_since, due_ms)) =
            self.ready_since.zip(schedule::due_ms(&self.record, &self.proofs.config.get().proof))
        else {
            return Ok(Some(LONGEST_SLEEP));
        };
        if due_ms > unix_ms() {
            return Ok(Some(Duration::from_millis(due_ms.saturating_sub(unix_ms()))));
        }
        if let Some(cause) = self.workers.absence(&self.devices) {
            self.phase = ProofPhase::Idle;
            if now > ready_since + WORKER_TIMEOUT
                && !std::mem::replace(&mut self.reported_missing_worker, true)
            {
                self.proofs
                    .boots
                    .record(self.boot, BootEvent::new(Stage::Proved, StageOutcome::Failed, &cause))
                    .await?;
                self.record.put_off = Some((unix_ms(), cause));
                self.save().await?;
            }
            return Ok(Some(LONGEST_SLEEP));
        }
        if !self.request_drain(due_ms) {
            self.phase = ProofPhase::Idle;
            return Ok(Some(DRAIN_POLL_PERIOD));
        }
        match std::mem::replace(&mut self.phase, ProofPhase::Idle) {
            ProofPhase::Admitted(permit) => return self.begin(permit).await.map(|()| None),
            ProofPhase::Idle => {
                self.phase =
                    ProofPhase::Queued(Box::pin(self.proofs.permits.clone().acquire_owned()))
            }
            waiting => self.phase = waiting,
        }
        Ok(Some(LONGEST_SLEEP))
    }

    /// Returns whether the node is free of Slurm's jobs. Those come first, but a node that is never
    /// idle is drained in the end.
    fn request_drain(&self, due_ms: u64) -> bool {
        let mac = self.boot.mac;
        let now_ms = unix_ms();
        let even_if_busy = self.record.request.is_some() || now_ms > due_ms + JOBS_FIRST_MS;
        let request = DrainRequest { mac, cause: DrainCause::Proof, even_if_busy };
        // Before its first verdict, a node has taken no job.
        self.record.passed.is_none()
            || self.proofs.drains.request(request, &self.proofs.config.name_of(mac), now_ms)
    }

    async fn begin(&mut self, permit: Permit) -> Result<()> {
        let mac = self.boot.mac;
        let devices = self.devices.clone();
        let seen = move |database: &_| {
            nodes::change_hardware(database, mac, |hardware| {
                hardware.observe(&devices);
                Ok(hardware.disabled.clone())
            })
        };
        self.record.disabled = self.proofs.store.run(seen).await?;
        let inputs = self.proofs.booter.inputs(mac);
        let group = inputs.group().name;
        let settings = &inputs.site.config.proof;
        let plan = |worker| {
            (worker, schedule::plan(&self.record, worker, &self.devices, &group, settings))
        };
        let plans = self.workers.required(&self.devices).into_iter().map(plan).collect();
        self.serves_request = true;
        self.earlier_picks = self.record.unanswered_picks;
        match NodeProof::new(plans, Instant::now()).filter(|_| self.record.evasion().is_none()) {
            Some(proof) => {
                self.phase = ProofPhase::Running { proof: Box::new(proof), _permit: permit }
            }
            None => self.conclude(Vec::new()).await?,
        }
        Ok(())
    }

    async fn carry_out(&mut self, action: ProofAction) -> Result<()> {
        // The count is stored before a pick is sent, so hanging up does not reset it.
        let unanswered =
            self.earlier_picks + self.running_proof().map_or(0, |proof| proof.unanswered_picks());
        if std::mem::replace(&mut self.record.unanswered_picks, unanswered) != unanswered {
            self.save().await?;
        }
        match action {
            ProofAction::Send(message) => {
                let worker = self.running_proof().context("no proof is under way")?.worker();
                self.outgoing.push(to_worker(worker, &message)?);
            }
            ProofAction::Record { device, judgement } => {
                let (boot, mac) = (self.boot.number, self.boot.mac);
                let is_wrong = self.record.note(&device, &judgement);
                self.proofs
                    .store
                    .run(move |database| {
                        if is_wrong {
                            proofs::note_wrong(database, mac)?;
                        }
                        proofs::insert(database, boot, &device, &judgement, unix_ms())
                    })
                    .await?;
                if is_wrong {
                    self.announce(self.record.failures().collect()).await?;
                }
            }
            ProofAction::Judged(results) => {
                self.record.unanswered_picks = 0;
                self.conclude(results).await?;
                self.dismiss_workers()?;
            }
            ProofAction::PutOff(why) => {
                let note = BootEvent::new(
                    Stage::Proved,
                    StageOutcome::Note,
                    format!("the proof is put off: {why}"),
                );
                self.proofs.boots.record(self.boot, note).await?;
                self.phase = ProofPhase::Idle;
                self.record.put_off = Some((unix_ms(), why));
                self.record.delay = random_share()?;
                self.save().await?;
                self.dismiss_workers()?;
            }
            ProofAction::WaitUntil(_) => {}
        }
        Ok(())
    }

    /// All workers finish together, so that the operator's work stays frozen between their proofs.
    fn dismiss_workers(&mut self) -> Result<()> {
        self.proofs.drains.end(self.boot.mac, DrainCause::Proof);
        for &worker in &self.workers.connected {
            self.outgoing.push(to_worker(worker, &ToWorker::Finish)?);
        }
        Ok(())
    }

    async fn conclude(&mut self, results: Vec<DeviceResult>) -> Result<()> {
        self.phase = ProofPhase::Idle;
        self.record.update(results);
        let mut faults =
            Vec::from_iter(self.record.evasion().into_iter().chain(self.record.failures()));
        let mac = self.boot.mac;
        let devices = self.devices.clone();
        let setting = self.proofs.booter.inputs(mac).group().entry.and_then(|group| group.gpus);
        let gpus = Vec::from_iter(
            self.record
                .in_use()
                .filter(|own| ![CPU_DEVICE, SPACE_DEVICE].contains(&own.device.as_str()))
                .cloned(),
        );
        let rates = Vec::from_iter(
            gpus_among(&devices)
                .filter_map(|gpu| kind_and_rate(gpu, self.record.result_of(&gpu.address)?)),
        );
        let judge = move |database: &_| {
            proofs::replace_rates(database, mac, &rates)?;
            nodes::change_hardware(database, mac, |hardware| {
                faults.extend(hardware.shortfall(&devices, setting.map(usize::from)));
                hardware.add_result(faults.is_empty().then_some(&gpus));
                if faults.is_empty() {
                    hardware.note_pass(unix_ms());
                }
                Ok(faults)
            })
        };
        let faults = self.proofs.store.run(judge).await?;
        let record = &mut self.record;
        record.concluded_ms = Some(unix_ms());
        record.delay = random_share()?;
        record.put_off = None;
        record.unanswered_picks = 0;
        record.request.take_if(|_| self.serves_request);
        self.announce(faults).await
    }

    /// The node passes if there is no fault.
    async fn announce(&mut self, faults: Vec<String>) -> Result<()> {
        let passed = faults.is_empty();
        let describe =
            |result: &DeviceResult| Some(format!("{}: {}", result.device, result.speed.as_ref()?));
        let results = Vec::from_iter(self.record.in_use().filter_map(describe));
        let detail = printable(&if passed { results } else { faults }.join("; "), MAX_DETAIL_CHARS);
        let changed = self.record.passed.replace(passed) != Some(passed);
        if changed {
            let outcome = if passed { StageOutcome::Reached } else { StageOutcome::Failed };
            self.proofs
                .boots
                .record(self.boot, BootEvent::new(Stage::Proved, outcome, &detail))
                .await?;
            self.outgoing.push(work_order(passed));
        }
        let number = self.boot.number;
        let record = self.record.clone();
        let store = move |database: &_| {
            boots::set_proof(database, number, &record)?;
            boots::set_verdict(database, number, (!passed).then_some(&detail))
        };
        self.proofs.store.run(store).await
    }

    async fn save(&mut self) -> Result<()> {
        let number = self.boot.number;
        let record = self.record.clone();
        self.proofs.store.run(move |database| boots::set_proof(database, number, &record)).await
    }
}

fn random_share() -> Result<f64> {
    Ok(f64::from(u16::from_le_bytes(Hex::random()?.0)) / 65_536.0)
}
