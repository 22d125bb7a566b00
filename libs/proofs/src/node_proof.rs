//! One whole proof of a node. Its workers are proved one after the other, so that neither slows the
//! other down.

use std::time::{Duration, Instant};

use crate::Worker;
use crate::device_result::DeviceResult;
use crate::messages::FromWorker;
use crate::plan::ProofPlan;
use crate::round::RoundSecrets;
use crate::worker_proof::{ProofAction, WorkerProof};

pub struct NodeProof {
    worker: Worker,
    current: WorkerProof,
    remaining: std::vec::IntoIter<(Worker, ProofPlan)>,
    /// These results come from the workers whose proofs are over.
    results: Vec<DeviceResult>,
    earlier_picks: usize,
}

impl NodeProof {
    /// Returns `None` if no plan has a device.
    pub fn new(mut plans: Vec<(Worker, ProofPlan)>, now: Instant) -> Option<Self> {
        plans.retain(|(_, plan)| !plan.devices.is_empty());
        let mut remaining = plans.into_iter();
        let (worker, plan) = remaining.next()?;
        let current = WorkerProof::new(plan, now);
        Some(Self { worker, current, remaining, results: Vec::new(), earlier_picks: 0 })
    }

    /// Returns the worker to which the last [`ProofAction::Send`] goes.
    pub fn worker(&self) -> Worker {
        self.worker
    }

    pub fn note_lag(&mut self, lag: Duration) {
        self.current.note_lag(lag);
    }

    pub fn unanswered_picks(&self) -> usize {
        self.earlier_picks + self.current.unanswered_picks()
    }

    pub fn put_off(&mut self, why: &str) {
        self.current.put_off(why);
    }

    /// `None` stands for a malformed message. A worker's messages count only during its own proof.
    pub fn receive(&mut self, from: Worker, message: Option<FromWorker>, arrived: Instant) {
        match message {
            _ if from != self.worker => {}
            Some(message) => self.current.receive(message, arrived),
            None => self.current.receive_malformed(),
        }
    }

    /// Works like [`WorkerProof::next`], but gives one [`ProofAction::Judged`] for all the workers.
    pub fn next<E>(
        &mut self,
        now: Instant,
        mut draw: impl FnMut() -> Result<RoundSecrets, E>,
    ) -> Result<ProofAction, E> {
        loop {
            let results = match self.current.next(now, &mut draw)? {
                ProofAction::Judged(results) => results,
                action => return Ok(action),
            };
            let Some((worker, plan)) = self.remaining.next() else {
                return Ok(ProofAction::Judged([self.results.clone(), results].concat()));
            };
            self.results.extend(results);
            self.earlier_picks = self.unanswered_picks();
            self.worker = worker;
            self.current = WorkerProof::new(plan, now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::messages::ToWorker;
    use crate::sizing::Expected;

    #[test]
    fn the_workers_are_proved_in_order_and_cannot_spoil_each_others_proofs() {
        let plan = |worker: Worker| {
            let devices = vec![(worker.name().into(), Expected::default())];
            (worker, ProofPlan { devices, ..ProofPlan::default() })
        };
        let now = Instant::now();
        let mut proof = NodeProof::new(Worker::ALL.map(plan).into(), now).unwrap();
        let mut asked = Vec::new();
        let results = loop {
            match proof.next(now, RoundSecrets::fresh).unwrap() {
                ProofAction::Send(ToWorker::Prepare { round, .. }) => {
                    let own = proof.worker();
                    let devices = vec![Err("it does not start".into())];
                    asked.push(own);
                    for other in Worker::ALL.into_iter().filter(|&other| other != own) {
                        proof.receive(other, None, now);
                    }
                    proof.receive(own, Some(FromWorker::Prepared { round, devices }), now);
                }
                ProofAction::Record { .. } => {}
                ProofAction::Judged(results) => break results,
                action => panic!("{action:?}"),
            }
        };
        asked.dedup();
        assert_eq!(asked, [Worker::Space, Worker::Gpu]);
        let failed = results.iter().filter(|result| result.failure().is_some());
        assert!(failed.map(|result| &result.device).eq(["pos-worker", "pog-miner"]));
    }
}
