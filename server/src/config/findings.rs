//! What is wrong with a configuration that the head can still use.

use std::path::Path;

use anyhow::{Result, bail};

/// A message names this many faults, and counts the others.
const FAULTS_SHOWN: usize = 3;

#[derive(Default)]
pub struct Findings {
    pub warnings: Vec<String>,
    /// A running head refuses an edit that adds a fault. A head with no sounder configuration
    /// starts without the faulty part, so that a stricter check never stops a site.
    pub faults: Vec<String>,
}

impl Findings {
    pub(super) fn ignore(&mut self, path: &Path, why: &str) {
        self.warnings.push(format!("{} is ignored: {why}", path.display()));
    }

    pub(super) fn unless_faulty<T>(&mut self, outcome: Result<T, String>) -> Option<T> {
        outcome.map_err(|fault| self.faults.push(fault)).ok()
    }
}

pub fn summarise_faults(faults: &[String]) -> Option<String> {
    let shown = faults[..faults.len().min(FAULTS_SHOWN)].join(". ");
    match faults.len().saturating_sub(FAULTS_SHOWN) {
        _ if faults.is_empty() => None,
        0 => Some(shown),
        more => Some(format!("{shown}. `rigboot check` lists {more} more")),
    }
}

pub fn require_no_new_faults(mut faults: Vec<String>, known: Vec<String>) -> Result<()> {
    let known = std::collections::HashSet::<_>::from_iter(known);
    faults.retain(|fault| !known.contains(fault));
    match summarise_faults(&faults) {
        Some(summary) => bail!(summary),
        None => Ok(()),
    }
}
