//! Has the proof's worker read the sensors, since a driver's library can hang whoever calls it.

use std::path::Path;
use std::time::Duration;

use rigboot_formats::wire::FromAgent;
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};

use crate::programs::run_and_log;
use crate::startup::StartupStatus;

const PROGRAM: &str = "/usr/bin/rigboot-pog";
const PERIOD: Duration = Duration::from_secs(60);

pub async fn watch(outbox: mpsc::Sender<FromAgent>, mut status: watch::Receiver<StartupStatus>) {
    let _ = status.wait_for(|status| status.devices.is_some()).await;
    while Path::new(PROGRAM).exists() {
        let output = timeout(PERIOD, run_and_log(PROGRAM, &["sensors"])).await.unwrap_or_default();
        if let Ok(readings) = serde_json::from_str(&output) {
            // While the head is away, readings only grow old.
            let _ = outbox.try_send(FromAgent::Readings { readings });
        }
        sleep(PERIOD).await;
    }
}
