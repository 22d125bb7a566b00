//! What the time of the head's own start means for judging silent nodes.

use rigboot_formats::wire::HEARTBEAT;

use crate::clock::{count_from, last_jump_ms};

/// A jump of the clock counts as another start, since the head cannot tell it from time away.
#[derive(Clone, Copy)]
pub struct HeadStart(u64);

impl HeadStart {
    pub const fn at(unix_ms: u64) -> Self {
        Self(unix_ms)
    }

    pub fn at_ms(self) -> u64 {
        last_jump_ms().unwrap_or(self.0)
    }

    /// Returns the time from which to count a wait, leaving out the time that the head was away.
    pub fn count_from(self, since_ms: u64, now_ms: u64) -> u64 {
        count_from(since_ms, now_ms).max(self.at_ms())
    }

    /// By this time every running node has noticed that the head is back, and has reconnected.
    pub fn reconnected_ms(self) -> u64 {
        self.at_ms() + 4 * HEARTBEAT.as_millis() as u64
    }

    /// Says whether a node without a link may only be slow to reconnect.
    pub fn nodes_are_reconnecting(self, now_ms: u64) -> bool {
        now_ms < self.reconnected_ms()
    }
}
