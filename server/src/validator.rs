//! Decides when a boot's proof runs, and what its rounds add up to. It does no I/O.
//!
//! It lives as long as the agent's link. A round that a lost link cuts short is no verdict.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::Result;
use rigboot_formats::Hex;
use rigboot_formats::wire::Outcome;
use rigboot_proofs::pog::messages::{FromWorker, ToWorker};
use rigboot_proofs::pog::round::{Judgement, Next, Round, Verdict};
use rigboot_proofs::pog::sizing::Workload;
use rigboot_proofs::pog::{CPU_DEVICE, WORKER_NAME};

const ATTEMPTS: usize = 3;
/// Else a cheat could hang up until the samples miss the rows that it skipped.
const MAX_ABANDONED_ROUNDS: usize = 5;
const RETRY_PAUSE: Duration = Duration::from_secs(10);
const WORKER_PATIENCE: Duration = Duration::from_secs(120);

#[derive(Debug, PartialEq)]
pub enum Action {
    Tell(ToWorker),
    Store {
        judgement: Judgement,
        deadline: Option<Duration>,
    },
    Announce(Outcome, String),
    /// `None`: until a message comes.
    WaitUntil(Option<Instant>),
}

enum State {
    AwaitingNode,
    /// A round may start from this time on.
    Idle {
        from: Instant,
        complained: bool,
    },
    Running(Round),
    Concluded,
}

/// What the database holds of a boot's proof.
#[derive(Default)]
pub struct Record {
    pub proved: bool,
    pub verdicts: Vec<Verdict>,
    pub picks: usize,
}

pub struct Validator {
    state: State,
    worker_present: bool,
    workload: Workload,
    failures: usize,
    due: VecDeque<Action>,
}

impl Validator {
    /// Goes on from this boot's record, so that reconnecting earns no further attempts.
    pub fn resume(record: &Record, expected_rate: Option<f64>) -> Self {
        let Record { proved, verdicts, picks } = record;
        let failures = verdicts.iter().filter(|verdict| **verdict != Verdict::Pass).count();
        let failure = match verdicts.last() {
            _ if *proved => None,
            Some(last) if *last == Verdict::Wrong || failures >= ATTEMPTS => Some(last.to_string()),
            _ if *picks >= verdicts.len() + MAX_ABANDONED_ROUNDS => Some(format!(
                "it hung up {MAX_ABANDONED_ROUNDS} times on seeing which cells to open"
            )),
            _ => None,
        };
        Self {
            state: if *proved || failure.is_some() {
                State::Concluded
            } else {
                State::AwaitingNode
            },
            worker_present: false,
            workload: Workload::first(expected_rate),
            failures,
            // The head may have died between storing the verdict and announcing it.
            due: failure
                .map(|cause| Action::Announce(Outcome::Failed, format!("{CPU_DEVICE}: {cause}")))
                .into_iter()
                .collect(),
        }
    }

    /// Until then, systemd's start would slow the round.
    pub fn node_is_ready(&mut self, now: Instant) {
        if let State::AwaitingNode = self.state {
            self.state = State::Idle { from: now, complained: false };
        }
    }

    pub fn hear(&mut self, line: &str, arrived: Instant) {
        match (serde_json::from_str(line), &mut self.state) {
            (Ok(FromWorker::Ready), _) => {
                self.worker_is_gone();
                self.worker_present = true;
            }
            // An answer out of turn counts for nothing; the round goes by the others.
            (Ok(FromWorker::Answer { round: id, index, answer }), State::Running(round)) => {
                drop(round.receive(id, index, answer, arrived))
            }
            (Err(_), State::Running(round)) => {
                round.abandon(Verdict::Wrong, "its answer is malformed")
            }
            _ => {}
        }
    }

    pub fn worker_is_gone(&mut self) {
        self.worker_present = false;
        if let State::Running(round) = &mut self.state {
            round.abandon(Verdict::Silent, "the worker ended in mid-round");
        }
    }

    pub fn next(&mut self, now: Instant) -> Result<Action> {
        if let Some(action) = self.due.pop_front() {
            return Ok(action);
        }
        Ok(match &mut self.state {
            State::Idle { from, .. } if now < *from => Action::WaitUntil(Some(*from)),
            State::Idle { .. } if self.worker_present => {
                let secrets = (Hex::random()?, Hex::random()?, Hex::random()?);
                let (round, challenge) = Round::start(secrets, &[(CPU_DEVICE, self.workload)], now);
                self.state = State::Running(round);
                Action::Tell(challenge)
            }
            State::Idle { from, complained: false } if now < *from + WORKER_PATIENCE => {
                Action::WaitUntil(Some(*from + WORKER_PATIENCE))
            }
            State::Idle { complained: complained @ false, .. } => {
                *complained = true;
                Action::Announce(
                    Outcome::Failed,
                    format!("no proof worker has started; is {WORKER_NAME} in the release?"),
                )
            }
            State::Running(round) => match round.next(now) {
                Next::Send(message) => Action::Tell(message),
                Next::WaitUntil(then) => Action::WaitUntil(Some(then)),
                Next::Done(judgements) => {
                    self.state = State::Concluded;
                    judgements.into_iter().for_each(|judgement| self.weigh(judgement, now));
                    return self.next(now);
                }
            },
            State::AwaitingNode | State::Idle { .. } | State::Concluded => Action::WaitUntil(None),
        })
    }

    fn weigh(&mut self, judgement: Judgement, now: Instant) {
        self.due.push_back(Action::Store {
            judgement: judgement.clone(),
            deadline: self.workload.deadline,
        });
        let Judgement { verdict, cause, size, took } = judgement;
        if let (Verdict::Pass, Some(took)) = (verdict, took) {
            if let Some(larger) = self.workload.after_pass(took) {
                (self.workload, self.state) =
                    (larger, State::Idle { from: now, complained: false });
            } else {
                let rate = size.operations() / took.as_secs_f64() / 1e9;
                let detail = format!(
                    "{CPU_DEVICE}: pass, N = {} in {took:.1?}, {rate:.2} Gop/s",
                    size.get()
                );
                self.due.push_back(Action::Announce(Outcome::Reached, detail));
            }
            return;
        }
        self.failures += 1;
        let detail = format!("{CPU_DEVICE}: {verdict}: {}", cause.unwrap_or_default());
        if verdict == Verdict::Wrong || self.failures >= ATTEMPTS {
            self.due.push_back(Action::Announce(Outcome::Failed, detail));
        } else {
            self.state = State::Idle { from: now + RETRY_PAUSE, complained: false };
            self.due.push_back(Action::Announce(
                Outcome::Note,
                format!("{detail} (attempt {} of {ATTEMPTS})", self.failures),
            ));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(verdicts: &[Verdict], picks: usize) -> Validator {
        Validator::resume(&Record { proved: false, verdicts: verdicts.into(), picks }, None)
    }

    /// Lets time pass until nothing more is due, while the worker gives `answer` to everything.
    fn play(mut validator: Validator, worker: Option<&str>) -> (Vec<ToWorker>, Vec<String>) {
        let (mut now, mut told, mut announced) = (Instant::now(), Vec::new(), Vec::new());
        if worker.is_some() {
            validator.hear(r#"{"type":"ready"}"#, now);
        }

        validator.node_is_ready(now);
        loop {
            match validator.next(now).unwrap() {
                Action::WaitUntil(None) => return (told, announced),
                Action::WaitUntil(Some(then)) => now = then,
                Action::Announce(outcome, detail) => {
                    announced.push(format!("{outcome:?} {detail}"))
                }
                Action::Store { .. } => {}
                Action::Tell(message) => {
                    told.push(message);
                    worker
                        .filter(|answer| !answer.is_empty())
                        .inspect(|answer| validator.hear(answer, now));
                }
            }
        }
    }

    #[test]
    fn a_silent_worker_gets_three_attempts_with_fresh_seeds() {
        let (told, announced) = play(after(&[], 0), Some(""));
        assert!(told.len() == 3 && told[0] != told[1]);
        assert_eq!(announced.last().unwrap(), "Failed cpu: silent: no root within 120s");
    }

    #[test]
    fn wrong_is_final_even_across_links() {
        let (told, announced) = play(after(&[], 0), Some("junk"));
        assert_eq!(
            (told.len(), announced),
            (1, vec!["Failed cpu: wrong: its answer is malformed".into()])
        );
        assert_eq!(
            play(after(&[Verdict::Wrong], 1), Some("")),
            (vec![], vec!["Failed cpu: wrong".into()])
        );
        assert_eq!(play(after(&[Verdict::Slow, Verdict::Error], 1), Some("")).0.len(), 1);
    }

    #[test]
    fn hanging_up_after_the_pick_is_forgiven_only_a_few_times() {
        assert_eq!(play(after(&[], 4), Some("")).0.len(), 3);
        assert_eq!(play(after(&[], 5), Some("")).0.len(), 0);
    }

    #[test]
    fn a_missing_worker_is_named() {
        let (_, announced) = play(after(&[], 0), None);
        assert_eq!(announced, ["Failed no proof worker has started; is pog-miner in the release?"]);
    }
}
