//! What is stored of a node from one boot to the next.

use anyhow::Result;
use rigboot_api::NodeState;
use rigboot_formats::{Hex, Mac};
use rusqlite::Connection;

use super::cards;
use super::columns::{Text, change, get, select};
use crate::config::NodeAttributes;
use crate::model::binding::Binding;
use crate::model::boot::BootNumber;
use crate::model::hardware::Hardware;
use crate::model::node::{NodeFlags, NodeSeed};

pub fn enrol(database: &Connection, mac: Mac, now_ms: u64) -> Result<()> {
    let insert = "INSERT OR IGNORE INTO nodes (mac, secret, first_seen_ms) VALUES (?, ?, ?)";
    change(database, insert, (Text(mac), Text(Hex::<32>::random()?), now_ms)).map(drop)
}

pub fn seed(database: &Connection, mac: Mac) -> Result<Option<NodeSeed>> {
    Ok(select(database, "SELECT secret FROM nodes WHERE mac = ?", [Text(mac)], |row| {
        get(row, "secret")
    })?
    .pop()
    .map(NodeSeed))
}

pub fn draw_new_seed(database: &Connection, mac: Mac) -> Result<()> {
    let update = "UPDATE nodes SET secret = ? WHERE mac = ?";
    change(database, update, (Text(Hex::<32>::random()?), Text(mac))).map(drop)
}

pub fn hardware(database: &Connection, mac: Mac) -> Result<Hardware> {
    let mut found =
        select(database, "SELECT hardware FROM nodes WHERE mac = ?", [Text(mac)], |row| {
            get(row, "hardware")
        })?;
    Ok(found.pop().unwrap_or_default())
}

pub fn change_hardware<T>(
    database: &Connection,
    mac: Mac,
    edit: impl FnOnce(&mut Hardware) -> Result<T>,
) -> Result<T> {
    let mut hardware = hardware(database, mac)?;
    let result = edit(&mut hardware)?;
    change(
        database,
        "UPDATE nodes SET hardware = ?1 WHERE mac = ?2 AND hardware IS NOT ?1",
        (Text(hardware), Text(mac)),
    )?;
    Ok(result)
}

pub fn flags(database: &Connection) -> Result<Vec<(Mac, NodeFlags)>> {
    let query = "SELECT * FROM nodes WHERE approved OR ipxe_pending OR binding != '{}'";
    select(database, query, [], |row| {
        let binding: Binding = get(row, "binding")?;
        let flags = NodeFlags {
            approved: row.get("approved")?,
            ipxe_pending: row.get("ipxe_pending")?,
            ..NodeFlags::default()
        };
        Ok((get(row, "mac")?, flags.with(&binding)))
    })
}

pub fn is_approved(database: &Connection, mac: Mac) -> Result<bool> {
    let query = "SELECT 1 FROM nodes WHERE mac = ? AND approved";
    Ok(!select(database, query, [Text(mac)], |_| Ok(()))?.is_empty())
}

pub fn set_ipxe_pending(database: &Connection, mac: Mac, pending: bool) -> Result<()> {
    change(database, "UPDATE nodes SET ipxe_pending = ? WHERE mac = ?", (pending, Text(mac)))
        .map(drop)
}

/// Also deletes boots that were refused, since the cause of the refusal is gone.
pub fn approve(database: &Connection, mac: Mac, now_ms: u64) -> Result<()> {
    enrol(database, mac, now_ms)?;
    change(database, "DELETE FROM boots WHERE mac = ? AND stage IS NULL", [Text(mac)])?;
    change(database, "UPDATE nodes SET approved = 1 WHERE mac = ?", [Text(mac)]).map(drop)
}

pub fn forget(database: &Connection, mac: Mac) -> Result<()> {
    cards::forget_node(database, mac)?;
    change(database, "DELETE FROM nodes WHERE mac = ?", [Text(mac)]).map(drop)
}

pub fn all_attributes(database: &Connection) -> Result<Vec<(Mac, NodeAttributes)>> {
    select(database, "SELECT * FROM nodes WHERE traits != '{}'", [], |row| {
        Ok((get(row, "mac")?, get(row, "traits")?))
    })
}

pub fn set_attributes(
    database: &Connection,
    mac: Mac,
    attributes: &NodeAttributes,
    now_ms: u64,
) -> Result<()> {
    enrol(database, mac, now_ms)?;
    change(database, "UPDATE nodes SET traits = ? WHERE mac = ?", (Text(attributes), Text(mac)))
        .map(drop)
}

pub fn forgiven_boot(database: &Connection, mac: Mac) -> Result<BootNumber> {
    let query = "SELECT forgiven_boot FROM nodes WHERE mac = ?";
    Ok(select(database, query, [Text(mac)], |row| row.get(0))?.pop().unwrap_or(0))
}

/// Keeps the node's boots so far from counting as a loop, or against their release.
pub fn forgive(database: &Connection, mac: Mac) -> Result<()> {
    let update = "UPDATE nodes SET forgiven_boot = \
        (SELECT coalesce(max(number), 0) FROM boots WHERE mac = ?1 AND plan IS NOT NULL) WHERE mac = ?1";
    change(database, update, [Text(mac)]).map(drop)
}

/// Returns whether the state differs from the one that was last announced in the event log.
pub fn set_announced(database: &Connection, mac: Mac, state: NodeState) -> Result<bool> {
    let update = "UPDATE nodes SET announced = ?1 WHERE mac = ?2 AND announced != ?1";
    Ok(change(database, update, (Text(state), Text(mac)))? > 0)
}

/// The successor gets the identity, and is expected to have as many GPUs. Its own boots stay,
/// and so does its own binding, since it is another machine.
pub fn hand_over(database: &Connection, old: Mac, successor: Mac, now_ms: u64) -> Result<()> {
    enrol(database, successor, now_ms)?;
    let copy = "UPDATE nodes SET secret = old.secret, hardware = old.hardware \
        FROM nodes AS old WHERE old.mac = ? AND nodes.mac = ?";
    change(database, copy, (Text(old), Text(successor)))?;
    cards::hand_over(database, old, successor)?;
    forget(database, old)
}
