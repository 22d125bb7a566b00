//! The UIDs and GIDs that have been given out.

use anyhow::Result;
use rusqlite::Connection;

use super::columns::{Text, change, get, select};
use crate::model::account::IssuedId;

/// Returns the IDs in the order in which they were last given out.
pub fn all(database: &Connection) -> Result<Vec<IssuedId>> {
    select(database, "SELECT * FROM account_ids ORDER BY turn", [], |row| {
        Ok(IssuedId { id: row.get("id")?, name: get(row, "name")?, user_gid: row.get("user_gid")? })
    })
}

pub fn save(database: &Connection, issued: &IssuedId) -> Result<()> {
    let statement = "REPLACE INTO account_ids
        VALUES (?, ?, ?, (SELECT coalesce(max(turn), 0) + 1 FROM account_ids))";
    change(database, statement, (issued.id, Text(&issued.name), issued.user_gid)).map(drop)
}
