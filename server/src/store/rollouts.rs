use std::collections::BTreeMap;

use anyhow::Result;
use rigboot_formats::Mac;
use rusqlite::Connection;

use super::columns::{Text, change, get, select};
use crate::rollout::{Course, Member};

const ROLLOUTS_KEPT: u32 = 20;

/// Newest first.
pub fn all(database: &Connection) -> Result<Vec<(u32, Course)>> {
    select(database, "SELECT * FROM rollouts ORDER BY number DESC", [], |row| {
        Ok((row.get("number")?, get(row, "course")?))
    })
}

pub fn insert(database: &Connection, course: &Course) -> Result<u32> {
    change(database, "INSERT INTO rollouts VALUES (NULL, ?)", [Text(course)])?;
    let number: u32 = database.last_insert_rowid().try_into()?;
    change(
        database,
        "DELETE FROM rollouts WHERE number <= ?",
        [number.saturating_sub(ROLLOUTS_KEPT)],
    )?;
    Ok(number)
}

pub fn update(database: &Connection, number: u32, course: &Course) -> Result<()> {
    change(database, "UPDATE rollouts SET course = ? WHERE number = ?", (Text(course), number))
        .map(drop)
}

pub fn members(database: &Connection, number: u32) -> Result<BTreeMap<Mac, Member>> {
    let query = "SELECT * FROM rollout_members WHERE rollout = ?";
    Ok(select(database, query, [number], |row| Ok((get(row, "mac")?, get(row, "member")?)))?
        .into_iter()
        .collect())
}

pub fn save_member(database: &Connection, number: u32, mac: Mac, member: &Member) -> Result<()> {
    change(
        database,
        "REPLACE INTO rollout_members VALUES (?, ?, ?)",
        (number, Text(mac), Text(member)),
    )
    .map(drop)
}
