//! Examines a result's files: their form, and the verdict of the user's verifier.

use std::collections::{BTreeMap, HashSet};
use std::io::Read;

use anyhow::{Result, ensure};
use rigboot_formats::text::printable;
use rigboot_spool::reserve::NoRoom;
use rigboot_spool::runs::{Files, InputFile, RunExit, RunResult};

use super::Controller;
use crate::arrays::{OutputFormat, ParsedOutput, Rows};
use crate::executor::Executor;
use crate::sandbox::{Purpose, Termination};
use crate::spec::{Argv, Output};

/// Why a result was rejected. What follows for the node, follows once another result is accepted.
#[derive(Clone)]
pub enum ResultFault {
    /// The run reported its own failure, which is not cheating.
    Crash(String),
    /// The node is blamed.
    Wrong(String),
    /// The user's verifier refused it. It is wrong, or a near miss of the accepted result.
    Refused(String),
    /// It may be wrong by any amount. The node leaves the job, without blame.
    Unexplained(String),
    /// It differs as honest machines do. The node is doubted, and the user is advised.
    NearMiss(String),
    /// The node is not blamed, but none of its results stays unchecked.
    Doubtful(String),
    /// It is an outlier, as a few honest results are. The node may try again.
    Unlucky(String),
    /// The check says nothing about the node.
    Inconclusive(String),
}

impl ResultFault {
    pub fn cause(&self) -> &str {
        use ResultFault::*;
        let (Crash(cause) | Wrong(cause) | Refused(cause) | Unexplained(cause) | NearMiss(cause)
        | Doubtful(cause) | Unlucky(cause) | Inconclusive(cause)) = self;
        cause
    }

    pub fn after(mut self, start: &str) -> Self {
        use ResultFault::*;
        let (Crash(cause) | Wrong(cause) | Refused(cause) | Unexplained(cause) | NearMiss(cause)
        | Doubtful(cause) | Unlucky(cause) | Inconclusive(cause)) = &mut self;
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

pub fn last_line(exit: &RunExit) -> &str {
    exit.log.trim_end().lines().last().unwrap_or_default()
}

pub fn verdict_of(who: &str, (exit, end): &(RunExit, Termination)) -> Option<ResultFault> {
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

/// A faulty node may return names that no folder can hold together.
fn fault_of_tree(files: &Files) -> Option<String> {
    let names = HashSet::<&str>::from_iter(files.keys().map(|name| name.as_str()));
    let mut folders =
        names.iter().flat_map(|name| name.match_indices('/').map(|(end, _)| &name[..end]));
    let both = folders.find(|folder| names.contains(folder))?;
    Some(format!("{both} is both a file and a folder"))
}

impl<E: Executor> Controller<'_, E> {
    /// The outer error is a failure to read the spool. The inner error is a fault in the file.
    pub(super) fn read(
        &self,
        output: &Output,
        files: &Files,
    ) -> Result<Result<ParsedOutput, String>> {
        let Some(blob) = files.get(&output.name) else {
            return Ok(Err(format!("it wrote no {}", output.name)));
        };
        let read_as = |format: OutputFormat| {
            let mut bytes = Vec::new();
            self.job.open_file(blob.hash)?.read_to_end(&mut bytes)?;
            Ok(format.read(bytes).map_err(|error| format!("{}: {error}", output.name)))
        };
        match read_as(output.format()) {
            Ok(Err(_)) if output.is_free_form => read_as(OutputFormat::Bytes),
            parsed => parsed,
        }
    }

    pub(super) fn describe_form_check(&self) -> String {
        let has_pattern =
            self.spec.verify.simple.as_ref().is_some_and(|simple| simple.log.is_some());
        let more = if has_pattern { ", and the pattern in its log" } else { "" };
        let trust = if self.spec.verify.trusted.is_some() { "; trusted: by its node" } else { "" };
        format!("simple: names, sizes and formats{more}{trust}")
    }

    fn fault_of_file(&self, output: &Output, files: &Files) -> Result<Option<String>> {
        let parsed = match self.read(output, files)? {
            Ok(parsed) => parsed,
            Err(fault) => return Ok(Some(fault)),
        };
        for (wanted, array) in output.shape.iter().zip(parsed.arrays.values()) {
            let colours = usize::from(parsed.format == OutputFormat::Png);
            if array.shape[..array.shape.len().saturating_sub(colours)] != wanted[..]
                && array.shape != *wanted
            {
                return Ok(Some(format!("{} has the shape {:?}", output.name, array.shape)));
            }
        }
        Ok(None)
    }

    fn fault_of_form(&self, result: &RunResult) -> Result<Option<String>> {
        for output in self.spec.expected() {
            let files = output.files_in(&[&result.files]);
            for file in files.iter().filter(|file| !file.is_free_form) {
                if let Some(fault) = self.fault_of_file(file, &result.files)? {
                    return Ok(Some(fault));
                }
            }
            let blobs = files.iter().filter_map(|file| result.files.get(&file.name));
            let bytes: u64 = blobs.map(|blob| blob.size).sum();
            if bytes < output.min_bytes {
                return Ok(Some(match files.len() {
                    0 => format!("it wrote no {}", output.name),
                    _ => format!("{} has only {bytes} bytes", output.name),
                }));
            }
        }
        Ok(fault_of_tree(&result.files).or_else(|| self.fault_in_log(&result.exit.log)))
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
            return Ok(Err(match failure.as_str() {
                NoRoom::CAUSE => ResultFault::Inconclusive(failure.clone()),
                _ => ResultFault::Crash(failure.clone()),
            }));
        }
        if let Some(fault) = self.fault_of_form(result)? {
            return Ok(Err(ResultFault::Wrong(fault)));
        }
        let Some(verifier) = &self.spec.verify.command else { return Ok(Ok(())) };
        let exit = self
            .run_user_command(&verifier.run, subtask, Rows::All, &[(".", &result.files)])
            .await?;
        Ok(match verdict_of("the verifier", &exit) {
            Some(ResultFault::Wrong(cause)) => Err(ResultFault::Refused(cause)),
            verdict => verdict.map_or(Ok(()), Err),
        })
    }

    /// Runs a user's command beside the job's inputs and these folders. The folders' names are
    /// added to its arguments.
    pub(super) async fn run_user_command(
        &self,
        command: &Argv,
        subtask: u32,
        rows: Rows,
        folders: &[(&str, &Files)],
    ) -> Result<(RunExit, Termination)> {
        let _permit = self.cores.acquire().await?;
        let mut words = command.0.clone();
        let sandbox = self.fleet.executor.sandbox();
        let directory = sandbox.directory_with_inputs(self.job, &self.task)?;
        for &(folder, files) in folders {
            let plain =
                files.iter().map(|(name, &blob)| (name, InputFile { blob, executable: false }));
            directory.fill(self.job, folder, plain)?;
            words.extend((folder != ".").then(|| folder.into()));
        }
        let mut environment = self.task.environment.clone();
        environment.extend(self.environment_of(subtask).into_iter().chain(variables_for(rows)));
        let (exit, end) =
            sandbox.run(Purpose::Check, &directory, &words, &environment, &self.task).await?;
        self.helper_seconds.update(|seconds| seconds + exit.cpu_seconds);
        ensure!(
            end != Termination::NeverStarted,
            "cannot check subtask {subtask}: {}",
            exit.failure.unwrap_or_default()
        );
        Ok((exit, end))
    }
}
