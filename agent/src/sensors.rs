//! Has the proof's worker read the sensors, since a driver's library can hang whoever calls it.

use std::path::Path;
use std::time::Duration;

use rigboot_formats::wire::FromAgent;
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};

use crate::startup::{Status, output_of};

const PROGRAM: &str = "/usr/bin/rigboot-pog";
const PERIOD: Duration = Duration::from_secs(60);

pub async fn watch(news: mpsc::Sender<FromAgent>, mut status: watch::Receiver<Status>) {
    let _ = status.wait_for(|status| status.devices.is_some()).await;
    while Path::new(PROGRAM).exists() {
        let said = timeout(PERIOD, output_of(PROGRAM, &["sensors"])).await.unwrap_or_default();
        if let Ok(readings) = serde_json::from_str(&said) {
            // While the head is away, readings only grow old.
            let _ = news.try_send(FromAgent::Readings { readings });
        }
        sleep(PERIOD).await;
    }
}
