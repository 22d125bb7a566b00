//! The limits that keep a small inventory from taking much time or memory.

use anyhow::{Error, anyhow};

/// `rigboot.toml` has room for about as many.
pub const MAX_NODES: usize = 100_000;
/// This counts a table's filled rows, or the NICs and hosts of the other formats.
pub const MAX_ROWS: usize = 200_000;
/// Excel may save a million empty rows below the filled ones.
pub const MAX_LINES: usize = 2_000_000;
pub const MAX_COLUMNS: usize = 1_000;
/// This counts the filled cells of a text, the stored cells of a sheet, or YAML's keys and values.
pub const MAX_CELLS: usize = 2_000_000;
/// Excel has the same limit.
pub const MAX_CELL_CHARS: usize = 32_767;
/// An imported value is a name, a label, or a list of MACs or addresses.
pub const MAX_VALUE_CHARS: usize = 1_000;
/// This is the depth of YAML's lists and maps, and of the blocks in `dhcpd.conf`.
pub const MAX_DEPTH: usize = 32;
pub const MAX_ALIASES: usize = 50_000;
/// This counts the keys and values that all aliases together stand for.
pub const MAX_ALIASED_VALUES: usize = 300_000;
pub const MAX_MAC_COLUMNS: usize = 16;
/// Further errors are only counted.
pub const MAX_FAULTS: usize = 10_000;
pub const MAX_UNPACKED_BYTES: u64 = 50_000_000;
/// A workbook is a zip archive, and these are its files.
pub const MAX_WORKBOOK_PARTS: usize = 2_000;
/// Excel allows 65,490 cell formats.
pub const MAX_STYLES: usize = 100_000;
pub const MAX_STYLE_BYTES: usize = 1_000;

pub fn exceeded(limit: usize, what: &str) -> Error {
    anyhow!("more than the limit of {limit} {what}; split the file, or delete what is not needed")
}
