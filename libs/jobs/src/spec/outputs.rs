//! The `[[output]]` entries.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use rigboot_spool::file_names::FilePattern;
use rigboot_spool::runs::{FileName, Files};
use serde::Deserialize;

use super::MAX_FILE_BYTES;
use crate::arrays::OutputFormat;

const USUAL_MAX_BYTES: u64 = 100_000_000;

/// One file, or a set of files that a folder or a pattern names.
#[derive(Clone, Deserialize)]
#[serde(from = "OutputEntry")]
pub struct Output {
    pub name: FileName,
    /// A set has this. Its limits are for all its files together.
    pub pattern: Option<FilePattern>,
    format: Option<OutputFormat>,
    pub min_bytes: u64,
    pub max_bytes: u64,
    /// An image's shape is its height and its width.
    pub shape: Option<Vec<usize>>,
    compare: Option<bool>,
    /// The file belongs to a set, and need not have the format that its ending suggests.
    pub is_free_form: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct OutputEntry {
    name: OutputName,
    format: Option<OutputFormat>,
    min_bytes: Option<u64>,
    max_bytes: Option<u64>,
    shape: Option<Vec<usize>>,
    compare: Option<bool>,
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
struct OutputName(FileName, Option<FilePattern>);

impl TryFrom<String> for OutputName {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        if !text.ends_with('/') && !text.contains(['*', '?']) {
            return Ok(Self(text.parse()?, None));
        }
        let pattern: FilePattern = text.parse()?;
        Ok(Self(pattern.text().clone(), Some(pattern)))
    }
}

impl From<OutputEntry> for Output {
    fn from(entry: OutputEntry) -> Self {
        let OutputEntry { name: OutputName(name, pattern), format, shape, compare, .. } = entry;
        // A folder of checkpoints is soon larger than any usual file.
        let usual_max_bytes = if pattern.is_some() { MAX_FILE_BYTES } else { USUAL_MAX_BYTES };
        Self {
            is_free_form: pattern.is_some() && format.is_none() && shape.is_none(),
            min_bytes: entry.min_bytes.unwrap_or(1),
            max_bytes: entry.max_bytes.unwrap_or(usual_max_bytes),
            name,
            pattern,
            format,
            shape,
            compare,
        }
    }
}

impl Output {
    pub(super) fn file(name: FileName, max_bytes: Option<u64>) -> Self {
        let name = OutputName(name, None);
        OutputEntry { name, format: None, min_bytes: None, max_bytes, shape: None, compare: None }
            .into()
    }

    pub fn format(&self) -> OutputFormat {
        self.format.unwrap_or_else(|| OutputFormat::by_extension(self.name.as_str()))
    }

    pub fn is_compared(&self) -> bool {
        self.compare != Some(false)
    }

    /// Returns the file itself, or each file of the set that any of these results has.
    pub fn files_in(&self, results: &[&Files]) -> Vec<Self> {
        let Some(pattern) = &self.pattern else { return vec![self.clone()] };
        let names = results.iter().flat_map(|files| files.keys());
        let names = BTreeSet::from_iter(names.filter(|name| pattern.matches(name.as_str())));
        let member = Self { pattern: None, ..self.clone() };
        names.into_iter().map(|name| Self { name: name.clone(), ..member.clone() }).collect()
    }

    /// Returns the files of `outputs` that count when these results are compared. A file that has
    /// an entry of its own follows that entry, even if a set has it too.
    pub fn compared_in(outputs: &[Self], results: &[&Files]) -> Vec<Self> {
        let (sets, named): (Vec<_>, Vec<_>) = outputs.iter().partition(|one| one.pattern.is_some());
        let mut seen = BTreeSet::new();
        let files = named.into_iter().chain(sets).flat_map(|output| output.files_in(results));
        files.filter(|file| seen.insert(file.name.clone()) && file.is_compared()).collect()
    }

    pub(super) fn check(&self) -> Result<()> {
        ensure!(self.max_bytes <= MAX_FILE_BYTES, "max_bytes is limited to {MAX_FILE_BYTES}");
        ensure!(self.min_bytes <= self.max_bytes, "min_bytes is over max_bytes");
        ensure!(
            self.shape.is_none() || matches!(self.format(), OutputFormat::Png | OutputFormat::Npy),
            "only png and npy files have a shape; remove it, or set `format`"
        );
        Ok(())
    }
}
