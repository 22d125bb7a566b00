//! Compares a result with a second computation, by the job's fixed limit or by the user's command.

use anyhow::{Result, bail};
use rigboot_spool::runs::{Files, RunExit};

use super::inspection::{ResultFault, verdict_of};
use super::{Controller, JobFailure};
use crate::arrays::{ParsedOutput, Rows};
use crate::compare::Mismatch;
use crate::executor::Executor;
use crate::sandbox::Termination;
use crate::spec::{Argv, Output};

/// Selects the rows of a second computation that stand for these `rows` of the result `whole`.
pub fn counterpart(second: &ParsedOutput, whole: &ParsedOutput, rows: Rows) -> ParsedOutput {
    match rows {
        Rows::First(count) => second.cut(Rows::Last(count)),
        Rows::Last(count) => second.cut(Rows::First(count)),
        // Some programs write a file of full size, with only the part filled in.
        Rows::Part { .. } if second.has_the_rows_of(whole) => second.cut(rows),
        Rows::Part { .. } | Rows::All => second.cut(Rows::All),
    }
}

fn near_miss(cause: &str, advice: &str) -> ResultFault {
    ResultFault::NearMiss(format!("{cause}, but only slightly; {advice}"))
}

impl<E: Executor> Controller<'_, E> {
    /// Returns these rows of one output, from the result and from the second computation.
    fn read_both(
        &self,
        output: &Output,
        result: &Files,
        rows: Rows,
        second: &Files,
    ) -> Result<Result<(ParsedOutput, ParsedOutput), String>> {
        let (whole, second) = (self.read(output, result)?, self.read(output, second)?);
        Ok(whole.and_then(|whole| Ok((whole.cut(rows), counterpart(&second?, &whole, rows)))))
    }

    /// Returns the gravest way in which these outputs differ.
    pub(super) fn mismatch(
        &self,
        outputs: &[Output],
        result: &Files,
        rows: Rows,
        second: &Files,
    ) -> Result<Option<Mismatch>> {
        let mut gravest = None;
        for output in &Output::compared_in(outputs, &[result, second]) {
            gravest = gravest.max(match self.read_both(output, result, rows, second)? {
                Ok((selected, second)) => self.spec.comparison().mismatch(&selected, &second),
                Err(_) => Some(Mismatch::Gross),
            });
        }
        Ok(gravest)
    }

    /// Decides what a failed comparison says about the node.
    pub(super) fn fault_for(&self, mismatch: Option<Mismatch>, cause: String) -> ResultFault {
        let has_command = self.spec.comparison().run.is_some();
        match mismatch {
            Some(Mismatch::NearMiss(_)) if has_command => {
                near_miss(&cause, "let the command in [compare] allow for rounding")
            }
            Some(Mismatch::NearMiss(advice)) => near_miss(&cause, &advice),
            Some(Mismatch::Unmeasurable) if !has_command && !self.spec.asks_for_exact_bytes() => {
                ResultFault::Unexplained(format!(
                    r#"{cause}, perhaps only by rounding; in [compare], set by = "command" to measure that, or by = "exact" to rule it out"#
                ))
            }
            _ => ResultFault::Wrong(cause),
        }
    }

    /// Fails the subtask if the part that is checked is empty in every output.
    pub(super) fn require_rows(
        &self,
        outputs: &[Output],
        result: &Files,
        rows: Rows,
    ) -> Result<()> {
        if !matches!(rows, Rows::Part { .. }) || self.spec.comparison().run.is_some() {
            return Ok(());
        }
        let has_rows = |whole: ParsedOutput| {
            whole.cut(rows).arrays.values().any(|array| !array.bytes.is_empty())
        };
        for output in &Output::compared_in(outputs, &[result]) {
            if self.read(output, result)?.is_ok_and(has_rows) {
                return Ok(());
            }
        }
        let cause = "a part has no rows, so checking it shows nothing; set fewer `parts`".into();
        bail!(JobFailure { cause, log: String::new() })
    }

    /// Compares these `rows` of the result with the second computation.
    pub(super) async fn compare(
        &self,
        subtask: u32,
        outputs: &[Output],
        result: &Files,
        rows: Rows,
        second: &Files,
    ) -> Result<Result<(), ResultFault>> {
        let settings = self.spec.comparison();
        if let Some(command) = &settings.run {
            let answer = self.run_comparison(command, subtask, result, rows, second).await?;
            return Ok(match verdict_of("the comparison", &answer) {
                Some(ResultFault::Wrong(cause)) => {
                    Err(self.fault_for(self.mismatch(outputs, result, rows, second)?, cause))
                }
                verdict => verdict.map_or(Ok(()), Err),
            });
        }
        let mut gravest = None;
        for output in &Output::compared_in(outputs, &[result, second]) {
            let (selected, second) = match self.read_both(output, result, rows, second)? {
                Ok(both) => both,
                Err(fault) => return Ok(Err(ResultFault::Wrong(fault))),
            };
            let difference = settings.difference(&selected, &second);
            if let Err(how) = difference.and_then(|difference| settings.judge(difference)) {
                let cause = format!("{} {how}", output.name);
                gravest = gravest.max(Some((settings.mismatch(&selected, &second), cause)));
            }
        }
        Ok(gravest.map_or(Ok(()), |(mismatch, cause)| Err(self.fault_for(mismatch, cause))))
    }

    pub(super) async fn run_comparison(
        &self,
        command: &Argv,
        subtask: u32,
        one: &Files,
        rows: Rows,
        other: &Files,
    ) -> Result<(RunExit, Termination)> {
        // Of two neighbouring subtasks, the earlier one comes first.
        let (a, b) = if matches!(rows, Rows::First(_)) { (other, one) } else { (one, other) };
        self.run_user_command(command, subtask, rows, &[("first", a), ("second", b)]).await
    }
}
