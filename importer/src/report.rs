//! What became of each thing in the site.

use std::fmt::Display;

use rigboot_formats::text::printable;
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Carried,
    /// Rigboot does this by itself, or in a way that the operator should know.
    Note,
    Left,
}

#[derive(Debug, Serialize)]
pub struct Item {
    pub outcome: Outcome,
    /// A file of the site, with a line where that helps.
    pub source: String,
    pub detail: String,
}

#[derive(Default)]
pub struct Report(Vec<Item>);

impl Report {
    fn add(&mut self, outcome: Outcome, source: impl Display, detail: impl Display) {
        let (source, detail) =
            (printable(&source.to_string(), 300), printable(&detail.to_string(), 1000));
        self.0.push(Item { outcome, source, detail });
    }

    pub fn carried(&mut self, source: impl Display, detail: impl Display) {
        self.add(Outcome::Carried, source, detail);
    }

    pub fn note(&mut self, source: impl Display, detail: impl Display) {
        self.add(Outcome::Note, source, detail);
    }

    pub fn left(&mut self, source: impl Display, detail: impl Display) {
        self.add(Outcome::Left, source, detail);
    }

    /// What needs the operator comes last.
    pub fn into_items(mut self) -> Vec<Item> {
        self.0.sort_by_key(|item| item.outcome);
        self.0
    }
}
