//! Bounds what the database holds of machines that have only ever asked to boot.

use anyhow::Result;
use rigboot_formats::Mac;
use rusqlite::Connection;

use super::columns::{get, select};
use super::nodes;

/// These limits hold the first boot of twice the largest hall.
const MACHINES_KEPT: usize = 10_000;
const EVENTS_KEPT: u64 = 200_000;
/// No more are deleted in one job, so that no lease waits for long.
pub const MACHINES_PER_JOB: usize = 1000;

/// Returns the strangers that are past the limits, which are those that came first.
pub fn surplus(database: &Connection, is_stranger: impl Fn(Mac) -> bool) -> Result<Vec<Mac>> {
    let query = "SELECT mac, (SELECT count(*) FROM boots JOIN events ON boot = boots.number WHERE boots.mac = nodes.mac) \
        FROM nodes WHERE NOT approved AND NOT EXISTS (SELECT 1 FROM boots WHERE boots.mac = nodes.mac AND inventory IS NOT NULL) \
        ORDER BY number DESC";
    let all = select(database, query, [], |row| Ok((get(row, "mac")?, row.get::<_, u64>(1)?)))?;
    let mut events = 0;
    let strangers = all.into_iter().filter(|(mac, _)| is_stranger(*mac)).enumerate();
    let past_the_limits = strangers.skip_while(|(newer, (_, own))| {
        events += own;
        *newer < MACHINES_KEPT && events <= EVENTS_KEPT
    });
    Ok(past_the_limits.map(|(_, (mac, _))| mac).collect())
}

pub fn forget(database: &Connection, macs: &[Mac]) -> Result<()> {
    macs.iter().try_for_each(|&mac| nodes::forget(database, mac))
}
