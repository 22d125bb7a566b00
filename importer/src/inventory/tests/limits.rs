use super::workbooks::{sheet, workbook};
use super::*;
use crate::inventory::limits::*;

const ONE_NODE: &str = "mac,name\n020000000001,a\n";

#[test]
fn a_table_is_refused_past_each_of_its_limits() {
    let wide = |empty_cells: usize, last: &str| {
        format!("mac,name{}{last}\n020000000001", ",".repeat(empty_cells))
    };
    assert_eq!(nodes(wide(MAX_COLUMNS - 2, "x")), [":01"]);
    assert_eq!(nodes(wide(16_383, "")), [":01"]);
    assert_refused(wide(MAX_COLUMNS - 1, "x"), ":1: more than the limit of 1000 columns");
    let long = |length: usize| format!("mac,name,note\n020000000001,a,{}", "é".repeat(length));
    assert_eq!(nodes(long(MAX_CELL_CHARS)), [":01 a"]);
    assert_refused(long(MAX_CELL_CHARS + 1), ":2: a cell is longer than the limit");
    assert_refused(
        ONE_NODE.to_owned() + &"x\n".repeat(MAX_ROWS),
        ":200001: more than the limit of 200000 rows",
    );
    let full_row = "x,".repeat(MAX_COLUMNS) + "\n";
    let many = ONE_NODE.to_owned() + &"y\n".repeat(30) + &full_row.repeat(MAX_CELLS / MAX_COLUMNS);
    assert_refused(many, "limit of 2000000 cells");
    assert_refused(ONE_NODE.to_owned() + &"\n".repeat(MAX_LINES), "limit of 2000000 lines");
    let headings = String::from_iter((0..=MAX_MAC_COLUMNS).map(|number| format!("mac{number},")));
    assert_refused(headings + "\n020000000001", "limit of 16 columns of MACs");
    let faulty = parse(ONE_NODE.to_owned() + &",x\n".repeat(MAX_FAULTS + 3)).unwrap();
    assert_eq!((faulty.faults.len(), faulty.unlisted_faults), (MAX_FAULTS, 3));
    let macs = "020000000001|".repeat(100);
    assert_faults(format!("mac,name\n{macs},a"), &[(2, "limit of 1000 characters")]);
}

#[test]
fn yaml_is_refused_when_it_is_too_deep_or_its_aliases_expand_too_far() {
    let with = |rest: &str| format!("nodeprofiles: {{}}\n{rest}");
    let nested = |depth: usize| with(&format!("a: {}{}", "[".repeat(depth), "]".repeat(depth)));
    assert!(parse(nested(MAX_DEPTH - 1)).is_ok());
    assert_refused(nested(MAX_DEPTH), ":2: more than the limit of 32 levels");
    assert_refused(nested(100_000), ":2: ");
    let long = format!("a: &a {}\nb: [{}]", "x".repeat(100_000), "*a,".repeat(200));
    assert_refused(with(&long), "limit of 16000000 bytes of text");
    assert_refused(
        with(&format!("a: &a x\nb: [{}]", "*a,".repeat(MAX_ALIASES + 1))),
        "50000 aliases",
    );
    let level =
        |own: usize| format!("l{own}: &l{own} [{}]\n", format!("*l{},", own - 1).repeat(10));
    assert_refused(
        with(&format!("l0: &l0 x\n{}", String::from_iter((1..12).map(level)))),
        "300000 values that aliases stand for",
    );
}

#[test]
fn a_file_is_refused_with_too_many_nodes_or_hosts() {
    let macs = String::from_iter((0..=MAX_NODES).map(|number| format!("0200{number:08x}\n")));
    assert_refused(format!("mac\n{macs}"), "limit of 100000 nodes");
    assert_refused("host a {}".repeat(MAX_ROWS + 1), "limit of 200000 NICs");
    assert_refused("a:\nmac=\n".to_owned() + &"a:\n".repeat(MAX_ROWS), "limit of 200000 objects");
}

#[test]
fn dhcpds_blocks_are_refused_when_they_are_too_deep() {
    assert_refused(
        "group {\n".repeat(MAX_DEPTH) + "host a {",
        ":33: more than the limit of 32 levels",
    );
}

#[test]
fn a_workbook_costs_only_what_its_filled_cells_hold() {
    let one = |xml: &str, parts: &[(&str, &str)]| workbook(&[("name='a'", xml)], parts);
    let rows = sheet(ONE_NODE);
    let with_row = |row: &str| rows.replace("</sheetData>", &format!("{row}</sheetData>"));
    let far =
        with_row("<row><c r='A1048576' t='str'><v>020000000002</v></c><c r='XFD1048576'/></row>");
    let merged = "<mergeCells><mergeCell ref='C2:XFD1048576'/></mergeCells>";
    assert_eq!(
        nodes(one(&format!("<dimension ref='A1:XFD1048576'/>{far}{merged}"), &[])),
        [":01 a", ":02"]
    );
    assert_refused(one(&with_row("<row><c r='XFD3'><v>1</v></c></row>"), &[]), "1000 columns");

    let strings = format!("<sst><si><t>{}</t></si></sst>", "x".repeat(30_000));
    let copies = with_row(&"<row><c t='s'><v>0</v></c></row>".repeat(600));
    assert_refused(one(&copies, &[("sharedStrings.xml", &strings)]), "bytes of text");
    let font = format!("<styleSheet><fonts><font><name val='{}'/>", "x".repeat(MAX_STYLE_BYTES));
    for styles in [font, "<xf/>".repeat(MAX_STYLES + 1)] {
        assert_refused(one(&rows, &[("styles.xml", &styles)]), "the styles pass the limit");
    }
    let half = " ".repeat(MAX_UNPACKED_BYTES as usize / 2);
    assert_refused(one(&rows, &[("a", &half), ("b", &half)]), "larger than the limit of 50.0 MB");
}
