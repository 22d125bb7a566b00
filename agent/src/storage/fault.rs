//! Turns lasting failures into one of the node's problems.

use std::time::Duration;

use anyhow::Result;
use rigboot_delivery::retry::Delays;
use rigboot_team::node::set_problem;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

/// A first attempt often fails, as when the head's NFS server has yet to hear of the node.
const QUIET_TIME: Duration = Duration::from_secs(10);

/// Runs `step` again and again, and at once when what is `wanted` changes. After a success, it
/// waits for the time that `step` has returned.
pub async fn repeat<T: Clone, F: Future<Output = Result<Duration>>>(
    problem: &str,
    mut wanted: watch::Receiver<T>,
    step: impl Fn(T) -> F,
) {
    let mut delays = Delays::default();
    let mut failing_since = None;
    let mut last_cause = String::new();
    loop {
        let started = Instant::now();
        let now_wanted = wanted.borrow_and_update().clone();
        let outcome = step(now_wanted).await;
        let cause = outcome.as_ref().err().map(|error| format!("{error:#}"));
        if let Some(cause) = cause.as_ref().filter(|cause| **cause != last_cause) {
            eprintln!("{cause}");
        }
        failing_since = cause.is_some().then(|| failing_since.unwrap_or(started));
        if failing_since.is_none_or(|since: Instant| since.elapsed() >= QUIET_TIME)
            && let Err(error) = set_problem(problem, cause.as_deref())
        {
            eprintln!("{error:#}");
        }
        last_cause = cause.unwrap_or_default();
        let pause = async {
            match outcome {
                Ok(period) => {
                    delays = Delays::default();
                    sleep(period).await;
                }
                Err(_) => delays.wait().await,
            }
        };
        tokio::select! {
            () = pause => {}
            Ok(()) = wanted.changed() => {}
        }
    }
}
