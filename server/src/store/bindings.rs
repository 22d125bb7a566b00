//! Which machine each node is bound to, and what else a registration is judged by.

use std::collections::BTreeSet;

use anyhow::Result;
use rigboot_formats::Mac;
use rusqlite::Connection;

use super::columns::{Text, change, get, select};
use crate::model::binding::Binding;
use crate::model::boot::{Boot, BootNumber};
use crate::model::serials::SerialHash;

/// A serial number that this many other nodes have is some maker's placeholder. A lower limit would
/// catch a machine that has booted from its other NICs.
const COMMON_AT: usize = 3;
const MAX_PORTS_PER_BOOT: usize = 4;

pub fn of_node(database: &Connection, mac: Mac) -> Result<Binding> {
    let query = "SELECT binding FROM nodes WHERE mac = ?";
    Ok(select(database, query, [Text(mac)], |row| get(row, "binding"))?.pop().unwrap_or_default())
}

pub fn save(database: &Connection, mac: Mac, binding: &Binding) -> Result<()> {
    let update = "UPDATE nodes SET binding = ?1 WHERE mac = ?2 AND binding != ?1";
    change(database, update, (Text(binding), Text(mac))).map(drop)
}

pub fn set_serials(database: &Connection, mac: Mac, serials: &[SerialHash]) -> Result<()> {
    let delete =
        "DELETE FROM serials WHERE mac = ? AND hash NOT IN (SELECT value FROM json_each(?))";
    change(database, delete, (Text(mac), Text(serials)))?;
    let insert = "INSERT OR IGNORE INTO serials SELECT value, ? FROM json_each(?)";
    change(database, insert, (Text(mac), Text(serials))).map(drop)
}

/// Returns those of the serial numbers that several nodes other than `mac` have shown.
pub fn common_among(
    database: &Connection,
    mac: Mac,
    serials: &[SerialHash],
) -> Result<BTreeSet<SerialHash>> {
    let query = "SELECT value FROM json_each(?) WHERE EXISTS \
        (SELECT 1 FROM serials WHERE hash = value AND mac != ? LIMIT 1 OFFSET ?)";
    let parameters = (Text(serials), Text(mac), COMMON_AT - 1);
    Ok(select(database, query, parameters, |row| get(row, "value"))?.into_iter().collect())
}

/// Notes a switch port for the node's latest boot, unless that has registered already.
pub fn add_port(database: &Connection, mac: Mac, port: &str) -> Result<()> {
    let update = "UPDATE boots SET ports = json_insert(ports, '$[#]', ?2) \
        WHERE number = (SELECT max(number) FROM boots WHERE mac = ?1) AND inventory IS NULL \
        AND json_array_length(ports) < ?3 AND ?2 NOT IN (SELECT value FROM json_each(ports))";
    change(database, update, (Text(mac), port, MAX_PORTS_PER_BOOT)).map(drop)
}

pub fn has_registered_after(database: &Connection, boot: &Boot) -> Result<bool> {
    let query =
        "SELECT 1 FROM boots WHERE mac = ? AND number > ? AND inventory IS NOT NULL LIMIT 1";
    Ok(!select(database, query, (Text(boot.mac), boot.number), |_| Ok(()))?.is_empty())
}

pub fn ports(database: &Connection, boot: BootNumber) -> Result<BTreeSet<String>> {
    let query = "SELECT ports FROM boots WHERE number = ?";
    Ok(select(database, query, [boot], |row| get(row, "ports"))?.pop().unwrap_or_default())
}

pub fn set_refusal(database: &Connection, boot: BootNumber, cause: &str) -> Result<()> {
    let update = "UPDATE boots SET refusal = ?1 WHERE number = ?2 AND refusal IS NOT ?1";
    change(database, update, (cause, boot)).map(drop)
}

/// The boot's problem goes too, since that is the node's own report of the refusal.
pub fn clear_refusal(database: &Connection, boot: BootNumber) -> Result<()> {
    let update =
        "UPDATE boots SET refusal = NULL, problem = NULL WHERE number = ? AND refusal IS NOT NULL";
    change(database, update, [boot]).map(drop)
}
