//! A day of each node's temperatures and power.

use anyhow::Result;
use rigboot_formats::Mac;
use rigboot_formats::wire::Reading;
use rusqlite::Connection;

use super::columns::{Text, change, get, select};

pub const SLOT_MS: u64 = 5 * 60 * 1000;
const DAY_MS: u64 = 24 * 3600 * 1000;

pub fn save(database: &Connection, mac: Mac, readings: &[Reading], now_ms: u64) -> Result<()> {
    let values = (Text(mac), now_ms % DAY_MS / SLOT_MS, now_ms, serde_json::to_string(readings)?);
    change(database, "REPLACE INTO readings VALUES (?, ?, ?, ?)", values).map(drop)
}

/// Returns the readings oldest first.
pub fn of_last_day(
    database: &Connection,
    mac: Mac,
    now_ms: u64,
) -> Result<Vec<(u64, Vec<Reading>)>> {
    let query = "SELECT * FROM readings WHERE mac = ? AND at_ms > ? AND at_ms <= ? ORDER BY at_ms";
    select(database, query, (Text(mac), now_ms.saturating_sub(DAY_MS), now_ms + SLOT_MS), |row| {
        Ok((row.get("at_ms")?, get(row, "readings")?))
    })
}
