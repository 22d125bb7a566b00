//! The validator's side of one round, for all of a node's devices at once.

use std::fmt;
use std::time::{Duration, Instant};

use rigboot_formats::Hash;
use rigboot_formats::text::printable;
use serde::{Deserialize, Serialize};

use super::messages::{Answer, Assignment, Openings, RoundId, ToWorker, VERSION};
use super::sizing::Workload;
use super::task::{SAMPLES, Seed, Size, Task};

const OPENING_TIME: Duration = Duration::from_secs(30);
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

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Judgement {
    pub verdict: Verdict,
    /// Why it did not pass.
    pub cause: Option<String>,
    pub size: Size,
    /// From the challenge to the root, by the validator's clock.
    pub took: Option<Duration>,
}

/// Why an answer was not counted.
#[derive(Debug, PartialEq, Eq)]
pub enum Ignored {
    StaleRound,
    UnknownDevice,
    /// A second root, or openings before the pick.
    OutOfTurn,
}

enum Progress {
    Computing,
    Committed { root: Hash, took: Duration },
    Judged(Judgement),
}

struct Entry {
    task: Task,
    deadline: Option<Duration>,
    progress: Progress,
}

pub struct Round {
    id: RoundId,
    started: Instant,
    /// Drawn apart from the seed, and kept back until every root is in or overdue.
    pick: Seed,
    picked_at: Option<Instant>,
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
    /// The round, and the challenge that must be sent at `now`.
    pub fn start(
        (id, seed, pick): (RoundId, Seed, Seed),
        devices: &[(&str, Workload)],
        now: Instant,
    ) -> (Self, ToWorker) {
        let entry = |(index, (_, workload)): (u32, &(&str, Workload))| Entry {
            task: Task::new(&seed, index, workload.size),
            deadline: workload.deadline,
            progress: Progress::Computing,
        };
        let entries = (0..).zip(devices).map(entry).collect();
        let devices = (devices.iter())
            .map(|&(device, workload)| Assignment { device: device.into(), size: workload.size })
            .collect();
        let round = Self { id, started: now, pick, picked_at: None, entries };
        (round, ToWorker::Challenge { round: id, version: VERSION, seed, devices })
    }

    /// `arrived` must be stamped before any queue, or the head's load would count against the node.
    pub fn receive(
        &mut self,
        round: RoundId,
        index: u32,
        answer: Answer,
        arrived: Instant,
    ) -> Result<(), Ignored> {
        if round != self.id {
            return Err(Ignored::StaleRound);
        }
        let entry = self.entries.get_mut(index as usize).ok_or(Ignored::UnknownDevice)?;
        match (&entry.progress, answer) {
            (Progress::Computing, Answer::Root(root)) => {
                entry.progress =
                    Progress::Committed { root, took: arrived.duration_since(self.started) };
            }
            (&Progress::Committed { root, took }, Answer::Openings(openings))
                if self.picked_at.is_some() =>
            {
                match (entry.find_fault(root, &self.pick, &openings), entry.deadline) {
                    (Some(fault), _) => entry.judge(Verdict::Wrong, Some(fault)),
                    (None, Some(deadline)) if took > deadline => {
                        entry.judge(
                            Verdict::Slow,
                            Some(format!("took {took:.1?} of {deadline:.1?} allowed")),
                        );
                    }
                    (None, _) => entry.judge(Verdict::Pass, None),
                }
            }
            (Progress::Computing | Progress::Committed { .. }, Answer::Error(reason)) => {
                entry.judge(Verdict::Error, Some(printable(&reason, 200)));
            }
            _ => return Err(Ignored::OutOfTurn),
        }
        Ok(())
    }

    /// Gives every device that is not judged yet the same verdict.
    pub fn abandon(&mut self, verdict: Verdict, cause: &str) {
        for entry in &mut self.entries {
            if !matches!(entry.progress, Progress::Judged(_)) {
                entry.judge(verdict, Some(cause.into()));
            }
        }
    }

    pub fn next(&mut self, now: Instant) -> Next {
        let mut waits = Vec::new();
        for entry in &mut self.entries {
            let (since, allowed, awaited) = match (&entry.progress, self.picked_at) {
                (Progress::Computing, _) => {
                    (self.started, entry.deadline.map_or(PATIENCE, |deadline| 2 * deadline), "root")
                }
                (Progress::Committed { .. }, Some(picked_at)) => {
                    (picked_at, OPENING_TIME, "openings")
                }
                _ => continue,
            };
            if now < since + allowed {
                waits.push(since + allowed);
            } else {
                entry.judge(Verdict::Silent, Some(format!("no {awaited} within {allowed:.0?}")));
            }
        }
        if let Some(&soonest) = waits.iter().min() {
            return Next::WaitUntil(soonest);
        }
        let judged = self.entries.iter().map(|entry| match &entry.progress {
            Progress::Judged(judgement) => Some(judgement.clone()),
            _ => None,
        });
        judged.collect::<Option<_>>().map(Next::Done).unwrap_or_else(|| {
            self.picked_at = Some(now);
            Next::Send(ToWorker::Pick { round: self.id, pick: self.pick })
        })
    }
}

impl Entry {
    fn judge(&mut self, verdict: Verdict, cause: Option<String>) {
        let took =
            if let Progress::Committed { took, .. } = self.progress { Some(took) } else { None };
        self.progress = Progress::Judged(Judgement { verdict, cause, size: self.task.size, took });
    }

    fn find_fault(&self, root: Hash, pick: &Seed, openings: &Openings) -> Option<String> {
        let Openings { samples, bad_rows, bad_columns } = openings;
        if !bad_rows.is_empty() || !bad_columns.is_empty() {
            let [rows, columns] = [bad_rows, bad_columns].map(|list| &list[..list.len().min(8)]);
            return Some(format!("its self-check failed at rows {rows:?}, columns {columns:?}"));
        }
        if samples.len() != SAMPLES {
            return Some(format!("it opened {} samples, not {SAMPLES}", samples.len()));
        }
        let mut pairs = self.task.samples(pick).into_iter().zip(samples);
        pairs.find_map(|(cell, opening)| self.task.check(root, cell, opening).err())
    }
}
