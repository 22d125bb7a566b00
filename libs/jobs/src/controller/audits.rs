//! The policies that recompute on a trusted machine: `spot` and `sequential`.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use rigboot_formats::Name;
use rigboot_spool::runs::{Files, RunResult};

use super::inspection::ResultFault;
use super::{Controller, JobFailure, RunVariation};
use crate::arrays::Rows;
use crate::executor::{Executor, NodeClass, NodeSelector};
use crate::spec::{Checker, Output, Sequential, Spot, When};

/// The checker gets a second try, so that one chance failure of its own blames no node.
const TRIES: u32 = 2;
/// A node with a perfect reputation is spared this share of its checks.
const SPARED_AT_BEST: f64 = 0.75;

/// The part and the steps on which a subtask is audited. Once one result has been audited, every
/// result that replaces it gets the same audit.
#[derive(Default)]
pub struct AuditChoices {
    part: Option<u32>,
    steps: Option<BTreeSet<u32>>,
}

pub struct PassedAudit {
    pub description: String,
    /// The node that recomputed the whole result, if one did.
    pub confirmed_by: Option<Name>,
}

struct Samples {
    checker: Name,
    files: Vec<Files>,
}

impl<E: Executor> Controller<'_, E> {
    pub(super) async fn audit(
        &self,
        subtask: u32,
        result: &RunResult,
        choices: &mut AuditChoices,
    ) -> Result<Result<Vec<PassedAudit>, ResultFault>> {
        // The choices depend on the result's hashes, so a node cannot know them before it uploads.
        let about = format!("{subtask} {:?}", result.files);
        let mut passes = Vec::new();
        if let Some(policy) = self.spec.verify.spot()
            && (choices.part.is_some() || self.is_due("spot", policy.when, &result.node, &about))
        {
            let parts = policy.parts.map_or(1, |parts| parts.0);
            let part = *choices
                .part
                .get_or_insert((self.draw(format_args!("part {about}")) % u64::from(parts)) as u32);
            match self.spot_check(subtask, result, policy, (part, parts)).await? {
                Ok(pass) => passes.push(pass),
                Err(fault) => return Ok(Err(fault)),
            }
        }
        if let Some(policy) = self.spec.verify.sequential()
            && (choices.steps.is_some()
                || self.is_due("sequential", policy.when, &result.node, &about))
        {
            let mut steps = Vec::from_iter(1..=policy.steps.0);
            steps.sort_by_cached_key(|step| self.draw(format_args!("step {step} {about}")));
            steps.truncate(policy.replays.map_or(1, |replays| replays.0 as usize));
            for &step in choices.steps.get_or_insert(BTreeSet::from_iter(steps)).iter() {
                match self.replay(subtask, result, policy, step).await? {
                    Ok(pass) => passes.push(pass),
                    Err(fault) => return Ok(Err(fault.after(&format!("at step {step}, ")))),
                }
            }
        }
        Ok(Ok(passes))
    }

    fn is_due(&self, policy: &'static str, when: When, node: &Name, about: &str) -> bool {
        match when {
            When::Every => true,
            When::First => self.first_checks.borrow_mut().insert((policy, node.clone())),
            When::Sometimes(probability) => {
                let reputation = self
                    .fleet
                    .pool
                    .members
                    .borrow()
                    .get(node)
                    .map_or(0.0, |member| member.reputation);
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
    ) -> Result<Result<PassedAudit, ResultFault>> {
        let rows = if of > 1 { Rows::Part { index, of } } else { Rows::All };
        let outputs = self.spec.delivered();
        let variation = RunVariation {
            environment: super::inspection::variables_for(rows),
            ..RunVariation::default()
        };
        let samples = self.recompute(subtask, &result.node, policy.on, variation, &outputs).await?;
        let Samples { checker, files } = samples?;
        let what = if of > 1 { format!("part {index} of {of}") } else { "all of it".into() };
        let pass = PassedAudit {
            description: format!("spot: {checker} recomputed {what}"),
            confirmed_by: (of == 1).then(|| checker.clone()),
        };
        let agreement = self.compare(subtask, &outputs, &result.files, rows, &files).await?;
        Ok(agreement
            .map(|()| pass)
            .map_err(|fault| fault.after(&format!("{checker} recomputed {what}, and "))))
    }

    async fn replay(
        &self,
        subtask: u32,
        result: &RunResult,
        policy: &Sequential,
        step: u32,
    ) -> Result<Result<PassedAudit, ResultFault>> {
        let before =
            self.spec.dump(step - 1).and_then(|dump| result.files.get_key_value(&dump.name));
        let variation = RunVariation {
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
                Err(failure) => return Ok(Err(ResultFault::Wrong(failure.cause))),
            };
        let pass = PassedAudit {
            description: format!("sequential: {checker} replayed step {step}"),
            confirmed_by: None,
        };
        Ok(self.compare(subtask, &outputs, &result.files, Rows::All, &files).await?.map(|()| pass))
    }

    /// Takes one sample on a trusted machine, or two samples for a job that calibrates.
    async fn recompute(
        &self,
        subtask: u32,
        worker: &Name,
        on: Checker,
        variation: RunVariation,
        outputs: &[Output],
    ) -> Result<Result<Samples, JobFailure>> {
        let resampled = self.spec.comparison().calibrate;
        let variation = RunVariation { resampled, ..variation };
        let others = NodeSelector { class: NodeClass::Trusted, avoid: [worker.clone()].into() };
        let needs_a_node = on == Checker::Trusted || !self.fleet.pool.submitter_can_compute();
        let mut selector = needs_a_node.then_some(others);
        // The only trusted node checks itself, which still finds faults that come and go.
        if let Some(selector) =
            selector.as_mut().filter(|others| !self.fleet.pool.has_any(others, false))
        {
            selector.avoid.clear();
        }
        let mut files = Vec::new();
        let mut failures = 0;
        loop {
            let Some(run) = self.run(subtask, &variation, selector.as_ref(), true).await? else {
                bail!(JobFailure {
                    cause: "no trusted node is left to check results".into(),
                    log: String::new()
                });
            };
            let RunResult { node: checker, exit, files: made } = run.result;
            let missing = outputs
                .iter()
                .find(|output| output.is_compared() && !made.contains_key(&output.name));
            match exit.failure.or(missing.map(|output| format!("it wrote no {}", output.name))) {
                Some(cause) if failures + 1 == TRIES => {
                    let cause = format!("{checker} cannot recompute subtask {subtask}: {cause}");
                    return Ok(Err(JobFailure { cause, log: exit.log }));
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
