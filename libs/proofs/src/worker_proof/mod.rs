//! The rounds that judge one worker's devices once. Speed rounds come first, then memory rounds,
//! and last the node reports its own figures. A burn-in repeats the first two stages.
//!
//! A slow or silent device is blamed only after two other causes are ruled out. The link must not
//! have lagged, and the worker must prepare again without reporting that the node is busy. Every
//! round includes all GPUs that have not failed, so that one GPU cannot answer for others in turn.

mod device;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rigboot_formats::text::printable;

use self::device::{DeviceUnderTest, ProofStage};
use crate::device_result::{DeviceResult, checked_figures};
use crate::messages::{Facts, FromWorker, RoundId, Setup, ToWorker};
use crate::plan::ProofPlan;
use crate::pog::CPU_DEVICE;
use crate::round::{Judgement, Round, RoundAction, RoundSecrets, Verdict};
use crate::runs_on_cpu;
use crate::sizing::{Expected, Workload};

const ATTEMPTS: usize = 3;
/// The worker gives each device less time than this to start, and then reports the device's failure.
const PREPARING_TIMEOUT: Duration = Duration::from_secs(240);
const MEASURING_TIMEOUT: Duration = Duration::from_secs(180);
/// A link that lags this much may be the reason why no answer came.
const SILENCING_LAG: Duration = Duration::from_secs(2);
/// The CPU earns no credit, so its rate need not be measured over longer rounds than this.
const CPU_LONG_ENOUGH: Duration = Duration::from_secs(1);
/// A burn-in multiplies for this long between memory rounds, so that it tests hot memory.
const BURN_IN_SPELL: Duration = Duration::from_secs(120);

/// What the caller must do next.
#[derive(Debug, PartialEq)]
pub enum ProofAction {
    Send(ToWorker),
    /// Store the result of an attempt that counts.
    Record {
        device: String,
        judgement: Judgement,
    },
    WaitUntil(Instant),
    Judged(Vec<DeviceResult>),
    /// The proof ends with no verdict, for this reason.
    PutOff(String),
}

/// Each `members` lists indices into [`WorkerProof::devices`], in the order of the message that
/// the worker is answering.
enum ProofState {
    MustPrepare,
    Preparing { id: RoundId, until: Instant },
    BetweenRounds,
    Running { round: Round, members: Vec<usize> },
    Measuring { id: RoundId, until: Instant, members: Vec<usize> },
    Judged,
    PutOff(String),
}

pub struct WorkerProof {
    plan: ProofPlan,
    devices: Vec<DeviceUnderTest>,
    stage: ProofStage,
    state: ProofState,
    started: Instant,
    stage_started: Instant,
    /// All devices must run another round in this stage.
    repeat_all: bool,
    /// The CPU must run another round. It earns no credit, so it may do that without the GPUs.
    repeat_cpu: bool,
    worst_lag: Duration,
    unanswered_picks: usize,
    records: VecDeque<ProofAction>,
}

impl WorkerProof {
    pub fn new(plan: ProofPlan, now: Instant) -> Self {
        let device = |(id, expected): &(String, Expected)| DeviceUnderTest {
            result: DeviceResult { device: id.clone(), ..DeviceResult::default() },
            expected: *expected,
            workload: Some(plan.speed_round(expected)),
            speed_workload: None,
            start_fault: None,
            failures: 0,
            unconfirmed: None,
        };
        Self {
            devices: plan.devices.iter().map(device).collect(),
            state: if plan.devices.is_empty() {
                ProofState::PutOff("there is no device to prove".into())
            } else {
                ProofState::MustPrepare
            },
            plan,
            stage: ProofStage::Speed,
            started: now,
            stage_started: now,
            repeat_all: true,
            repeat_cpu: false,
            worst_lag: Duration::ZERO,
            unanswered_picks: 0,
            records: VecDeque::new(),
        }
    }

    /// Notes that a message to the node and back would now take at least this long.
    pub fn note_lag(&mut self, lag: Duration) {
        self.worst_lag = self.worst_lag.max(lag);
    }

    /// Counts the rounds in which a device has seen its samples and has not opened them.
    pub fn unanswered_picks(&self) -> usize {
        self.unanswered_picks
    }

    pub fn put_off(&mut self, why: &str) {
        self.state = ProofState::PutOff(printable(why, 200));
    }

    pub fn receive_malformed(&mut self) {
        match &mut self.state {
            ProofState::Running { round, .. } => {
                round.abandon(Verdict::Wrong, "its answer is malformed")
            }
            _ => self.put_off("the worker's message is malformed"),
        }
    }

    /// A message that is stale or out of turn is ignored.
    pub fn receive(&mut self, message: FromWorker, arrived: Instant) {
        match (message, &mut self.state) {
            (FromWorker::Ready { .. }, _) => self.put_off("the worker has started anew"),
            (FromWorker::Busy { round, why }, ProofState::Preparing { id, .. }) if round == *id => {
                self.put_off(&why)
            }
            (FromWorker::Prepared { round, devices }, ProofState::Preparing { id, .. })
                if round == *id =>
            {
                self.receive_facts(devices)
            }
            (
                FromWorker::Answer { round: id, index, answer },
                ProofState::Running { round, .. },
            ) => {
                let _ = round.receive(id, index, answer, arrived);
            }
            (
                FromWorker::Answer { round, index, answer },
                ProofState::Measuring { id, members, .. },
            ) if round == *id => {
                if let Some(&member) = members.get(index as usize) {
                    self.devices[member].result.figures.get_or_insert(checked_figures(answer));
                }
            }
            _ => {}
        }
    }

    /// `draw` gives fresh randomness, and is called only when some is needed.
    pub fn next<E>(
        &mut self,
        now: Instant,
        mut draw: impl FnMut() -> Result<RoundSecrets, E>,
    ) -> Result<ProofAction, E> {
        loop {
            if let Some(record) = self.records.pop_front() {
                return Ok(record);
            }
            let stage_is_over = self.stage != ProofStage::Figures && self.due().next().is_none();
            match &mut self.state {
                ProofState::MustPrepare => return Ok(self.prepare(draw()?.id, now)),
                ProofState::Preparing { until, .. } if now < *until => {
                    return Ok(ProofAction::WaitUntil(*until));
                }
                ProofState::Preparing { .. } => self.put_off("the worker does not answer"),
                ProofState::BetweenRounds if stage_is_over => self.begin_next_stage(now),
                ProofState::BetweenRounds => {
                    let message = match self.stage {
                        ProofStage::Figures => self.start_measuring(draw()?.id, now),
                        ProofStage::Speed | ProofStage::Memory => self.start_round(draw()?, now),
                    };
                    if let Some(message) = message {
                        return Ok(ProofAction::Send(message));
                    }
                }
                ProofState::Running { round, members } => match round.next(now) {
                    RoundAction::Send(message) => {
                        if matches!(message, ToWorker::Pick { .. }) {
                            self.unanswered_picks += 1;
                        }
                        return Ok(ProofAction::Send(message));
                    }
                    RoundAction::WaitUntil(then) => return Ok(ProofAction::WaitUntil(then)),
                    RoundAction::Done(judgements) => {
                        let results = members.iter().copied().zip(judgements).collect();
                        self.finish_round(results, now);
                    }
                },
                ProofState::Measuring { until, members, .. } => {
                    let is_awaited =
                        |&member: &usize| self.devices[member].result.figures.is_none();
                    if now < *until && members.iter().any(is_awaited) {
                        return Ok(ProofAction::WaitUntil(*until));
                    }
                    for &member in members.iter() {
                        let timed_out = Err(format!("no figures within {MEASURING_TIMEOUT:?}"));
                        self.devices[member].result.figures.get_or_insert(timed_out);
                    }
                    self.state = ProofState::Judged;
                }
                ProofState::PutOff(why) => return Ok(ProofAction::PutOff(why.clone())),
                ProofState::Judged => {
                    let results = self.devices.iter().map(|device| device.result.clone());
                    return Ok(ProofAction::Judged(results.collect()));
                }
            }
        }
    }

    /// Lists the devices that are due for another round in this stage, each with its work.
    fn due(&self) -> impl Iterator<Item = (usize, Workload)> {
        self.devices.iter().enumerate().filter_map(|(index, device)| {
            let repeats =
                self.repeat_all || (self.repeat_cpu && device.result.device == CPU_DEVICE);
            Some((index, device.workload.filter(|_| repeats)?))
        })
    }

    fn due_and_started(&self) -> impl Iterator<Item = (usize, Workload)> {
        self.due().filter(|&(index, _)| self.devices[index].start_fault.is_none())
    }

    fn prepare(&mut self, round: RoundId, now: Instant) -> ProofAction {
        self.state = ProofState::Preparing { id: round, until: now + PREPARING_TIMEOUT };
        let is_timed_cpu = |(device, expected): &(String, Expected)| {
            runs_on_cpu(device) && expected.operations_per_second.is_some()
        };
        let setup = Setup {
            devices: self.devices.iter().map(|device| device.result.device.clone()).collect(),
            pause: self.plan.pause.clone(),
            cpu_is_timed: self.plan.devices.iter().any(is_timed_cpu),
        };
        ProofAction::Send(ToWorker::Prepare { round, setup })
    }

    /// Takes the worker's answer to `Prepare`. The node is not busy, so earlier failures now count.
    fn receive_facts(&mut self, reports: Vec<Result<Facts, String>>) {
        let mut reports = reports.into_iter();
        self.state = ProofState::BetweenRounds;
        for index in 0..self.devices.len() {
            let device = &mut self.devices[index];
            let report = reports.next().unwrap_or(Err("the worker left it out".into()));
            device.start_fault = report.as_ref().err().map(|cause| printable(cause, 200));
            if let Ok(facts) = report {
                device.take_facts(facts, &self.plan);
            }
            if device.lacks_room(&self.plan, self.stage) {
                let why = format!("other programs hold the memory of {}", device.result.device);
                return self.put_off(&why);
            }
            if let Some(judgement) = device.unconfirmed.take() {
                self.count_attempt(index, judgement);
            }
        }
    }

    /// Gives each device that has not failed its work in the next stage. Only a card that gets a
    /// whole memory round is asked for its figures.
    fn begin_next_stage(&mut self, now: Instant) {
        let goes_on = now < self.started + self.plan.burn_in
            && self.devices.iter().any(|device| device.result.failure().is_none());
        let ended = self.stage;
        self.stage = match ended {
            ProofStage::Speed => ProofStage::Memory,
            ProofStage::Memory if goes_on => ProofStage::Speed,
            ProofStage::Memory | ProofStage::Figures => ProofStage::Figures,
        };
        self.stage_started = now;
        self.repeat_all = true;
        for device in &mut self.devices {
            if ended == ProofStage::Speed {
                device.speed_workload = device.workload;
            }
            let facts = device.result.facts.as_ref().filter(|_| device.result.failure().is_none());
            device.workload = facts.and_then(|facts| match self.stage {
                ProofStage::Speed => device.speed_workload,
                ProofStage::Figures if facts.memory_in_use => None,
                _ => self.plan.memory_round(&device.expected, facts),
            });
            device.failures = 0;
        }
    }

    /// Returns the challenge, or `None` if none of the devices that are due has started.
    fn start_round(&mut self, secrets: RoundSecrets, now: Instant) -> Option<ToWorker> {
        let members = Vec::from_iter(self.due_and_started().map(|(index, _)| index));
        let assignments = Vec::from_iter(
            self.due_and_started()
                .map(|(index, workload)| (self.devices[index].result.device.as_str(), workload)),
        );
        let (mut round, challenge) = Round::start(secrets, &assignments, now);
        round.set_measured_rates(
            members.iter().map(|&member| self.devices[member].result.speed.as_ref()?.rate()),
        );
        let challenge = (!members.is_empty()).then_some(challenge);
        self.state = ProofState::Running { round, members };
        self.worst_lag = Duration::ZERO;
        challenge
    }

    /// Returns the request for figures, or `None` if there is nothing to measure.
    fn start_measuring(&mut self, id: RoundId, now: Instant) -> Option<ToWorker> {
        let members = Vec::from_iter(self.due_and_started().map(|(index, _)| index));
        if members.is_empty() || !self.plan.measure {
            self.state = ProofState::Judged;
            return None;
        }
        let devices =
            members.iter().map(|&member| self.devices[member].result.device.clone()).collect();
        self.state = ProofState::Measuring { id, until: now + MEASURING_TIMEOUT, members };
        Some(ToWorker::Measure { round: id, devices })
    }

    fn lag_explains(&self, judgement: &Judgement) -> bool {
        match (judgement.verdict, judgement.took.zip(judgement.workload.deadline)) {
            // The lag can delay both the challenge and the answer.
            (Verdict::Slow, Some((took, deadline))) => took <= deadline + 2 * self.worst_lag,
            (verdict, _) => verdict == Verdict::Silent && self.worst_lag >= SILENCING_LAG,
        }
    }

    fn finish_round(&mut self, mut results: Vec<(usize, Judgement)>, now: Instant) {
        let mut committed =
            results.iter().filter(|(_, judgement)| judgement.took.is_some()).peekable();
        let opened = |(_, judgement): &(usize, Judgement)| {
            !matches!(judgement.verdict, Verdict::Silent | Verdict::Error)
        };
        if committed.peek().is_some() && committed.all(opened) {
            self.unanswered_picks = self.unanswered_picks.saturating_sub(1);
        }
        results.extend(self.due().filter_map(|(index, workload)| {
            let fault = self.devices[index].start_fault.as_ref()?;
            Some((index, Judgement::failure(Verdict::Error, fault, workload)))
        }));
        for (index, judgement) in &mut results {
            self.devices[*index].expected.least.inspect(|least| least.judge(judgement));
        }
        let lagged = results.iter().any(|(_, judgement)| self.lag_explains(judgement));
        let spell_ends = (self.started + self.plan.burn_in).min(self.stage_started + BURN_IN_SPELL);
        self.repeat_all = self.stage == ProofStage::Speed && now < spell_ends;
        self.repeat_cpu = false;
        self.state = ProofState::BetweenRounds;
        for (index, judgement) in results {
            if matches!(judgement.verdict, Verdict::Pass | Verdict::Wrong) {
                self.count_attempt(index, judgement);
            } else {
                self.devices[index].unconfirmed = Some(judgement);
                self.state = ProofState::MustPrepare;
            }
        }
        if lagged {
            let lag = self.worst_lag;
            self.put_off(&format!("the link to the head lagged by {lag:.1?} in a round"));
        }
    }

    /// Records an attempt, and decides whether the device needs a larger round or a retry.
    fn count_attempt(&mut self, index: usize, judgement: Judgement) {
        let device = &mut self.devices[index];
        let is_cpu = device.result.device == CPU_DEVICE;
        let needs_another_round = if judgement.verdict == Verdict::Pass {
            let long_enough = if is_cpu {
                self.plan.long_enough.min(CPU_LONG_ENOUGH)
            } else {
                self.plan.long_enough
            };
            let larger =
                judgement.took.and_then(|took| device.workload?.after_pass(took, long_enough));
            device.workload = larger.or(device.workload);
            larger.is_some()
        } else {
            device.failures += 1;
            let attempts = if self.plan.burn_in.is_zero() { ATTEMPTS } else { 1 };
            if judgement.verdict == Verdict::Wrong || device.failures >= attempts {
                device.workload = None;
            }
            device.workload.is_some()
        };
        if is_cpu {
            self.repeat_cpu |= needs_another_round;
        } else {
            self.repeat_all |= needs_another_round;
        }
        device.result.record(judgement.clone());
        let device = device.result.device.clone();
        self.records.push_back(ProofAction::Record { device, judgement });
    }
}
