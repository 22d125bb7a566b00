//! The releases, and the groups' pointers to them.

use std::collections::BTreeMap;

use anyhow::Result;
use rigboot_formats::Name;
use rigboot_formats::release::SignedRelease;
use rusqlite::Connection;

use super::columns::{Text, change, get, select};
use crate::model::release::{Catalog, ReleasePointer, StoredRelease};

pub fn catalog(database: &Connection) -> Result<Catalog> {
    Ok(Catalog::new(all(database)?, pointers(database)?))
}

pub fn all(database: &Connection) -> Result<Vec<StoredRelease>> {
    select(database, "SELECT * FROM releases", [], |row| {
        Ok(StoredRelease {
            number: row.get("number")?,
            id: get(row, "id")?,
            signed: SignedRelease {
                payload: row.get("payload")?,
                signature: get(row, "signature")?,
            },
            contents: get(row, "payload")?,
            note: row.get("note")?,
            created_ms: row.get("created_ms")?,
        })
    })
}

/// Returns the release's number, which is an earlier one if the release exists already.
pub fn insert(
    database: &Connection,
    signed: &SignedRelease,
    note: &str,
    now_ms: u64,
) -> Result<u32> {
    let id = Text(signed.id());
    if let Some(number) =
        select(database, "SELECT number FROM releases WHERE id = ?", [&id], |row| row.get(0))?.pop()
    {
        // The earlier record may be damaged, or signed with a key that is lost.
        set_signed(database, number, signed)?;
        return Ok(number);
    }
    let insert =
        "INSERT INTO releases (id, payload, signature, note, created_ms) VALUES (?, ?, ?, ?, ?)";
    change(database, insert, (id, &signed.payload, Text(signed.signature), note, now_ms))?;
    Ok(database.last_insert_rowid().try_into()?)
}

pub fn set_signed(database: &Connection, number: u32, signed: &SignedRelease) -> Result<()> {
    let update = "UPDATE releases SET id = ?, payload = ?, signature = ? WHERE number = ?";
    change(database, update, (Text(signed.id()), &signed.payload, Text(signed.signature), number))
        .map(drop)
}

/// Says whether there is a release, or has ever been one.
pub fn any_was_made(database: &Connection) -> Result<bool> {
    let query = "SELECT EXISTS (SELECT 1 FROM sqlite_sequence WHERE name = 'releases')";
    Ok(database.query_one(query, [], |row| row.get(0))?)
}

fn pointers(database: &Connection) -> Result<BTreeMap<Name, ReleasePointer>> {
    let rows = select(database, "SELECT * FROM pointers", [], |row| {
        Ok((
            get(row, "group_name")?,
            ReleasePointer { current: row.get("current")?, previous: row.get("previous")? },
        ))
    })?;
    Ok(rows.into_iter().collect())
}

pub fn point(database: &Connection, group: &Name, pointer: Option<ReleasePointer>) -> Result<()> {
    match pointer {
        Some(ReleasePointer { current, previous }) => change(
            database,
            "REPLACE INTO pointers VALUES (?, ?, ?)",
            (Text(group), current, previous),
        ),
        None => change(database, "DELETE FROM pointers WHERE group_name = ?", [Text(group)]),
    }
    .map(drop)
}

pub fn remove(database: &Connection, number: u32) -> Result<()> {
    change(database, "DELETE FROM releases WHERE number = ?", [number]).map(drop)
}

/// Returns the releases that nodes run or would fall back on. For each node these are the releases
/// of its last boot, of its last registered boot, and of its last good boot.
pub fn held_by_nodes(database: &Connection) -> Result<Vec<u32>> {
    let query = "SELECT DISTINCT plan ->> '$.release' FROM boots WHERE number IN (\
        SELECT max(number) FROM boots WHERE plan IS NOT NULL GROUP BY mac \
        UNION SELECT number FROM boots WHERE token_hash IS NOT NULL \
        UNION SELECT coalesce(max(number) FILTER (WHERE stage = 'proved'), max(number)) \
        FROM boots WHERE stage IN ('ready', 'proved') GROUP BY mac)";
    select(database, query, [], |row| row.get(0))
}
