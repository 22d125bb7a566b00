use std::time::Duration;

const FIRST_CEILING: Duration = Duration::from_millis(500);
const LAST_CEILING: Duration = Duration::from_secs(15);

/// Waits that double up to a cap, with jitter so that a rack does not retry in step.
pub struct Backoff {
    ceiling: Duration,
}

impl Default for Backoff {
    fn default() -> Self {
        Self { ceiling: FIRST_CEILING }
    }
}

impl Backoff {
    fn next_delay(&mut self) -> Duration {
        let delay = self.ceiling.mul_f64(0.5 + fastrand::f64() / 2.0);
        self.ceiling = (self.ceiling * 2).min(LAST_CEILING);
        delay
    }

    pub async fn wait(&mut self) {
        tokio::time::sleep(self.next_delay()).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_grow_to_a_cap_and_differ() {
        fastrand::seed(1);
        let mut backoff = Backoff::default();
        let delays: Vec<Duration> = (0..100).map(|_| backoff.next_delay()).collect();
        assert!(delays[0] <= FIRST_CEILING);
        assert!(delays[6..].iter().all(|delay| (LAST_CEILING / 2..=LAST_CEILING).contains(delay)));
        assert!(delays[6..].windows(2).all(|pair| pair[0] != pair[1]));
    }
}
