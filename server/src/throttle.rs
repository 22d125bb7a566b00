//! Keeps a flood of packets from becoming a flood of log lines.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

const PERIOD: Duration = Duration::from_secs(10);

/// Lets `LINES` through in each period.
#[derive(Default)]
pub struct Throttle<const LINES: u32>(Mutex<Option<(Instant, u32)>>);

impl<const LINES: u32> Throttle<LINES> {
    pub fn admits(&self) -> bool {
        let mut window = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        window.take_if(|(start, _)| start.elapsed() > PERIOD);
        let (_, count) = window.get_or_insert((Instant::now(), 0));
        if *count == LINES {
            tracing::warn!("more lines like the last go unsaid for a few seconds");
        }
        *count = count.saturating_add(1);
        *count <= LINES
    }

    pub fn warn(&self, message: std::fmt::Arguments<'_>) {
        if self.admits() {
            tracing::warn!("{message}");
        }
    }
}
