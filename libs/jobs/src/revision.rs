//! Decides whether a failed or paused job may keep its accepted results, although its files have changed.
//!
//! Results from two versions of a program are mixed only if the job file asks for that.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use rigboot_formats::{Blob, Hash};
use rigboot_spool::JobDirectory;
use rigboot_spool::runs::{FileName, TaskSpec};

use crate::spec::{Argv, Spec};

/// These keys of a job file say which results there are, and what their acceptance means.
const DEFINING_KEYS: [&str; 4] = ["subtasks", "seed", "output", "verify"];

/// A larger input is taken for data.
const MAX_SCRIPT_BYTES: u64 = 16 << 20;

pub fn definition_of(spec: &Spec) -> Result<Hash> {
    let table: toml::Table = toml::from_str(&spec.text)?;
    let mut text = serde_json::to_vec(&DEFINING_KEYS.map(|key| table.get(key)))?;
    // The lists of a sweep say what each subtask is.
    for list in spec.parameters.lists() {
        text.extend(serde_json::to_vec(&list)?);
    }
    Ok(Hash::of(&text))
}

/// A job as it was when it failed or was paused.
pub struct StoppedJob<'a> {
    /// Its files include the new inputs.
    pub job: &'a JobDirectory,
    pub definition: Option<Hash>,
    pub task: &'a TaskSpec,
    pub accepted: usize,
}

/// Also looks inside a word, which may be a script for `sh -c`.
fn names(command: &Argv, file: &FileName) -> bool {
    command.0.iter().any(|word| {
        let parts =
            word.split(|letter: char| letter.is_whitespace() || ";&|<>'\"".contains(letter));
        parts.chain([word.as_str()]).any(|part| part.trim_start_matches("./") == file.as_str())
    })
}

/// Returns whether another input may call or import the file. Python names a module without its
/// ending.
fn is_mentioned(file: &FileName, task: &TaskSpec, job: &JobDirectory) -> bool {
    let stem = Path::new(file.as_str()).file_stem().unwrap_or_default().to_string_lossy();
    let mentions = |blob: Blob| {
        let mut text = Vec::new();
        job.open_file(blob.hash).is_ok_and(|mut file| file.read_to_end(&mut text).is_ok())
            && String::from_utf8_lossy(&text).contains(&*stem)
    };
    let others = task.inputs.iter().filter(|(name, _)| *name != file).map(|(_, input)| input.blob);
    let scripts = others.filter(|blob| blob.size <= MAX_SCRIPT_BYTES);
    scripts.chain(task.packs.iter().map(|pack| pack.blob)).any(mentions)
}

impl StoppedJob<'_> {
    /// Fails if the accepted results may not be what the job would compute now.
    pub fn require_results_to_hold(&self, spec: &Spec, task: &TaskSpec) -> Result<()> {
        let accepted = self.accepted;
        if accepted == 0 {
            return Ok(());
        }
        ensure!(
            self.definition == Some(definition_of(spec)?),
            "`subtasks`, `seed`, a list of parameters, [[output]] or [verify] has changed since {accepted} results were accepted; undo that"
        );
        let merge = spec.merge.iter().flat_map(|merge| merge.check.iter().chain([&merge.command]));
        let verifier = spec.verify.command.iter().map(|verifier| &verifier.run);
        let others = Vec::from_iter(verifier.chain(&spec.comparison().run).chain(merge));
        let leaves_results_alone = |file: &FileName| {
            others.iter().any(|command| names(command, file))
                && !names(&spec.command, file)
                && !is_mentioned(file, task, self.job)
        };
        let has_changed = |file: &&FileName| self.task.inputs.get(file) != task.inputs.get(file);
        let files = BTreeSet::from_iter(self.task.inputs.keys().chain(task.inputs.keys()));
        let file = files.into_iter().filter(has_changed).find(|file| !leaves_results_alone(file));
        let changed = (file.map(FileName::as_str))
            .or((self.task.packs != task.packs).then_some("a folder of inputs"))
            .or((self.task.nodes != task.nodes).then_some("resources.nodes"))
            .or((self.task.command != task.command).then_some("`command`"))
            .or((self.task.image != task.image).then_some("the image"))
            .or((self.task.volumes != task.volumes).then_some("a volume"))
            .or((self.task.environment != task.environment).then_some("a parameter"));
        match changed.filter(|_| !spec.keep_results) {
            None => Ok(()),
            Some(what) => bail!(
                "{what} has changed since {accepted} results were accepted; if they still hold, put keep_results = true at the top of the job file"
            ),
        }
    }
}
