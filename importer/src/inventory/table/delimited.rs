//! Splits text into a table, at the separator that fits it best.

use anyhow::{Result, ensure};
use rigboot_formats::text::TextFile;

use super::grid::{Grid, TOP_ROWS, clean};
use super::headings;
use crate::inventory::values;

#[derive(Clone, Copy)]
enum Separator {
    Character(u8, &'static str),
    /// Two spaces or a tab part the columns, so a heading may have two words.
    WideSpace,
    AnySpace,
}

/// Where several fit equally well, the earliest is taken.
const SEPARATORS: [Separator; 6] = [
    Separator::Character(b',', "commas"),
    Separator::Character(b';', "semicolons"),
    Separator::Character(b'\t', "tabs"),
    Separator::Character(b'|', "`|`"),
    Separator::WideSpace,
    Separator::AnySpace,
];

pub fn read(file: &TextFile) -> Result<Grid> {
    let fit = |separator: &Separator| {
        let mut top = Grid::default();
        // A wrong separator may run into a limit. With the right one, the error comes again below.
        let _ = split(file, *separator, TOP_ROWS + 1, &mut top);
        std::cmp::Reverse(fit_of(&top))
    };
    let separator = SEPARATORS.into_iter().min_by_key(fit).unwrap_or(SEPARATORS[0]);
    let name = if let Separator::Character(_, name) = separator { name } else { "spaces" };
    let mut grid = Grid::new(format!("a table with {name} between its columns"));
    split(file, separator, usize::MAX, &mut grid)?;
    Ok(grid)
}

/// A row of headings counts for most, and then the MACs and addresses that stand in cells of their
/// own. Spaces also part the words of headings and notes, so for them only the values count.
fn fit_of(top: &Grid) -> (usize, usize, usize) {
    let cells = top.rows.iter().flat_map(|row| row.cells());
    let values = cells.map(|(_, cell)| values::count_macs(cell) + values::count_addresses(cell));
    let headings = top.rows.iter().filter(|_| !top.is_aligned_text).map(headings::count_known);
    let headings = headings.max().unwrap_or(0);
    (if headings > 1 { headings } else { 0 }, values.sum(), headings)
}

fn split(file: &TextFile, separator: Separator, most_rows: usize, grid: &mut Grid) -> Result<()> {
    match separator {
        Separator::Character(byte, _) => split_csv(file, byte, most_rows, grid),
        Separator::WideSpace => split_aligned(file, true, most_rows, grid),
        Separator::AnySpace => split_aligned(file, false, most_rows, grid),
    }
}

fn add_row<'a>(grid: &mut Grid, line: usize, cells: impl Iterator<Item = &'a str>) -> Result<()> {
    let mut width = 0;
    for cell in cells {
        if !cell.is_empty() {
            grid.push(line, width, cell)?;
        }
        width += 1;
    }
    if let Some(row) = grid.rows.last_mut().filter(|row| row.line == line) {
        row.width = width;
    }
    Ok(())
}

/// `wwctl` and Markdown put a line of dashes below the headings.
fn is_rule(text: &str) -> bool {
    text.contains("---") && text.chars().all(|letter| "-=+:|,; \t".contains(letter))
}

fn split_aligned(file: &TextFile, is_wide: bool, most_rows: usize, grid: &mut Grid) -> Result<()> {
    grid.is_aligned_text = true;
    for (line, text) in (1..).zip(file.text.lines().map(str::trim)) {
        if grid.rows.len() >= most_rows {
            break;
        }
        let added = if is_rule(text) {
            Ok(())
        } else if text.starts_with('#') {
            add_row(grid, line, [text].into_iter())
        } else {
            let text = [" #", "\t#"].iter().fold(text, |text, start| {
                text.split_once(start).map_or(text, |(before_comment, _)| before_comment)
            });
            let parts = text.split("  ").flat_map(|part| {
                part.split(|letter: char| letter == '\t' || (!is_wide && letter.is_whitespace()))
            });
            add_row(grid, line, parts.filter(|part| !part.trim().is_empty()))
        };
        added.map_err(|error| file.error_on_line(line, error))?;
    }
    Ok(())
}

fn split_csv(file: &TextFile, separator: u8, most_rows: usize, grid: &mut Grid) -> Result<()> {
    grid.has_tabs = separator == b'\t';
    let mut reader = csv::ReaderBuilder::new()
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .from_reader(file.text.as_bytes());
    let mut record = csv::StringRecord::new();
    while grid.rows.len() < most_rows && reader.read_record(&mut record)? {
        // A record's position lies before any empty lines above it.
        let (line, start) = record.position().map_or((1, 0), |own| (own.line(), own.byte()));
        let rest = file.text.as_bytes().iter().skip(start as usize);
        let line = line as usize + rest.take_while(|&&byte| byte == b'\n').count();
        if !is_rule(record.as_slice()) {
            (record.iter().try_for_each(|cell| check_quotes(cell, separator.into(), &file.text)))
                .and_then(|()| add_row(grid, line, record.iter()))
                .map_err(|error| file.error_on_line(line, error))?;
        }
    }
    Ok(())
}

/// A quotation mark that is not closed makes one cell of the rows below it.
fn check_quotes(cell: &str, separator: char, whole_text: &str) -> Result<()> {
    let mut later_lines = cell.lines().skip(1).filter(|line| line.contains(separator)).peekable();
    // A second stray mark may close the first.
    let has_mac = |line: &str| line.split(separator).any(|cell| values::is_mac(clean(cell)));
    let hides_rows =
        later_lines.peek().is_some() && (whole_text.ends_with(cell) || later_lines.any(has_mac));
    ensure!(
        !hides_rows || values::count_macs(cell) > 0,
        "a quotation mark is not closed, so it hides the rows below; close it, or delete it"
    );
    Ok(())
}
