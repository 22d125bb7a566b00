//! The policies that recompute on a trusted machine: `spot` and `sequential`.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use anyhow::{Error, Result, bail};
use rigboot_formats::Name;
use rigboot_spool::runs::{Files, RunResult};
use tokio::sync::OwnedMutexGuard;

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
    pub checker: Name,
    /// The checker has computed all of the result.
    pub is_whole: bool,
}

/// What is recomputed to check one result, and where.
pub struct Audit<'a> {
    pub subtask: u32,
    pub result: &'a RunResult,
    pub on: Checker,
    pub variation: RunVariation,
    pub outputs: Vec<Output>,
    pub rows: Rows,
}

pub struct Sample {
    pub checker: Name,
    pub files: Files,
}

/// Marks the [`JobFailure`] of a checker whose own runs fail.
#[derive(Debug)]
struct CheckerFailed;

impl fmt::Display for CheckerFailed {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("the checker failed")
    }
}

/// A check that is due. Under `when = "first"`, the node's other results wait for its outcome.
struct DueCheck(Option<OwnedMutexGuard<bool>>);

impl DueCheck {
    fn note_pass(self) {
        if let Some(mut has_passed) = self.0 {
            *has_passed = true;
        }
    }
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
        let node = &result.node;
        let mut passes = Vec::new();
        if let Some(policy) = self.spec.verify.spot()
            && let Some(due) =
                self.due_check("spot", policy.when, node, &about, choices.part.is_some()).await
        {
            let parts = policy.parts.map_or(1, |parts| parts.0);
            let part = *choices
                .part
                .get_or_insert((self.draw(format_args!("part {about}")) % u64::from(parts)) as u32);
            match self.spot_check(subtask, result, policy, (part, parts)).await? {
                Ok(pass) => passes.push(pass),
                Err(fault) => return Ok(Err(fault)),
            }
            due.note_pass();
        }
        if let Some(policy) = self.spec.verify.sequential()
            && let Some(due) = self
                .due_check("sequential", policy.when, node, &about, choices.steps.is_some())
                .await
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
            due.note_pass();
        }
        Ok(Ok(passes))
    }

    async fn due_check(
        &self,
        policy: &'static str,
        when: When,
        node: &Name,
        about: &str,
        replaces_an_audited_result: bool,
    ) -> Option<DueCheck> {
        let is_chosen = match when {
            When::Every => true,
            When::First => {
                let key = (policy, node.clone());
                let has_passed = Arc::clone(self.first_passes.borrow_mut().entry(key).or_default());
                let has_passed = has_passed.lock_owned().await;
                if !*has_passed {
                    return Some(DueCheck(Some(has_passed)));
                }
                false
            }
            When::Sometimes(probability) => {
                let members = self.fleet.pool.members.borrow();
                let reputation = members.get(node).map_or(0.0, |member| member.reputation);
                let chance = self.draw(format_args!("{policy} {about}")) as f64 / u64::MAX as f64;
                chance <= probability * (1.0 - SPARED_AT_BEST * reputation)
            }
        };
        let is_doubted = self.journal.borrow().doubted.contains(node);
        (is_chosen || replaces_an_audited_result || is_doubted).then_some(DueCheck(None))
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
        let audit = Audit { subtask, result, on: policy.on, variation, outputs, rows };
        let (checker, verdict) = self.carry_out(&audit).await?;
        let what = if of > 1 { format!("part {index} of {of}") } else { "all of it".into() };
        if let Err(fault) = verdict {
            return Ok(Err(fault.after(&format!("{checker} recomputed {what}, and "))));
        }
        self.require_rows(&audit.outputs, &result.files, rows)?;
        Ok(Ok(PassedAudit {
            description: format!("spot: {checker} recomputed {what}"),
            is_whole: of == 1,
            checker,
        }))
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
        let audit = Audit { subtask, result, on: policy.on, variation, outputs, rows: Rows::All };
        match self.carry_out(&audit).await {
            Ok((checker, verdict)) => Ok(verdict.map(|()| PassedAudit {
                description: format!("sequential: {checker} replayed step {step}"),
                is_whole: false,
                checker,
            })),
            // A forged dump may be what makes the replay fail, but so may the checker's own trouble.
            Err(error) if error.is::<CheckerFailed>() => {
                Ok(Err(ResultFault::Unexplained(error.downcast::<JobFailure>()?.cause)))
            }
            Err(error) => Err(error),
        }
    }

    /// Returns the machine that recomputed the result, and the verdict.
    async fn carry_out(&self, audit: &Audit<'_>) -> Result<(Name, Result<(), ResultFault>)> {
        if self.spec.comparison().calibrate {
            return self.calibrate(audit).await;
        }
        let Audit { subtask, result, outputs, rows, variation, .. } = audit;
        let Sample { checker, files } = self.recompute(audit, variation).await?;
        Ok((checker, self.compare(*subtask, outputs, &result.files, *rows, &files).await?))
    }

    /// Takes one sample on a trusted machine.
    pub(super) async fn recompute(
        &self,
        audit: &Audit<'_>,
        variation: &RunVariation,
    ) -> Result<Sample> {
        let Audit { subtask, result, on, outputs, .. } = audit;
        let others =
            NodeSelector { class: NodeClass::Trusted, avoid: [result.node.clone()].into() };
        let needs_a_node = *on == Checker::Trusted || !self.fleet.pool.submitter_can_compute();
        let mut selector = needs_a_node.then_some(others);
        // The only trusted node checks itself, which still finds faults that come and go.
        if let Some(selector) =
            selector.as_mut().filter(|others| !self.fleet.pool.has_any(others, false))
        {
            selector.avoid.clear();
        }
        let mut failures = 0;
        loop {
            let Some(run) = self.run(*subtask, variation, selector.as_ref(), true).await? else {
                let cause = format!("no trusted node is left to check subtask {subtask}");
                bail!(JobFailure { cause, log: String::new() });
            };
            let RunResult { node: checker, exit, files, .. } = run.result;
            let mut fault = exit.failure;
            for output in &Output::compared_in(outputs, &[&files]) {
                fault = fault.or(self.read(output, &files)?.err());
            }
            let Some(cause) = fault else { return Ok(Sample { checker, files }) };
            failures += 1;
            if failures == TRIES {
                let cause = format!("{checker} cannot recompute subtask {subtask}: {cause}");
                return Err(Error::new(JobFailure { cause, log: exit.log }).context(CheckerFailed));
            }
        }
    }
}
