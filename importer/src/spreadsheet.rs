//! Reads a list of nodes as a spreadsheet exports it, whatever its separator and titles.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use rigboot_formats::text::{TextFile, printable, read_limited};
use rigboot_formats::{Mac, Name};

const SEPARATORS: [u8; 4] = *b",;\t|";
/// The headings stand within this many rows of the top.
const TITLE_ROWS: usize = 20;

/// Each key of a `[[node]]` entry with its headings, the likeliest first, as letters and digits.
const HEADINGS: [(&str, &[&str]); 6] = [
    (
        "mac",
        &[
            "mac",
            "macaddress",
            "macaddr",
            "macadresse",
            "adressemac",
            "hwaddr",
            "hwaddress",
            "hardwareaddress",
            "ethernet",
            "ethernetaddress",
            "physicaladdress",
        ],
    ),
    ("name", &["hostname", "name", "nodename", "node", "host", "rigname", "rig", "machine"]),
    (
        "address",
        &["ip", "ipaddress", "ipaddr", "ipadresse", "adresseip", "ipv4", "ipv4address", "address"],
    ),
    ("group", &["group", "groupname"]),
    ("switch", &["switch"]),
    ("outlet", &["outlet", "pduoutlet"]),
];

#[derive(Debug, PartialEq, Eq)]
pub struct Row {
    pub line: u64,
    pub mac: Mac,
    /// The row's other values, each with its key in a `[[node]]` entry.
    pub values: Vec<(&'static str, String)>,
}

#[derive(Debug, Default)]
pub struct Sheet {
    pub rows: Vec<Row>,
    /// The errors in rows, each with its line number.
    pub faults: Vec<(u64, String)>,
    pub ignored_columns: Vec<String>,
}

type Record = (u64, Vec<String>);
type Columns = Vec<(&'static str, usize)>;

impl Sheet {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(path, &read_limited(path)?)
    }

    fn parse(path: &Path, bytes: &[u8]) -> Result<Self> {
        let text = decode(path, bytes)?;
        let layouts = SEPARATORS.into_iter().filter_map(|separator| {
            let top = Vec::from_iter(records(&text, separator).take(TITLE_ROWS));
            Some((separator, by_headings(&top).or_else(|| by_contents(&top))?, top))
        });
        let (separator, (first_row, columns), top) = layouts
            .min_by_key(|(_, (_, columns), _)| std::cmp::Reverse(columns.len()))
            .with_context(|| {
                format!("{}: no column holds MAC addresses; head that one `mac`", path.display())
            })?;
        let headings = first_row
            .checked_sub(1)
            .map(|place| &top[place].1)
            .filter(|_| by_headings(&top).is_some());
        let unused = headings.into_iter().flatten().enumerate().filter(|(place, heading)| {
            !heading.is_empty() && columns.iter().all(|(_, column)| column != place)
        });
        let mut sheet = Self {
            ignored_columns: unused.map(|(_, heading)| printable(heading, 40)).collect(),
            ..Self::default()
        };
        let mut first_lines = HashMap::new();
        for (line, cells) in
            records(&text, separator).skip(first_row).filter(|(_, cells)| Some(cells) != headings)
        {
            match read_row(line, &cells, &columns) {
                Ok(None) => {}
                Ok(Some(row)) => match *first_lines.entry(row.mac).or_insert(sheet.rows.len()) {
                    place if place == sheet.rows.len() => sheet.rows.push(row),
                    place if sheet.rows[place].values == row.values => {}
                    place => sheet.faults.push((
                        line,
                        format!("{} is also on line {}; keep one", row.mac, sheet.rows[place].line),
                    )),
                },
                Err(error) => sheet.faults.push((line, printable(&format!("{error:#}"), 300))),
            }
        }
        Ok(sheet)
    }
}

/// A file in a Windows code page decodes with U+FFFD in place of its letters outside ASCII. That
/// does no harm in titles and notes, and [`read_row`] refuses it in the imported columns.
fn decode(path: &Path, bytes: &[u8]) -> Result<String> {
    let is_workbook = matches!(bytes, [b'P', b'K', 3, 4, ..] | [0xd0, 0xcf, 0x11, 0xe0, ..]);
    ensure!(!is_workbook, "{}: this is a workbook; save it as CSV", path.display());
    Ok(TextFile::decode_lossy(path, bytes)?.text)
}

/// Takes off what keeps a spreadsheet from reading a text as a number or a formula.
fn clean(cell: &str) -> String {
    let blank = |character: char| {
        character.is_whitespace() || ['\u{200b}', '\u{feff}'].contains(&character)
    };
    let cell = cell.trim_matches(blank);
    let quoted = ["=\"", "\""].iter().find_map(|start| cell.strip_prefix(start)?.strip_suffix('"'));
    quoted.unwrap_or(cell.strip_prefix('\'').unwrap_or(cell)).trim_matches(blank).into()
}

/// Returns the rows that are not blank, each with its line number.
fn records(text: &str, separator: u8) -> impl Iterator<Item = Record> {
    let reader = csv::ReaderBuilder::new()
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .from_reader(text.as_bytes());
    let numbered = reader.into_records().flatten().filter_map(|record| {
        // A record's position lies before any empty lines above it.
        let position = record.position()?;
        let skipped = text
            .as_bytes()
            .get(position.byte() as usize..)?
            .iter()
            .take_while(|&&byte| byte == b'\n')
            .count();
        Some((position.line() + skipped as u64, Vec::from_iter(record.iter().map(clean))))
    });
    numbered.filter(|(_, cells)| cells.iter().any(|cell| !cell.is_empty()))
}

/// Finds the row of headings. Returns the first row of nodes, and each key's column.
fn by_headings(top: &[Record]) -> Option<(usize, Columns)> {
    top.iter().enumerate().find_map(|(place, (_, cells))| {
        let fold = |cell: &String| {
            String::from_iter(cell.chars().filter(char::is_ascii_alphanumeric)).to_lowercase()
        };
        let folded = Vec::from_iter(cells.iter().map(fold));
        let column = |names: &[&str]| {
            names.iter().find_map(|name| folded.iter().position(|heading| heading == name))
        };
        let columns =
            Vec::from_iter(HEADINGS.iter().filter_map(|(key, names)| Some((*key, column(names)?))));
        (columns.first()?.0 == "mac").then_some((place + 1, columns))
    })
}

/// Without headings, only a column that can be nothing else is taken.
fn by_contents(top: &[Record]) -> Option<(usize, Columns)> {
    // A row with undecodable bytes must not pass for a title, so the layout ignores those bytes.
    let readable = |(_, cells): &Record| {
        Vec::from_iter(cells.iter().map(|cell| cell.replace(char::REPLACEMENT_CHARACTER, "")))
    };
    let has_mac = |cells: &[String]| cells.iter().any(|cell| read_mac(cell).is_ok());
    let (first_row, cells) =
        top.iter().map(readable).enumerate().find(|(_, cells)| has_mac(cells))?;
    let only = |fits: &dyn Fn(&String) -> bool| match Vec::from_iter(
        cells.iter().enumerate().filter(|(_, cell)| fits(cell)),
    )[..]
    {
        [(place, _)] => Some(place),
        _ => None,
    };
    let is_name = |cell: &String| {
        read_mac(cell).is_err() && cell.parse::<Name>().is_ok() && cell.parse::<u64>().is_err()
    };
    let others =
        [("name", only(&is_name)), ("address", only(&|cell| cell.parse::<Ipv4Addr>().is_ok()))];
    let mac = ("mac", only(&|cell| read_mac(cell).is_ok())?);
    let columns = Vec::from_iter(
        [mac].into_iter().chain(others.into_iter().filter_map(|(key, place)| Some((key, place?)))),
    );
    // Any other value would be dropped unseen.
    (columns.len() == cells.iter().filter(|cell| !cell.is_empty()).count())
        .then_some((first_row, columns))
}

fn read_mac(cell: &str) -> Result<Mac> {
    // A word processor makes dashes of hyphens.
    let mac = cell.replace(['\u{2010}', '\u{2011}', '\u{2013}', '\u{2014}'], "-").parse::<Mac>();
    let is_number = cell.replace(',', ".").parse::<f64>().is_ok();
    if mac.is_err() && is_number {
        bail!(
            "the spreadsheet has turned a MAC into the number {cell}; format the column as text, and enter it again"
        );
    }
    let mac = mac?;
    ensure!(
        mac.0[0] & 1 == 0 && mac.0 != [0; 6],
        "{mac} cannot be a machine's MAC; look for a typing error"
    );
    Ok(mac)
}

/// A formula that failed leaves `#N/A`, `#REF!` or `#NAME?`, in the spreadsheet's language.
fn is_comment(cell: &str) -> bool {
    // In a Windows code page, the first letter of `#ÜBERLAUF!` does not decode.
    let is_capital = |letter: char| letter.is_uppercase() || letter == char::REPLACEMENT_CHARACTER;
    let is_error = |word: &str| {
        word.starts_with(is_capital)
            && word.chars().all(|letter| is_capital(letter) || "/!?.0".contains(letter))
    };
    cell.strip_prefix('#').is_some_and(|rest| !is_error(rest))
}

/// Returns `None` for a comment, and for a row with nothing in the imported columns.
fn read_row(line: u64, cells: &[String], columns: &Columns) -> Result<Option<Row>> {
    let filled = columns.iter().filter_map(|(key, place)| {
        Some((*key, cells.get(*place).filter(|cell| !cell.is_empty())?))
    });
    let filled = Vec::from_iter(filled);
    // In a column that is not imported, `#12` may be a label.
    let is_first_ours = columns.iter().any(|(_, place)| *place == 0);
    if filled.is_empty() || (is_first_ours && cells.first().is_some_and(|cell| is_comment(cell))) {
        return Ok(None);
    }
    if let Some((key, cell)) =
        filled.iter().find(|(_, cell)| cell.contains(char::REPLACEMENT_CHARACTER))
    {
        bail!(
            "the {key} \"{cell}\" holds a character that is not UTF-8; save the file as CSV UTF-8"
        );
    }
    let [("mac", mac), others @ ..] = &filled[..] else {
        bail!("this row has no MAC; fill it in, or delete the row")
    };
    let value = |&(key, cell): &(&'static str, &String)| {
        let text = match key {
            "name" | "group" => cell.parse::<Name>()?.to_string(),
            "address" => cell
                .parse::<Ipv4Addr>()
                .ok()
                .with_context(|| format!("{cell:?} is not an IPv4 address"))?
                .to_string(),
            _ => cell.clone(),
        };
        Ok((key, text))
    };
    Ok(Some(Row {
        line,
        mac: read_mac(mac)?,
        values: others.iter().map(value).collect::<Result<_>>()?,
    }))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn parse(bytes: impl AsRef<[u8]>) -> Result<Sheet> {
        Sheet::parse("nodes.csv".as_ref(), bytes.as_ref())
    }

    fn nodes(bytes: impl AsRef<[u8]>) -> Vec<String> {
        let sheet = parse(bytes).unwrap();
        assert_eq!(sheet.faults, []);
        sheet.rows.iter().map(|row| format!("{} {:?}", row.mac, row.values)).collect()
    }

    #[test]
    fn exports_of_all_kinds_read_like_the_clean_file() {
        let clean = nodes("mac,name,address\n52:54:00:00:00:0a,rig1,10.0.0.5\n");
        let titled = "Hall 2, März;;;\r\n\r\nNo.;Host Name;IP-Adresse;MAC Address\r\n1; RIG1 ;10.0.0.5;52-54-00-00-00-0A\r\n;;;\r\n";
        let utf16 = |text: &str| Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
        for bytes in [
            titled.into(),
            Vec::from_iter(titled.chars().map(|letter| letter as u8)),
            utf16(&format!("\u{feff}{}", titled.replace(';', "\t"))),
            "sep=|\n\"MAC\"|name|ip\n=\"52540000000a\"|'rig1|10.0.0.5\n# spare\nMAC|name|ip".into(),
            "Our rigs\nrig1,5254.0000.000a,10.0.0.5\rrig1,52:54:0:0:0:a,10.0.0.5".into(),
        ] {
            assert_eq!(nodes(&bytes), clean, "{}", String::from_utf8_lossy(&bytes));
        }
        assert_eq!(parse(titled).unwrap().ignored_columns, ["No."]);
    }

    #[test]
    fn a_windows_code_page_imports_whatever_its_other_cells_hold() {
        let clean = nodes("mac,name,switch\n525400000001,rig1,sw1\n525400000002,rig2,sw1\n");
        // Each line has bytes that would start a longer UTF-8 sequence just before a separator.
        let windows_1252 = b"Ger\xe4te \x96 Halle 2\r\nR\xe9f\xe9;MAC;Name;Switch;Gr\xf6\xdfe\r\n\
            caf\xe9;525400000001;rig1;sw1;5 \x80\r\n\xf0\x9f;525400000002;rig2;sw1;\xdf\r\n";
        assert_eq!(nodes(windows_1252), clean);
        assert_eq!(clean.len(), 2);
    }

    #[test]
    fn an_undecodable_byte_in_an_imported_cell_is_an_error_with_the_remedy() {
        for (bytes, wanted_line, key) in [
            (&b"mac,switch\n525400000001,S\xfcd"[..], 2, "switch"),
            (b"mac,outlet\n525400000001,A\x961", 2, "outlet"),
            (b"mac,name\n525400000001,rig1\xa0", 2, "name"),
            (b"mac,name\n#\xdcBERLAUF!,rig1", 2, "mac"),
            (b"525400000001\xa0,rig1", 1, "mac"),
        ] {
            let sheet = parse(bytes).unwrap();
            assert_eq!(sheet.rows, []);
            let [(line, message)] = &sheet.faults[..] else { panic!("{:?}", sheet.faults) };
            assert_eq!(*line, wanted_line);
            assert!(message.starts_with(&format!("the {key} ")), "{message}");
            assert!(message.ends_with("save the file as CSV UTF-8"), "{message}");
        }
        assert!(nodes("mac,switch\n525400000001,Süd")[0].contains("Süd"));
    }

    #[test]
    fn utf16_without_a_byte_order_mark_is_refused_with_the_remedy() {
        let text = "mac,name\n525400000001,rig1\n";
        for unit in [u16::to_le_bytes, u16::to_be_bytes] {
            let error = parse(Vec::from_iter(text.encode_utf16().flat_map(unit))).unwrap_err();
            assert_eq!(
                error.to_string(),
                "nodes.csv:1: holds a NUL byte; save the file as UTF-8 text"
            );
        }
    }

    #[test]
    fn every_faulty_row_is_named_by_its_line() {
        let text = "mac,name,note\n\n5.254E+11,a\n,b\n525400000001,=cmd|x,\"two\nlines\"\n525400000002,c\n\n525400000002,d\nff:ff:ff:ff:ff:ff,e\n#N/A,f\n#525400000003,g";
        let faults = parse(text).unwrap().faults;
        let expected = [
            (3, "into the number"),
            (4, "no MAC"),
            (5, "not a valid name"),
            (9, "also on line 7"),
            (10, "typing error"),
            (11, "#N/A"),
        ];
        assert_eq!(faults.len(), expected.len(), "{faults:?}");
        for ((line, fault), (wanted_line, wanted)) in faults.iter().zip(expected) {
            assert!(*line == wanted_line && fault.contains(wanted), "{line}: {fault}");
        }
        for (text, cause) in [
            ("PK\x03\x04", "a workbook"),
            ("", "no column"),
            ("525400000001,rig1,rack1", "head that one"),
        ] {
            assert!(parse(text).unwrap_err().to_string().contains(cause));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn junk_below_a_row_does_not_lose_it(junk in "[a-f0-9,;:\"'=#é \n-]{0,60}") {
            let sheet = parse(format!("mac,name\n525400000001,rig1\n{junk}")).unwrap();
            prop_assert_eq!(&sheet.rows[0], &Row { line: 2, mac: Mac([0x52, 0x54, 0, 0, 0, 1]), values: vec![("name", "rig1".into())] });
        }

        #[test]
        fn every_refusal_names_the_file(bytes: Vec<u8>) {
            prop_assert!(parse(bytes).err().is_none_or(|error| error.to_string().starts_with("nodes.csv:")));
        }
    }
}
