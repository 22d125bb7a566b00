//! The validator's side of one round, of either kind, for all of a node's devices at once.

use std::fmt;
use std::time::{Duration, Instant};

use rigboot_formats::text::printable;
use rigboot_formats::{Hash, Hex};
use serde::{Deserialize, Serialize};

use super::messages::{Answer, Assignment, Openings, RoundId, ToWorker, VERSION, Work};
use super::sizing::Workload;
use super::task::{SAMPLES, Seed, Task};
use super::vram::MemoryTask;

const OPENING_TIME: Duration = Duration::from_secs(30);
const FILL_TIME: Duration = Duration::from_secs(300);
/// How long a device without a deadline may take to commit.
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Pass,
    Wrong,
    Slow,
    Silent,
    Error,
}

impl fmt::Display for Verdict {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Judgement {
    pub verdict: Verdict,
    /// Why it did not pass.
    pub cause: Option<String>,
    pub workload: Workload,
    /// From the start of the clock to the commitment, by the validator's clock.
    pub took: Option<Duration>,
}

impl Judgement {
    pub fn failure(verdict: Verdict, cause: &str, workload: Workload) -> Self {
        Self { verdict, cause: Some(printable(cause, 200)), workload, took: None }
    }

    /// Operations or reads a second, for a correct result.
    pub fn rate(&self) -> Option<f64> {
        let correct = matches!(self.verdict, Verdict::Pass | Verdict::Slow);
        let took = self.took.filter(|took| correct && !took.is_zero())?;
        Some(self.workload.work.operations() / took.as_secs_f64())
    }
}

/// A rate, for people.
pub fn operations(per_second: f64) -> String {
    if per_second >= 1e12 {
        format!("{:.2} Top/s", per_second / 1e12)
    } else {
        format!("{:.2} Gop/s", per_second / 1e9)
    }
}

impl fmt::Display for Judgement {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rate = self.rate().unwrap_or_default();
        match (&self.cause, self.workload.work) {
            (Some(cause), _) => write!(out, "{}: {cause}", self.verdict),
            (None, Work::Product { .. }) => write!(out, "pass at {}", operations(rate)),
            (None, Work::Memory { mebibytes, .. }) => write!(out, "pass over {mebibytes} MiB"),
        }
    }
}

/// Why an answer was not counted.
#[derive(Debug, PartialEq, Eq)]
pub enum Ignored {
    StaleRound,
    UnknownDevice,
    /// A second root, or openings before the pick.
    OutOfTurn,
}

/// Each drawn apart from the others, and kept back until its step.
#[derive(Clone, Copy)]
pub struct Secrets {
    pub id: RoundId,
    pub seed: Seed,
    pub nonce: Seed,
    pub pick: Seed,
}

impl Secrets {
    /// From the operating system.
    pub fn fresh() -> anyhow::Result<Self> {
        Ok(Self {
            id: Hex::random()?,
            seed: Hex::random()?,
            nonce: Hex::random()?,
            pick: Hex::random()?,
        })
    }
}

/// What all devices are doing.
#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Filling,
    Computing,
    Opening,
}

enum Problem {
    Product(Task),
    Memory(MemoryTask),
}

struct Entry {
    problem: Problem,
    workload: Workload,
    /// The phase whose answer it owes.
    owes: Phase,
    roots: Vec<Hash>,
    took: Option<Duration>,
    judgement: Option<Judgement>,
}

pub struct Round {
    secrets: Secrets,
    phase: Phase,
    since: Instant,
    entries: Vec<Entry>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Next {
    Send(ToWorker),
    WaitUntil(Instant),
    /// In the order of the challenge.
    Done(Vec<Judgement>),
}

impl Round {
    /// The round, and the challenge that must be sent at `now`. All the work is of one kind.
    pub fn start(secrets: Secrets, devices: &[(&str, Workload)], now: Instant) -> (Self, ToWorker) {
        let Secrets { id, seed, .. } = secrets;
        let entry = |(index, &(_, workload)): (u32, &(&str, Workload))| {
            let (problem, owes) = match workload.work {
                Work::Product { size } => {
                    (Problem::Product(Task::new(&seed, index, size)), Phase::Computing)
                }
                Work::Memory { mebibytes, epochs } => (
                    Problem::Memory(MemoryTask::new(&seed, index, mebibytes, epochs)),
                    Phase::Filling,
                ),
            };
            Entry { problem, workload, owes, roots: Vec::new(), took: None, judgement: None }
        };
        let entries = Vec::from_iter((0..).zip(devices).map(entry));
        let devices = devices
            .iter()
            .map(|&(device, workload)| Assignment { device: device.into(), work: workload.work })
            .collect();
        let phase = entries.first().map_or(Phase::Computing, |entry| entry.owes);
        (
            Self { secrets, phase, since: now, entries },
            ToWorker::Challenge { round: id, version: VERSION, seed, devices },
        )
    }

    /// `arrived` must be stamped before any queue, or the head's load would count against the node.
    pub fn receive(
        &mut self,
        round: RoundId,
        index: u32,
        answer: Answer,
        arrived: Instant,
    ) -> Result<(), Ignored> {
        if round != self.secrets.id {
            return Err(Ignored::StaleRound);
        }
        let entry = self.entries.get_mut(index as usize).ok_or(Ignored::UnknownDevice)?;
        let (Secrets { nonce, pick, .. }, took) =
            (&self.secrets, arrived.duration_since(self.since));
        match (self.phase, &entry.problem, answer) {
            _ if entry.judgement.is_some() => return Err(Ignored::OutOfTurn),
            (_, _, Answer::Error(reason)) => {
                entry.judge(Verdict::Error, Some(printable(&reason, 200)))
            }
            _ if entry.owes != self.phase => return Err(Ignored::OutOfTurn),
            (Phase::Filling, _, Answer::Filled) => entry.owes = Phase::Computing,
            (Phase::Computing, Problem::Product(_), Answer::Root(root)) => {
                entry.commit(vec![root], took)
            }
            (Phase::Computing, Problem::Memory(_), Answer::Roots(roots)) => {
                entry.commit(roots, took)
            }
            (Phase::Opening, Problem::Product(task), Answer::Openings(openings)) => {
                entry.conclude(check_product(task, entry.roots[0], pick, &openings));
            }
            (Phase::Opening, Problem::Memory(task), Answer::Paths(paths)) => {
                entry.conclude(task.check(nonce, &entry.roots, pick, &paths));
            }
            _ => return Err(Ignored::OutOfTurn),
        }
        Ok(())
    }

    /// Gives every device that is not judged yet the same verdict.
    pub fn abandon(&mut self, verdict: Verdict, cause: &str) {
        for entry in self.entries.iter_mut().filter(|entry| entry.judgement.is_none()) {
            entry.judge(verdict, Some(cause.into()));
        }
    }

    pub fn next(&mut self, now: Instant) -> Next {
        let mut waits = Vec::new();
        for entry in self
            .entries
            .iter_mut()
            .filter(|entry| entry.judgement.is_none() && entry.owes == self.phase)
        {
            let (allowed, awaited) = match self.phase {
                Phase::Filling => (FILL_TIME, "filled memory"),
                Phase::Computing => {
                    (entry.workload.deadline.map_or(PATIENCE, |deadline| 2 * deadline), "root")
                }
                Phase::Opening => (OPENING_TIME, "openings"),
            };
            if now < self.since + allowed {
                waits.push(self.since + allowed);
            } else {
                entry.judge(Verdict::Silent, Some(format!("no {awaited} within {allowed:.0?}")));
            }
        }
        if let Some(&soonest) = waits.iter().min() {
            return Next::WaitUntil(soonest);
        }
        if let Some(judgements) = self.entries.iter().map(|entry| entry.judgement.clone()).collect()
        {
            return Next::Done(judgements);
        }
        let Secrets { id: round, nonce, pick, .. } = self.secrets;
        let message;
        (self.phase, message) = match self.phase {
            Phase::Filling => (Phase::Computing, ToWorker::Walk { round, nonce }),
            _ => (Phase::Opening, ToWorker::Pick { round, pick }),
        };
        self.since = now;
        Next::Send(message)
    }
}

impl Entry {
    fn commit(&mut self, roots: Vec<Hash>, took: Duration) {
        (self.roots, self.took, self.owes) = (roots, Some(took), Phase::Opening);
    }

    fn conclude(&mut self, checked: Result<(), String>) {
        match (checked, self.took.zip(self.workload.deadline)) {
            (Err(fault), _) => self.judge(Verdict::Wrong, Some(fault)),
            (Ok(()), Some((took, deadline))) if took > deadline => {
                self.judge(
                    Verdict::Slow,
                    Some(format!("took {took:.1?} of {deadline:.1?} allowed")),
                );
            }
            (Ok(()), _) => self.judge(Verdict::Pass, None),
        }
    }

    fn judge(&mut self, verdict: Verdict, cause: Option<String>) {
        self.judgement =
            Some(Judgement { verdict, cause, workload: self.workload, took: self.took });
    }
}

fn check_product(task: &Task, root: Hash, pick: &Seed, openings: &Openings) -> Result<(), String> {
    let Openings { samples, bad_rows, bad_columns } = openings;
    if !bad_rows.is_empty() || !bad_columns.is_empty() {
        let [rows, columns] = [bad_rows, bad_columns].map(|list| &list[..list.len().min(8)]);
        return Err(format!("its self-check failed at rows {rows:?}, columns {columns:?}"));
    }
    if samples.len() != SAMPLES {
        return Err(format!("it opened {} samples, not {SAMPLES}", samples.len()));
    }
    task.samples(pick)
        .into_iter()
        .zip(samples)
        .try_for_each(|(cell, opening)| task.check(root, cell, opening))
}
