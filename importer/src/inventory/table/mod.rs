//! Reads an inventory that is a table: CSV, text in aligned columns, or a workbook.

mod delimited;
mod grid;
mod headings;
mod layout;
mod rows;
mod without_headings;
mod workbook;

use std::path::Path;

use anyhow::Result;
use grid::Grid;
use layout::Layout;
use rigboot_formats::text::{TextFile, printable};
pub use workbook::is_workbook;

use super::entry::Entry;
use super::{Inventory, Options};

pub fn read_text(file: &TextFile, options: &Options, into: &mut Inventory) -> Result<Vec<Entry>> {
    read(&file.path, &delimited::read(file)?, options, into)
}

pub fn read_workbook(
    path: &Path,
    bytes: &[u8],
    options: &Options,
    into: &mut Inventory,
) -> Result<Vec<Entry>> {
    let grid = workbook::read(bytes, options.sheet.as_deref());
    read(path, &grid.map_err(|error| in_file(path, &error))?, options, into)
}

fn read(path: &Path, grid: &Grid, options: &Options, into: &mut Inventory) -> Result<Vec<Entry>> {
    let layout = Layout::find(grid, options).map_err(|error| in_file(path, &error))?;
    into.format.clone_from(&grid.format);
    Ok(if layout.columns.is_empty() {
        without_headings::read(grid, options, into)
    } else {
        rows::read(grid, &layout, into)
    })
}

/// The error may quote the file, so it is made safe for a terminal.
fn in_file(path: &Path, error: &anyhow::Error) -> anyhow::Error {
    let message = printable(&format!("{error:#}"), 600);
    anyhow::anyhow!("{}: {message}", path.display())
}
