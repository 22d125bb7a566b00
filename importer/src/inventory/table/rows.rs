//! Turns the rows of a table into entries, once its columns are known.

use std::collections::{BTreeSet, HashSet};

use anyhow::{Result, bail, ensure};
use rigboot_formats::text::printable;

use super::grid::{Grid, Row};
use super::headings;
use super::layout::Layout;
use crate::inventory::entry::{Entry, is_absent};
use crate::inventory::{Inventory, Key, bmc, nodes, values};

const UNKNOWN_HEADINGS: &str = "taken as the headings";
const COMMENT: &str = "left out as a comment";
const DISABLED: &str = "left out as disabled";
const MAYBE_BMC: &str =
    "left out, because it may be a BMC; if it is not, add a column \"Management only\" with False";
pub const NO_MAC: &str = "this row has no MAC; fill it in, or delete the row";

pub fn read(grid: &Grid, layout: &Layout<'_>, into: &mut Inventory) -> Vec<Entry> {
    describe_columns(grid, layout, into);
    if let Some(row) = layout.headings.filter(|row| headings::count_known(row) == 0) {
        into.note(UNKNOWN_HEADINGS, row.line, &row.text());
    }
    let marks = Marks::find(layout);
    let bmc_columns = layout.bmc_columns();
    let mut seen_nics = HashSet::new();
    let mut entries = Vec::new();
    // In a column that is not imported, `#12` may be a label.
    let is_comment = |row: &Row| row.is_comment() && (layout.is_taken(0) || row.cells().len() == 1);
    let repeats_headings =
        |row: &Row| layout.headings.is_some_and(|own| own.cells().eq(row.cells()));
    let has_plain_rows = grid.rows.iter().any(|row| row.has_mac() && !row.get(0).starts_with('#'));
    let mut has_seen_a_name = false;
    for row in grid.rows.iter().filter(|row| !repeats_headings(row)) {
        if is_comment(row) {
            if row.cells().any(|(_, cell)| values::count_macs(cell.trim_start_matches('#')) > 0) {
                into.note(COMMENT, row.line, &row.text());
            }
            continue;
        }
        let is_above = layout.headings.is_some_and(|headings| row.line < headings.line);
        let mut entry = read_row(row, layout);
        if is_above && values::count_macs(entry.get(Key::Mac)) > 0 {
            into.fault(row.line, "this node stands above the headings; move it below them");
        }
        if is_above || entry.is_empty() {
            continue;
        }
        let name = entry.get(Key::Name).to_owned();
        let interface = layout.interface.map_or("", |column| row.get(column));
        has_seen_a_name |= !name.is_empty();
        if !layout.is_taken(0) && row.get(0).starts_with('#') && has_plain_rows {
            into.fault(row.line, "this row may be a comment; remove its `#`, or delete the row");
        } else if let Err(error) = check_width(row, grid, layout) {
            into.fault(row.line, error);
        } else if let Some(reason) = marks.reason_to_leave_out(row, interface) {
            into.note(reason, row.line, format!("{name} {interface}").trim());
        } else if let Some(key) = shared_with_bmc(&entry, row, &bmc_columns) {
            into.fault(row.line, format!("this row gives the node its BMC's {key}; correct one"));
        } else if entry.get(Key::Mac).is_empty() && layout.has(Key::Mac) && !layout.is_export {
            into.fault(row.line, NO_MAC);
        } else if name.is_empty() && !interface.is_empty() && has_seen_a_name {
            into.fault(row.line, "this NIC may belong to the node above; fill in its node's name");
        } else if name.is_empty()
            || interface.is_empty()
            // With the same interface twice, these are two machines that have one name.
            || !(layout.is_export || seen_nics.insert((name.to_lowercase(), interface)))
        {
            entry.interface = interface.into();
            entries.push(entry);
        } else {
            entries.push(entry.of_machine(&name, interface));
        }
    }
    entries
}

fn describe_columns(grid: &Grid, layout: &Layout<'_>, into: &mut Inventory) {
    into.sources = layout.columns.iter().map(|&(key, own)| (key, layout.describe(own))).collect();
    let first_line = layout.headings.map_or(0, |row| row.line);
    let rows = grid.rows.iter().filter(|row| row.line >= first_line);
    let rows = rows.filter(|row| row.line == first_line || !row.is_comment());
    let filled = BTreeSet::from_iter(rows.flat_map(Row::cells).map(|(column, _)| column));
    let ignored = filled.into_iter().filter(|column| !layout.is_taken(*column));
    into.ignored_columns = Vec::from_iter(ignored.map(|column| match layout.heading(column) {
        "" => layout.describe(column),
        heading => printable(heading, 40),
    }));
}

fn read_row(row: &Row, layout: &Layout<'_>) -> Entry {
    let cells = layout.columns.iter().map(|&(key, column)| (key, row.get(column)));
    let macs = cells.clone().filter(|(key, cell)| *key == Key::Mac && !is_absent(cell));
    let macs = Vec::from_iter(macs.map(|(_, cell)| cell)).join("|");
    Entry::new(row.line, cells.chain([(Key::Mac, &*macs)]))
}

fn shared_with_bmc(entry: &Entry, row: &Row, bmc_columns: &[usize]) -> Option<Key> {
    let cells = row.cells().filter(|(column, _)| bmc_columns.binary_search(column).is_ok());
    let is_shared = |key: &Key| {
        let own = entry.get(*key);
        let is_value = || values::count_macs(own) + values::count_addresses(own) > 0;
        cells.clone().any(|(_, cell)| cell.eq_ignore_ascii_case(own)) && is_value()
    };
    [Key::Mac, Key::Address].into_iter().find(is_shared)
}

/// A cell too many or too few moves others, such as a BMC's address, under the wrong heading.
fn check_width(row: &Row, grid: &Grid, layout: &Layout<'_>) -> Result<()> {
    let Some(width) = layout.headings.map(|own| own.width).filter(|width| *width > 0) else {
        return Ok(());
    };
    // Cells may be missing at the end, as long as all that remain are imported and so checked.
    let is_all_checked = || (0..width).all(|column| layout.is_taken(column));
    ensure!(
        !grid.is_aligned_text || row.width >= width || is_all_checked(),
        "this row has {} cells for {width} headings; write `-` in each empty cell",
        row.width
    );
    let surplus = row.cells().find(|(column, _)| *column >= width && !layout.is_taken(*column));
    if let Some((_, cell)) = surplus.filter(|(_, cell)| !cell.starts_with('#')) {
        bail!(
            "\"{}\" stands beyond the last heading; add a heading for it, \
             or put quotation marks around any cell that holds a separator",
            printable(cell, 40)
        );
    }
    Ok(())
}

/// The columns that mark a row as something other than a node's Ethernet NIC.
struct Marks {
    management_only: Option<usize>,
    enabled: Option<usize>,
    disable: Option<usize>,
    kinds: Vec<usize>,
    lists_interfaces: bool,
}

impl Marks {
    fn find(layout: &Layout<'_>) -> Self {
        let in_export = |name| layout.column_headed(&[name]).filter(|_| layout.is_export);
        let kinds = [
            "type",
            "role",
            "label",
            "description",
            "port",
            "porttype",
            "nictype",
            "kind",
            "purpose",
            "function",
        ];
        Self {
            management_only: layout.column_headed(&["managementonly", "mgmtonly"]),
            enabled: in_export("enabled"),
            disable: in_export("disable"),
            kinds: kinds.iter().filter_map(|name| layout.column_headed(&[name])).collect(),
            // Warewulf and xCAT keep their BMCs apart, whatever their networks are called.
            lists_interfaces: layout.column_headed(&["netname", "hwaddr", "disable"]).is_none(),
        }
    }

    fn reason_to_leave_out(&self, row: &Row, interface: &str) -> Option<&'static str> {
        let truth = |column: Option<usize>| match row.get(column?).to_lowercase().as_str() {
            "true" | "yes" | "1" | "wahr" | "vrai" | "✔" | "✓" | "x" => Some(true),
            "false" | "no" | "0" | "falsch" | "faux" | "✘" | "" => Some(false),
            _ => None,
        };
        let mut kinds = self.kinds.iter().map(|column| row.get(*column));
        // NetBox writes a type such as "HDR (50 Gbps)" or "infiniband-hdr".
        let is_infiniband = |kind: &str| {
            let speeds = ["SDR (", "DDR (", "QDR (", "FDR", "EDR (", "HDR (", "NDR (", "XDR ("];
            kind.to_lowercase().starts_with("infiniband")
                || (kind.ends_with("Gbps)") && speeds.iter().any(|own| kind.starts_with(own)))
        };
        let management_only = truth(self.management_only);
        if management_only == Some(true) || kinds.clone().any(bmc::is_all_of) {
            Some(bmc::LEFT_OUT)
        } else if management_only.is_none()
            && (self.management_only.is_some()
                || (self.lists_interfaces && bmc::may_be_meant_by(interface)))
        {
            Some(MAYBE_BMC)
        } else if !interface.is_empty() && kinds.any(is_infiniband) {
            Some(nodes::INFINIBAND)
        } else {
            let is_off = truth(self.enabled) == Some(false) || truth(self.disable) == Some(true);
            is_off.then_some(DISABLED)
        }
    }
}
