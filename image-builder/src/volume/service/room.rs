//! How much of the head's disk users' volumes may take.

use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use rigboot_formats::megabytes;

/// A twentieth of the file system stays free for the head, but no more than this.
const MAX_RESERVE_BYTES: u64 = 20_000_000_000;
/// The volumes of one user may take this part of the file system.
const SHARES: u64 = 4;

/// The file system that holds the volumes.
#[derive(Clone, Copy)]
pub struct Disk {
    total: u64,
    free: u64,
}

impl Disk {
    pub fn at(path: &Path) -> Result<Self> {
        let found = nix::sys::statvfs::statvfs(path)?;
        let bytes = |blocks: u64| blocks.saturating_mul(found.fragment_size());
        Ok(Self { total: bytes(found.blocks()), free: bytes(found.blocks_available()) })
    }

    fn reserve(self) -> u64 {
        (self.total / 20).min(MAX_RESERVE_BYTES)
    }

    fn spare(self) -> u64 {
        self.free.saturating_sub(self.reserve())
    }

    fn left_of_share(self, used: u64) -> u64 {
        (self.total / SHARES).saturating_sub(used)
    }

    /// Returns the largest size of a new volume, for an owner whose others take `used` bytes.
    pub fn room(self, used: u64) -> u64 {
        self.spare().min(self.left_of_share(used))
    }

    /// Explains why a volume may be no larger than [`Self::room`].
    pub fn refusal(self, used: u64) -> anyhow::Error {
        if self.spare() < self.left_of_share(used) {
            return anyhow!(self.too_full());
        }
        anyhow!(
            "the volumes of one user may take {}, and the others take {} already; remove one with \
             `rigboot volume remove`, or ask the operator to create this one with sudo",
            megabytes(self.total / SHARES),
            megabytes(used)
        )
    }

    pub fn require_reserve(self) -> Result<()> {
        ensure!(self.spare() > 0, self.too_full());
        Ok(())
    }

    fn too_full(self) -> String {
        format!(
            "the head's disk has no room for the volume, since {} must stay free; remove a volume, \
             or ask an admin to run `rigboot release gc`",
            megabytes(self.reserve())
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_volume_gets_the_less_of_its_owners_share_and_the_spare_room() {
        const GB: u64 = 1_000_000_000;
        for (total, free, used, room, cause) in [
            (100, 90, 5, 20, "one user may take 25000.0 MB"),
            (100, 90, 30, 0, "one user may take"),
            (100, 9, 5, 4, "5000.0 MB must stay free"),
            (100, 4, 5, 0, "must stay free"),
            (9000, 40, 0, 20, "20000.0 MB must stay free"),
        ] {
            let disk = Disk { total: total * GB, free: free * GB };
            assert_eq!(disk.room(used * GB), room * GB);
            assert!(disk.refusal(used * GB).to_string().contains(cause), "{cause}");
            assert_eq!(disk.require_reserve().is_ok(), free > 4);
        }
    }
}
