//! Keeps room inside the database's files, so that nodes still boot when the disk is full.
//!
//! SQLite shrinks neither its file nor its write-ahead log, and reuses both. So a large row that is
//! written and deleted leaves space that no other program can take.

use std::fs::File;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, ensure};
use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::statvfs::fstatvfs;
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

/// Copies the write-ahead log into the database, and empties it. The log keeps its blocks on the
/// disk, which may fill up before the next start.
pub fn checkpoint(database: &Connection) -> Result<()> {
    let path = format!("{}-wal", database.path().context("it has no file")?);
    let room = LogRoom::if_sure_to_return(&path);
    let mode = if room.is_some() { "TRUNCATE" } else { "FULL" };
    let pragma = format!("PRAGMA wal_checkpoint({mode})");
    let is_blocked: bool = database.query_one(&pragma, [], |row| row.get(0))?;
    room.iter().try_for_each(LogRoom::hold)?;
    ensure!(!is_blocked, "another program is using it");
    Ok(())
}

/// The blocks that the write-ahead log has on the disk.
struct LogRoom {
    log: File,
    bytes: u64,
}

impl LogRoom {
    /// Returns `None` if the log might not get its blocks back once it is emptied. Some file systems
    /// hold no blocks past a file's end, and on a nearly full disk another program may take them.
    fn if_sure_to_return(path: &str) -> Option<Self> {
        let log = File::options().write(true).open(path).ok()?;
        let (metadata, disk) = (log.metadata().ok()?, fstatvfs(&log).ok()?);
        let bytes = metadata.len().max(metadata.blocks() * 512).clamp(1, 2 * MOST_BYTES);
        let is_ample = disk.blocks_available().saturating_mul(disk.fragment_size()) > 2 * bytes;
        Some(Self { log, bytes }).filter(|room| is_ample && room.hold().is_ok())
    }

    fn hold(&self) -> Result<()> {
        Ok(fallocate(&self.log, FallocateFlags::FALLOC_FL_KEEP_SIZE, 0, self.bytes.try_into()?)?)
    }
}
