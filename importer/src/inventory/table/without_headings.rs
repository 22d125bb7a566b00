//! Reads a table without headings, such as `/etc/ethers`, in which each cell is known by its form.
//!
//! Each row is read by itself, so that no row's gaps or typing errors change the meaning of another.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use rigboot_formats::text::printable;

use super::grid::{Grid, Row};
use super::layout;
use super::rows::NO_MAC;
use crate::inventory::entry::{Entry, is_absent};
use crate::inventory::{Inventory, Key, Options, dnsmasq, values};

const TITLE: &str = "left out as a title";
const HEAD_THEM: &str = "add a row of headings, or name the columns with --column";

pub fn read(grid: &Grid, options: &Options, into: &mut Inventory) -> Vec<Entry> {
    let mut entries = Vec::new();
    let mut columns = BTreeSet::new();
    let mut name_column = None;
    let mut is_at_top = true;
    for row in grid.rows.iter().filter(|row| !row.is_comment()) {
        // One word with a digit in it may be a node that lacks its MAC.
        let is_name = |cell: &str| cell.contains(char::is_numeric) && !cell.contains(' ');
        let is_lone_name = row.cells().len() == 1 && is_name(row.get(0));
        is_at_top &= !layout::has_values(row) && !is_lone_name;
        if is_at_top {
            into.note(TITLE, row.line, &row.text());
            continue;
        }
        let mut cells = match keys_by_form(row) {
            Ok(cells) => cells,
            Err(error) => {
                into.fault(row.line, error);
                continue;
            }
        };
        cells.retain(|(key, _)| !options.chooses(*key));
        // In `/etc/ethers` any number of tabs may part two cells, so there the column says nothing.
        if let Some(&(_, column)) = cells.iter().find(|(key, _)| *key == Key::Name)
            && *name_column.get_or_insert(column) != column
            && !grid.is_aligned_text
            && !grid.has_tabs
        {
            into.fault(
                row.line,
                format!("the name stands in another column than above; {HEAD_THEM}"),
            );
            continue;
        }
        columns.extend(cells.iter().map(|&(key, column)| (key, column)));
        entries.push(Entry::new(row.line, cells.iter().map(|&(key, own)| (key, row.get(own)))));
    }
    let describe = |column| format!("column {}, which has no heading", column + 1);
    into.sources = columns.into_iter().map(|(key, column)| (key, describe(column))).collect();
    entries
}

fn keys_by_form(row: &Row) -> Result<Vec<(Key, usize)>> {
    let mut keys = Vec::<(Key, usize)>::new();
    let cells = row.cells().take_while(|(column, cell)| *column == 0 || !cell.starts_with("# "));
    let has_mac = row.has_mac();
    for (column, cell) in cells.filter(|(_, cell)| !is_absent(cell)) {
        let shown = || printable(cell, 40);
        // A mistyped MAC or address is taken as one, so that its error says what is wrong.
        let key = if cell.split_once('.').is_some_and(|(start, rest)| {
            start.len() <= 3 && start.parse::<u8>().is_ok() && rest.contains('.')
        }) {
            Key::Address
        } else if values::count_macs(cell) == 1 || (!has_mac && values::resembles_mac(cell)) {
            Key::Mac
        } else if cell.parse::<u64>().is_err() && (dnsmasq::is_option(cell) || cell == "ignore") {
            bail!(
                "\"{}\" may be meant for dnsmasq; put `dhcp-host=` before each line, or {HEAD_THEM}",
                shown()
            );
        } else if cell.parse::<u64>().is_err() && !cell.contains(' ') {
            Key::Name
        } else {
            bail!("nothing says what \"{}\" is; {HEAD_THEM}", shown());
        };
        if let Some((_, other)) = keys.iter().find(|(own, _)| *own == key) {
            let other = printable(row.get(*other), 40);
            bail!("both \"{other}\" and \"{}\" may be the node's {key}; {HEAD_THEM}", shown());
        }
        keys.push((key, column));
    }
    ensure!(keys.iter().any(|(key, _)| *key == Key::Mac), NO_MAC);
    Ok(keys)
}
