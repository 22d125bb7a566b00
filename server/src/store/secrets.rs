//! The operator's secrets.

use anyhow::Result;
use rigboot_formats::Name;
use rusqlite::Connection;

use super::columns::{Text, change, get, select};
use crate::model::secret::{Audience, Secret};

pub fn all(database: &Connection) -> Result<Vec<Secret>> {
    select(database, "SELECT * FROM secrets ORDER BY name, audience", [], |row| {
        Ok(Secret {
            number: row.get("number")?,
            audience: get(row, "audience")?,
            name: get(row, "name")?,
            value: row.get("value")?,
            set_ms: row.get("set_ms")?,
        })
    })
}

/// Setting the same value again changes nothing, so that no node turns stale.
pub fn set(
    database: &Connection,
    audience: &Audience,
    name: &Name,
    value: &[u8],
    now_ms: u64,
) -> Result<()> {
    let replace = "REPLACE INTO secrets SELECT NULL, ?1, ?2, ?3, ?4 WHERE NOT EXISTS \
        (SELECT 1 FROM secrets WHERE audience = ?1 AND name = ?2 AND value = ?3)";
    change(database, replace, (Text(audience), Text(name), value, now_ms)).map(drop)
}

pub fn remove(database: &Connection, audience: &Audience, name: &Name) -> Result<bool> {
    Ok(change(
        database,
        "DELETE FROM secrets WHERE audience = ? AND name = ?",
        (Text(audience), Text(name)),
    )? > 0)
}

pub fn hand_over(database: &Connection, from: &Audience, to: &Audience) -> Result<()> {
    change(
        database,
        "UPDATE OR REPLACE secrets SET audience = ? WHERE audience = ?",
        (Text(to), Text(from)),
    )
    .map(drop)
}

pub fn remove_all(database: &Connection, audience: &Audience) -> Result<()> {
    change(database, "DELETE FROM secrets WHERE audience = ?", [Text(audience)]).map(drop)
}
