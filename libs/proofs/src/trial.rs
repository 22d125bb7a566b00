//! All the rounds that judge one worker's devices once: speed, then memory, then the node's own figures.
//!
//! A failure counts only once the link and the node have been cleared: the link by its lag, and
//! the node by preparing again without being busy. Every round holds all GPUs still in the
//! running, so one cannot answer for others in turn.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rigboot_formats::text::printable;

use crate::messages::{Facts, FromWorker, RoundId, Setup, ToWorker};
use crate::plan::Plan;
use crate::pog::CPU_DEVICE;
use crate::pos::SPACE_DEVICE;
use crate::round::{Judgement, Next, Round, Secrets, Verdict};
use crate::sizing::{Expected, Workload};
use crate::standing::{Standing, checked_figures};

const ATTEMPTS: usize = 3;
/// The worker gives each device less than this to start, and then answers for it.
const PREPARING_TIME: Duration = Duration::from_secs(240);
const MEASURING_TIME: Duration = Duration::from_secs(180);
/// A link that lags this much may be why nothing came.
const SILENCING_LAG: Duration = Duration::from_secs(2);

#[derive(Debug, PartialEq)]
pub enum Step {
    Send(ToWorker),
    /// An attempt that counts.
    Record {
        device: String,
        judgement: Judgement,
    },
    WaitUntil(Instant),
    Judged(Vec<Standing>),
    /// No verdict, for this reason.
    PutOff(String),
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Speed,
    Memory,
    Figures,
}

struct Slot {
    standing: Standing,
    expected: Expected,
    /// What it does in this stage. `None` once it is out.
    workload: Option<Workload>,
    start_fault: Option<String>,
    failures: usize,
    /// A failure that counts unless the node turns out to be busy.
    unconfirmed: Option<Judgement>,
}

enum State {
    ToPrepare,
    Preparing(RoundId, Instant),
    ToRun,
    /// With the slots in the order of the challenge.
    Running(Round, Vec<usize>),
    Measuring(RoundId, Instant, Vec<usize>),
    Ended(Option<String>),
}

pub struct Trial {
    plan: Plan,
    slots: Vec<Slot>,
    stage: Stage,
    state: State,
    started: Instant,
    /// Whether the last round leaves another to run in this stage.
    goes_on: bool,
    /// The CPU earns no credit, so it can go on alone.
    cpu_goes_on: bool,
    worst_lag: Duration,
    unanswered_picks: usize,
    records: VecDeque<Step>,
}

impl Trial {
    pub fn new(plan: Plan, now: Instant) -> Self {
        let slot = |(device, expected): &(String, Expected)| Slot {
            standing: Standing { device: device.clone(), ..Standing::default() },
            expected: *expected,
            workload: Some(plan.speed_round(expected)),
            start_fault: None,
            failures: 0,
            unconfirmed: None,
        };
        Self {
            slots: plan.devices.iter().map(slot).collect(),
            state: if plan.devices.is_empty() {
                State::Ended(Some("there is no device to prove".into()))
            } else {
                State::ToPrepare
            },
            plan,
            stage: Stage::Speed,
            started: now,
            goes_on: true,
            cpu_goes_on: false,
            worst_lag: Duration::ZERO,
            unanswered_picks: 0,
            records: VecDeque::new(),
        }
    }

    /// A message to the node and back would now take at least this long.
    pub fn note_lag(&mut self, lag: Duration) {
        self.worst_lag = self.worst_lag.max(lag);
    }

    /// The rounds in which a device saw its samples, and has not opened them.
    pub fn unanswered_picks(&self) -> usize {
        self.unanswered_picks
    }

    pub fn put_off(&mut self, why: &str) {
        self.state = State::Ended(Some(printable(why, 200)));
    }

    pub fn hear_nonsense(&mut self) {
        match &mut self.state {
            State::Running(round, _) => round.abandon(Verdict::Wrong, "its answer is malformed"),
            _ => self.put_off("the worker's message is malformed"),
        }
    }

    /// Whatever is stale or out of turn counts for nothing.
    pub fn hear(&mut self, message: FromWorker, arrived: Instant) {
        match (message, &mut self.state) {
            (FromWorker::Ready, _) => self.put_off("the worker has started anew"),
            (FromWorker::Busy { round, why }, State::Preparing(id, _)) if round == *id => {
                self.put_off(&why)
            }
            (FromWorker::Prepared { round, devices }, State::Preparing(id, _)) if round == *id => {
                self.take_devices(devices)
            }
            (FromWorker::Answer { round: id, index, answer }, State::Running(round, _)) => {
                drop(round.receive(id, index, answer, arrived))
            }
            (FromWorker::Answer { round, index, answer }, State::Measuring(id, _, slots))
                if round == *id =>
            {
                if let Some(&slot) = slots.get(index as usize) {
                    self.slots[slot].standing.figures.get_or_insert(checked_figures(answer));
                }
            }
            _ => {}
        }
    }

    /// `draw` gives fresh randomness, and is called only when some is needed.
    pub fn next<E>(
        &mut self,
        now: Instant,
        mut draw: impl FnMut() -> Result<Secrets, E>,
    ) -> Result<Step, E> {
        loop {
            if let Some(record) = self.records.pop_front() {
                return Ok(record);
            }
            let stage_is_over = self.stage != Stage::Figures && self.running().next().is_none();
            match &mut self.state {
                State::ToPrepare => return Ok(self.prepare(draw()?.id, now)),
                State::Preparing(_, until) if now < *until => return Ok(Step::WaitUntil(*until)),
                State::Preparing(..) => self.put_off("the worker does not answer"),
                State::ToRun if stage_is_over => self.advance(),
                State::ToRun => {
                    if let Some(message) = self.start(draw()?, now) {
                        return Ok(Step::Send(message));
                    }
                }
                State::Running(round, slots) => match round.next(now) {
                    Next::Send(message) => {
                        self.unanswered_picks +=
                            usize::from(matches!(message, ToWorker::Pick { .. }));
                        return Ok(Step::Send(message));
                    }
                    Next::WaitUntil(then) => return Ok(Step::WaitUntil(then)),
                    Next::Done(judgements) => {
                        let results = slots.iter().copied().zip(judgements).collect();
                        self.weigh(results, now);
                    }
                },
                State::Measuring(_, until, slots) => {
                    if now < *until
                        && slots.iter().any(|&slot| self.slots[slot].standing.figures.is_none())
                    {
                        return Ok(Step::WaitUntil(*until));
                    }
                    for &slot in slots.iter() {
                        self.slots[slot]
                            .standing
                            .figures
                            .get_or_insert(Err(format!("no figures within {MEASURING_TIME:?}")));
                    }
                    self.state = State::Ended(None);
                }
                State::Ended(Some(why)) => return Ok(Step::PutOff(why.clone())),
                State::Ended(None) => {
                    return Ok(Step::Judged(
                        self.slots.iter().map(|slot| slot.standing.clone()).collect(),
                    ));
                }
            }
        }
    }

    fn running(&self) -> impl Iterator<Item = (usize, Workload)> {
        let goes_on =
            |slot: &Slot| self.goes_on || (self.cpu_goes_on && slot.standing.device == CPU_DEVICE);
        self.slots.iter().enumerate().filter_map(move |(index, slot)| {
            Some((index, slot.workload.filter(|_| goes_on(slot))?))
        })
    }

    fn prepare(&mut self, round: RoundId, now: Instant) -> Step {
        self.state = State::Preparing(round, now + PREPARING_TIME);
        let timed_cpu = |(device, expected): &(String, Expected)| {
            [CPU_DEVICE, SPACE_DEVICE].contains(&device.as_str())
                && expected.operations_per_second.is_some()
        };
        let setup = Setup {
            devices: self.slots.iter().map(|slot| slot.standing.device.clone()).collect(),
            pause: self.plan.pause.clone(),
            cpu_is_timed: self.plan.devices.iter().any(timed_cpu),
        };
        Step::Send(ToWorker::Prepare { round, setup })
    }

    fn take_devices(&mut self, devices: Vec<Result<Facts, String>>) {
        let mut devices = devices.into_iter();
        self.state = State::ToRun;
        for index in 0..self.slots.len() {
            let slot = &mut self.slots[index];
            let started = devices.next().unwrap_or(Err("the worker left it out".into()));
            slot.start_fault = started.as_ref().err().cloned();
            if let Ok(facts) = started {
                slot.standing.facts = Some(Facts {
                    name: printable(&facts.name, 80),
                    backend: printable(&facts.backend, 40),
                    ..facts
                });
            }
            let lacks_room = |(facts, workload): (&Facts, Workload)| {
                let needs_memory = self.stage == Stage::Memory
                    || (self.plan.insist_on_memory && slot.expected.reads_per_second.is_some());
                (facts.memory_in_use && needs_memory) || self.plan.yields_ram(workload, facts)
            };
            if slot.standing.facts.as_ref().zip(slot.workload).is_some_and(lacks_room) {
                let why = format!("other programs hold the memory of {}", slot.standing.device);
                return self.put_off(&why);
            }
            if let Some(judgement) = slot.unconfirmed.take() {
                self.count(index, judgement);
            }
        }
    }

    /// The stage is over: gives each device that is still sound its work in the next.
    fn advance(&mut self) {
        self.stage = if self.stage == Stage::Speed { Stage::Memory } else { Stage::Figures };
        self.goes_on = true;
        for slot in &mut self.slots {
            let facts = slot.standing.facts.as_ref().filter(|_| slot.standing.failure().is_none());
            let workload = facts.and_then(|facts| self.plan.memory_round(&slot.expected, facts));
            (slot.workload, slot.failures) = (workload, 0);
        }
    }

    fn start(&mut self, secrets: Secrets, now: Instant) -> Option<ToWorker> {
        let started = self.running().filter(|(index, _)| self.slots[*index].start_fault.is_none());
        let (slots, devices): (Vec<_>, Vec<_>) = started
            .map(|(index, workload)| {
                (index, (self.slots[index].standing.device.as_str(), workload))
            })
            .unzip();
        if self.stage == Stage::Figures {
            let devices = Vec::from_iter(
                devices.iter().filter(|_| self.plan.measure).map(|(device, _)| device.to_string()),
            );
            self.state = if devices.is_empty() {
                State::Ended(None)
            } else {
                State::Measuring(secrets.id, now + MEASURING_TIME, slots)
            };
            return (!devices.is_empty())
                .then_some(ToWorker::Measure { round: secrets.id, devices });
        }
        let (mut round, challenge) = Round::start(secrets, &devices, now);
        round.set_measured_rates(
            slots.iter().map(|&slot| self.slots[slot].standing.speed.as_ref()?.rate()),
        );
        let has_devices = !slots.is_empty();
        (self.state, self.worst_lag) = (State::Running(round, slots), Duration::ZERO);
        has_devices.then_some(challenge)
    }

    fn lag_explains(&self, judgement: &Judgement) -> bool {
        match (judgement.verdict, judgement.took.zip(judgement.workload.deadline)) {
            // Once on the way out, and once on the way back.
            (Verdict::Slow, Some((took, deadline))) => took <= deadline + 2 * self.worst_lag,
            (verdict, _) => verdict == Verdict::Silent && self.worst_lag >= SILENCING_LAG,
        }
    }

    fn weigh(&mut self, mut results: Vec<(usize, Judgement)>, now: Instant) {
        let mut committed =
            results.iter().filter(|(_, judgement)| judgement.took.is_some()).peekable();
        let opened = |(_, judgement): &(usize, Judgement)| {
            !matches!(judgement.verdict, Verdict::Silent | Verdict::Error)
        };
        if committed.peek().is_some() && committed.all(opened) {
            self.unanswered_picks = self.unanswered_picks.saturating_sub(1);
        }
        let unstarted = |(index, workload): (usize, Workload)| {
            Some((
                index,
                Judgement::failure(
                    Verdict::Error,
                    self.slots[index].start_fault.as_ref()?,
                    workload,
                ),
            ))
        };
        results.extend(self.running().filter_map(unstarted));
        let lagged = results.iter().any(|(_, judgement)| self.lag_explains(judgement));
        self.goes_on = self.stage == Stage::Speed && now < self.started + self.plan.burn_in;
        self.cpu_goes_on = false;
        self.state = State::ToRun;
        for (index, judgement) in results {
            if matches!(judgement.verdict, Verdict::Pass | Verdict::Wrong) {
                self.count(index, judgement);
            } else {
                (self.slots[index].unconfirmed, self.state) = (Some(judgement), State::ToPrepare);
            }
        }
        if lagged {
            self.put_off(&format!(
                "the link to the head lagged by {:.1?} in a round",
                self.worst_lag
            ));
        }
    }

    fn count(&mut self, index: usize, judgement: Judgement) {
        let slot = &mut self.slots[index];
        let (goes_on, long_enough) = match slot.standing.device.as_str() {
            CPU_DEVICE => {
                (&mut self.cpu_goes_on, self.plan.long_enough.min(Duration::from_secs(1)))
            }
            _ => (&mut self.goes_on, self.plan.long_enough),
        };
        if judgement.verdict == Verdict::Pass {
            let larger =
                judgement.took.and_then(|took| judgement.workload.after_pass(took, long_enough));
            slot.workload = larger.or(slot.workload);
            *goes_on |= larger.is_some();
        } else {
            slot.failures += 1;
            slot.workload
                .take_if(|_| judgement.verdict == Verdict::Wrong || slot.failures >= ATTEMPTS);
            *goes_on |= slot.workload.is_some();
        }
        slot.standing.note(judgement.clone());
        self.records.push_back(Step::Record { device: slot.standing.device.clone(), judgement });
    }
}
