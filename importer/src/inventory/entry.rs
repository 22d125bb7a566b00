//! What a file says about one NIC, before any of it is checked.

use anyhow::Result;
use rigboot_formats::text::TextFile;

use super::{Key, limits};

/// What stands in a file for "no value". Warewulf prints `--` and `<nil>`, and pandas `NaN`.
const PLACEHOLDERS: [&str; 9] =
    ["-", "--", "\u{2013}", "\u{2014}", "n/a", "<nil>", "null", "none", "nan"];

#[derive(Default)]
pub struct Entry {
    pub line: usize,
    /// Entries that have the same text here are the NICs of one machine.
    pub machine: Option<String>,
    /// This is what the file calls the NIC.
    pub interface: String,
    /// The file marks this NIC as the machine's main one.
    pub is_primary: bool,
    values: [Box<str>; Key::ALL.len()],
}

impl Entry {
    pub fn new<'a>(line: usize, values: impl IntoIterator<Item = (Key, &'a str)>) -> Self {
        let mut entry = Self { line, ..Self::default() };
        values.into_iter().for_each(|(key, text)| entry.set(key, text));
        entry
    }

    pub fn of_machine(self, machine: &str, interface: &str) -> Self {
        let machine = Some(cut(machine).to_lowercase());
        Self { machine, interface: cut(interface).into(), ..self }
    }

    /// An absent value is empty.
    pub fn get(&self, key: Key) -> &str {
        &self.values[key as usize]
    }

    pub fn set(&mut self, key: Key, text: &str) {
        self.values[key as usize] = if is_absent(text) { "" } else { cut(text.trim()) }.into();
    }

    pub fn is_empty(&self) -> bool {
        self.values.iter().all(|text| text.is_empty())
    }

    /// Refuses the file when it has too many entries.
    pub fn add_to(self, entries: &mut Vec<Self>, file: &TextFile) -> Result<()> {
        if entries.len() == limits::MAX_ROWS {
            return Err(file.error_on_line(self.line, limits::exceeded(limits::MAX_ROWS, "NICs")));
        }
        entries.push(self);
        Ok(())
    }
}

/// A file can give one long text to many entries. What is kept of it is still too long to pass.
fn cut(text: &str) -> &str {
    text.char_indices().nth(limits::MAX_VALUE_CHARS + 1).map_or(text, |(end, _)| &text[..end])
}

pub fn is_absent(text: &str) -> bool {
    let text = text.trim();
    text.is_empty() || PLACEHOLDERS.iter().any(|word| word.eq_ignore_ascii_case(text))
}
