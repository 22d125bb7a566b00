//! How many of each node's results were checked in each job, and whether one was wrong.

use anyhow::Result;
use rigboot_formats::{Hex, Mac};
use rusqlite::Connection;

use super::columns::{Text, change, select};
use super::nodes;
use crate::model::reputation::TrackRecord;

/// Jobs in which the node returned a wrong result are kept beyond this limit.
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

pub fn track_record(database: &Connection, mac: Mac) -> Result<TrackRecord> {
    let hardware = nodes::hardware(database, mac)?;
    let (proofs_passed, proofs_failed) = hardware.passes_and_failures();
    let suspect_periods = hardware.suspect_periods;
    let mut record =
        TrackRecord { proofs_passed, proofs_failed, suspect_periods, ..TrackRecord::default() };
    select(
        database,
        "SELECT * FROM tallies WHERE mac = ? ORDER BY submitted_ms",
        [Text(mac)],
        |row| {
            let caught: Option<String> = row.get("caught")?;
            let pardoned: bool = row.get("pardoned")?;
            record.checks_passed += row.get::<_, u64>("checked")?;
            record.catches += u64::from(caught.is_some());
            record.wrong_result = caught.filter(|_| !pardoned).or(record.wrong_result.take());
            Ok(())
        },
    )?;
    Ok(record)
}
