//! Tells the head that a long step is getting on, so that the boot is not taken for stalled.

use std::time::Duration;

use rigboot_formats::megabytes;
use tokio::task::JoinSet;

use crate::machine;
use crate::reporter::Reporter;

const PERIOD: Duration = Duration::from_secs(10);
/// The init's own reports and messages amount to less than this in a period.
const MIN_BYTES: u64 = 64 << 10;

/// Watches what the init writes, until the result is dropped. A step that hangs reports nothing.
pub fn watch(reporter: &Reporter, step: String) -> JoinSet<()> {
    let reporter = reporter.clone();
    let written = || machine::written_bytes().unwrap_or(0);
    let start = written();
    let mut watcher = JoinSet::new();
    watcher.spawn(async move {
        let mut last = start;
        for period in 1_u64.. {
            tokio::time::sleep(PERIOD).await;
            let now = written();
            if now < std::mem::replace(&mut last, now) + MIN_BYTES {
                continue;
            }
            // A boot has room for few notes, so they come ever more rarely.
            if period > 1 && period.is_power_of_two() {
                reporter.note(format!("still {step}: {} so far", megabytes(now - start)));
            }
            reporter.progress();
        }
    });
    watcher
}
