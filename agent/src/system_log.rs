//! Forwards the systemd journal to the head. While the head is away, the lines wait in the journal.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};
use rigboot_formats::node_paths;
use rigboot_formats::wire::FromAgent;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::Command;
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};

use crate::startup::StartupStatus;

const BATCH_BYTES: usize = 30_000;
const BATCH_PAUSE: Duration = Duration::from_millis(500);
/// If the boot takes longer than this, the operator needs its log at once.
const MAX_DELAY: Duration = Duration::from_secs(60);

pub async fn forward(batches: mpsc::Sender<FromAgent>, mut status: watch::Receiver<StartupStatus>) {
    // The journal keeps what it has, and reading it now would slow the boot.
    let _ = timeout(MAX_DELAY, status.wait_for(|status| status.devices.is_some())).await;
    let Err(error) = follow(&batches).await;
    eprintln!("the head gets no more of the journal: {error:#}");
}

async fn follow(batches: &mpsc::Sender<FromAgent>) -> Result<std::convert::Infallible> {
    let mut journalctl = Command::new("journalctl")
        .args(["--follow", "--no-tail", "--quiet", "--no-hostname", "--output=short-monotonic"])
        .arg(format!("--cursor-file={}/journal-cursor", node_paths::RUN_DIR))
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()?;
    let mut output =
        BufReader::with_capacity(BATCH_BYTES, journalctl.stdout.take().context("no pipe")?);
    loop {
        let mut batch = output.fill_buf().await?.to_vec();
        output.consume(batch.len());
        if batch.last().context("journalctl has ended")? != &b'\n' {
            (&mut output).take(4096).read_until(b'\n', &mut batch).await?;
        }
        batches.send(FromAgent::Log { text: String::from_utf8_lossy(&batch).into_owned() }).await?;
        sleep(BATCH_PAUSE).await;
    }
}
