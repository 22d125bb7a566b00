//! Reads a list of nodes from a spreadsheet, another tool's export or a DHCP server's settings.
//!
//! Each format's reader only finds the text of the values, as one [`entry::Entry`] for each NIC.
//! [`nodes`] checks that text and joins the NICs of one machine, in the same way for all formats.

mod bmc;
mod dhcpd;
mod dnsmasq;
mod document;
mod entry;
mod limits;
mod nodes;
mod options;
mod table;
#[cfg(test)]
mod tests;
mod tinkerbell;
mod values;
mod warewulf;
mod xcat;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use entry::Entry;
pub use nodes::Node;
pub use options::{ColumnChoice, Key, Options};
use rigboot_formats::text::{TextFile, printable};

/// What a file lists, and how it was understood.
#[derive(Debug, Default)]
pub struct Inventory {
    /// This is the file's format, in words that can follow "read as".
    pub format: String,
    /// Each key comes with the column or field that its values were taken from.
    pub sources: Vec<(Key, String)>,
    pub ignored_columns: Vec<String>,
    pub nodes: Vec<Node>,
    /// Each error comes with its line.
    pub faults: Vec<(usize, String)>,
    pub unlisted_faults: usize,
    /// Each note comes with the lines that it applies to, and a word on what stands there.
    pub notes: BTreeMap<&'static str, Vec<(usize, String)>>,
}

/// A format other than a table.
struct Format {
    name: &'static str,
    sources: &'static [(Key, &'static str)],
    is_format_of: fn(&TextFile) -> bool,
    read: fn(&TextFile, &mut Inventory) -> Result<Vec<Entry>>,
}

/// YAML comes first, because its strings may hold whole files of the other formats.
const FORMATS: [Format; 5] =
    [tinkerbell::FORMAT, warewulf::FORMAT, xcat::FORMAT, dnsmasq::FORMAT, dhcpd::FORMAT];

impl Inventory {
    pub fn parse(path: &Path, bytes: &[u8], options: &Options) -> Result<Self> {
        let mut inventory = Self::default();
        let entries = if table::is_workbook(bytes) {
            table::read_workbook(path, bytes, options, &mut inventory)?
        } else {
            // The letters of a Windows code page decode as U+FFFD. That does no harm in titles and
            // notes, and it is refused in the imported values.
            inventory.read_text(&TextFile::decode_lossy(path, bytes)?, options)?
        };
        inventory.nodes = nodes::from_entries(entries, options, &mut inventory);
        ensure!(
            inventory.nodes.len() <= limits::MAX_NODES,
            "{}: {}",
            path.display(),
            limits::exceeded(limits::MAX_NODES, "nodes")
        );
        Ok(inventory)
    }

    fn read_text(&mut self, file: &TextFile, options: &Options) -> Result<Vec<Entry>> {
        let path = file.path.display();
        ensure!(options.sheet.is_none(), "{path}: this is not a workbook; leave out --sheet");
        if file.text.lines().nth(limits::MAX_LINES).is_some() {
            bail!("{path}: {}", limits::exceeded(limits::MAX_LINES, "lines"));
        }
        let Some(format) = FORMATS.iter().find(|format| (format.is_format_of)(file)) else {
            ensure!(
                !document::is_named_as_one(file),
                "{path}: this holds neither Warewulf's nodes nor Tinkerbell's hardware; \
                 save other lists as CSV"
            );
            return table::read_text(file, options, self);
        };
        if options.columns.iter().any(|choice| choice.column.is_some()) {
            bail!("{path}: {} has no columns; leave out --column", format.name);
        }
        self.format = format.name.into();
        let sources = format.sources.iter().filter(|(key, _)| !options.chooses(*key));
        self.sources = sources.map(|&(key, field)| (key, field.into())).collect();
        let mut entries = (format.read)(file, self)?;
        for entry in &mut entries {
            options.columns.iter().for_each(|choice| entry.set(choice.key, ""));
        }
        Ok(entries)
    }

    /// The message may quote the file, so it is made safe for a terminal.
    pub fn fault(&mut self, line: usize, message: impl Display) {
        if self.faults.len() < limits::MAX_FAULTS {
            self.faults.push((line, printable(&format!("{message:#}"), 400)));
        } else {
            self.unlisted_faults += 1;
        }
    }

    fn note(&mut self, note: &'static str, line: usize, subject: &str) {
        self.notes.entry(note).or_default().push((line, printable(subject, 100)));
    }
}
