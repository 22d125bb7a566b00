//! The last rollouts, and their members.

use std::collections::BTreeMap;

use anyhow::Result;
use rigboot_formats::Mac;
use rusqlite::Connection;

use super::columns::{Text, change, get, select};
use crate::model::rollout::{RolloutMember, RolloutRecord};

const ROLLOUTS_KEPT: u32 = 20;

/// Returns the rollouts newest first, with their numbers.
pub fn all(database: &Connection) -> Result<Vec<(u32, RolloutRecord)>> {
    select(database, "SELECT * FROM rollouts ORDER BY number DESC", [], |row| {
        Ok((row.get("number")?, get(row, "course")?))
    })
}

/// Returns the rollout that has not ended. Only one rollout runs at a time.
pub fn unfinished(database: &Connection) -> Result<Option<(u32, RolloutRecord)>> {
    Ok(all(database)?.into_iter().find(|(_, record)| record.ended_ms.is_none()))
}

pub fn insert(database: &Connection, record: &RolloutRecord) -> Result<u32> {
    change(database, "INSERT INTO rollouts VALUES (NULL, ?)", [Text(record)])?;
    let number: u32 = database.last_insert_rowid().try_into()?;
    change(
        database,
        "DELETE FROM rollouts WHERE number <= ?",
        [number.saturating_sub(ROLLOUTS_KEPT)],
    )?;
    Ok(number)
}

pub fn update(database: &Connection, number: u32, record: &RolloutRecord) -> Result<()> {
    change(database, "UPDATE rollouts SET course = ? WHERE number = ?", (Text(record), number))
        .map(drop)
}

pub fn members(database: &Connection, number: u32) -> Result<BTreeMap<Mac, RolloutMember>> {
    let query = "SELECT * FROM rollout_members WHERE rollout = ?";
    Ok(select(database, query, [number], |row| Ok((get(row, "mac")?, get(row, "member")?)))?
        .into_iter()
        .collect())
}

pub fn save_member(
    database: &Connection,
    number: u32,
    mac: Mac,
    member: &RolloutMember,
) -> Result<()> {
    change(
        database,
        "REPLACE INTO rollout_members VALUES (?, ?, ?)",
        (number, Text(mac), Text(member)),
    )
    .map(drop)
}
