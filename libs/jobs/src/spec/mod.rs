//! A job file, checked as a whole. `docs/reference/job-files.md` lists the keys.

mod outputs;
mod parameters;
mod policies;
#[cfg(test)]
mod tests;
mod values;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
pub use outputs::Output;
use parameters::{Parameters, Values, as_variables};
pub use policies::{Checker, Compare, Method, Sequential, Spot, Verify, When};
use rigboot_containers::reference::VolumeReference;
use rigboot_formats::Name;
use rigboot_formats::text::TextFile;
use rigboot_formats::version::V1;
use rigboot_spool::runs::FileName;
use serde::Deserialize;
use toml::Spanned;
use values::Subtasks;
pub(crate) use values::choose;
pub use values::{Argv, Count};

const MAX_OUTPUTS: usize = 64;
const MAX_VOLUMES: usize = 32;
pub(crate) const MAX_INPUTS: usize = 250_000;
/// The controller holds a few files in RAM at once.
pub(crate) const MAX_FILE_BYTES: u64 = 4_000_000_000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Spec {
    #[serde(default, rename = "format")]
    _format: V1,
    pub name: Name,
    pub command: Argv,
    #[serde(rename = "subtasks")]
    named_subtasks: Option<Spanned<Subtasks>>,
    pub image: Option<VolumeReference>,
    #[serde(default)]
    volumes: Vec<Spanned<VolumeReference>>,
    #[serde(default)]
    inputs: Vec<Spanned<FileName>>,
    #[serde(default)]
    pub parameters: Parameters,
    pub seed: Option<u32>,
    /// The number of nodes on which a subtask is tried before it fails.
    pub attempts: Option<Count<1, 20>>,
    /// A retry keeps the accepted results even if the command, a parameter or an input has changed.
    #[serde(default)]
    pub keep_results: bool,
    #[serde(default)]
    pub resources: Resources,
    #[serde(default, rename = "output")]
    outputs: Vec<Spanned<Output>>,
    #[serde(default)]
    pub verify: Verify,
    compare: Option<Spanned<Compare>>,
    pub merge: Option<Merge>,

    #[serde(skip)]
    pub subtasks: Subtasks,
    /// The path of each input file. A folder among the inputs is replaced by its files.
    #[serde(skip)]
    pub input_paths: BTreeMap<FileName, PathBuf>,
    #[serde(skip)]
    pub text: String,
}

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Resources {
    pub cpus: Count<1, 4096>,
    pub gpus: Count<0, 64>,
    pub memory_mb: Option<Count<1, 100_000_000>>,
    pub minutes: Count<1, 525_600>,
    pub partition: Option<Name>,
    /// The other resources are for each of these nodes.
    pub nodes: Option<Count<1, 1024>>,
}

impl Default for Resources {
    fn default() -> Self {
        Self {
            cpus: Count(1),
            gpus: Count(0),
            memory_mb: None,
            minutes: Count(60),
            partition: None,
            nodes: None,
        }
    }
}

impl Resources {
    pub fn node_count(&self) -> u32 {
        self.nodes.map_or(1, |nodes| nodes.0)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Merge {
    pub command: Argv,
    pub outputs: Vec<FileName>,
    pub check: Option<Argv>,
}

impl Spec {
    pub fn load(path: &Path) -> Result<Self> {
        Self::parse(&TextFile::read(path)?)
    }

    /// Reads the text of a job file, and leaves its inputs alone.
    pub(crate) fn from_text(text: &str) -> Result<Self> {
        Self::without_inputs(&TextFile { path: "the job file".into(), text: text.into() })
    }

    fn parse(file: &TextFile) -> Result<Self> {
        let mut spec = Self::without_inputs(file)?;
        let directory = file.path.parent().unwrap_or(Path::new(""));
        for input in spec.inputs.clone() {
            let added = spec.add_input(directory, input.get_ref());
            added.map_err(|error| file.error_at(input.span().start, format!("{error:#}")))?;
        }
        Ok(spec)
    }

    fn without_inputs(file: &TextFile) -> Result<Self> {
        let spec: Self = file.toml()?;
        let at = |offset, error: anyhow::Error| file.error_at(offset, format!("{error:#}"));
        let mut volumes = BTreeSet::new();
        for volume in &spec.volumes {
            let fault = |message| file.error_at(volume.span().start, message);
            let name = &volume.get_ref().name;
            ensure!(volumes.insert(name), fault(format!("{name} is listed twice")));
            ensure!(
                volumes.len() <= MAX_VOLUMES,
                fault(format!("a job has at most {MAX_VOLUMES} volumes"))
            );
        }
        spec.parameters.check(file)?;
        let mut names = BTreeSet::new();
        for output in &spec.outputs {
            let fault = |error| at(output.span().start, error);
            output.get_ref().check().map_err(fault)?;
            let name = &output.get_ref().name;
            ensure!(names.insert(name), fault(anyhow::anyhow!("{name} is listed twice")));
        }
        ensure!(
            names.len() <= MAX_OUTPUTS && (!names.is_empty() || spec.verify.sequential().is_some()),
            file.error_on_line(1, format!("a job has from 1 to {MAX_OUTPUTS} [[output]] entries"))
        );
        let taken = |name: &&FileName| {
            matches!(name.as_str().split('/').next(), Some("subtasks" | "report.json" | ".job"))
        };
        if let Some(merge) = &spec.merge
            && let Some(name) = merge.outputs.iter().chain(spec.named_inputs()).find(taken)
        {
            let offset = file.text.find("merge").unwrap_or(0);
            return Err(
                file.error_at(offset, format!("the merge needs the name {name}; rename that file"))
            );
        }
        spec.check_policies(file)?;
        Ok(Self { subtasks: spec.subtasks_in(file)?, text: file.text.clone(), ..spec })
    }

    fn subtasks_in(&self, file: &TextFile) -> Result<Subtasks> {
        let combinations = self.parameters.combinations();
        let Some(named) = &self.named_subtasks else {
            let message = "set `subtasks`, or give a parameter a list of values";
            let count = combinations.ok_or_else(|| file.error_on_line(1, message))?;
            return Ok(Subtasks(0..=count - 1));
        };
        let count = combinations.unwrap_or(1);
        let message = format!(
            "the lists make {count} combinations; remove `subtasks`, or make it a multiple of that"
        );
        ensure!(named.get_ref().count() % count == 0, file.error_at(named.span().start, message));
        Ok(named.get_ref().clone())
    }

    /// Returns the files and folders that `inputs` lists.
    pub fn named_inputs(&self) -> impl Iterator<Item = &FileName> {
        self.inputs.iter().map(Spanned::get_ref)
    }

    fn add_input(&mut self, directory: &Path, name: &FileName) -> Result<()> {
        for entry in walkdir::WalkDir::new(directory.join(name.as_str())).follow_links(true) {
            let entry = entry.map_err(|error| match error.depth() {
                0 => {
                    anyhow::anyhow!("cannot read the input {name}; it must lie beside the job file")
                }
                _ => anyhow::anyhow!("cannot read the input {name}: {error}"),
            })?;
            if entry.file_type().is_file() {
                let name = entry.path().strip_prefix(directory)?;
                let name =
                    name.to_str().with_context(|| format!("{name:?} is not UTF-8"))?.parse()?;
                ensure!(
                    entry.metadata()?.len() <= MAX_FILE_BYTES,
                    "{name} is over {MAX_FILE_BYTES} bytes"
                );
                self.input_paths.insert(name, entry.into_path());
            }
            ensure!(
                self.input_paths.len() <= MAX_INPUTS,
                "there are over {MAX_INPUTS} input files; make a volume of them"
            );
        }
        Ok(())
    }

    pub fn volumes(&self) -> impl Iterator<Item = &VolumeReference> {
        self.volumes.iter().map(Spanned::get_ref)
    }

    pub fn outputs(&self) -> impl Iterator<Item = &Output> {
        self.outputs.iter().map(Spanned::get_ref)
    }

    /// Describes the file that holds a sequential job's state after this step.
    pub fn dump(&self, step: u32) -> Option<Output> {
        let Sequential { dump, max_bytes, .. } = self.verify.sequential()?;
        let name = dump.replace("{step}", &step.to_string()).parse().ok()?;
        Some(Output::file(name, max_bytes.map(|most| most.0.into())))
    }

    pub fn steps(&self) -> u32 {
        self.verify.sequential().map_or(0, |policy| policy.steps.0)
    }

    /// Returns the files that a subtask must produce: its outputs and all dumps.
    pub fn expected(&self) -> Vec<Output> {
        self.outputs()
            .cloned()
            .chain((1..=self.steps()).filter_map(|step| self.dump(step)))
            .collect()
    }

    /// Returns the files that reach the output folder: the outputs and the last dump.
    pub fn delivered(&self) -> Vec<Output> {
        self.outputs().cloned().chain(self.dump(self.steps())).collect()
    }

    pub fn comparison(&self) -> &Compare {
        self.compare.as_ref().map_or(&Compare::EXACT, Spanned::get_ref)
    }

    /// Exact comparison is also the default, but only a job that names it vouches for it.
    pub fn asks_for_exact_bytes(&self) -> bool {
        self.compare.is_some() && self.comparison().by == Method::Exact
    }

    /// Returns the variables that all subtasks have.
    pub fn environment(&self) -> BTreeMap<String, String> {
        let count = ("RIGBOOT_SUBTASKS".into(), self.subtasks.count().to_string());
        let steps =
            self.verify.sequential().map(|_| ("RIGBOOT_STEPS".into(), self.steps().to_string()));
        as_variables(self.parameters.fixed()).into_iter().chain([count]).chain(steps).collect()
    }

    /// Returns a subtask's value from each list of a sweep.
    pub fn swept_values(&self, subtask: u32) -> Values<'_> {
        self.parameters.combination(subtask.saturating_sub(*self.subtasks.0.start()))
    }

    pub fn swept_variables(&self, subtask: u32) -> BTreeMap<String, String> {
        as_variables(self.swept_values(subtask))
    }
}
