//! An honest but very slow node against the real validator, on a simulated clock.

#![allow(clippy::unwrap_used)]

use std::time::{Duration, Instant};

use rigboot_pos_worker::prover::SpaceProver;
use rigboot_proofs::messages::{FromWorker, ToWorker};
use rigboot_proofs::plan::ProofPlan;
use rigboot_proofs::pos::{K, SPACE_DEVICE};
use rigboot_proofs::round::{RoundSecrets, Verdict};
use rigboot_proofs::sizing::{Expected, SpaceSettings};
use rigboot_proofs::worker_proof::{ProofAction, WorkerProof};
use rigboot_worker::responder::{Prover, Responder};

/// Building a plot takes 200 s here, and so do the openings.
fn time_to_answer(message: &ToWorker) -> Duration {
    let slow_step = Duration::from_secs(200);
    match message {
        ToWorker::Challenge { devices, .. } => slow_step * devices[0].work.plots().unwrap().count(),
        ToWorker::Pick { .. } => slow_step,
        _ => Duration::from_millis(100),
    }
}

#[test]
fn a_node_that_needs_minutes_for_each_step_passes_both_rounds_at_the_first_attempt() {
    let expected = Expected { memory_bytes: Some(7 * K::MIN.held_bytes()), ..Expected::default() };
    let plan = ProofPlan {
        devices: vec![(SPACE_DEVICE.into(), expected)],
        space: Some(SpaceSettings { k: K::MIN, ..SpaceSettings::default() }),
        ..ProofPlan::default()
    };
    let prover = SpaceProver::open(SPACE_DEVICE).unwrap();
    let facts = prover.facts();
    let mut responder = Responder::new(SPACE_DEVICE, prover);

    let mut now = Instant::now();
    let mut proof = WorkerProof::new(plan, now);
    let mut in_flight = None;
    let mut verdicts = Vec::new();
    loop {
        match proof.next(now, RoundSecrets::fresh).unwrap() {
            ProofAction::Send(ToWorker::Prepare { round, .. }) => {
                proof
                    .receive(FromWorker::Prepared { round, devices: vec![Ok(facts.clone())] }, now);
            }
            ProofAction::Send(message) => {
                let answer = responder.answer(&message).unwrap();
                in_flight = Some((now + time_to_answer(&message), answer));
            }
            ProofAction::WaitUntil(timeout) => {
                let (arrival, answer) = in_flight.take().unwrap();
                assert!(arrival < timeout, "the validator waits only {:?}", timeout - now);
                now = arrival;
                proof.receive(answer, now);
            }
            ProofAction::Record { judgement, .. } => verdicts.push(judgement.verdict),
            ProofAction::Judged(_) => break,
            ProofAction::PutOff(why) => panic!("the proof is put off: {why}"),
        }
    }
    assert_eq!(verdicts, [Verdict::Pass; 2]);
}
