//! The part of the head's disk that listed users' jobs may not fill. The head's database is often
//! on the same disk.

use std::fmt;
use std::path::Path;

use anyhow::{Result, ensure};

const MOST_RESERVED_BYTES: u64 = 5_000_000_000;

#[derive(Debug)]
pub struct NoRoom;

impl NoRoom {
    pub const CAUSE: &str = "the head's disk is nearly full; an admin must free some of it";
}

impl fmt::Display for NoRoom {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(Self::CAUSE)
    }
}

impl std::error::Error for NoRoom {}

fn has_room(disk_bytes: u64, free_bytes: u64, wanted_bytes: u64) -> bool {
    let reserve = MOST_RESERVED_BYTES.min(disk_bytes / 20);
    free_bytes.checked_sub(reserve).is_some_and(|room| wanted_bytes <= room)
}

/// Fails with [`NoRoom`] if writing `bytes` more at `path` would cut into the reserve.
pub fn require_room(path: &Path, bytes: u64) -> Result<()> {
    let disk = nix::sys::statvfs::statvfs(path)?;
    let [size, free] = [disk.blocks(), disk.blocks_available()]
        .map(|count| count.saturating_mul(disk.fragment_size()));
    ensure!(has_room(size, free, bytes), NoRoom);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{NewFiles, Spool};

    #[test]
    fn the_reserve_is_a_twentieth_of_the_disk_and_at_most_5_gb() {
        const GB: u64 = 1_000_000_000;
        assert!(has_room(20 * GB, 3 * GB, 2 * GB) && !has_room(20 * GB, 3 * GB, 2 * GB + 1));
        assert!(has_room(4000 * GB, 5 * GB, 0) && !has_room(4000 * GB, 5 * GB - 1, 0));
    }

    #[test]
    fn a_file_that_would_cut_into_the_reserve_is_refused_and_leaves_nothing() {
        let directory = tempfile::tempdir().unwrap();
        let job = Spool::at(directory.path().into()).create_job().unwrap();
        let mut files = NewFiles::of(&job).sparing_reserve(true);
        assert!(files.copy(&b"begun"[..], 1 << 62).unwrap_err().is::<NoRoom>());
        assert_eq!(std::fs::read_dir(job.path("files")).unwrap().count(), 0);
    }
}
