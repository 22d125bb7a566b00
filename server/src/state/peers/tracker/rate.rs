//! Tells a slow fetch from a good one, by what others on the subnet have reached.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rigboot_formats::peers::PROGRESS_PERIOD;

/// The window spans two reports, with room for jitter.
const WINDOW: Duration = Duration::from_millis(1700);
/// A node that shares its source with one other gets half of the best rate, and is not slow.
const SLOW_SHARE: f64 = 0.3;
const RATES_KEPT: usize = 256;
/// A shorter transfer measures delay rather than rate.
const LEAST_MEASURED_BYTES: u64 = 1_000_000;

/// The latest rates on a subnet, in bytes a second.
#[derive(Default)]
pub struct RecentRates(VecDeque<f64>);

impl RecentRates {
    pub fn extend(&mut self, rate: Option<f64>) {
        self.0.extend(rate.filter(|rate| rate.is_normal()));
        self.0.drain(..self.0.len().saturating_sub(RATES_KEPT));
    }

    pub fn best(&self) -> Option<f64> {
        self.0.iter().copied().reduce(f64::max)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Speed {
    Unknown,
    Good,
    Slow { since: Instant },
}

/// One node's progress with one source.
pub struct RateMeter {
    pub speed: Speed,
    start: (Instant, u64),
    marks: VecDeque<(Instant, u64)>,
}

impl RateMeter {
    pub fn new(offset: u64, now: Instant) -> Self {
        Self { speed: Speed::Unknown, start: (now, offset), marks: [(now, offset)].into() }
    }

    /// `ceiling` is the upload limit of the node's source.
    pub fn mark(&mut self, offset: u64, now: Instant, rates: &mut RecentRates, ceiling: f64) {
        if self.marks.back().is_some_and(|&(then, _)| now - then < PROGRESS_PERIOD / 2) {
            return;
        }
        self.marks.push_back((now, offset));
        while self.marks.get(1).is_some_and(|&(then, _)| now - then >= WINDOW) {
            self.marks.pop_front();
        }
        let Some(&first) = self.marks.front().filter(|&&(then, _)| now - then >= WINDOW) else {
            return;
        };
        let rate = rate_since(first, offset, now);
        rates.extend(Some(rate));
        self.speed = match self.speed {
            _ if rate > rates.best().unwrap_or(0.0).min(ceiling) * SLOW_SHARE => Speed::Good,
            slow @ Speed::Slow { .. } => slow,
            _ => Speed::Slow { since: now },
        };
    }

    pub fn restart(&mut self) {
        self.speed = Speed::Unknown;
        self.marks.drain(..self.marks.len().saturating_sub(1));
    }

    pub fn is_stalled(&self) -> bool {
        self.marks.front().map(|mark| mark.1) == self.marks.back().map(|mark| mark.1)
    }

    pub fn has_moved(&self, offset: u64) -> bool {
        offset > self.start.1
    }

    /// On a fast network most fetches end before their first window does.
    pub fn rate_of_whole(&self, size: u64, now: Instant) -> Option<f64> {
        (size.saturating_sub(self.start.1) >= LEAST_MEASURED_BYTES)
            .then(|| rate_since(self.start, size, now))
    }
}

fn rate_since((then, start): (Instant, u64), offset: u64, now: Instant) -> f64 {
    offset.saturating_sub(start) as f64 / (now - then).as_secs_f64()
}
