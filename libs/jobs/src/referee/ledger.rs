//! The verdicts of one job. They are appended to a journal, from which a new referee goes on.

use std::collections::BTreeMap;
use std::fs::{File, OpenOptions};
use std::io::{Read, Write};
use std::path::Path;

use anyhow::{Context, Result};
use rigboot_formats::Name;
use rigboot_spool::progress::Tally;
use rigboot_spool::runs::{Files, RunId};
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub struct Accepted {
    pub node: Name,
    pub run: RunId,
    pub files: Files,
    pub cpu_seconds: f64,
    /// A sentence for each check that it passed, of which the first is that of its form.
    pub checks: Vec<String>,
    /// Others that computed all of it, and agree.
    pub vouchers: Vec<Name>,
    /// What became of the subtask's other runs.
    pub rejected: Vec<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    Accepted(u32, Accepted),
    /// Without a cause if another job has caught it.
    Caught(Name, Option<String>),
}

pub struct Ledger {
    journal: File,
    pub accepted: BTreeMap<u32, Accepted>,
    pub caught: BTreeMap<Name, Option<String>>,
    /// Subtasks whose results no longer stand.
    pub revoked: Vec<u32>,
}

impl Ledger {
    pub fn open(path: &Path) -> Result<Self> {
        let mut journal = OpenOptions::new().read(true).append(true).create(true).open(path)?;
        let mut bytes = Vec::new();
        journal.read_to_end(&mut bytes)?;
        // A power cut may have torn the last line.
        bytes.truncate(bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1));
        journal.set_len(bytes.len() as u64)?;
        let (accepted, caught, revoked) = Default::default();
        let mut ledger = Self { journal, accepted, caught, revoked };
        for entry in serde_json::Deserializer::from_slice(&bytes).into_iter() {
            ledger.apply(entry.with_context(|| format!("{} is damaged", path.display()))?);
        }
        ledger.revoked.clear();
        Ok(ledger)
    }

    pub fn enter(&mut self, entry: Entry) -> Result<()> {
        let line = serde_json::to_string(&entry)? + "\n";
        self.journal.write_all(line.as_bytes()).context("cannot write the job's journal")?;
        self.apply(entry);
        Ok(())
    }

    fn apply(&mut self, entry: Entry) {
        let judged = match entry {
            Entry::Accepted(subtask, accepted) => {
                self.accepted.insert(subtask, accepted);
                subtask..=subtask
            }
            Entry::Caught(node, cause) => {
                let known = self.caught.entry(node).or_default();
                *known = known.take().or(cause);
                0..=u32::MAX
            }
        };
        let has_no_witness = |_: &u32, result: &mut Accepted| {
            result.vouchers.iter().chain([&result.node]).all(|node| self.caught.contains_key(node))
        };
        self.revoked
            .extend(self.accepted.extract_if(judged, has_no_witness).map(|(subtask, _)| subtask));
    }

    pub fn sync(&self) -> Result<()> {
        Ok(self.journal.sync_data()?)
    }

    pub fn tallies(&self) -> BTreeMap<Name, Tally> {
        let mut tallies = BTreeMap::<Name, Tally>::new();
        for result in self.accepted.values() {
            let tally = tallies.entry(result.node.clone()).or_default();
            tally.accepted += 1;
            tally.checked += u32::from(result.checks.len() > 1);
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
        let (path, name) = (directory.path().join("journal"), |text: &str| text.parse().unwrap());
        let result = |node, vouchers: &[&str]| Accepted {
            node: name(node),
            run: RunId { batch: 1, index: 0 },
            files: Files::new(),
            cpu_seconds: 0.0,
            checks: Vec::new(),
            vouchers: vouchers.iter().map(|voucher| name(voucher)).collect(),
            rejected: Vec::new(),
        };
        let mut ledger = Ledger::open(&path).unwrap();
        for entry in [
            Entry::Accepted(0, result("a", &[])),
            Entry::Accepted(1, result("a", &["b"])),
            Entry::Accepted(2, result("b", &[])),
            Entry::Caught(name("a"), Some("wrong".into())),
            Entry::Accepted(3, result("a", &[])),
        ] {
            ledger.enter(entry).unwrap();
        }
        assert_eq!(ledger.revoked, [0, 3]);
        ledger.journal.write_all(b"{\"caught\": [\"b").unwrap();
        Ledger::open(&path).unwrap().enter(Entry::Accepted(0, result("b", &[]))).unwrap();
        assert!(Ledger::open(&path).unwrap().accepted.into_keys().eq([0, 1, 2]));
    }
}
