//! The orders that wait for Slurm jobs, and how long earlier orders to reboot took.

use anyhow::Result;
use rigboot_formats::Mac;
use rusqlite::Connection;

use super::columns::{Text, change, get, select};
use crate::model::power_order::StoredOrder;

pub fn all(database: &Connection) -> Result<Vec<(Mac, StoredOrder)>> {
    select(database, "SELECT * FROM power_orders", [], |row| {
        Ok((get(row, "mac")?, get(row, "waiting")?))
    })
}

pub fn set(database: &Connection, mac: Mac, order: Option<StoredOrder>) -> Result<()> {
    match order {
        Some(order) => {
            change(database, "REPLACE INTO power_orders VALUES (?, ?)", (Text(mac), Text(order)))
        }
        None => change(database, "DELETE FROM power_orders WHERE mac = ?", [Text(mac)]),
    }
    .map(drop)
}

/// Also takes a database that has not been migrated yet, and so lacks the table.
pub fn remove_all(database: &Connection) -> Result<usize> {
    if database.table_exists(None::<&str>, "power_orders")? {
        change(database, "DELETE FROM power_orders", [])
    } else {
        Ok(0)
    }
}

/// Returns the shortest time on record from an order to reboot to the firmware's first packet.
pub fn shortest_reboot_ms(database: &Connection, mac: Mac) -> Result<Option<u64>> {
    let query = "SELECT min(took_ms) FROM (SELECT ending ->> '$.how' AS how, \
        lead(started_ms) OVER (ORDER BY number) - (ending ->> '$.at_ms') AS took_ms \
        FROM boots WHERE mac = ?) WHERE how = 'reboot' AND took_ms >= 0";
    Ok(select(database, query, [Text(mac)], |row| row.get(0))?.pop().flatten())
}
