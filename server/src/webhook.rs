//! Posts the feed's failures to the operator's address, each at least once and in order.

use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rigboot_delivery::retry::Backoff;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::Head;
use crate::api::types::{EventKind, FleetEvent};
use crate::store::feed;

/// A rack that fails at once makes a few messages, and not one for each node.
const PAUSE: Duration = Duration::from_secs(5);
const EVENTS_READ: usize = 5000;
const EVENTS_POSTED: usize = 200;
const LINES_SHOWN: usize = 10;

pub async fn deliver(head: Arc<Head>) {
    let (mut backoff, mut last_complaint) = (Backoff::default(), String::new());
    loop {
        match deliver_some(&head).await {
            Ok(more) => {
                (backoff, last_complaint) = Default::default();
                if !more {
                    tokio::time::sleep(PAUSE).await;
                }
            }
            Err(error) => {
                let complaint = format!("{error:#}");
                if std::mem::replace(&mut last_complaint, complaint) != last_complaint {
                    tracing::warn!("the webhook fails, and is tried again: {last_complaint}");
                }
                backoff.wait().await;
            }
        }
    }
}

/// Returns whether more is waiting.
async fn deliver_some(head: &Head) -> Result<bool> {
    let Some(url) = head.config().health.webhook.clone() else {
        // A webhook that is set later hears nothing of the past.
        return head
            .store
            .run(|database| feed::set_delivered(database, feed::last_id(database)?))
            .await
            .map(|()| false);
    };
    let events = head.events_after(head.store.run(feed::delivered).await?, EVENTS_READ).await?;
    let Some(mut last) = events.last().map(|event| event.id) else { return Ok(false) };
    let mut more = events.len() == EVENTS_READ;
    // A boot's failure is told once, as the state that it leads to.
    let mut failures = Vec::from_iter(
        events.into_iter().filter(|event| event.failure && event.kind != EventKind::Boot),
    );
    if failures.len() > EVENTS_POSTED {
        failures.truncate(EVENTS_POSTED);
        (last, more) = (failures[EVENTS_POSTED - 1].id, true);
    }
    if !failures.is_empty() {
        post(
            &url.0,
            &serde_json::json!({"text": text_of(&failures), "events": failures}).to_string(),
        )
        .await?;
    }
    head.store.run(move |database| feed::set_delivered(database, last)).await.map(|()| more)
}

/// For chat programs. It has none of a node's own words, which they would take for markup.
fn text_of(failures: &[FleetEvent]) -> String {
    let line = |event: &FleetEvent| match (&event.node, event.kind) {
        (Some(node), EventKind::State) => format!("{node}: {}", event.what),
        (Some(node), _) => format!("{node}: cannot {}", event.what),
        (None, _) => format!("a rollout: {}", event.what.replace('_', " ")),
    };
    let rest = (failures.len() > LINES_SHOWN)
        .then(|| format!("and {} more", failures.len() - LINES_SHOWN));
    Vec::from_iter(failures.iter().take(LINES_SHOWN).map(line).chain(rest)).join("\n")
}

/// By curl, which knows the machine's proxies and certificates.
async fn post(url: &str, body: &str) -> Result<()> {
    let mut curl = Command::new("curl");
    curl.args([
        "--disable",
        "--silent",
        "--show-error",
        "--fail",
        "--globoff",
        "--max-time",
        "20",
        "--config",
        "-",
    ]);
    curl.args(["--header", "Content-Type: application/json", "--header", "Expect:"]);
    let mut curl = (curl
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn())
    .context("cannot run curl; install it")?;
    // Not as an argument, since such an address is often a secret, and all can read arguments.
    let quoted = |text: &str| text.replace('\\', r"\\").replace('"', r#"\""#);
    let settings = format!("url = \"{}\"\ndata-raw = \"{}\"\n", quoted(url), quoted(body));
    curl.stdin.take().context("no pipe")?.write_all(settings.as_bytes()).await?;
    let output = curl.wait_with_output().await?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}
