//! Decides which row has the headings, and which column holds what.

use anyhow::{Context, Result, bail, ensure};
use rigboot_formats::text::printable;

use super::grid::{Grid, Row};
use super::headings::{self, fold};
use crate::inventory::limits::MAX_MAC_COLUMNS;
use crate::inventory::{ColumnChoice, Key, Options, bmc, values};

/// Under one of these headings, a table names the NIC that a row describes.
const INTERFACE_HEADINGS: [&str; 7] =
    ["interface", "interfacename", "iface", "nic", "netname", "network", "netdev"];

#[derive(Default)]
pub struct Layout<'a> {
    pub headings: Option<&'a Row>,
    /// Without any, each cell is known by its form.
    pub columns: Vec<(Key, usize)>,
    /// With this column, a machine may have a row for each of its NICs.
    pub interface: Option<usize>,
    /// A tool also exports what has no MAC, whereas a person has forgotten to fill it in.
    pub is_export: bool,
}

impl<'a> Layout<'a> {
    pub fn find(grid: &'a Grid, options: &Options) -> Result<Self> {
        let mut layout = Self { headings: find_headings(grid, options), ..Self::default() };
        for ColumnChoice { key, column } in &options.columns {
            let Some(column) = column else { continue };
            ensure!(*key == Key::Mac || !layout.has(*key), "--column names two columns for {key}");
            layout.columns.push((*key, layout.resolve(column, grid)?));
        }
        if let Some(headings) = layout.headings {
            layout.take_by_headings(grid, headings, options)?;
        } else if layout.columns.is_empty() {
            return check_for_unknown_headings(grid).map(|()| layout);
        }
        ensure!(
            layout.columns.iter().filter(|(key, _)| *key == Key::Mac).count() <= MAX_MAC_COLUMNS,
            "more than the limit of {MAX_MAC_COLUMNS} columns of MACs; choose some with --column"
        );
        layout.check_for_macs(grid, options)?;
        layout.columns.sort_by_key(|(key, _)| *key);
        Ok(layout)
    }

    pub fn has(&self, key: Key) -> bool {
        self.columns.iter().any(|(own, _)| *own == key)
    }

    pub fn is_taken(&self, column: usize) -> bool {
        self.columns.iter().any(|(_, own)| *own == column)
    }

    /// Finds the column of the first of these folded headings that the table has.
    pub fn column_headed(&self, names: &[&str]) -> Option<usize> {
        let cells = self.headings?.cells();
        names.iter().find_map(|name| Some(cells.clone().find(|(_, own)| fold(own) == *name)?.0))
    }

    pub fn bmc_columns(&self) -> Vec<usize> {
        let cells = self.headings.into_iter().flat_map(Row::cells);
        cells.filter(|(_, heading)| bmc::is_mentioned_in(heading)).map(|(own, _)| own).collect()
    }

    pub fn heading(&self, column: usize) -> &str {
        self.headings.map_or("", |row| row.get(column))
    }

    pub fn describe(&self, column: usize) -> String {
        match self.heading(column) {
            "" => format!("column {}", column + 1),
            heading => format!("column {} \"{}\"", column + 1, printable(heading, 40)),
        }
    }

    /// Finds the column that the operator has named by its heading or its number.
    fn resolve(&self, column: &str, grid: &Grid) -> Result<usize> {
        if let Ok(number) = column.parse::<usize>() {
            let is_filled = |place: &usize| grid.rows.iter().any(|row| !row.get(*place).is_empty());
            return (number.checked_sub(1).filter(is_filled)).with_context(|| {
                format!("there is no column {number}; the first has the number 1")
            });
        }
        let cells = self.headings.into_iter().flat_map(Row::cells);
        match Vec::from_iter(cells.filter(|(_, heading)| fold(heading) == fold(column)))[..] {
            [(place, _)] => Ok(place),
            [] => bail!("no column is headed \"{column}\"; give --column a heading or a number"),
            _ => bail!("several columns are headed \"{column}\"; give --column a number"),
        }
    }

    fn take_by_headings(&mut self, grid: &Grid, headings: &Row, options: &Options) -> Result<()> {
        let mut passed_over = under_bmc_title(grid, headings);
        // Omnia's groups are places in the hall, and its functional groups are roles.
        if self.column_headed(&["functionalgroupname"]).is_some() {
            passed_over.extend(self.column_headed(&["groupname"]));
        }
        self.interface = self.column_headed(&INTERFACE_HEADINGS);
        if let Some((machine, interface)) = self.machine_and_interface(grid) {
            if !options.chooses(Key::Name) {
                self.columns.push((Key::Name, machine));
            }
            self.interface = Some(interface);
            self.is_export = true;
        }
        self.interface = self.interface.filter(|column| !self.is_taken(*column));
        // `tabdump` writes this heading.
        self.is_export |= headings.get(0) == "#node";
        // Where the headings take two rows, one that has no parts stands only in the upper row.
        let upper =
            row_above(grid, headings).filter(|row| row.cells().len() > 1 && !row.is_comment());
        let upper =
            upper.into_iter().flat_map(Row::cells).filter(|own| headings.get(own.0).is_empty());
        let meanings =
            Vec::from_iter(headings.cells().chain(upper).filter_map(|(column, heading)| {
                let is_free = !passed_over.contains(&column) && !self.is_taken(column);
                Some((headings::meaning(heading).filter(|_| is_free)?, column))
            }));
        for key in Key::ALL {
            if options.chooses(key) || self.has(key) {
                continue;
            }
            let own = meanings.iter().filter(|((own, _), _)| *own == key);
            let best = own.clone().map(|((_, rank), _)| *rank).min();
            let own = own.filter(|((_, rank), _)| Some(*rank) == best);
            self.take(key, own.map(|(_, column)| *column).collect())?;
        }
        Ok(())
    }

    fn take(&mut self, key: Key, mut columns: Vec<usize>) -> Result<()> {
        // pandas saves a repeated heading with `.1` after it.
        let folded = |column: &usize| fold(self.heading(*column).trim_end_matches(".1"));
        let folded = Vec::from_iter(columns.iter().map(folded));
        // Under one heading that stands twice, one column may well be the BMC's.
        let rival = (1..columns.len())
            .find(|&place| key != Key::Mac || folded[..place].contains(&folded[place]));
        if let Some(place) = rival {
            bail!(
                "both {} and {} may be the node's {key}; choose with --column {key}={} or \
                 --column {key}={}",
                self.describe(columns[0]),
                self.describe(columns[place]),
                columns[0] + 1,
                columns[place] + 1
            );
        }
        columns.sort_by_key(|column| !headings::is_for_booting(self.heading(*column)));
        self.columns.extend(columns.into_iter().map(|column| (key, column)));
        Ok(())
    }

    /// Recognises the tools' lists of NICs, in which a column "Name" does not name the machine.
    fn machine_and_interface(&self, grid: &Grid) -> Option<(usize, usize)> {
        let column = |name| self.column_headed(&[name]);
        if column("hwaddr").and(column("gateway")).and(column("device")).is_some() {
            // This is `wwctl node list --net`.
            return self
                .column_headed(&["nodename", "node"])
                .zip(self.column_headed(&["network", "name"]));
        }
        if self.column_headed(&["hostname", "nodename"]).is_some() {
            return None;
        }
        let Some(name) = column("name") else {
            // NetBox's list of MAC addresses calls the device "Parent".
            return self.column_headed(&["device", "parent"]).zip(column("interface"));
        };
        // In NetBox's list of interfaces, "Device" is the machine. Elsewhere it may be its model.
        let only_of_nics = ["managementonly", "mgmtonly", "ipaddresses", "mtu", "lag"];
        let is_nic = |row: &Row| headings::is_interface_name(row.get(name));
        let lists_nics = self.column_headed(&only_of_nics).is_some()
            || column("enabled").and(column("type")).is_some()
            || grid.rows.iter().any(is_nic);
        column("device").filter(|_| lists_nics).map(|device| (device, name))
    }

    /// A table without MACs can add to listed nodes, but none may hide under an unknown heading.
    fn check_for_macs(&self, grid: &Grid, options: &Options) -> Result<()> {
        if self.has(Key::Mac) {
            return Ok(());
        }
        let cells = grid.rows.iter().flat_map(Row::cells);
        let mut with_macs = cells.filter(|(_, cell)| values::count_macs(cell) > 0);
        let is_for_bmc = self.bmc_columns();
        if let Some((column, _)) = with_macs.find(|(column, _)| !is_for_bmc.contains(column))
            && !options.chooses(Key::Mac)
        {
            bail!(
                "{} holds MACs, but no heading says that they are the nodes'; \
                 if they are, add --column mac={}, and otherwise --column mac=",
                self.describe(column),
                column + 1
            );
        }
        ensure!(self.has(Key::Name) && self.columns.len() > 1, NO_MACS);
        Ok(())
    }
}

const NO_MACS: &str = "no column holds the nodes' own MACs; add one, and head it `mac`";

/// Returns the row with the most headings that are known, or that the operator has named.
fn find_headings<'a>(grid: &'a Grid, options: &Options) -> Option<&'a Row> {
    let named = Vec::from_iter(options.columns.iter().filter_map(|own| own.column.as_deref()));
    let named = Vec::from_iter(named.iter().filter(|own| own.parse::<usize>().is_err()));
    let candidates = grid.top().iter().filter(|row| !row.has_mac_or_address());
    let scored = candidates.filter_map(|row| {
        let has = |name: &&&&str| row.cells().any(|(_, cell)| fold(cell) == fold(name));
        let has_mac = |(_, cell)| matches!(headings::meaning(cell), Some((Key::Mac, _)));
        let counts = (named.iter().filter(has).count(), headings::count_known(row));
        let is_plain = !row.is_comment();
        // A comment such as "# MAC addresses" above rows with several cells is a sentence.
        let is_sentence = !is_plain && row.cells().len() == 1;
        let is_likely = counts.0 > 0 || counts.1 > 1 || row.cells().any(has_mac);
        (is_likely && !is_sentence).then_some(((counts, is_plain, row.cells().len()), row))
    });
    let best = scored.min_by_key(|(score, _)| std::cmp::Reverse(*score)).map(|(_, row)| row);
    // Once the operator has given numbers, unknown headings are no reason to refuse the file.
    let has_numbers = options.columns.iter().any(|choice| choice.column.is_some());
    best.or_else(|| row_above_values(grid).filter(|row| has_numbers && !row.is_comment()))
}

/// Returns the row before the first that has a MAC or an address, even a mistyped one.
fn row_above_values(grid: &Grid) -> Option<&Row> {
    grid.rows.iter().take_while(|row| !has_values(row) || row.is_comment()).last()
}

pub fn has_values(row: &Row) -> bool {
    row.has_mac_or_address() || row.cells().any(|(_, cell)| values::resembles_mac(cell))
}

/// Cells are known by their form only where no heading could say otherwise.
fn check_for_unknown_headings(grid: &Grid) -> Result<()> {
    let has_mac =
        |row: &&Row| row.has_mac() || row.cells().any(|(_, own)| values::resembles_mac(own));
    let first = grid.rows.iter().filter(|row| !row.is_comment()).find(has_mac).context(NO_MACS)?;
    let Some(above) = row_above_values(grid) else { return Ok(()) };
    let mentions_bmc = above.cells().any(|(_, cell)| bmc::is_mentioned_in(cell));
    // Spaces part the words of a title too.
    let has_columns = if grid.is_aligned_text {
        above.width == first.width
    } else {
        above.cells().len() > 1 || above.get(0).is_empty()
    };
    if mentions_bmc || (has_columns && !above.is_comment()) {
        let macs = first.cells().find(|(_, cell)| values::count_macs(cell) > 0);
        bail!(
            "line {} may hold headings, but none says that a column has the nodes' own MACs; \
             if it is a node, give it a MAC; otherwise name the columns, as in --column mac={}",
            above.line,
            macs.map_or(1, |(column, _)| column + 1)
        );
    }
    Ok(())
}

fn row_above<'a>(grid: &'a Grid, row: &Row) -> Option<&'a Row> {
    grid.rows.iter().take_while(|other| other.line < row.line).last()
}

/// Where the headings take two rows, a cell "BMC" in the upper one spans the columns up to the
/// next filled cell.
fn under_bmc_title(grid: &Grid, headings: &Row) -> Vec<usize> {
    let above = row_above(grid, headings);
    let first = headings.cells().next().map_or(0, |(column, _)| column);
    // A single cell at the left is the whole table's title. "BMC addresses" then spans all columns,
    // and "Nodes and their BMCs" none.
    let spans_columns = |(column, cell): (usize, &str)| {
        let joins =
            |word: &str| ["and", "with", "incl.", "&", "+"].contains(&&*word.to_lowercase());
        column > first || cell.split(' ').take_while(|word| !joins(word)).any(bmc::is_mentioned_in)
    };
    let is_upper = |row: &&Row| !row.is_comment() && row.cells().any(spans_columns);
    let Some(above) = above.filter(is_upper) else { return Vec::new() };
    let titles = Vec::from_iter(above.cells().map(|(own, cell)| {
        (own, bmc::is_mentioned_in(cell) || (own > first && bmc::may_be_meant_by(cell)))
    }));
    let is_under_bmc =
        |column: &usize| titles.iter().rfind(|(own, _)| own <= column).is_some_and(|own| own.1);
    headings.cells().map(|(column, _)| column).filter(is_under_bmc).collect()
}
