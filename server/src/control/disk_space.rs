//! Says that the head's disk is filling up, and keeps the database writable once it is full.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use nix::sys::statvfs::statvfs;
use rigboot_formats::{DataDir, megabytes};

use super::task::{Task, USUAL_PERIOD};
use crate::clock::Now;
use crate::state::faults::{FaultKind, HeadFaults};
use crate::store::{Store, event_log, reserve};

/// A disk is low below a twentieth of its size, and in no case above this.
const AMPLE_BYTES: u64 = 10_000_000_000;
const FULL_BYTES: u64 = 1_000_000;
const CURES: &str = "free some, as with `rigboot release gc` or `rigboot volume gc`";

#[derive(Clone, Copy)]
struct Space {
    bytes: u64,
    free_bytes: u64,
    files: u64,
    free_files: u64,
}

impl Space {
    fn of(path: &Path) -> Option<Self> {
        let disk = statvfs(path).ok()?;
        Some(Self {
            bytes: disk.blocks().saturating_mul(disk.fragment_size()),
            free_bytes: disk.blocks_available().saturating_mul(disk.fragment_size()),
            files: disk.files(),
            free_files: disk.files_available(),
        })
    }

    /// Returns what is left, if that is little. Some file systems have no limit on files, and give 0.
    fn shortage(self) -> Option<String> {
        if self.free_bytes < (self.bytes / 20).min(AMPLE_BYTES) {
            Some(format!("{} of space", megabytes(self.free_bytes)))
        } else {
            (self.free_files < self.files / 20)
                .then(|| format!("room for {} files", self.free_files))
        }
    }
}

pub struct DiskSpace {
    pub data: DataDir,
    pub store: Store,
    pub faults: Arc<HeadFaults>,
    /// The write-ahead log may be new, so room is set aside at each start.
    pub has_set_aside: bool,
}

impl Task for DiskSpace {
    const PURPOSE: &str = "keep room in the database";

    async fn tick(&mut self, _: Now) -> Result<Duration> {
        // Under Compose each of these folders may lie on a disk of its own.
        let low = [self.data.state(), self.data.artifacts(), self.data.jobs()]
            .into_iter()
            .find_map(|folder| {
                let left = Space::of(&folder)?.shortage()?;
                Some(format!("the head has only {left} left in {}; {CURES}", folder.display()))
            });
        self.faults.set(FaultKind::DiskLow, low);
        let free_bytes = Space::of(&self.data.state()).map_or(u64::MAX, |space| space.free_bytes);
        let full = "the head's disk is full: its nodes still boot, but no new machine does, and no log is kept";
        self.faults.set(FaultKind::DiskFull, (free_bytes < FULL_BYTES).then(|| full.into()));

        let room = self.store.run(reserve::room).await?;
        let is_short = room.free_bytes < room.wanted_bytes / 2;
        // Both the log and the database may grow by that much.
        if (is_short || !self.has_set_aside) && free_bytes > 2 * room.wanted_bytes + FULL_BYTES {
            reserve::set_aside(&self.store, room.wanted_bytes).await?;
            self.has_set_aside = true;
        } else if room.free_bytes < room.wanted_bytes / 4 && free_bytes < FULL_BYTES {
            self.store.run(event_log::drop_oldest).await?;
        }
        Ok(USUAL_PERIOD)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disk_is_low_by_its_share_of_space_or_files_unless_much_is_left() {
        const GB: u64 = 1_000_000_000;
        let is_low = |bytes, free_bytes, files, free_files| {
            Space { bytes, free_bytes, files, free_files }.shortage().is_some()
        };
        assert!(is_low(100 * GB, 4 * GB, 0, 0) && !is_low(100 * GB, 6 * GB, 0, 0));
        assert!(!is_low(10_000 * GB, 100 * GB, 0, 0));
        assert!(is_low(100 * GB, 50 * GB, 1000, 10));
    }
}
