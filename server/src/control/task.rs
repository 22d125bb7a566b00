//! The one shape of background work, and the driver that runs it.

use std::time::Duration;

use anyhow::Result;
use rigboot_delivery::retry::Delays;

use crate::clock::Now;
use crate::throttle::Throttle;

/// Most tasks look for work this often.
pub const USUAL_PERIOD: Duration = Duration::from_secs(1);

pub trait Task: Send + 'static {
    /// These words follow "cannot" in the log when a tick fails.
    const PURPOSE: &str;

    /// Does the work that is due at `now`, and returns how long to wait before the next tick.
    fn tick(&mut self, now: Now) -> impl Future<Output = Result<Duration>> + Send;
}

/// Ticks a task for ever. After a failure it backs off, and it logs the same error only once.
pub async fn drive<T: Task>(mut task: T) {
    let warnings = Throttle::<1>::default();
    let mut delays = Delays::default();
    let mut last_logged = None;
    loop {
        match task.tick(Now::read()).await {
            Ok(pause) => {
                delays = Delays::default();
                last_logged = None;
                tokio::time::sleep(pause).await;
            }
            Err(error) => {
                let error = format!("{error:#}");
                if last_logged.as_ref() != Some(&error) && warnings.admits() {
                    tracing::warn!("cannot {}, and will try again: {error}", T::PURPOSE);
                    last_logged = Some(error);
                }
                delays.wait().await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use anyhow::Context;
    use tokio::sync::mpsc;
    use tokio::time::Instant;

    use super::*;

    /// Each tick takes the next pause from the script, and fails where that is `None`.
    struct Scripted {
        pauses: std::vec::IntoIter<Option<Duration>>,
        ticks: mpsc::UnboundedSender<Instant>,
    }

    impl Task for Scripted {
        const PURPOSE: &str = "follow its script";

        async fn tick(&mut self, _: Now) -> Result<Duration> {
            self.ticks.send(Instant::now())?;
            self.pauses.next().flatten().context("it was told to fail")
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_task_waits_as_it_asks_backs_off_after_failures_and_starts_afresh_after_a_success() {
        let hour = Duration::from_secs(3600);
        let pauses = vec![Some(hour), None, None, None, Some(hour), None].into_iter();
        let (ticks, mut ticked) = mpsc::unbounded_channel();
        tokio::spawn(drive(Scripted { pauses, ticks }));
        let mut times = Vec::new();
        for _ in 0..7 {
            times.push(ticked.recv().await.unwrap());
        }
        let gaps = Vec::from_iter(times.windows(2).map(|pair| pair[1] - pair[0]));
        let second = Duration::from_secs(1);
        assert_eq!([gaps[0], gaps[4]], [hour, hour]);
        assert!(gaps[1] < second && gaps[3] >= second && gaps[5] < second, "{gaps:?}");
    }
}
