//! `rigboot audit`.

use anyhow::Result;
use rigboot_api::{AuditEntry, Page, paths};

use crate::context::Context;
use crate::output::{table, timestamp};

pub async fn run(context: &Context, count: usize) -> Result<()> {
    let head = context.head().await?;
    let mut entries = Vec::new();
    let mut after = String::new();
    while entries.len() < count {
        let limit = count - entries.len();
        let page: Page<AuditEntry> =
            head.get(&format!("{}?limit={limit}{after}", paths::AUDIT)).await?;
        entries.extend(page.items);
        let Some(next) = page.next else { break };
        after = format!("&after={next}");
    }
    // The head sends the newest entry first, and a log is read from the oldest on.
    entries.reverse();
    let row = |entry: &AuditEntry| {
        [
            timestamp(entry.at_ms),
            entry.actor.clone(),
            entry.status.to_string(),
            entry.request.clone(),
        ]
    };
    context.report(&entries, |all| table(["TIME", "WHO", "STATUS", "REQUEST"], all.iter().map(row)))
}
