use anyhow::Result;
use rigboot_formats::{Hex, Mac};
use rusqlite::Connection;

use super::columns::{Text, change, select};
use super::nodes;
use crate::jobs::Conduct;

/// Of a node's jobs in which it was not caught.
const JOBS_KEPT: u32 = 50;

/// A node that is no longer on record is left out.
pub fn save(
    database: &Connection,
    (job, submitted_ms): (Hex<16>, u64),
    mac: Mac,
    checked: u32,
    caught: Option<String>,
) -> Result<()> {
    let upsert = "INSERT INTO tallies SELECT mac, ?2, ?3, ?4, ?5, 0 FROM nodes WHERE mac = ?1 \
        ON CONFLICT DO UPDATE SET checked = ?4, caught = ?5";
    change(database, upsert, (Text(mac), Text(job), submitted_ms, checked, caught))?;
    let prune = "DELETE FROM tallies WHERE mac = ?1 AND caught IS NULL AND submitted_ms < \
        (SELECT submitted_ms FROM tallies WHERE mac = ?1 ORDER BY submitted_ms DESC LIMIT 1 OFFSET ?2)";
    change(database, prune, (Text(mac), JOBS_KEPT - 1)).map(drop)
}

/// Returns whether there was anything to pardon.
pub fn pardon(database: &Connection, mac: Mac) -> Result<bool> {
    let update =
        "UPDATE tallies SET pardoned = 1 WHERE mac = ? AND caught IS NOT NULL AND NOT pardoned";
    Ok(change(database, update, [Text(mac)])? > 0)
}

pub fn conduct(database: &Connection, mac: Mac) -> Result<Conduct> {
    let (proofs_passed, proofs_failed) = nodes::hardware(database, mac)?.passes_and_failures();
    let mut conduct = Conduct { proofs_passed, proofs_failed, ..Conduct::default() };
    select(
        database,
        "SELECT * FROM tallies WHERE mac = ? ORDER BY submitted_ms",
        [Text(mac)],
        |row| {
            let (caught, pardoned): (Option<String>, bool) =
                (row.get("caught")?, row.get("pardoned")?);
            conduct.checks_passed += row.get::<_, u64>("checked")?;
            conduct.catches += u64::from(caught.is_some());
            conduct.charge = caught.filter(|_| !pardoned).or(conduct.charge.take());
            Ok(())
        },
    )?;
    Ok(conduct)
}
