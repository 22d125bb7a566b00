//! The wall clock, and how to measure time on it although it may be set.
//!
//! A machine with a dead battery starts years in the past, and jumps ahead once it reaches a time
//! server. So a stored time may lie in the future, and a time of a minute ago may seem years old.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

/// A smaller step harms no timeout, and two readings of the clock may be out of order by less.
const JUMP_MS: u64 = 10_000;
const UNKNOWN: i64 = i64::MIN;

static START: LazyLock<Instant> = LazyLock::new(Instant::now);
/// The wall clock was this far ahead of the monotonic one when it was last read.
static LEAD_MS: AtomicI64 = AtomicI64::new(UNKNOWN);
static LAST_JUMP_MS: AtomicU64 = AtomicU64::new(0);

pub fn ms_of(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as u64)
}

pub fn unix_ms() -> u64 {
    let now_ms = ms_of(SystemTime::now());
    let lead_ms = now_ms as i64 - START.elapsed().as_millis() as i64;
    let before = LEAD_MS.swap(lead_ms, Ordering::Relaxed);
    if before != UNKNOWN && before.abs_diff(lead_ms) > JUMP_MS {
        LAST_JUMP_MS.store(now_ms, Ordering::Relaxed);
    }
    now_ms
}

/// Returns the time that the clock was last set to while this program ran.
pub fn last_jump_ms() -> Option<u64> {
    Some(LAST_JUMP_MS.load(Ordering::Relaxed)).filter(|&at_ms| at_ms > 0)
}

/// Tells whoever keeps times that were worked out from the clock when to work them out anew.
#[derive(Default)]
pub struct JumpWatch(Option<u64>);

impl JumpWatch {
    /// Says whether the clock has jumped since the last call.
    pub fn has_jumped(&mut self) -> bool {
        std::mem::replace(&mut self.0, last_jump_ms()) != self.0
    }
}

/// Says whether the clock has been set back since it showed `then_ms`.
pub fn is_in_the_future(then_ms: u64, now_ms: u64) -> bool {
    then_ms > now_ms.saturating_add(JUMP_MS)
}

/// Use this for what counts only while it is recent. A time far in the future is not recent.
pub fn is_recent(then_ms: u64, span_ms: u64, now_ms: u64) -> bool {
    now_ms.abs_diff(then_ms) < span_ms
}

/// Returns the time from which to count a wait that began at `since_ms`. A wait begins anew when
/// the clock jumps, so that it neither ends early nor lasts for years.
pub fn count_from(since_ms: u64, now_ms: u64) -> u64 {
    count_from_after(last_jump_ms(), since_ms, now_ms)
}

fn count_from_after(jump_ms: Option<u64>, since_ms: u64, now_ms: u64) -> u64 {
    let jump_ms = jump_ms.unwrap_or(0);
    if is_in_the_future(since_ms, now_ms) { jump_ms } else { since_ms.max(jump_ms) }
}

/// Says whether a wait of `span_ms` that began at `since_ms` is over, as [`count_from`] counts it.
pub fn has_passed(since_ms: u64, span_ms: u64, now_ms: u64) -> bool {
    now_ms >= count_from(since_ms, now_ms).saturating_add(span_ms)
}

/// Does for a file's time what [`has_passed`] does, for a caller that deletes what is old. A file
/// from the future is therefore never old.
pub fn is_older(time: SystemTime, age: Duration, now: SystemTime) -> bool {
    // Reading the clock is what notices a jump.
    unix_ms();
    time <= now && has_passed(ms_of(time), age.as_millis() as u64, ms_of(now))
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: u64 = 3_600_000;

    #[test]
    fn a_wait_begins_anew_at_a_jump_in_either_direction() {
        assert_eq!(count_from_after(None, 5 * HOUR, 6 * HOUR), 5 * HOUR);
        assert_eq!(count_from_after(Some(900 * HOUR), 5 * HOUR, 901 * HOUR), 900 * HOUR);
        assert_eq!(count_from_after(Some(HOUR), 5 * HOUR, 2 * HOUR), HOUR);
        assert_eq!(count_from_after(Some(HOUR), 2 * HOUR, 3 * HOUR), 2 * HOUR);
        // The clock was set back before this program started, so the wait is of unknown age.
        assert_eq!(count_from_after(None, 5 * HOUR, 2 * HOUR), 0);
    }
}
