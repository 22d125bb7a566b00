use axum::Json;
use axum::extract::{Path, Query, State};
use serde::Deserialize;
use utoipa::IntoParams;

use super::nodes::NodePath;
use super::types::LogPage;
use super::{Shared, nodes};
use crate::http::Failure;
use crate::store::boots;

#[derive(Deserialize, IntoParams)]
pub struct Selection {
    /// How many boots to go back.
    #[serde(default)]
    previous: usize,
    /// The cursor of the page before.
    after: Option<String>,
}

/// What a node's loader, kernel and journal said in one boot.
#[utoipa::path(get, path = "/nodes/{node}/logs", operation_id = "read_logs", params(NodePath, Selection), responses((status = OK, body = LogPage)))]
pub async fn read(
    State(head): Shared,
    Path(path): Path<NodePath>,
    Query(selection): Query<Selection>,
) -> Result<Json<LogPage>, Failure> {
    let mac = nodes::identify(&head, &path.node).await?;
    let all = head.store.run(move |database| boots::of_node(database, mac)).await?;
    let running = head.links.connected(mac).filter(|_| selection.previous == 0);
    let Some(boot) = running.or(all.get(selection.previous).map(|boot| boot.number)) else {
        return match selection.previous {
            0 => Ok(Json(LogPage::default())),
            _ => Err(Failure::not_found("boot so far back")),
        };
    };
    // A cursor into another boot means that the node has rebooted since.
    let offset =
        selection.after.and_then(|cursor| cursor.strip_prefix(&format!("{boot}-"))?.parse().ok());
    let (text, offset) =
        tokio::task::block_in_place(|| head.logs.read(mac, boot, offset.unwrap_or(0)));
    Ok(Json(LogPage {
        lines: text.lines().map(String::from).collect(),
        cursor: format!("{boot}-{offset}"),
    }))
}
