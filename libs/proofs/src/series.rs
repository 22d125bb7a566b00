//! One whole proof of a node: the trials of its workers, one after the other, so that neither
//! slows the other down.

use std::time::{Duration, Instant};

use crate::Worker;
use crate::messages::FromWorker;
use crate::plan::Plan;
use crate::round::Secrets;
use crate::standing::Standing;
use crate::trial::{Step, Trial};

pub struct Series {
    worker: Worker,
    trial: Trial,
    later: std::vec::IntoIter<(Worker, Plan)>,
    /// From the trials that are over.
    standings: Vec<Standing>,
    earlier_picks: usize,
}

impl Series {
    /// `None` if no plan has a device.
    pub fn new(mut plans: Vec<(Worker, Plan)>, now: Instant) -> Option<Self> {
        plans.retain(|(_, plan)| !plan.devices.is_empty());
        let mut later = plans.into_iter();
        let (worker, plan) = later.next()?;
        let trial = Trial::new(plan, now);
        Some(Self { worker, trial, later, standings: Vec::new(), earlier_picks: 0 })
    }

    /// The one to which the last [`Step::Send`] goes.
    pub fn worker(&self) -> Worker {
        self.worker
    }

    pub fn note_lag(&mut self, lag: Duration) {
        self.trial.note_lag(lag);
    }

    pub fn unanswered_picks(&self) -> usize {
        self.earlier_picks + self.trial.unanswered_picks()
    }

    pub fn put_off(&mut self, why: &str) {
        self.trial.put_off(why);
    }

    /// `None` stands for a malformed message. A worker is heard only in its own trial.
    pub fn hear(&mut self, from: Worker, message: Option<FromWorker>, arrived: Instant) {
        match message {
            _ if from != self.worker => {}
            Some(message) => self.trial.hear(message, arrived),
            None => self.trial.hear_nonsense(),
        }
    }

    /// As [`Trial::next`], with one [`Step::Judged`] for all the trials.
    pub fn next<E>(
        &mut self,
        now: Instant,
        mut draw: impl FnMut() -> Result<Secrets, E>,
    ) -> Result<Step, E> {
        loop {
            let standings = match self.trial.next(now, &mut draw)? {
                Step::Judged(standings) => standings,
                step => return Ok(step),
            };
            let Some((worker, plan)) = self.later.next() else {
                return Ok(Step::Judged([self.standings.clone(), standings].concat()));
            };
            self.standings.extend(standings);
            self.earlier_picks = self.unanswered_picks();
            (self.worker, self.trial) = (worker, Trial::new(plan, now));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::messages::ToWorker;
    use crate::sizing::Expected;

    #[test]
    fn each_worker_has_its_turn_and_cannot_spoil_the_others() {
        let plan = |worker: Worker| {
            let devices = vec![(worker.name().into(), Expected::default())];
            (worker, Plan { devices, ..Plan::default() })
        };
        let now = Instant::now();
        let mut series = Series::new(Worker::ALL.map(plan).into(), now).unwrap();
        let mut asked = Vec::new();
        let standings = loop {
            match series.next(now, Secrets::fresh).unwrap() {
                Step::Send(ToWorker::Prepare { round, .. }) => {
                    let (own, devices) = (series.worker(), vec![Err("it does not start".into())]);
                    asked.push(own);
                    for other in Worker::ALL.into_iter().filter(|&other| other != own) {
                        series.hear(other, None, now);
                    }
                    series.hear(own, Some(FromWorker::Prepared { round, devices }), now);
                }
                Step::Record { .. } => {}
                Step::Judged(standings) => break standings,
                step => panic!("{step:?}"),
            }
        };
        asked.dedup();
        assert_eq!(asked, [Worker::Space, Worker::Gpu]);
        let failed = standings.iter().filter(|standing| standing.failure().is_some());
        assert!(failed.map(|standing| &standing.device).eq(["pos-worker", "pog-miner"]));
    }
}
