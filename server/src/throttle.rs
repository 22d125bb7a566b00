//! Keeps a flood of bad packets from becoming a flood of log lines.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

const PERIOD: Duration = Duration::from_secs(10);
const LINES_PER_PERIOD: u32 = 20;

#[derive(Default)]
pub struct Throttle(Mutex<Option<(Instant, u32)>>);

impl Throttle {
    pub fn warn(&self, message: std::fmt::Arguments<'_>) {
        let mut window = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        window.take_if(|(start, _)| start.elapsed() > PERIOD);
        let (_, count) = window.get_or_insert((Instant::now(), 0));
        *count = count.saturating_add(1);
        match *count {
            LINES_PER_PERIOD => tracing::warn!("{message} (more like this go unsaid for a while)"),
            ..LINES_PER_PERIOD => tracing::warn!("{message}"),
            _ => {}
        }
    }
}
