//! Keeps a flood of packets from becoming a flood of log lines.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

const PERIOD: Duration = Duration::from_secs(10);

/// Lets at most `LINES` log lines through in each period.
#[derive(Default)]
pub struct Throttle<const LINES: u32>(Mutex<Option<(Instant, u32)>>);

/// This limit is several times what a whole site logs as it boots.
pub type FleetThrottle = Throttle<20_000>;

impl<const LINES: u32> Throttle<LINES> {
    pub fn admits(&self) -> bool {
        let mut window = self.0.lock();
        window.take_if(|(start, _)| start.elapsed() > PERIOD);
        let (_, count) = window.get_or_insert((Instant::now(), 0));
        if *count == LINES {
            tracing::warn!("further lines like the last one are left out for a few seconds");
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
