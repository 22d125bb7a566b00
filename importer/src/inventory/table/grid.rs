//! The filled cells of a table, whatever file they came from.

use anyhow::{Result, ensure};
use rigboot_formats::text::MAX_TEXT_BYTES;

use crate::inventory::{limits, values};

/// The headings stand within this many filled rows of the top.
pub const TOP_ROWS: usize = 20;

#[derive(Default)]
pub struct Grid {
    /// This is the file's format, in words that can follow "read as".
    pub format: String,
    pub rows: Vec<Row>,
    /// Spaces part the columns, so an empty cell moves the later ones to the left.
    pub is_aligned_text: bool,
    pub has_tabs: bool,
    cells: usize,
    text_bytes: usize,
}

pub struct Row {
    pub line: usize,
    /// In CSV, this is the number of cells with the empty ones. In a workbook no cell can slip
    /// into another column, so there it is 0.
    pub width: usize,
    /// Only filled cells are kept, in the order of their columns, so a wide row costs nothing.
    cells: Vec<(usize, Box<str>)>,
}

impl Row {
    pub fn cells(&self) -> impl ExactSizeIterator<Item = (usize, &str)> + Clone {
        self.cells.iter().map(|(column, text)| (*column, &**text))
    }

    pub fn get(&self, column: usize) -> &str {
        let place = self.cells.binary_search_by_key(&column, |(own, _)| *own);
        place.map_or("", |place| &self.cells[place].1)
    }

    pub fn text(&self) -> String {
        Vec::from_iter(self.cells().map(|(_, cell)| cell)).join(" ")
    }

    pub fn has_mac(&self) -> bool {
        self.cells().any(|(_, cell)| values::count_macs(cell) > 0)
    }

    pub fn has_mac_or_address(&self) -> bool {
        self.has_mac() || self.cells().any(|(_, cell)| values::count_addresses(cell) > 0)
    }

    /// A formula that failed leaves `#N/A`, `#REF!` or `#NAME?`, in the spreadsheet's language.
    pub fn is_comment(&self) -> bool {
        // In a Windows code page, the first letter of `#ÜBERLAUF!` does not decode.
        let is_capital =
            |letter: char| letter.is_uppercase() || letter == char::REPLACEMENT_CHARACTER;
        let is_error = |word: &str| {
            word.starts_with(is_capital)
                && word.chars().all(|letter| is_capital(letter) || "/!?.0".contains(letter))
        };
        self.get(0).strip_prefix('#').is_some_and(|rest| !is_error(rest))
    }
}

/// Takes off what keeps a spreadsheet from reading a text as a number or a formula.
pub fn clean(cell: &str) -> &str {
    let blank = |character: char| {
        character.is_whitespace() || ['\u{200b}', '\u{feff}'].contains(&character)
    };
    let cell = cell.trim_matches(blank);
    let quoted = [("=\"", '"'), ("\"", '"'), ("'", '\''), ("\u{201c}", '\u{201d}')]
        .iter()
        .find_map(|(start, end)| cell.strip_prefix(start)?.strip_suffix(*end));
    quoted.unwrap_or(cell.strip_prefix('\'').unwrap_or(cell)).trim_matches(blank)
}

impl Grid {
    pub fn new(format: String) -> Self {
        Self { format, ..Self::default() }
    }

    pub fn top(&self) -> &[Row] {
        &self.rows[..self.rows.len().min(TOP_ROWS)]
    }

    /// Adds a cell to the last row, or to a new one. Refuses it past any limit.
    pub fn push(&mut self, line: usize, column: usize, text: &str) -> Result<()> {
        self.count(text)?;
        let text = clean(text);
        if text.is_empty() {
            return Ok(());
        }
        ensure!(column < limits::MAX_COLUMNS, limits::exceeded(limits::MAX_COLUMNS, "columns"));
        let cell = (column, text.into());
        match self.rows.last_mut() {
            Some(row)
                if row.line == line && row.cells.last().is_some_and(|(own, _)| *own < column) =>
            {
                row.cells.push(cell);
            }
            last => {
                ensure!(last.is_none_or(|row| row.line < line), "the cells are out of order");
                ensure!(
                    self.rows.len() < limits::MAX_ROWS,
                    limits::exceeded(limits::MAX_ROWS, "rows")
                );
                self.rows.push(Row { line, width: 0, cells: vec![cell] });
            }
        }
        Ok(())
    }

    /// Gives the text of a merged cell to the other filled rows that it spans.
    pub fn fill_down(&mut self, column: usize, first_line: usize, last_line: usize) -> Result<()> {
        let Ok(first) = self.rows.binary_search_by_key(&first_line, |row| row.line) else {
            return Ok(());
        };
        let text = Box::<str>::from(self.rows[first].get(column));
        if text.is_empty() {
            return Ok(());
        }
        self.count(&text)?;
        for place in first + 1..self.rows.partition_point(|row| row.line <= last_line) {
            self.count(&text)?;
            let cells = &mut self.rows[place].cells;
            if let Err(index) = cells.binary_search_by_key(&column, |(own, _)| *own) {
                cells.insert(index, (column, text.clone()));
            }
        }
        Ok(())
    }

    /// A workbook can use one long text in many cells.
    fn count(&mut self, text: &str) -> Result<()> {
        self.cells += 1;
        self.text_bytes += text.len();
        let most_bytes = MAX_TEXT_BYTES as usize;
        ensure!(
            text.chars().count() <= limits::MAX_CELL_CHARS,
            "a cell is longer than the limit of {} characters; \
             shorten it, or look for a quotation mark that is not closed",
            limits::MAX_CELL_CHARS
        );
        ensure!(self.cells <= limits::MAX_CELLS, limits::exceeded(limits::MAX_CELLS, "cells"));
        ensure!(self.text_bytes <= most_bytes, limits::exceeded(most_bytes, "bytes of text"));
        Ok(())
    }
}
