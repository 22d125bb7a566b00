//! `rigboot events`.

use anyhow::{Result, bail};
use http_body_util::BodyExt;
use rigboot_api::{FleetEvent, paths};

use crate::context::Context;
use crate::output::{self, or_dash, timestamp};

pub async fn follow(context: &Context, after: Option<u64>) -> Result<()> {
    let head = context.head().await?;
    let query = after.map(|id| format!("?after={id}")).unwrap_or_default();
    let request = head.request("GET".parse()?, &format!("{}{query}", paths::EVENTS));
    let mut body = head.send(request, Vec::new()).await?.into_body();
    let mut pending = Vec::new();
    while let Some(Ok(frame)) = body.frame().await {
        pending.extend(frame.into_data().unwrap_or_default());
        // A frame may end in the middle of a line, whose start then waits for the next frame.
        let whole_lines = pending.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
        for json in String::from_utf8_lossy(pending.drain(..whole_lines).as_slice())
            .lines()
            .filter_map(|line| line.strip_prefix("data: "))
        {
            let line = describe(serde_json::from_str(json)?);
            output::print(if context.json { json } else { line.trim_end() })?;
        }
    }
    bail!("the head has stopped")
}

fn describe(FleetEvent { id, at_ms, kind, node, what, detail, failure, .. }: FleetEvent) -> String {
    let mark = if failure { "!" } else { " " };
    format!(
        "{id:>7} {} {:<16} {:<7} {mark}{what:<9} {detail}",
        timestamp(at_ms),
        or_dash(node),
        kind.name()
    )
}
