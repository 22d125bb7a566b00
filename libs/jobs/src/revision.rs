//! Decides whether a failed job may keep its accepted results, although its files have changed.
//!
//! Results from two versions of a program are mixed only if the job file asks for that.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use rigboot_formats::Hash;
use rigboot_spool::progress::Progress;
use rigboot_spool::runs::{FileName, TaskSpec};

use crate::spec::{Argv, Spec};

/// These keys of a job file say which results there are, and what their acceptance means.
const DEFINING_KEYS: [&str; 4] = ["subtasks", "seed", "output", "verify"];

pub fn definition_of(spec: &Spec) -> Result<Hash> {
    let table: toml::Table = toml::from_str(&spec.text)?;
    Ok(Hash::of(&serde_json::to_vec(&DEFINING_KEYS.map(|key| table.get(key)))?))
}

/// A job as it was when it failed.
pub struct FailedJob<'a> {
    pub definition: Option<Hash>,
    pub task: &'a TaskSpec,
    pub progress: &'a Progress,
}

/// Also looks inside a word, which may be a script for `sh -c`.
fn names(command: &Argv, file: &FileName) -> bool {
    command.0.iter().any(|word| {
        let parts =
            word.split(|letter: char| letter.is_whitespace() || ";&|<>'\"".contains(letter));
        parts.chain([word.as_str()]).any(|part| part.trim_start_matches("./") == file.as_str())
    })
}

impl FailedJob<'_> {
    /// Fails if the accepted results may not be what the job would compute now.
    pub fn require_results_to_hold(&self, spec: &Spec, task: &TaskSpec) -> Result<()> {
        let Progress { accepted, subtasks, .. } = *self.progress;
        if accepted == 0 {
            return Ok(());
        }
        ensure!(
            self.definition == Some(definition_of(spec)?),
            "`subtasks`, `seed`, [[output]] or [verify] has changed since {accepted} results were accepted; undo that"
        );
        let merge = spec.merge.iter().flat_map(|merge| merge.check.iter().chain([&merge.command]));
        let verifier = spec.verify.command.iter().map(|verifier| &verifier.run);
        let checks = Vec::from_iter(verifier.chain(&spec.comparison().run));
        let merge = Vec::from_iter(merge);
        let leaves_results_alone = |file: &FileName| {
            let is_in = |commands: &[&Argv]| commands.iter().any(|command| names(command, file));
            // One program often does both the work and the merge. If only its merge has failed,
            // the change is taken for the fix of that.
            (is_in(&merge) && accepted == subtasks)
                || ((is_in(&merge) || is_in(&checks)) && !names(&spec.command, file))
        };
        let has_changed = |file: &&FileName| self.task.inputs.get(file) != task.inputs.get(file);
        let files = BTreeSet::from_iter(self.task.inputs.keys().chain(task.inputs.keys()));
        let file = files.into_iter().filter(has_changed).find(|file| !leaves_results_alone(file));
        let changed = (file.map(FileName::as_str))
            .or((self.task.command != task.command).then_some("`command`"))
            .or((self.task.environment != task.environment).then_some("a parameter"));
        match changed.filter(|_| !spec.keep_results) {
            None => Ok(()),
            Some(what) => bail!(
                "{what} has changed since {accepted} results were accepted; if they still hold, put keep_results = true at the top of the job file"
            ),
        }
    }
}
