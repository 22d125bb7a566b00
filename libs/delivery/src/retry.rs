//! The one backoff policy for everything that waits for the head or another service.

use std::time::Duration;

pub use backon::Retryable;
use backon::{BackoffBuilder, ExponentialBuilder};

const MIN_DELAY: Duration = Duration::from_millis(250);
const MAX_DELAY: Duration = Duration::from_secs(15);

/// Delays that double from between 0.25 and 0.5 s up to between 7.5 and 15 s, and never end.
///
/// The jitter keeps thousands of nodes from retrying in step. It adds up to the delay's own
/// length after the cap is applied, so the cap is half of the longest delay.
pub const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(MIN_DELAY)
    .with_max_delay(Duration::from_millis(MAX_DELAY.as_millis() as u64 / 2))
    .with_jitter()
    .without_max_times();

/// The delays of [`BACKOFF`], for a loop that [`Retryable`] cannot express because it goes on
/// after a success or keeps state between attempts.
pub struct Delays(<ExponentialBuilder as BackoffBuilder>::Backoff);

impl Default for Delays {
    fn default() -> Self {
        Self(BACKOFF.build())
    }
}

impl Delays {
    pub async fn wait(&mut self) {
        tokio::time::sleep(self.0.next().unwrap_or(MAX_DELAY)).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_a_cap_and_differ() {
        let delays = Vec::from_iter(BACKOFF.with_jitter_seed(1).build().take(100));
        assert_eq!(delays.len(), 100);
        for (attempt, delay) in delays.iter().enumerate() {
            let longest = Duration::from_millis(500 << attempt.min(10)).min(MAX_DELAY);
            assert!((longest / 2..=longest).contains(delay), "attempt {attempt}: {delay:?}");
        }
        assert!(delays[6..].windows(2).all(|pair| pair[0] != pair[1]));
    }

    #[test]
    fn nodes_that_fail_together_spread_their_first_retries() {
        let mut nodes_by_tenth = [0; 10];
        for node in 0..5000 {
            let delay = BACKOFF.with_jitter_seed(node).build().next().unwrap();
            nodes_by_tenth[((delay - MIN_DELAY).as_millis() / 25).min(9) as usize] += 1;
        }
        assert!(
            nodes_by_tenth.iter().all(|nodes| (400..600).contains(nodes)),
            "{nodes_by_tenth:?}"
        );
    }
}
