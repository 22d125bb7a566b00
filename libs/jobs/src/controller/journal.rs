//! The verdicts of one job. They are appended to a file, from which a new controller resumes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{File, OpenOptions};
use std::io::{Read, Write};
use std::path::Path;

use anyhow::{Context, Result};
use rigboot_formats::Name;
use rigboot_spool::progress::Tally;
use rigboot_spool::runs::{Files, RunId};
use serde::{Deserialize, Serialize};

use super::JobFailure;

/// All of a job's subtasks may fail, so less is kept of their output than of one run's.
const FAILURE_LOG_BYTES: usize = 2000;

#[derive(Clone, Serialize, Deserialize)]
pub struct AcceptedResult {
    pub node: Name,
    /// The further nodes of a subtask that has several.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub peers: Vec<Name>,
    pub run: RunId,
    pub files: Files,
    /// When the result reached the spool. The first release did not store this.
    pub returned_ms: Option<u64>,
    pub cpu_seconds: f64,
    /// A sentence for each check that the result passed. The first check is that of its form.
    pub checks: Vec<String>,
    /// The other nodes that computed the whole result, and agree with it.
    pub vouchers: Vec<Name>,
    /// What became of the subtask's other runs.
    pub rejected: Vec<String>,
}

impl AcceptedResult {
    /// Returns the nodes that have computed the result together, by rank.
    pub fn nodes(&self) -> impl Iterator<Item = &Name> {
        [&self.node].into_iter().chain(&self.peers)
    }

    fn is_checked(&self) -> bool {
        self.checks.len() > 1
    }
}

#[derive(Serialize, Deserialize)]
pub struct FailedSubtask {
    pub cause: String,
    pub log: String,
}

impl FailedSubtask {
    pub fn new(JobFailure { cause, log }: &JobFailure) -> Self {
        let start = log.ceil_char_boundary(log.len().saturating_sub(FAILURE_LOG_BYTES));
        Self { cause: cause.clone(), log: log[start..].into() }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JournalEntry {
    Accepted(u32, AcceptedResult),
    Failed(u32, FailedSubtask),
    /// The subtask's result no longer stands.
    Revoked(u32),
    /// The cause is `None` if another job caught the node, or if it leaves this job without blame.
    Caught(Name, Option<String>),
    /// None of the node's results may stay unchecked.
    Doubted(Name),
}

pub struct Journal {
    file: File,
    pub accepted: BTreeMap<u32, AcceptedResult>,
    /// The last failure of each subtask that has had no accepted result since.
    pub failed: BTreeMap<u32, FailedSubtask>,
    pub caught: BTreeMap<Name, Option<String>>,
    pub doubted: BTreeSet<Name>,
    /// Subtasks whose results no longer stand.
    pub revoked: Vec<u32>,
}

impl Journal {
    pub fn open(path: &Path) -> Result<Self> {
        let mut file = OpenOptions::new().read(true).append(true).create(true).open(path)?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        // A power cut may have torn the last line.
        bytes.truncate(bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1));
        file.set_len(bytes.len() as u64)?;
        let mut journal = Self {
            file,
            accepted: BTreeMap::new(),
            failed: BTreeMap::new(),
            caught: BTreeMap::new(),
            doubted: BTreeSet::new(),
            revoked: Vec::new(),
        };
        for entry in serde_json::Deserializer::from_slice(&bytes).into_iter() {
            journal.apply(entry.with_context(|| format!("{} is damaged", path.display()))?);
        }
        journal.revoked.clear();
        Ok(journal)
    }

    pub fn append(&mut self, entry: JournalEntry) -> Result<()> {
        let line = serde_json::to_string(&entry)? + "\n";
        self.file.write_all(line.as_bytes()).context("cannot write the job's journal")?;
        self.apply(entry);
        Ok(())
    }

    fn apply(&mut self, entry: JournalEntry) {
        let judged = match entry {
            JournalEntry::Accepted(subtask, accepted) => {
                self.accepted.insert(subtask, accepted);
                self.failed.remove(&subtask);
                subtask..=subtask
            }
            JournalEntry::Failed(subtask, failure) => {
                self.failed.insert(subtask, failure);
                return;
            }
            JournalEntry::Revoked(subtask) => {
                self.revoked.extend(self.accepted.remove(&subtask).map(|_| subtask));
                return;
            }
            JournalEntry::Doubted(node) => {
                self.doubted.insert(node);
                0..=u32::MAX
            }
            JournalEntry::Caught(node, cause) => {
                let known = self.caught.entry(node).or_default();
                *known = known.take().or(cause);
                0..=u32::MAX
            }
        };
        let is_unconfirmed = |_: &u32, result: &mut AcceptedResult| {
            result.vouchers.iter().chain([&result.node]).all(|node| self.caught.contains_key(node))
                || result.peers.iter().any(|node| self.caught.contains_key(node))
                || (!result.is_checked() && self.doubted.contains(&result.node))
        };
        self.revoked
            .extend(self.accepted.extract_if(judged, is_unconfirmed).map(|(subtask, _)| subtask));
    }

    pub fn sync(&self) -> Result<()> {
        Ok(self.file.sync_data()?)
    }

    pub fn tallies(&self) -> BTreeMap<Name, Tally> {
        let mut tallies = BTreeMap::<Name, Tally>::new();
        for result in self.accepted.values() {
            let tally = tallies.entry(result.node.clone()).or_default();
            tally.accepted += 1;
            tally.checked += u32::from(result.is_checked());
            for peer in result.peers.iter().filter(|peer| **peer != result.node) {
                tallies.entry(peer.clone()).or_default().accepted += 1;
            }
        }
        for (node, cause) in self.caught.iter().filter(|(_, cause)| cause.is_some()) {
            tallies.entry(node.clone()).or_default().caught.clone_from(cause);
        }
        tallies
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_catch_revokes_what_only_that_node_has_computed_and_a_torn_line_loses_nothing_else() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("journal");
        let name = |text: &str| text.parse().unwrap();
        let result = |node, vouchers: &[&str]| AcceptedResult {
            node: name(node),
            peers: Vec::new(),
            run: RunId { batch: 1, index: 0 },
            files: Files::new(),
            returned_ms: None,
            cpu_seconds: 0.0,
            checks: Vec::new(),
            vouchers: vouchers.iter().map(|node| name(node)).collect(),
            rejected: Vec::new(),
        };
        let mut journal = Journal::open(&path).unwrap();
        for entry in [
            JournalEntry::Accepted(0, result("a", &[])),
            JournalEntry::Accepted(1, result("a", &["b"])),
            JournalEntry::Accepted(2, result("b", &[])),
            JournalEntry::Caught(name("a"), Some("wrong".into())),
            JournalEntry::Accepted(3, result("a", &[])),
        ] {
            journal.append(entry).unwrap();
        }
        assert_eq!(journal.revoked, [0, 3]);
        journal.file.write_all(b"{\"caught\": [\"b").unwrap();
        Journal::open(&path).unwrap().append(JournalEntry::Accepted(0, result("b", &[]))).unwrap();
        assert!(Journal::open(&path).unwrap().accepted.into_keys().eq([0, 1, 2]));
    }
}
