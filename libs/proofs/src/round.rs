//! The validator's side of one round, of any kind, for all of a node's devices at once.

use std::fmt;
use std::time::{Duration, Instant};

use rigboot_formats::text::printable;
use rigboot_formats::{Hash, Hex, megabytes};
use serde::{Deserialize, Serialize};

use crate::messages::{Answer, Assignment, RoundId, ToWorker, VERSION, Work};
use crate::problem::Problem;
use crate::sizing::Workload;
use crate::{Seed, runs_on_cpu, timeouts};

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

    /// Operations, reads or plots a second, for a correct result.
    pub fn rate(&self) -> Option<f64> {
        let correct = matches!(self.verdict, Verdict::Pass | Verdict::Slow);
        let took = self.took.filter(|took| correct && !took.is_zero())?;
        Some(self.workload.work.operations()? / took.as_secs_f64())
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
            (None, Work::Plots(_)) => write!(out, "pass at {rate:.2} plots/s"),
            (None, Work::HeldPlots(plots)) => {
                write!(out, "pass over {}", megabytes(plots.held_bytes()))
            }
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

struct Entry {
    problem: Problem,
    workload: Workload,
    runs_on_cpu: bool,
    /// The rate that the device reached in its last speed round.
    measured_rate: Option<f64>,
    /// The longest that the device has taken for a step of this round.
    longest_step: Duration,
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
        let entry = |(index, &(device, workload)): (u32, &(&str, Workload))| {
            let problem = Problem::new(&seed, index, workload.work);
            let owes = if workload.work.fills_memory() { Phase::Filling } else { Phase::Computing };
            Entry {
                problem,
                workload,
                runs_on_cpu: runs_on_cpu(device),
                measured_rate: None,
                longest_step: Duration::ZERO,
                owes,
                roots: Vec::new(),
                took: None,
                judgement: None,
            }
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

    /// Takes the rate of each device's last speed round, in the order of the challenge. A slow
    /// device then gets longer to fill its memory.
    pub(crate) fn set_measured_rates(&mut self, rates: impl IntoIterator<Item = Option<f64>>) {
        for (entry, rate) in self.entries.iter_mut().zip(rates) {
            entry.measured_rate = rate;
        }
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
        match (self.phase, answer) {
            _ if entry.judgement.is_some() => return Err(Ignored::OutOfTurn),
            (_, Answer::Error(reason)) => {
                entry.judge(Verdict::Error, Some(printable(&reason, 200)))
            }
            _ if entry.owes != self.phase => return Err(Ignored::OutOfTurn),
            (Phase::Filling, Answer::Filled) => {
                entry.owes = Phase::Computing;
                entry.longest_step = took;
            }
            (Phase::Filling, _) => return Err(Ignored::OutOfTurn),
            (Phase::Computing, answer) => {
                entry.commit(entry.problem.roots_in(answer).ok_or(Ignored::OutOfTurn)?, took)
            }
            (Phase::Opening, answer) => {
                let checked = entry.problem.check(nonce, &entry.roots, pick, &answer);
                entry.conclude(checked.ok_or(Ignored::OutOfTurn)?);
            }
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
                Phase::Filling => {
                    (timeouts::filling(entry.workload.work, entry.measured_rate), "filled memory")
                }
                Phase::Computing => {
                    (timeouts::commitment(entry.workload, entry.runs_on_cpu), "root")
                }
                Phase::Opening => {
                    (timeouts::opening(entry.workload.work, entry.longest_step), "openings")
                }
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
        self.longest_step = self.longest_step.max(took);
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pog::CPU_DEVICE;
    use crate::pos::SPACE_DEVICE;
    use crate::sizing::SpaceSettings;

    const SECOND: Duration = Duration::from_secs(1);
    const ROOT: Answer = Answer::Root(Hex([0; 32]));

    fn start(devices: &[(&str, Workload)], now: Instant) -> Round {
        Round::start(Secrets::fresh().unwrap(), devices, now).0
    }

    #[test]
    fn each_device_gets_time_to_open_by_its_own_commitment() {
        let began = Instant::now();
        let workload = Workload::product(None);
        let mut round = start(&[("gpu", workload), (CPU_DEVICE, workload)], began);
        round.receive(round.secrets.id, 0, ROOT, began + SECOND).unwrap();
        assert_eq!(round.next(began + SECOND), Next::WaitUntil(began + 600 * SECOND));

        let picked = began + 40 * SECOND;
        round.receive(round.secrets.id, 1, ROOT, picked).unwrap();
        assert!(matches!(round.next(picked), Next::Send(ToWorker::Pick { .. })));
        assert_eq!(round.next(picked + 30 * SECOND), Next::WaitUntil(picked + 320 * SECOND));
        let Next::Done(results) = round.next(picked + 320 * SECOND) else { panic!() };
        assert_eq!(
            Vec::from_iter(results.iter().map(ToString::to_string)),
            ["silent: no openings within 30s", "silent: no openings within 320s"]
        );
    }

    #[test]
    fn slow_plotting_buys_time_to_fill_and_to_open_but_none_to_answer() {
        let began = Instant::now();
        let workload = Workload::held_plots(SpaceSettings::default(), 100_000_000);
        let mut round = start(&[(SPACE_DEVICE, workload)], began);
        round.set_measured_rates([Some(1.0 / 64.0)]);
        assert_eq!(round.next(began), Next::WaitUntil(began + 512 * SECOND));

        let filled = began + 60 * SECOND;
        round.receive(round.secrets.id, 0, Answer::Filled, filled).unwrap();
        assert!(matches!(round.next(filled), Next::Send(ToWorker::Walk { .. })));
        assert_eq!(round.next(filled), Next::WaitUntil(filled + 5 * SECOND));

        round.receive(round.secrets.id, 0, ROOT, filled).unwrap();
        assert!(matches!(round.next(filled), Next::Send(ToWorker::Pick { .. })));
        assert_eq!(round.next(filled), Next::WaitUntil(filled + 480 * SECOND));
    }
}
