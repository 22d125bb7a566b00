//! One run of a job's command: what is requested, and what comes back.
//!
//! Old releases keep running jobs for newer heads, so fields are only ever added, with defaults.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use rigboot_formats::volume::{CudaVersion, VersionId};
use rigboot_formats::{Blob, Name, serde_as_string};
use serde::{Deserialize, Serialize};

pub use crate::file_names::FileName;
use crate::file_names::FilePattern;

/// A result holds this much of the end of its command's output.
pub const MAX_LOG_BYTES: usize = 16 << 10;
/// The HTTP upgrade by which a node uploads a result: a [`ResultHeader`] on one line, then its
/// files. The head answers with one line, which is empty or gives its reason for refusing.
pub const RESULT_PROTOCOL: &str = "rigboot-result";
pub const MAX_RESULT_HEADER_BYTES: u64 = 16 << 20;
/// One node may return this many files for one run.
pub const MAX_RESULT_FILES: usize = 10_000;

/// Returns a run's route. It and `files/HASH`, `log` and `result` below it take the job's key as
/// their token.
pub fn run_path(job: impl fmt::Display, run: impl fmt::Display) -> String {
    format!("/node/v1/jobs/{job}/runs/{run}")
}

pub type Files = BTreeMap<FileName, Blob>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct InputFile {
    pub blob: Blob,
    pub executable: bool,
}

/// A tar file of small inputs. It spares a request, a sync and a line of the manifest for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct InputPack {
    pub blob: Blob,
    pub files: u32,
}

/// The outputs that a folder or a pattern names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OutputSet {
    pub pattern: FilePattern,
    /// The limit for all of its files from one node.
    pub max_bytes: u64,
}

/// What all runs of a job have in common.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TaskSpec {
    pub command: Vec<String>,
    pub environment: BTreeMap<String, String>,
    pub inputs: BTreeMap<FileName, InputFile>,
    /// The files to bring back, each with its limit in bytes.
    pub outputs: BTreeMap<FileName, u64>,
    pub seconds: u64,
    /// The limits of a run that is not under Slurm. Zero CPUs mean one.
    #[serde(default)]
    pub cpus: u32,
    #[serde(default)]
    pub gpus: u32,
    #[serde(default)]
    pub memory_mb: Option<u32>,
    /// The volume in which the job's commands run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<VersionId>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<VersionId>,
    /// The newest CUDA that the image or a volume was built for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cuda: Option<CudaVersion>,
    /// The number of nodes of each run, if the job file names one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nodes: Option<u32>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub packs: Vec<InputPack>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub output_sets: Vec<OutputSet>,
    /// The listed user whose home the runs on nodes have.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
}

impl TaskSpec {
    pub fn node_count(&self) -> u32 {
        self.nodes.unwrap_or(1)
    }

    /// Returns the stored files that hold the inputs.
    pub fn input_blobs(&self) -> impl Iterator<Item = Blob> {
        let single = self.inputs.values().map(|input| input.blob);
        single.chain(self.packs.iter().map(|pack| pack.blob))
    }

    /// Fails unless one node may return files of these names and sizes.
    pub fn require_outputs(&self, sizes: &BTreeMap<FileName, u64>) -> Result<()> {
        ensure!(sizes.len() <= MAX_RESULT_FILES, "its outputs are over {MAX_RESULT_FILES} files");
        let mut totals = vec![0_u64; self.output_sets.len()];
        for (name, &size) in sizes {
            if let Some(&most) = self.outputs.get(name) {
                ensure!(size <= most, "{name} is over its max_bytes of {most}");
                continue;
            }
            let mut sets = self.output_sets.iter().zip(&mut totals);
            let Some((set, total)) = sets.find(|(set, _)| set.pattern.matches(name.as_str()))
            else {
                bail!("{name} is no output");
            };
            let OutputSet { pattern, max_bytes } = set;
            *total = total.saturating_add(size);
            ensure!(*total <= *max_bytes, "{pattern} is over its max_bytes of {max_bytes}");
        }
        Ok(())
    }

    /// Returns the image and the volumes.
    pub fn versions(&self) -> impl Iterator<Item = &VersionId> {
        self.image.iter().chain(&self.volumes)
    }
}

/// What sets one run apart from the job's other runs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunRequest {
    pub subtask: u32,
    /// The number of this run among the subtask's runs, from 0.
    pub serial: u32,
    pub environment: BTreeMap<String, String>,
    /// Inputs for this run alone, beside those of the task.
    pub given: Files,
}

/// Names a run by its place in a batch. Each batch is one Slurm job array.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RunId {
    pub batch: u32,
    pub index: u32,
}

impl fmt::Display for RunId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}-{}", self.batch, self.index)
    }
}

impl FromStr for RunId {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (batch, index) = text.split_once('-').context("a run is named BATCH-INDEX")?;
        Ok(Self { batch: batch.parse()?, index: index.parse()? })
    }
}

serde_as_string!(RunId);

/// All that a node needs for one run.
#[derive(Debug, Serialize, Deserialize)]
pub struct Assignment {
    pub task: TaskSpec,
    pub order: RunRequest,
    pub node: Name,
}

impl Assignment {
    pub fn inputs(&self) -> impl Iterator<Item = (&FileName, InputFile)> {
        let given = self.order.given.iter();
        (self.task.inputs.iter().map(|(name, input)| (name, *input)))
            .chain(given.map(|(name, &blob)| (name, InputFile { blob, executable: false })))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RunExit {
    /// Why the command did not succeed.
    pub failure: Option<String>,
    /// The end of the command's output.
    pub log: String,
    pub cpu_seconds: f64,
}

/// What a node reports about a run, and the sizes of the files that follow.
#[derive(Debug, Serialize, Deserialize)]
pub struct ResultHeader {
    pub exit: RunExit,
    pub sizes: BTreeMap<FileName, u64>,
    /// The node's place among the nodes of the run, from 0.
    #[serde(default)]
    pub rank: u32,
}

impl ResultHeader {
    pub fn of_error(rank: u32, error: &anyhow::Error) -> Self {
        let exit = RunExit { failure: Some(format!("{error:#}")), ..RunExit::default() };
        Self { exit, sizes: BTreeMap::new(), rank }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RunOutcome {
    Ended(RunResult),
    /// The run left Slurm's queue without a result.
    Lost,
    /// The controller took the run out of the queue.
    Withdrawn,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunResult {
    /// The head fills this in from its own knowledge of the caller.
    pub node: Name,
    pub exit: RunExit,
    pub files: Files,
    /// The further nodes of a run that has succeeded on several, from rank 1 on.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub peers: Vec<Name>,
}
