//! The policies that recompute on a trusted machine: `spot` and `sequential`.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use rigboot_formats::Name;
use rigboot_spool::runs::{Files, RunResult};

use super::inspection::Flaw;
use super::{Failure, Referee, Variation};
use crate::arrays::Rows;
use crate::executor::{Circle, Executor, Placement};
use crate::spec::{Checker, Output, Sequential, Spot, When};

/// So that one hiccup of the checker's convicts nobody.
const TRIES: u32 = 2;
/// A spotless reputation spares a node this share of its checks.
const SPARED_AT_BEST: f64 = 0.75;

/// What a subtask's results are tested on. Once one is tested, so are all that replace it.
#[derive(Default)]
pub struct Focus {
    part: Option<u32>,
    steps: Option<BTreeSet<u32>>,
}

pub struct Pass {
    pub sentence: String,
    /// Who has recomputed all of it.
    pub voucher: Option<Name>,
}

struct Samples {
    checker: Name,
    files: Vec<Files>,
}

impl<E: Executor> Referee<'_, E> {
    pub(super) async fn audit(
        &self,
        subtask: u32,
        result: &RunResult,
        focus: &mut Focus,
    ) -> Result<Result<Vec<Pass>, Flaw>> {
        // The choices hang on the result, and so are not made before it is in.
        let about = format!("{subtask} {:?}", result.files);
        let mut passes = Vec::new();
        if let Some(policy) = self.spec.verify.spot()
            && (focus.part.is_some() || self.is_due("spot", policy.when, &result.node, &about))
        {
            let parts = policy.parts.map_or(1, |parts| parts.0);
            let part = *focus
                .part
                .get_or_insert((self.draw(format_args!("part {about}")) % u64::from(parts)) as u32);
            match self.spot_check(subtask, result, policy, (part, parts)).await? {
                Ok(pass) => passes.push(pass),
                Err(flaw) => return Ok(Err(flaw)),
            }
        }
        if let Some(policy) = self.spec.verify.sequential()
            && (focus.steps.is_some()
                || self.is_due("sequential", policy.when, &result.node, &about))
        {
            let mut steps = Vec::from_iter(1..=policy.steps.0);
            steps.sort_by_cached_key(|step| self.draw(format_args!("step {step} {about}")));
            steps.truncate(policy.replays.map_or(1, |replays| replays.0 as usize));
            for &step in focus.steps.get_or_insert(BTreeSet::from_iter(steps)).iter() {
                match self.replay(subtask, result, policy, step).await? {
                    Ok(pass) => passes.push(pass),
                    Err(flaw) => return Ok(Err(flaw.after(&format!("at step {step}, ")))),
                }
            }
        }
        Ok(Ok(passes))
    }

    fn is_due(&self, policy: &'static str, when: When, node: &Name, about: &str) -> bool {
        match when {
            When::Every => true,
            When::First => self.introduced.borrow_mut().insert((policy, node.clone())),
            When::Sometimes(probability) => {
                let reputation =
                    self.fleet.crew.members.borrow().get(node).map_or(0.0, |own| own.reputation);
                let chance = self.draw(format_args!("{policy} {about}")) as f64 / u64::MAX as f64;
                chance <= probability * (1.0 - SPARED_AT_BEST * reputation)
            }
        }
    }

    async fn spot_check(
        &self,
        subtask: u32,
        result: &RunResult,
        policy: &Spot,
        (index, of): (u32, u32),
    ) -> Result<Result<Pass, Flaw>> {
        let (rows, outputs) =
            (if of > 1 { Rows::Part { index, of } } else { Rows::All }, self.spec.delivered());
        let variation = Variation {
            environment: super::inspection::variables_for(rows),
            ..Variation::default()
        };
        let samples = self.recompute(subtask, &result.node, policy.on, variation, &outputs).await?;
        let Samples { checker, files } = samples?;
        let what = if of > 1 { format!("part {index} of {of}") } else { "all of it".into() };
        let pass = Pass {
            sentence: format!("spot: {checker} recomputed {what}"),
            voucher: (of == 1).then(|| checker.clone()),
        };
        let agreement = self.compare(subtask, &outputs, &result.files, rows, &files).await?;
        Ok(agreement
            .map(|()| pass)
            .map_err(|flaw| flaw.after(&format!("{checker} recomputed {what}, and "))))
    }

    async fn replay(
        &self,
        subtask: u32,
        result: &RunResult,
        policy: &Sequential,
        step: u32,
    ) -> Result<Result<Pass, Flaw>> {
        let before =
            self.spec.dump(step - 1).and_then(|dump| result.files.get_key_value(&dump.name));
        let variation = Variation {
            environment: [("RIGBOOT_STEP".into(), step.to_string())].into(),
            given: before.into_iter().map(|(name, blob)| (name.clone(), *blob)).collect(),
            resampled: false,
        };
        let is_last = step == policy.steps.0;
        let outputs =
            if is_last { self.spec.delivered() } else { Vec::from_iter(self.spec.dump(step)) };
        // A forged dump may be what makes the replay fail.
        let Samples { checker, files } =
            match self.recompute(subtask, &result.node, policy.on, variation, &outputs).await? {
                Ok(samples) => samples,
                Err(failure) => return Ok(Err(Flaw::Wrong(failure.cause))),
            };
        let pass =
            Pass { sentence: format!("sequential: {checker} replayed step {step}"), voucher: None };
        Ok(self.compare(subtask, &outputs, &result.files, Rows::All, &files).await?.map(|()| pass))
    }

    /// One sample, or two for a job that calibrates.
    async fn recompute(
        &self,
        subtask: u32,
        worker: &Name,
        on: Checker,
        variation: Variation,
        outputs: &[Output],
    ) -> Result<Result<Samples, Failure>> {
        let resampled = self.spec.comparison().calibrate;
        let variation = Variation { resampled, ..variation };
        let others = Placement { circle: Circle::Trusted, avoid: [worker.clone()].into() };
        let mut placement = (on == Checker::Trusted).then_some(others);
        // The only trusted node checks itself, which still finds faults that come and go.
        if let Some(placement) =
            placement.as_mut().filter(|others| !self.fleet.crew.has_any(others, false))
        {
            placement.avoid.clear();
        }
        let (mut files, mut failures) = (Vec::new(), 0);
        loop {
            let Some(run) = self.run(subtask, &variation, placement.as_ref(), true).await? else {
                bail!(Failure {
                    cause: "no trusted node is left to check results".into(),
                    log: String::new()
                });
            };
            let RunResult { node: checker, exit, files: made } = run.returned;
            let missing = outputs
                .iter()
                .find(|output| output.is_compared() && !made.contains_key(&output.name));
            match exit.failure.or(missing.map(|output| format!("it wrote no {}", output.name))) {
                Some(cause) if failures + 1 == TRIES => {
                    let cause = format!("{checker} cannot recompute subtask {subtask}: {cause}");
                    return Ok(Err(Failure { cause, log: exit.log }));
                }
                Some(_) => failures += 1,
                None => files.push(made),
            }
            if files.len() > usize::from(resampled) {
                return Ok(Ok(Samples { checker, files }));
            }
        }
    }
}
