//! The real worker against the real validator, with faults put in between.

#![allow(clippy::unwrap_used)]

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rigboot_formats::Hex;
use rigboot_pog_miner::cpu::{Cpu, Kernel, kernel};
use rigboot_pog_miner::worker::Worker;
use rigboot_proofs::pog::messages::{Answer, FromWorker, ToWorker};
use rigboot_proofs::pog::round::{Ignored, Judgement, Next, Round, Verdict};
use rigboot_proofs::pog::sizing::Workload;
use rigboot_proofs::pog::task::Size;

const DEADLINE: Duration = Duration::from_secs(10);
const WORKLOAD: Workload = Workload { size: Size::MIN, deadline: Some(DEADLINE) };

struct Scene {
    kernel: Kernel,
    devices: &'static [&'static str],
    /// How long each answer takes, on the test's clock.
    delay: Duration,
    to_worker: fn(&mut ToWorker),
    /// Returns whether the answer is sent at all.
    from_worker: fn(&mut Answer) -> bool,
}

const HONEST: Scene = Scene {
    kernel: kernel::multiply,
    devices: &["cpu"],
    delay: Duration::from_secs(1),
    to_worker: |_| {},
    from_worker: |_| true,
};

fn play(scene: Scene) -> Vec<Judgement> {
    let mut now = Instant::now();
    let mut worker = Worker::new(vec![Box::new(Cpu::with_kernel(scene.kernel))]);
    let devices: Vec<_> = scene.devices.iter().map(|&device| (device, WORKLOAD)).collect();
    let (mut round, challenge) =
        Round::start((Hex([1; 8]), Hex([2; 32]), Hex([3; 32])), &devices, now);
    let mut next = Next::Send(challenge);
    loop {
        match next {
            Next::Done(judgements) => return judgements,
            Next::WaitUntil(then) => now = then,
            Next::Send(mut message) => {
                (scene.to_worker)(&mut message);
                let answers = Mutex::new(Vec::new());
                worker.handle(message, &|answer| answers.lock().unwrap().push(answer));
                now += scene.delay;
                for message in answers.into_inner().unwrap() {
                    let FromWorker::Answer { round: id, index, mut answer } = message else {
                        panic!()
                    };
                    if (scene.from_worker)(&mut answer) {
                        round.receive(id, index, answer, now).unwrap();
                    }
                }
            }
        }
        next = round.next(now);
    }
}

#[track_caller]
fn assert_judged(scene: Scene, verdict: Verdict, cause: &str) {
    let judgement = play(scene).remove(0);
    assert_eq!(judgement.verdict, verdict, "{judgement:?}");
    assert!(judgement.cause.as_ref().unwrap().contains(cause), "{judgement:?}");
}

fn edit_openings(
    answer: &mut Answer,
    edit: fn(&mut rigboot_proofs::pog::messages::Openings),
) -> bool {
    if let Answer::Openings(openings) = answer {
        edit(openings);
    }
    true
}

#[test]
fn an_honest_device_passes_in_the_time_that_the_validator_measured() {
    let passed = Judgement {
        verdict: Verdict::Pass,
        cause: None,
        size: Size::MIN,
        took: Some(HONEST.delay),
    };
    assert_eq!(play(HONEST), [passed]);
}

#[test]
fn skipped_rows_are_wrong_though_the_worker_hides_its_self_check() {
    let scene = Scene {
        kernel: |rows, columns| kernel::multiply(&rows[..240], columns),
        from_worker: |answer| {
            edit_openings(answer, |openings| {
                (openings.bad_rows, openings.bad_columns) = (vec![], vec![])
            })
        },
        ..HONEST
    };
    assert_judged(scene, Verdict::Wrong, "is 0, and should be");
}

#[test]
fn one_flipped_bit_is_located() {
    static FLIPPED: AtomicBool = AtomicBool::new(false);
    let kernel: Kernel = |rows, columns| {
        let mut block = kernel::multiply(rows, columns);
        block[17][200] ^= i32::from(!FLIPPED.swap(true, Ordering::Relaxed)) << 9;
        block
    };
    assert_judged(Scene { kernel, ..HONEST }, Verdict::Wrong, "rows [17], columns [200]");
}

#[test]
fn computing_after_the_commitment_is_wrong() {
    let from_worker = |answer: &mut Answer| {
        if let Answer::Root(root) = answer {
            *root = Hex([0; 32]);
        }
        true
    };
    assert_judged(Scene { from_worker, ..HONEST }, Verdict::Wrong, "committed to");
}

#[test]
fn work_on_an_earlier_seed_is_wrong() {
    let to_worker = |message: &mut ToWorker| {
        if let ToWorker::Challenge { seed, .. } = message {
            seed.0[0] ^= 1;
        }
    };
    assert_judged(Scene { to_worker, ..HONEST }, Verdict::Wrong, "committed to");
}

#[test]
fn misshapen_openings_are_wrong() {
    let too_few =
        |answer: &mut Answer| edit_openings(answer, |openings| openings.samples.truncate(127));
    assert_judged(Scene { from_worker: too_few, ..HONEST }, Verdict::Wrong, "127 samples");
    let no_path =
        |answer: &mut Answer| edit_openings(answer, |openings| openings.samples[127].path.clear());
    assert_judged(Scene { from_worker: no_path, ..HONEST }, Verdict::Wrong, "committed to");
}

#[test]
fn late_is_slow_and_never_is_silent() {
    assert_judged(Scene { delay: DEADLINE * 3 / 2, ..HONEST }, Verdict::Slow, "took 15.0s");
    assert_judged(
        Scene { from_worker: |_| false, ..HONEST },
        Verdict::Silent,
        "no root within 20s",
    );
    let only_root = |answer: &mut Answer| matches!(answer, Answer::Root(_));
    assert_judged(
        Scene { from_worker: only_root, ..HONEST },
        Verdict::Silent,
        "no openings within 30s",
    );
}

#[test]
fn a_missing_device_is_an_error_and_the_others_are_still_judged() {
    let judgements = play(Scene { devices: &["0000:01:00.0", "cpu"], ..HONEST });
    assert_eq!(
        Vec::from_iter(judgements.iter().map(|j| j.verdict)),
        [Verdict::Error, Verdict::Pass]
    );
}

#[test]
fn only_the_first_root_of_this_round_counts() {
    let (id, now, root) = (Hex([1; 8]), Instant::now(), || Answer::Root(Hex([0; 32])));
    let (mut round, _) = Round::start((id, Hex([2; 32]), Hex([3; 32])), &[("cpu", WORKLOAD)], now);
    assert_eq!(round.receive(Hex([9; 8]), 0, root(), now), Err(Ignored::StaleRound));
    assert_eq!(round.receive(id, 1, root(), now), Err(Ignored::UnknownDevice));
    assert_eq!(round.receive(id, 0, root(), now), Ok(()));
    assert_eq!(round.receive(id, 0, root(), now), Err(Ignored::OutOfTurn));
}
