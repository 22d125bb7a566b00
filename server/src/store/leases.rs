//! The DHCP leases.

use anyhow::Result;
use rigboot_formats::Mac;
use rusqlite::Connection;

use super::columns::{Text, change, get, select};
use crate::model::lease::Lease;

pub fn all(database: &Connection) -> Result<Vec<Lease>> {
    select(database, "SELECT * FROM leases", [], |row| {
        Ok(Lease {
            mac: get(row, "mac")?,
            address: get(row, "address")?,
            expires: row.get("expires_s")?,
        })
    })
}

/// Replaces both the MAC's earlier lease and the address's.
pub fn save(database: &Connection, lease: Lease) -> Result<()> {
    change(
        database,
        "REPLACE INTO leases VALUES (?, ?, ?)",
        (Text(lease.mac), Text(lease.address), lease.expires),
    )
    .map(drop)
}

pub fn remove(database: &Connection, mac: Mac) -> Result<()> {
    change(database, "DELETE FROM leases WHERE mac = ?", [Text(mac)]).map(drop)
}

pub fn holder(database: &Connection, address: std::net::Ipv4Addr) -> Result<Option<Mac>> {
    Ok(select(database, "SELECT mac FROM leases WHERE address = ?", [Text(address)], |row| {
        get(row, "mac")
    })?
    .pop())
}
