//! `rigboot events`.

use anyhow::{Result, bail};
use http_body_util::BodyExt;
use rigboot_server::api::types::FleetEvent;

use crate::context::Context;
use crate::output::{self, or_dash, timestamp};

pub async fn follow(context: &Context, after: Option<u64>) -> Result<()> {
    let head = context.head().await?;
    let path =
        format!("/api/v1/events{}", after.map(|id| format!("?after={id}")).unwrap_or_default());
    let (mut body, mut pending) =
        (head.send(head.request("GET".parse()?, &path), Vec::new()).await?.into_body(), Vec::new());
    while let Some(Ok(frame)) = body.frame().await {
        pending.extend(frame.into_data().unwrap_or_default());
        let whole = pending.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
        for json in String::from_utf8_lossy(pending.drain(..whole).as_slice())
            .lines()
            .filter_map(|line| line.strip_prefix("data: "))
        {
            let FleetEvent { id, at_ms, kind, node, what, detail, failure, .. } =
                serde_json::from_str(json)?;
            let (time, node, kind, mark) =
                (timestamp(at_ms), or_dash(node), kind.name(), if failure { "!" } else { " " });
            let line = format!("{id:>7} {time} {node:<16} {kind:<7} {mark}{what:<9} {detail}");
            output::print(if context.json { json } else { line.trim_end() })?;
        }
    }
    bail!("the head has stopped")
}
