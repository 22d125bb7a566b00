//! Waiting for conditions. No test sleeps for a fixed time.

use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBuilder};

/// This limit only ends a test that hangs. No test measures time.
pub const TIMEOUT: Duration = Duration::from_secs(600);

const FIRST_PAUSE: Duration = Duration::from_millis(25);

fn poll<T>(
    timeout: Duration,
    longest_pause: Duration,
    mut look: impl FnMut() -> Option<T>,
) -> Option<T> {
    let started = Instant::now();
    let backoff = ExponentialBuilder::new().with_min_delay(FIRST_PAUSE);
    let mut pauses = backoff.with_max_delay(longest_pause).without_max_times().build();
    loop {
        let found = look();
        if found.is_some() || started.elapsed() > timeout {
            return found;
        }
        std::thread::sleep(pauses.next()?);
    }
}

/// Polls until `look` finds something, or gives up with `None`.
#[must_use]
pub fn eventually<T>(timeout: Duration, look: impl FnMut() -> Option<T>) -> Option<T> {
    poll(timeout, Duration::from_millis(400), look)
}

/// Polls like [`eventually`], but seldom, for a `look` that would take the CPU from a guest.
#[must_use]
pub fn eventually_slowly<T>(timeout: Duration, look: impl FnMut() -> Option<T>) -> Option<T> {
    poll(timeout, Duration::from_secs(5), look)
}

/// Fails the test if the condition never holds. `what` completes the words "waited until".
#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let held = eventually(TIMEOUT, || holds().then_some(()));
    assert!(held.is_some(), "waited in vain until {what}");
}

/// Polls `read` until its text contains `wanted`, and returns that text.
#[track_caller]
pub fn wait_for_text(wanted: &str, mut read: impl FnMut() -> String) -> String {
    let found = eventually(TIMEOUT / 2, || Some(read()).filter(|text| text.contains(wanted)));
    let Some(text) = found else { panic!("waited in vain for {wanted:?} in:\n{}", read()) };
    text
}
