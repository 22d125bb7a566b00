//! Keeps room inside the database's files, so that nodes still boot when the disk is full.
//!
//! SQLite shrinks neither its file nor its write-ahead log, and reuses both. So a large row that is
//! written and deleted leaves space that no other program can take.

use anyhow::Result;
use rusqlite::Connection;

use super::Store;

const LEAST_BYTES: u64 = 8 << 20;
/// One boot of a node, with its events and its proof, takes about this much.
const BYTES_PER_NODE: u64 = 8 << 10;
/// Writing more would hold up the leases for too long.
const MOST_BYTES: u64 = 64 << 20;

pub struct Room {
    pub free_bytes: u64,
    pub wanted_bytes: u64,
}

pub fn room(database: &Connection) -> Result<Room> {
    let query = "SELECT freelist_count * page_size, (SELECT count(*) FROM nodes) \
        FROM pragma_freelist_count, pragma_page_size";
    let (free_bytes, nodes): (u64, u64) = database.query_one(query, [], |row| row.try_into())?;
    Ok(Room { free_bytes, wanted_bytes: (LEAST_BYTES + nodes * BYTES_PER_NODE).min(MOST_BYTES) })
}

/// This takes two commits, since SQLite does not write pages that are free again by the commit.
pub async fn set_aside(store: &Store, bytes: u64) -> Result<()> {
    let fill = format!(
        "DROP TABLE IF EXISTS reserve; CREATE TABLE reserve (bytes); INSERT INTO reserve VALUES (zeroblob({bytes}))"
    );
    store.run(move |database| Ok(database.execute_batch(&fill)?)).await?;
    store.run(|database| Ok(database.execute_batch("DROP TABLE reserve")?)).await
}
