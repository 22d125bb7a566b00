use std::io::{Cursor, Write};

use super::*;

const RELATIONS: &str = "http://schemas.openxmlformats.org/officeDocument/2006/relationships";

/// Packs a workbook. Each sheet has its attributes and its XML, and `parts` go under `xl/`.
pub fn workbook(sheets: &[(&str, &str)], parts: &[(&str, &str)]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    let mut add = |path: &str, text: &str| {
        let fast = zip::write::SimpleFileOptions::default().compression_level(Some(1));
        archive.start_file(path, fast).unwrap();
        archive.write_all(text.as_bytes()).unwrap();
    };
    let relation = |id: usize, kind: &str, target: &str| {
        format!("<Relationship Id='r{id}' Type='{RELATIONS}/{kind}' Target='{target}'/>")
    };
    let (mut names, mut relations) = (String::new(), String::new());
    for (id, (attributes, xml)) in sheets.iter().enumerate() {
        add(&format!("xl/worksheets/{id}.xml"), &format!("<worksheet>{xml}</worksheet>"));
        names += &format!("<sheet {attributes} r:id='r{id}'/>");
        relations += &relation(id, "worksheet", &format!("worksheets/{id}.xml"));
    }
    let root = relation(0, "officeDocument", "xl/workbook.xml");
    add("_rels/.rels", &format!("<Relationships>{root}</Relationships>"));
    add("xl/_rels/workbook.xml.rels", &format!("<Relationships>{relations}</Relationships>"));
    add(
        "xl/workbook.xml",
        &format!("<workbook xmlns:r='{RELATIONS}'><sheets>{names}</sheets></workbook>"),
    );
    parts.iter().for_each(|(path, text)| add(&format!("xl/{path}"), text));
    archive.finish().unwrap().into_inner()
}

/// Writes rows with commas between their cells. A cell that begins with `<` is XML already.
pub fn sheet(rows: &str) -> String {
    let cell = |text: &str| match text.starts_with('<') {
        true => text.into(),
        false => format!("<c t='inlineStr'><is><t>{text}</t></is></c>"),
    };
    let row = |line: &str| format!("<row>{}</row>", String::from_iter(line.split(',').map(cell)));
    format!("<sheetData>{}</sheetData>", String::from_iter(rows.lines().map(row)))
}

#[test]
fn a_workbook_reads_like_its_csv_with_merged_cells_filled_in() {
    let rows = sheet(
        "Hall 2\n\nName,MAC,Switch,Outlet,BMC IP\n\
         <c t='s'><v>0</v></c>,02:00:00:00:00:01,sw1,<c><v>7</v></c>,10.0.0.201\n\
         <c t='str'><f>A4</f><v>gpu2</v></c>,<c><v>525400000002</v></c>,,<c t='str'><f>A1</f><v></v></c>",
    );
    let xml = format!("{rows}<mergeCells><mergeCell ref='C4:C5'/></mergeCells>");
    let strings = ("sharedStrings.xml", "<sst><si><t>gpu1</t></si></sst>");
    assert_eq!(
        nodes(workbook(&[("name='Nodes'", &xml)], &[strings])),
        [":01 gpu1 sw1 7", "52:54:00:00:00:02 gpu2 sw1"]
    );
}

#[test]
fn what_the_spreadsheet_has_changed_is_a_fault_with_its_row() {
    let rows = sheet(
        "mac,outlet\n<c><v>20000000001</v></c>\n<c><v>525400000000</v></c>\n\
         020000000003,<c s='1'><v>0.05</v></c>\n020000000004,<c><f>A1</f><v/></c>\n<c t='e'><v>#N/A</v></c>\n\
         020000000005,<c><v>1.1</v></c>",
    );
    let styles =
        "<styleSheet><cellXfs><xf numFmtId='0'/><xf numFmtId='20'/></cellXfs></styleSheet>";
    assert_faults(
        workbook(&[("name='a'", &rows)], &[("styles.xml", styles)]),
        &[
            (2, "the number"),
            (3, "the number"),
            (4, "a date"),
            (5, "a formula"),
            (6, "#N/A"),
            (7, "a decimal number"),
        ],
    );
}

#[test]
fn the_only_visible_sheet_with_macs_is_taken_and_otherwise_one_must_be_named() {
    let [notes, first, second] = ["Read me", "mac\n020000000001", "mac\n020000000002"].map(sheet);
    let with = |last: &str| {
        workbook(&[("name='Notes'", &notes), ("name='A'", &first), (last, &second)], &[])
    };
    assert_eq!(nodes(with("name='B' state='hidden'")), [":01"]);
    assert_refused(with("name='B'"), "--sheet, which takes \"Notes\", \"A\", \"B\"");
    let named = Options { sheet: Some("b".into()), ..options(&[]) };
    let inventory = Inventory::parse("nodes".as_ref(), &with("name='B'"), &named).unwrap();
    assert_eq!(summary(&inventory), [":02"]);
}

#[test]
fn a_sheet_of_bmcs_is_not_taken_for_nodes() {
    let bmcs = workbook(&[("name='iDRAC'", &sheet("name,mac\ngpu1,0e0000000001"))], &[]);
    assert_refused(bmcs, "may list BMCs");
}

#[test]
fn a_damaged_or_old_workbook_is_refused_with_the_remedy() {
    let whole = workbook(&[("name='a'", &sheet("mac\n020000000001"))], &[]);
    assert_refused(&whole[..whole.len() / 2], "save it again as .xlsx or CSV");
    assert_refused(b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "save it as plain .xlsx or CSV");
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_changed_byte_in_a_workbook_never_changes_its_nodes(place: prop::sample::Index, byte: u8) {
        let mut bytes = workbook(&[("name='a'", &sheet("mac,name\n020000000001,gpu1"))], &[]);
        let place = place.index(bytes.len());
        bytes[place] = byte;
        if let Ok(inventory) = parse(bytes) {
            prop_assert_eq!(summary(&inventory), [":01 gpu1"]);
        }
    }
}
