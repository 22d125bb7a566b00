//! Reports a root that is nearly full, before Slurm and the other services fail because of it.

use anyhow::Result;
use nix::sys::statvfs::statvfs;
use rigboot_team::node::set_problem;

/// The root is nearly full when less than a twentieth is free, and less than this.
const ENOUGH_BYTES: u64 = 100_000_000;
const ENOUGH_FILES: u64 = 2000;

#[derive(Default)]
pub struct RootSpace {
    reported: Option<bool>,
}

/// The problem ends only at twice the limit, so that it does not come and go.
fn is_short(free: u64, total: u64, enough: u64, was_short: bool) -> bool {
    free < (total / 20).min(enough) * if was_short { 2 } else { 1 }
}

impl RootSpace {
    pub fn check(&mut self) -> Result<()> {
        let root = statvfs("/")?;
        let was_full = self.reported == Some(true);
        let [free, total] =
            [root.blocks_available(), root.blocks()].map(|blocks| blocks * root.fragment_size());
        let is_full = is_short(free, total, ENOUGH_BYTES, was_full)
            || is_short(root.files_available(), root.files(), ENOUGH_FILES, was_full);
        if self.reported.replace(is_full) != Some(is_full) {
            let cause = "its root is nearly full; delete files on it, or reboot it";
            set_problem("root", is_full.then_some(cause))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_suits_small_and_large_roots_and_ends_with_room_to_spare() {
        let short = |free, total, was_short| is_short(free, total, 100, was_short);
        assert!(short(24, 500, false) && !short(25, 500, false));
        assert!(short(49, 500, true) && !short(50, 500, true));
        assert!(short(99, 1_000_000, false) && !short(100, 1_000_000, false));
    }
}
