//! Dishonest and faulty workers against the real validator, on a clock that the test turns.

#![allow(clippy::unwrap_used)]

mod gpus;
mod space;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rigboot_formats::{Hash, Hex};
use rigboot_proofs::messages::{Answer, FromWorker, ToWorker};
use rigboot_proofs::plan::Plan;
use rigboot_proofs::round::{Secrets, Verdict};
use rigboot_proofs::sizing::Expected;
use rigboot_proofs::standing::Standing;
use rigboot_proofs::trial::{Step, Trial};
use rigboot_worker::responder::{Prover, Responder};

const SECOND: Duration = Duration::from_secs(1);

fn secrets(number: u32) -> Secrets {
    let [seed, nonce, pick] =
        ["seed", "nonce", "pick"].map(|name| Hash::of(format!("{name} {number}").as_bytes()));
    Secrets { id: Hex(u64::from(number).to_le_bytes()), seed, nonce, pick }
}

struct Scene<Device> {
    devices: Vec<Device>,
    expected: Expected,
    /// All but its devices.
    plan: Plan,
    to_device: fn(&mut ToWorker),
    /// Takes the device's place. Returns when the answer arrives, if it does.
    from_device: fn(u32, &mut Answer) -> Option<Duration>,
    lag: Duration,
    /// From its second `Prepare` on.
    busy: bool,
}

impl<Device> Scene<Device> {
    fn of(devices: Vec<Device>) -> Self {
        Self {
            devices,
            expected: Expected::default(),
            plan: Plan::default(),
            to_device: |_| {},
            from_device: |_, _| Some(SECOND / 10),
            lag: Duration::ZERO,
            busy: false,
        }
    }
}

/// The verdicts of all attempts, and the standings or why there are none.
fn play(scene: Scene<impl Prover + 'static>) -> (Vec<Verdict>, Result<Vec<Standing>, String>) {
    let ids = Vec::from_iter((0..scene.devices.len()).map(|place| format!("device {place}")));
    let facts = Vec::from_iter(scene.devices.iter().map(|device| Ok(device.facts())));
    let mut responders = Vec::from_iter(
        ids.iter().zip(scene.devices).map(|(id, device)| Responder::new(id, device)),
    );
    let (mut now, mut draws, mut prepared) = (Instant::now(), 0.., false);
    let mut trial = Trial::new(
        Plan { devices: ids.iter().map(|id| (id.clone(), scene.expected)).collect(), ..scene.plan },
        now,
    );
    let (mut attempts, mut under_way) = (Vec::new(), BTreeMap::new());
    loop {
        trial.note_lag(scene.lag);
        match trial.next(now, || draws.next().map(secrets).ok_or(())).unwrap() {
            Step::Send(ToWorker::Prepare { round, .. })
                if std::mem::replace(&mut prepared, true) && scene.busy =>
            {
                trial.hear(FromWorker::Busy { round, why: "busy".into() }, now);
            }
            Step::Send(ToWorker::Prepare { round, .. }) => {
                trial.hear(FromWorker::Prepared { round, devices: facts.clone() }, now)
            }
            Step::Send(mut message) => {
                (scene.to_device)(&mut message);
                for mut reply in
                    responders.iter_mut().filter_map(|responder| responder.answer(&message))
                {
                    let FromWorker::Answer { index, answer, .. } = &mut reply else { panic!() };
                    if let Some(delay) = (scene.from_device)(*index, answer) {
                        under_way.insert((now + delay, *index), reply);
                    }
                }
            }
            Step::WaitUntil(then) => {
                match under_way.first_entry().filter(|entry| entry.key().0 < then) {
                    Some(entry) => {
                        now = entry.key().0;
                        trial.hear(entry.remove(), now);
                    }
                    None => now = then,
                }
            }
            Step::Record { judgement, .. } => attempts.push(judgement.verdict),
            Step::Judged(standings) => return (attempts, Ok(standings)),
            Step::PutOff(why) => return (attempts, Err(why)),
        }
    }
}

/// Each device's failure, or `pass`.
fn outcomes(scene: Scene<impl Prover + 'static>) -> Vec<String> {
    let standings = play(scene).1.unwrap();
    standings
        .iter()
        .map(|standing| standing.failure().map_or("pass".into(), ToString::to_string))
        .collect()
}
