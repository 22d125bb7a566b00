//! Examines a result's files: their form, the verdict of the user's verifier, and comparisons.

use std::collections::BTreeMap;
use std::io::Read;

use anyhow::{Result, bail, ensure};
use rigboot_formats::text::printable;
use rigboot_spool::runs::{Files, InputFile, RunExit, RunResult};

use super::{Controller, JobFailure};
use crate::arrays::{OutputFormat, ParsedOutput, Rows};
use crate::compare::VALUES_TO_CALIBRATE;
use crate::executor::Executor;
use crate::process::{Termination, WorkDirectory};
use crate::spec::{Argv, Output};

/// Why a result was rejected.
#[derive(Clone)]
pub enum ResultFault {
    /// The run reported its own failure, which is not cheating.
    Crash(String),
    Wrong(String),
    /// The evidence is too weak to blame the node.
    Inconclusive(String),
}

impl ResultFault {
    pub fn cause(&self) -> &str {
        let (Self::Crash(cause) | Self::Wrong(cause) | Self::Inconclusive(cause)) = self;
        cause
    }

    pub fn after(mut self, start: &str) -> Self {
        let (Self::Crash(cause) | Self::Wrong(cause) | Self::Inconclusive(cause)) = &mut self;
        cause.insert_str(0, start);
        self
    }
}

/// Returns the environment variables that tell a command which rows count.
pub fn variables_for(rows: Rows) -> BTreeMap<String, String> {
    let numbers = match rows {
        Rows::All => vec![],
        Rows::Part { index, of } => vec![("RIGBOOT_PART", index), ("RIGBOOT_PARTS", of)],
        Rows::First(count) | Rows::Last(count) => vec![("RIGBOOT_OVERLAP", count)],
    };
    numbers.into_iter().map(|(name, number)| (name.into(), number.to_string())).collect()
}

fn last_line(exit: &RunExit) -> &str {
    exit.log.trim_end().lines().last().unwrap_or_default()
}

fn verdict_of(who: &str, (exit, end): &(RunExit, Termination)) -> Option<ResultFault> {
    let failure = exit.failure.as_deref()?;
    let said = Some(last_line(exit)).filter(|line| !line.is_empty()).unwrap_or(failure);
    Some(match end {
        Termination::Exited => {
            ResultFault::Wrong(format!("{who} rejects it: {}", printable(said, 200)))
        }
        // The result may have caused that, but so may this machine.
        Termination::Killed | Termination::NeverStarted => {
            ResultFault::Inconclusive(format!("{who} gives no verdict: {failure}"))
        }
    })
}

impl<E: Executor> Controller<'_, E> {
    /// The outer error is a failure to read the spool. The inner error is a fault in the file.
    fn read(&self, output: &Output, files: &Files) -> Result<Result<ParsedOutput, String>> {
        let Some(blob) = files.get(&output.name) else {
            return Ok(Err(format!("it wrote no {}", output.name)));
        };
        let mut bytes = Vec::new();
        self.job.open_file(blob.hash)?.read_to_end(&mut bytes)?;
        Ok(output.format().read(bytes).map_err(|error| format!("{}: {error}", output.name)))
    }

    pub(super) fn describe_form_check(&self) -> String {
        let has_pattern =
            self.spec.verify.simple.as_ref().is_some_and(|simple| simple.log.is_some());
        let more = if has_pattern { ", and the pattern in its log" } else { "" };
        let trust = if self.spec.verify.trusted.is_some() { "; trusted: by its node" } else { "" };
        format!("simple: names, sizes and formats{more}{trust}")
    }

    fn fault_of_form(&self, result: &RunResult) -> Result<Option<String>> {
        for output in self.spec.expected() {
            let name = &output.name;
            let parsed = match self.read(&output, &result.files)? {
                Ok(parsed) => parsed,
                Err(fault) => return Ok(Some(fault)),
            };
            if let Some(blob) = result.files.get(name).filter(|blob| blob.size < output.min_bytes) {
                return Ok(Some(format!("{name} has only {} bytes", blob.size)));
            }
            for (wanted, array) in output.shape.iter().zip(parsed.arrays.values()) {
                let colours = usize::from(parsed.format == OutputFormat::Png);
                if array.shape[..array.shape.len().saturating_sub(colours)] != wanted[..]
                    && array.shape != *wanted
                {
                    return Ok(Some(format!("{name} has the shape {:?}", array.shape)));
                }
            }
        }
        Ok(self.fault_in_log(&result.exit.log))
    }

    pub(super) fn fault_in_log(&self, log: &str) -> Option<String> {
        let pattern = &self.spec.verify.simple.as_ref()?.log.as_ref()?.0;
        (!pattern.is_match(log)).then(|| format!("its log lacks {:?}", pattern.as_str()))
    }

    /// Applies the `simple` and `command` policies.
    pub(super) async fn inspect(
        &self,
        subtask: u32,
        result: &RunResult,
    ) -> Result<Result<(), ResultFault>> {
        if let Some(failure) = &result.exit.failure {
            return Ok(Err(ResultFault::Crash(failure.clone())));
        }
        if let Some(fault) = self.fault_of_form(result)? {
            return Ok(Err(ResultFault::Wrong(fault)));
        }
        let Some(verifier) = &self.spec.verify.command else { return Ok(Ok(())) };
        let exit = self
            .run_user_command(&verifier.run, subtask, Rows::All, &[(".", &result.files)])
            .await?;
        Ok(verdict_of("the verifier", &exit).map_or(Ok(()), Err))
    }

    /// Runs a user's command beside the job's inputs and these folders. The folders' names are
    /// added to its arguments.
    async fn run_user_command(
        &self,
        command: &Argv,
        subtask: u32,
        rows: Rows,
        folders: &[(&str, &Files)],
    ) -> Result<(RunExit, Termination)> {
        let _permit = self.cores.acquire().await?;
        let mut words = command.0.clone();
        let directory = WorkDirectory::new_in(&std::env::temp_dir())?;
        directory.fill(
            self.job,
            ".",
            self.task.inputs.iter().map(|(name, input)| (name, *input)),
        )?;
        for &(folder, files) in folders {
            let plain =
                files.iter().map(|(name, &blob)| (name, InputFile { blob, executable: false }));
            directory.fill(self.job, folder, plain)?;
            words.extend((folder != ".").then(|| folder.into()));
        }
        let mut environment = self.task.environment.clone();
        environment.extend(self.environment_of(subtask).into_iter().chain(variables_for(rows)));
        let (exit, end) = directory.run(&words, &environment, self.task.seconds).await?;
        self.helper_seconds.update(|seconds| seconds + exit.cpu_seconds);
        ensure!(
            end != Termination::NeverStarted,
            "cannot check subtask {subtask}: {}",
            exit.failure.unwrap_or_default()
        );
        Ok((exit, end))
    }

    /// Compares these `rows` of the result with the first sample. A second sample calibrates the
    /// threshold.
    pub(super) async fn compare(
        &self,
        subtask: u32,
        outputs: &[Output],
        result: &Files,
        rows: Rows,
        samples: &[Files],
    ) -> Result<Result<(), ResultFault>> {
        if let Some(command) = &self.spec.comparison().run {
            return self.compare_by(command, subtask, result, rows, samples).await;
        }
        let mut has_compared_rows = false;
        for output in outputs.iter().filter(|output| output.is_compared()) {
            let parsed_files =
                [result].into_iter().chain(samples).map(|files| self.read(output, files));
            let parsed_files = parsed_files.collect::<Result<Result<Vec<_>, _>>>()?;
            match parsed_files
                .map_err(ResultFault::Wrong)
                .and_then(|all| self.compare_parsed(output, all, rows))
            {
                Ok(is_empty) => has_compared_rows |= !is_empty,
                Err(fault) => return Ok(Err(fault)),
            }
        }
        if !has_compared_rows && matches!(rows, Rows::Part { .. }) {
            let cause =
                "a part has no rows, so checking it shows nothing; set fewer `parts`".into();
            bail!(JobFailure { cause, log: String::new() });
        }
        Ok(Ok(()))
    }

    /// Compares the first file, which is the result, with the samples that follow it. Returns
    /// whether there was nothing to compare.
    fn compare_parsed(
        &self,
        output: &Output,
        parsed_files: Vec<ParsedOutput>,
        rows: Rows,
    ) -> Result<bool, ResultFault> {
        let settings = self.spec.comparison();
        let name = &output.name;
        let [whole, samples @ ..] = &parsed_files[..] else { return Ok(true) };
        let part_of = |sample: &ParsedOutput| match rows {
            Rows::First(count) => sample.cut(Rows::Last(count)),
            Rows::Last(count) => sample.cut(Rows::First(count)),
            // Some programs write a file of full size, with only the part filled in.
            Rows::Part { .. } if sample.has_the_rows_of(whole) => sample.cut(rows),
            Rows::Part { .. } | Rows::All => sample.cut(Rows::All),
        };
        let selected = whole.cut(rows);
        let samples = Vec::from_iter(samples.iter().map(part_of));
        let Some((first, second)) = samples.split_first() else { return Ok(true) };
        let wrong = |how| ResultFault::Wrong(format!("{name} {how}"));
        let difference = settings.difference(&selected, first).map_err(wrong)?;
        let spread = second.first().map(|second| settings.difference(second, first)).transpose();
        let spread = spread
            .map_err(|how| ResultFault::Inconclusive(format!("a second trusted {name} {how}")))?;
        let is_weak = spread.is_some() && (1..VALUES_TO_CALIBRATE).contains(&difference.values);
        if is_weak {
            self.warnings.borrow_mut().insert(format!(
                "calibrating is weak on fewer than {VALUES_TO_CALIBRATE} values: it rejects honest results, passes cheats, and blames no node"
            ));
        }
        let verdict = settings.judge(difference, spread.map(|spread| spread.distance));
        verdict.map_err(|how| {
            if is_weak { ResultFault::Inconclusive(format!("{name} {how}")) } else { wrong(how) }
        })?;
        Ok(selected.arrays.values().all(|array| array.bytes.is_empty()))
    }

    async fn compare_by(
        &self,
        command: &Argv,
        subtask: u32,
        result: &Files,
        rows: Rows,
        samples: &[Files],
    ) -> Result<Result<(), ResultFault>> {
        let run_user_command = async |rows, one, other| {
            // Of two neighbouring subtasks, the earlier one comes first.
            let (a, b) = if matches!(rows, Rows::First(_)) { (other, one) } else { (one, other) };
            self.run_user_command(command, subtask, rows, &[("first", a), ("second", b)]).await
        };
        let Some((sample, further)) = samples.split_first() else { bail!("there is no sample") };
        let answer = run_user_command(rows, result, sample).await?;
        let (None, Some(second)) = (&answer.0.failure, further.first()) else {
            return Ok(verdict_of("the comparison", &answer).map_or(Ok(()), Err));
        };
        let between = run_user_command(Rows::All, second, sample).await?.0;
        let distance_in = |exit: &RunExit| {
            let number = last_line(exit).trim().parse::<f64>().ok();
            number.filter(|number| exit.failure.is_none() && *number >= 0.0)
        };
        let Some((distance, spread)) = distance_in(&answer.0).zip(distance_in(&between)) else {
            let cause =
                "to calibrate, the comparison must succeed and print a distance last".into();
            bail!(JobFailure { cause, log: between.log });
        };
        // Only the command knows how many values it has looked at, so the verdict blames no node.
        let doubt = || {
            ResultFault::Inconclusive(format!(
                "it is {distance} away, where a second sample is {spread}"
            ))
        };
        Ok(self.spec.comparison().is_near(distance, spread).then_some(()).ok_or_else(doubt))
    }
}
