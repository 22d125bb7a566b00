//! Tracks which nodes' rows have changed. Triggers do it, so that no writer can forget to.

use anyhow::Result;
use rigboot_formats::Mac;
use rusqlite::Connection;

use super::columns::{change, get, select};

/// At first, every node counts as changed.
pub(super) fn track(database: &Connection) -> Result<()> {
    database.execute_batch("CREATE TEMP TABLE changed (mac TEXT PRIMARY KEY) WITHOUT ROWID; INSERT INTO changed SELECT mac FROM nodes")?;
    let causes = [
        ("INSERT ON boots", "NEW"),
        ("UPDATE ON boots", "NEW"),
        ("DELETE ON boots", "OLD"),
        ("UPDATE OF approved, traits ON nodes", "NEW"),
        ("DELETE ON nodes", "OLD"),
    ];
    for (number, (cause, row)) in causes.into_iter().enumerate() {
        database.execute_batch(&format!(
            "CREATE TEMP TRIGGER note_change{number} AFTER {cause} BEGIN INSERT INTO changed VALUES ({row}.mac) ON CONFLICT DO NOTHING; END"
        ))?;
    }
    Ok(())
}

pub fn take(database: &Connection) -> Result<Vec<Mac>> {
    let macs = select(database, "SELECT mac FROM changed", [], |row| get(row, "mac"))?;
    if !macs.is_empty() {
        change(database, "DELETE FROM changed", [])?;
    }
    Ok(macs)
}
