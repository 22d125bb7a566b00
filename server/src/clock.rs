//! Reads the time. Decisions are given the time as an argument, so that tests can choose it.

use std::time::Instant;

pub use rigboot_formats::clock::{
    JumpWatch, count_from, has_passed, is_in_the_future, is_recent, last_jump_ms, unix_ms,
};

/// One moment, on both of the machine's clocks.
#[derive(Clone, Copy)]
pub struct Now {
    /// The wall clock is for times that are stored or shown.
    pub unix_ms: u64,
    /// The monotonic clock is for pacing, since setting the wall clock does not move it.
    pub instant: Instant,
}

impl Now {
    pub fn read() -> Self {
        Self { unix_ms: unix_ms(), instant: Instant::now() }
    }

    /// Returns the wall clock's time after whatever the caller has waited for since this moment.
    pub fn current_ms(self) -> u64 {
        self.unix_ms + self.instant.elapsed().as_millis() as u64
    }
}
