//! What became of each thing in the site.

use std::fmt::Display;

use rigboot_formats::text::printable;
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ImportOutcome {
    Carried,
    /// Rigboot does this by itself, or in a way that the operator should know.
    Note,
    Left,
}

#[derive(Debug, Serialize)]
pub struct ImportItem {
    pub outcome: ImportOutcome,
    /// A file of the site, with a line where that helps.
    pub source: String,
    pub detail: String,
}

#[derive(Default)]
pub struct ImportReport(Vec<ImportItem>);

impl ImportReport {
    fn add(&mut self, outcome: ImportOutcome, source: impl Display, detail: impl Display) {
        let source = printable(&source.to_string(), 300);
        let detail = printable(&detail.to_string(), 1000);
        self.0.push(ImportItem { outcome, source, detail });
    }

    pub fn carried(&mut self, source: impl Display, detail: impl Display) {
        self.add(ImportOutcome::Carried, source, detail);
    }

    pub fn note(&mut self, source: impl Display, detail: impl Display) {
        self.add(ImportOutcome::Note, source, detail);
    }

    pub fn left(&mut self, source: impl Display, detail: impl Display) {
        self.add(ImportOutcome::Left, source, detail);
    }

    /// Returns the items, with those that need the operator's attention last.
    pub fn into_items(mut self) -> Vec<ImportItem> {
        self.0.sort_by_key(|item| item.outcome);
        self.0
    }
}
