//! Reads one sheet of an `.xlsx` workbook.
//!
//! The cells are read as a stream. Asking calamine for the sheet as a range would fill memory for
//! all that lies between the first cell and the last, or for whatever range the sheet declares.

use std::io::{Cursor, Read};

use anyhow::{Context, Result, bail, ensure};
use calamine::{DataRef, Reader, SheetType, SheetVisible, Xlsx};
use quick_xml::events::Event;
use rigboot_formats::megabytes;
use rigboot_formats::text::printable;

use super::grid::{Grid, Row};
use crate::inventory::{bmc, limits, values};

const DAMAGED: &str = "cannot read this as a workbook; save it again as .xlsx or CSV";
/// An `.xls` file begins thus, and so does an `.xlsx` file with a password.
const COMPOUND_FILE: &[u8] = b"\xd0\xcf\x11\xe0";

type Workbook<'a> = Xlsx<Cursor<&'a [u8]>>;

pub fn is_workbook(bytes: &[u8]) -> bool {
    bytes.starts_with(b"PK\x03\x04") || bytes.starts_with(COMPOUND_FILE)
}

/// Without a name, this takes the only visible sheet that has MACs.
pub fn read(bytes: &[u8], wanted: Option<&str>) -> Result<Grid> {
    ensure!(
        !bytes.starts_with(COMPOUND_FILE),
        "this workbook has the old .xls format, or a password; save it as plain .xlsx or CSV"
    );
    let largest_part = check_archive(bytes)?;
    let mut workbook = Workbook::new(Cursor::new(bytes)).context(DAMAGED)?;
    let sheets = workbook.sheets_metadata().iter().filter(|own| own.typ == SheetType::WorkSheet);
    let all = quoted(sheets.clone().map(|sheet| &sheet.name));
    let names = Vec::from_iter(sheets.filter_map(|sheet| {
        let is_visible = sheet.visible == SheetVisible::Visible;
        let is_wanted = |name: &str| name.to_lowercase() == sheet.name.to_lowercase();
        wanted.map_or(is_visible, is_wanted).then(|| sheet.name.clone())
    }));
    let name = match &names[..] {
        [name] => name,
        _ => search(&mut workbook, &names, largest_part, &all)?,
    };
    ensure!(
        wanted.is_some() || !bmc::is_mentioned_in(name),
        "the sheet \"{name}\" may list BMCs; if it lists the nodes' own MACs, name it with --sheet"
    );
    read_sheet(&mut workbook, name)
}

/// `all` names the workbook's sheets, for the messages.
fn search<'a>(
    workbook: &mut Workbook<'_>,
    names: &'a [String],
    largest_part: u64,
    all: &str,
) -> Result<&'a String> {
    ensure!(!names.is_empty(), "there is no such sheet; give --sheet one of {all}");
    // Many sheets can refer to one large part of the archive.
    ensure!(
        names.len() <= limits::MAX_WORKBOOK_PARTS
            && names.len() as u64 * largest_part <= 2 * limits::MAX_UNPACKED_BYTES,
        "the sheets are too many or too large to search; give --sheet one of {all}"
    );
    let (mut with_macs, mut filled) = (Vec::new(), Vec::new());
    for name in names {
        let grid = read_sheet(workbook, name)
            .map_err(|error| anyhow::anyhow!("{error:#}; --sheet chooses another sheet"))?;
        with_macs.extend(grid.rows.iter().any(Row::has_mac).then_some(name));
        filled.extend((!grid.rows.is_empty()).then_some(name));
        if with_macs.len() > 1 {
            break;
        }
    }
    match if with_macs.is_empty() { &filled[..] } else { &with_macs[..] } {
        [] => bail!("the workbook is empty"),
        [name] => Ok(name),
        _ => bail!("several sheets may list nodes; import each with --sheet, which takes {all}"),
    }
}

fn quoted<'a>(names: impl Iterator<Item = &'a String>) -> String {
    Vec::from_iter(names.take(12).map(|name| format!("\"{}\"", printable(name, 31)))).join(", ")
}

/// Unpacks every part once, because an archive may lie about its sizes. Returns the largest size.
fn check_archive(bytes: &[u8]) -> Result<u64> {
    let mut archive = zip::ZipArchive::new(Cursor::new(bytes)).context(DAMAGED)?;
    let most_parts = limits::MAX_WORKBOOK_PARTS;
    ensure!(archive.len() <= most_parts, limits::exceeded(most_parts, "parts"));
    let (mut total, mut largest) = (0, 0);
    for index in 0..archive.len() {
        let part = archive.by_index(index).context(DAMAGED)?;
        let has_styles = part.name_raw().to_ascii_lowercase().ends_with(b"styles.xml");
        let mut contents = Vec::new();
        let room = limits::MAX_UNPACKED_BYTES - total;
        let size = part.take(room + 1).read_to_end(&mut contents).context(DAMAGED)? as u64;
        ensure!(
            size <= room,
            "unpacked, this is larger than the limit of {}; save the sheet as CSV",
            megabytes(limits::MAX_UNPACKED_BYTES)
        );
        if has_styles {
            check_styles(&contents)?;
        }
        (total, largest) = (total + size, largest.max(size));
    }
    Ok(largest)
}

/// calamine copies a font's name and a number format into each style that uses them.
fn check_styles(xml: &[u8]) -> Result<()> {
    let mut reader = quick_xml::Reader::from_reader(xml);
    let mut styles = 0;
    loop {
        let tag = match reader.read_event().context(DAMAGED)? {
            Event::Start(tag) | Event::Empty(tag) => tag,
            Event::Eof => return Ok(()),
            _ => continue,
        };
        let name = tag.local_name();
        styles += usize::from(["xf", "font", "fill", "border", "numFmt"].contains(&name.as_ref()));
        let is_copied = ["name", "family", "scheme", "numFmt"].contains(&name.as_ref());
        ensure!(
            styles <= limits::MAX_STYLES && (!is_copied || tag.len() <= limits::MAX_STYLE_BYTES),
            "the styles pass the limit of {}, of {} bytes each; save the sheet as CSV",
            limits::MAX_STYLES,
            limits::MAX_STYLE_BYTES
        );
    }
}

fn read_sheet(workbook: &mut Workbook<'_>, name: &str) -> Result<Grid> {
    let sheet = format!("sheet \"{}\"", printable(name, 31));
    let mut grid = Grid::new(format!("a workbook, from its {sheet}"));
    let mut cells = workbook.worksheet_cells_reader(name).context(DAMAGED)?;
    while let Some(cell) = cells.next_cell_with_formula_metadata().context(DAMAGED)? {
        let (line, column) = (cell.pos.0 as usize + 1, cell.pos.1 as usize);
        let text = match cell.value {
            DataRef::Empty if cell.formula.is_some() => values::UNCALCULATED.into(),
            value => text_of(value),
        };
        grid.push(line, column, &text).with_context(|| format!("{sheet}, row {line}"))?;
    }
    drop(cells);
    for area in workbook.merge_cells_by_sheet_name(name).context(DAMAGED)? {
        let [first, last] = [area.start.0, area.end.0].map(|row| row as usize + 1);
        grid.fill_down(area.start.1 as usize, first, last).context(sheet.clone())?;
    }
    Ok(grid)
}

fn text_of(value: DataRef<'_>) -> String {
    match value {
        DataRef::Empty => String::new(),
        DataRef::String(text) => text,
        DataRef::SharedString(text) => text.into(),
        DataRef::Bool(truth) => truth.to_string(),
        DataRef::Int(number) => text_of(DataRef::Float(number as f64)),
        // Excel reads the MAC 5254000000E2 as 525400000000, which would pass for another MAC.
        DataRef::Float(number) if number >= 1e11 && number % 100.0 == 0.0 => format!("{number:E}"),
        DataRef::Float(number) if number.fract() != 0.0 => values::FRACTION.into(),
        DataRef::Float(number) => number.to_string(),
        DataRef::DateTime(_) | DataRef::DateTimeIso(_) | DataRef::DurationIso(_) => {
            values::DATE.into()
        }
        DataRef::Error(error) => error.to_string(),
    }
}
