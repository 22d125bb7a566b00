//! The event log, in the table `feed`, and how far the webhook has delivered it.

use anyhow::Result;
use rigboot_api::FleetEvent;
use rusqlite::Connection;

use super::columns::{Text, change, get, get_optional, select};
use crate::model::event::NewEvent;

const EVENTS_KEPT: usize = 1_000_000;
const EVENTS_ALWAYS_KEPT: usize = 1000;
const EVENTS_DROPPED_AT_ONCE: usize = 10_000;

pub fn add(database: &Connection, event: &NewEvent, now_ms: u64) -> Result<()> {
    let values =
        (now_ms, Text(event.kind), Text(event.mac), &event.what, &event.detail, event.failure);
    change(database, "INSERT INTO feed VALUES (NULL, ?, ?, ?, ?, ?, ?)", values).map(drop)
}

/// Leaves out the nodes' names, which only the configuration knows.
pub fn after(database: &Connection, id: u64, limit: usize) -> Result<Vec<FleetEvent>> {
    select(
        database,
        "SELECT * FROM feed WHERE number > ? ORDER BY number LIMIT ?",
        (id, limit),
        |row| {
            Ok(FleetEvent {
                id: row.get("number")?,
                at_ms: row.get("at_ms")?,
                kind: get(row, "kind")?,
                node: None,
                mac: get_optional(row, "mac")?,
                what: row.get("what")?,
                detail: row.get("detail")?,
                failure: row.get("failure")?,
            })
        },
    )
}

pub fn last_id(database: &Connection) -> Result<u64> {
    Ok(database.query_one("SELECT coalesce(max(number), 0) FROM feed", [], |row| row.get(0))?)
}

pub fn delivered(database: &Connection) -> Result<u64> {
    Ok(database.query_one("SELECT delivered FROM webhook", [], |row| row.get(0))?)
}

pub fn set_delivered(database: &Connection, id: u64) -> Result<()> {
    change(database, "UPDATE webhook SET delivered = ?1 WHERE delivered != ?1", [id]).map(drop)
}

/// Makes room in a database that cannot grow, out of the oldest events that the webhook is done with.
pub fn drop_oldest(database: &Connection) -> Result<()> {
    let delete = "DELETE FROM feed WHERE number IN (SELECT number FROM feed \
        WHERE number <= (SELECT delivered FROM webhook) - ? ORDER BY number LIMIT ?)";
    change(database, delete, [EVENTS_ALWAYS_KEPT, EVENTS_DROPPED_AT_ONCE]).map(drop)
}

pub fn prune(database: &Connection) -> Result<()> {
    change(
        database,
        "DELETE FROM feed WHERE number <= (SELECT max(number) FROM feed) - ?",
        [EVENTS_KEPT],
    )
    .map(drop)
}
