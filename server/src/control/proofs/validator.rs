//! Proves one node for as long as its link lasts: when proofs run, and whether the node may work.

use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rigboot_api::ProofRequest;
use rigboot_formats::pci::PciDevice;
use rigboot_formats::wire::{BootEvent, Reading, Stage, StageOutcome, ToAgent};
use rigboot_formats::{Name, gpu_monitor};
use rigboot_proofs::Worker;
use rigboot_proofs::messages::{FromWorker, READS_MEMORY_BACK, ToWorker};
use rigboot_proofs::node_proof::NodeProof;
use rigboot_proofs::round::RoundSecrets;
use rigboot_proofs::worker_proof::ProofAction;
use tokio::sync::{AcquireError, OwnedSemaphorePermit};

use super::burn_in::BurnIn;
use super::expectations::Expectations;
use super::recorder::Recorder;
use super::workers::ProofWorkers;
use super::{Proofs, schedule};
use crate::clock::unix_ms;
use crate::control::cards::watch::Activity;
use crate::model::boot::{Boot, BootKey};
use crate::model::gpu_health::Alarm;
use crate::model::hardware::gpus_among;
use crate::state::drains::{DrainCause, DrainRequest};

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
    /// The monitor has until this time to open, close and tune the cards for the proof.
    SettingUp(Permit, Instant),
    Running(Box<RunningProof>),
}

struct RunningProof {
    proof: NodeProof,
    expectations: Arc<Expectations>,
    burn_in: Option<BurnIn>,
    /// The record had this many unanswered picks when the proof began.
    earlier_picks: usize,
    _permit: Permit,
}

pub enum ValidatorAction {
    Send(ToAgent),
    WaitUntil(Instant),
}

pub struct Validator<'a> {
    proofs: &'a Proofs,
    boot: BootKey,
    recorder: Recorder<'a>,
    phase: ProofPhase,
    /// No proof starts before the node is ready, since systemd's start would slow the rounds.
    ready_since: Option<Instant>,
    workers: ProofWorkers,
    /// New settings of the cards have waited for a proof since this time.
    tuning_since_ms: Option<u64>,
    reported_missing_worker: bool,
    /// The node was last told on this link to start its work, or to stop it.
    work_order: Option<bool>,
    /// Messages are sent from the end of this list.
    outgoing: Vec<ToAgent>,
}

fn to_worker(worker: Worker, message: &ToWorker) -> Result<ToAgent> {
    Ok(ToAgent::Worker { worker: worker.name().parse()?, line: serde_json::to_string(message)? })
}

impl<'a> Validator<'a> {
    pub fn new(proofs: &'a Proofs, boot: Boot) -> Self {
        Self {
            proofs,
            boot: boot.key(),
            workers: ProofWorkers::of(&proofs.booter.site_inputs().catalog, &boot),
            recorder: Recorder::new(proofs, boot),
            phase: ProofPhase::Idle,
            ready_since: None,
            tuning_since_ms: None,
            reported_missing_worker: false,
            work_order: None,
            outgoing: Vec::new(),
        }
    }

    pub fn node_is_ready(&mut self, now: Instant) {
        self.ready_since.get_or_insert(now);
    }

    pub fn set_devices(&mut self, devices: &[PciDevice]) {
        self.recorder.gpus = gpus_among(devices).cloned().collect();
        self.recorder.cards.note_change();
    }

    fn running(&mut self) -> Option<&mut RunningProof> {
        if let ProofPhase::Running(running) = &mut self.phase { Some(running) } else { None }
    }

    pub fn running_proof(&mut self) -> Option<&mut NodeProof> {
        self.running().map(|running| &mut running.proof)
    }

    pub fn note_readings(&mut self, readings: &[Reading]) {
        if let Some(burn_in) = self.running().and_then(|running| running.burn_in.as_mut()) {
            burn_in.note_readings(readings);
        }
    }

    /// Messages from workers that have nothing to do with proofs or cards are ignored.
    pub fn receive(&mut self, worker: &Name, line: &str, arrived: Instant) {
        if worker.as_str() == gpu_monitor::WORKER {
            return self.recorder.cards.receive(line);
        }
        let Some(worker) = Worker::named(worker.as_str()) else { return };
        let message = serde_json::from_str(line).ok();
        if let Some(FromWorker::Ready { features }) = &message {
            self.workers.connect(worker, features);
            self.recorder.cards.note_change();
        }
        if let Some(proof) = self.running_proof() {
            proof.receive(worker, message, arrived);
        }
    }

    pub fn worker_is_gone(&mut self, worker: &Name) {
        if worker.as_str() == gpu_monitor::WORKER {
            return self.recorder.cards.monitor_is_gone();
        }
        self.workers.connected.retain(|connected| connected.name() != worker.as_str());
        if let Some((_, proof)) =
            self.workers.absence(&self.recorder.gpus).zip(self.running_proof())
        {
            proof.put_off(&format!("the worker {worker} ended"));
        }
    }

    /// Replaces an earlier request. That ends a burn-in, which could otherwise last for days.
    pub async fn request(&mut self, request: ProofRequest) -> Result<()> {
        let has_begun = matches!(self.phase, ProofPhase::Running(_));
        if self.activity() == Activity::BurningIn || !has_begun {
            self.stop_proving()?;
        }
        self.recorder.record.request = Some(request);
        self.recorder.record.put_off = None;
        self.recorder.is_current = false;
        self.recorder.save().await
    }

    /// Takes note that the operator has disabled, enabled or cleared a card, or accepted a loss. A
    /// proof under way starts again, since closing a card may kill the provers of the others.
    pub async fn cards_have_changed(&mut self) -> Result<()> {
        self.stop_proving()?;
        self.recorder.cards.note_change();
        self.recorder.record.request.get_or_insert_default();
        self.recorder.record.put_off = None;
        self.recorder.outdate();
        self.recorder.save().await
    }

    /// Ends when the node has its permit. It may be dropped and called again.
    pub async fn admission(&mut self) {
        match &mut self.phase {
            ProofPhase::Queued(waiting) => self.phase = ProofPhase::Admitted(waiting.await),
            _ => std::future::pending().await,
        }
    }

    fn activity(&self) -> Activity {
        match &self.phase {
            ProofPhase::Running(running) if running.burn_in.is_some() => Activity::BurningIn,
            ProofPhase::SettingUp(..) if self.recorder.record.is_burn_in_requested() => {
                Activity::BurningIn
            }
            ProofPhase::Running(_) | ProofPhase::SettingUp(..) => Activity::Proving,
            _ if self.ready_since.is_none() && self.recorder.record.passed.is_none() => {
                Activity::Booting
            }
            _ => Activity::Idle,
        }
    }

    /// Returns the order about the operator's work, if the node has not had it on this link.
    fn next_work_order(&mut self) -> Option<ToAgent> {
        // A burn-in that is put off must not start the work, which would put it off again.
        let is_burning_in = self.activity() == Activity::BurningIn
            || (self.recorder.record.is_burn_in_requested()
                && self.recorder.record.put_off.is_some());
        let may_work = self.recorder.record.passed?
            && !is_burning_in
            && !self.recorder.record.health.stops_work();
        (self.work_order.replace(may_work) != Some(may_work)).then_some(if may_work {
            ToAgent::StartWork
        } else {
            ToAgent::StopWork
        })
    }

    /// Carries out all that is due, up to the next message or wait.
    pub async fn next(&mut self) -> Result<ValidatorAction> {
        loop {
            self.tend_cards().await?;
            if let Some(message) = self.outgoing.pop().or_else(|| self.next_work_order()) {
                return Ok(ValidatorAction::Send(message));
            }
            let now = Instant::now();
            if self.activity().is_proving() {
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
                        let pause =
                            pause.min(self.recorder.cards.pause(&self.recorder.record, unix_ms()));
                        return Ok(ValidatorAction::WaitUntil(now + pause.min(LONGEST_SLEEP)));
                    }
                }
            }
        }
    }

    /// Says why no proof can start, if a worker or the monitor is missing.
    fn absence(&self) -> Option<String> {
        let lacks_monitor = self.workers.has(gpu_monitor::FEATURE) == Some(true)
            && !self.recorder.gpus.is_empty()
            && !self.recorder.cards.has_monitor();
        let cause = || "the GPU monitor has not started; see `rigboot node logs`".into();
        self.workers.absence(&self.recorder.gpus).or(lacks_monitor.then(cause))
    }

    async fn tend_cards(&mut self) -> Result<()> {
        // Until then the head cannot tell which card is in which slot.
        if !self.recorder.cards.has_monitor() && self.absence().is_some() {
            return Ok(());
        }
        let is_old = self.workers.has(READS_MEMORY_BACK) == Some(false);
        let tended = self.recorder.tend(self.activity(), is_old).await?;
        self.outgoing.extend(tended.orders);
        if let ProofPhase::Running(running) = &mut self.phase
            && let Some(burn_in) = running.burn_in.as_mut().filter(|_| tended.has_reviewed)
        {
            burn_in.note_faults(&self.recorder.record.health);
        }
        let has_settings = self.recorder.cards.has_settings_to_try();
        self.tuning_since_ms = has_settings.then(|| self.tuning_since_ms.unwrap_or_else(unix_ms));
        Ok(())
    }

    /// Returns how long there is nothing to do.
    async fn begin_if_due(&mut self, now: Instant) -> Result<Option<Duration>> {
        let mut phase = std::mem::replace(&mut self.phase, ProofPhase::Idle);
        if let ProofPhase::SettingUp(permit, until) = phase {
            if self.absence().is_none() && self.recorder.cards.is_settled() {
                self.begin(permit).await?;
            } else if now < until {
                self.phase = ProofPhase::SettingUp(permit, until);
                return Ok(Some(DRAIN_POLL_PERIOD));
            } else {
                self.recorder.note_put_off("the GPU monitor does not answer".into()).await?;
            }
            return Ok(None);
        }
        let settings = &self.proofs.config.get().proof;
        let due_ms =
            schedule::due_ms(&self.recorder.record, self.tuning_since_ms, settings, unix_ms());
        let awaits_reboot = self.recorder.record.health.has(Alarm::GpuFault);
        let Some((ready_since, due_ms)) = self.ready_since.zip(due_ms).filter(|_| !awaits_reboot)
        else {
            return Ok(Some(LONGEST_SLEEP));
        };
        if due_ms > unix_ms() {
            if !matches!(phase, ProofPhase::Idle) {
                self.proofs.drains.end(self.boot.mac, DrainCause::Proof);
            }
            return Ok(Some(Duration::from_millis(due_ms.saturating_sub(unix_ms()))));
        }
        if let Some(cause) = self.absence() {
            if now > ready_since + WORKER_TIMEOUT
                && !std::mem::replace(&mut self.reported_missing_worker, true)
            {
                let event = BootEvent::new(Stage::Proved, StageOutcome::Failed, &cause);
                self.proofs.boots.record(self.boot, event).await?;
                self.recorder.record.put_off = Some((unix_ms(), cause));
                self.recorder.save().await?;
            }
            return Ok(Some(LONGEST_SLEEP));
        }
        if !self.request_drain(due_ms) {
            return Ok(Some(DRAIN_POLL_PERIOD));
        }
        match phase {
            ProofPhase::Admitted(permit) => {
                // The monitor gets its orders for the proof when the cards are next tended.
                self.recorder.prepare_for_proof().await?;
                self.phase = ProofPhase::SettingUp(permit, now + WORKER_TIMEOUT);
                return Ok(None);
            }
            ProofPhase::Idle => {
                let Proofs { permits, burn_in_permits, .. } = self.proofs;
                let permits = if self.recorder.record.is_burn_in_requested() {
                    burn_in_permits
                } else {
                    permits
                };
                phase = ProofPhase::Queued(Box::pin(permits.clone().acquire_owned()));
            }
            _ => {}
        }
        self.phase = phase;
        Ok(Some(LONGEST_SLEEP))
    }

    /// Returns whether the node is free of Slurm's jobs. Those come first, but a node that is never
    /// idle is drained in the end.
    fn request_drain(&self, due_ms: u64) -> bool {
        let mac = self.boot.mac;
        let now_ms = unix_ms();
        let is_urgent = self.recorder.record.request.is_some() || self.recorder.record.is_outdated;
        let even_if_busy = is_urgent || now_ms > due_ms + JOBS_FIRST_MS;
        let request = DrainRequest { mac, cause: DrainCause::Proof, even_if_busy };
        // Before its first verdict, a node has taken no job.
        self.recorder.record.passed.is_none()
            || self.proofs.drains.request(request, &self.proofs.config.name_of(mac), now_ms)
    }

    async fn begin(&mut self, permit: Permit) -> Result<()> {
        let expectations = Arc::new(self.recorder.expectations());
        let settings = &self.proofs.config.get().proof;
        let plan = |worker| {
            (
                worker,
                schedule::plan(
                    &self.recorder.record,
                    worker,
                    &self.recorder.gpus,
                    &expectations,
                    settings,
                ),
            )
        };
        let plans = self.workers.required(&self.recorder.gpus).into_iter().map(plan).collect();
        let Some(proof) = NodeProof::new(plans, Instant::now())
            .filter(|_| self.recorder.record.evasion().is_none())
        else {
            return self.recorder.conclude().await;
        };
        let cards = schedule::cards_to_prove(&self.recorder.record, &self.recorder.gpus);
        let burn_in =
            self.recorder.record.is_burn_in_requested().then(|| BurnIn::begin(cards, unix_ms()));
        let earlier_picks = self.recorder.record.unanswered_picks;
        let running = RunningProof { proof, expectations, burn_in, earlier_picks, _permit: permit };
        self.phase = ProofPhase::Running(Box::new(running));
        self.recorder.cards.note_change();
        Ok(())
    }

    async fn carry_out(&mut self, action: ProofAction) -> Result<()> {
        // The count is stored before a pick is sent, so hanging up does not reset it.
        let running = self.running().context("no proof is under way")?;
        let worker = running.proof.worker();
        let unanswered = running.earlier_picks + running.proof.unanswered_picks();
        if std::mem::replace(&mut self.recorder.record.unanswered_picks, unanswered) != unanswered {
            self.recorder.save().await?;
        }
        match action {
            ProofAction::Send(message) => self.outgoing.push(to_worker(worker, &message)?),
            ProofAction::Record { device, judgement } => {
                if let Some(burn_in) = self.running().and_then(|running| running.burn_in.as_mut()) {
                    burn_in.note_round(&device, &judgement);
                }
                self.recorder.note_round(device, judgement).await?;
            }
            ProofAction::Judged(results) => {
                if let Some(running) = self.stop_proving()? {
                    self.recorder
                        .note_results(results, &running.expectations, running.burn_in)
                        .await?;
                }
            }
            ProofAction::PutOff(why) => {
                self.stop_proving()?;
                self.recorder.note_put_off(why).await?;
            }
            ProofAction::WaitUntil(_) => {}
        }
        if self.running().is_none() {
            self.proofs.drains.end(self.boot.mac, DrainCause::Proof);
        }
        Ok(())
    }

    /// All workers finish together, so that the operator's work stays frozen between their proofs.
    fn stop_proving(&mut self) -> Result<Option<Box<RunningProof>>> {
        let ProofPhase::Running(running) = std::mem::replace(&mut self.phase, ProofPhase::Idle)
        else {
            return Ok(None);
        };
        for &worker in &self.workers.connected {
            self.outgoing.push(to_worker(worker, &ToWorker::Finish)?);
        }
        Ok(Some(running))
    }
}
