//! The route for a node's log.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, Query, State};
use rigboot_api::{LogPage, paths};
use serde::Deserialize;
use utoipa::IntoParams;

use super::lookup::{NodeLookup, NodePath};
use crate::net::http::HttpError;
use crate::state::boots::Boots;
use crate::state::links::Links;
use crate::state::logs::NodeLogs;

#[derive(Deserialize, IntoParams)]
pub struct LogSelection {
    /// How many boots to go back.
    #[serde(default)]
    previous: usize,
    /// The cursor of the page before.
    after: Option<String>,
}

/// What a node's loader, kernel and journal said in one boot.
#[utoipa::path(get, path = paths::NODE_LOGS, operation_id = "read_logs", params(NodePath, LogSelection), responses((status = OK, body = LogPage)))]
pub async fn read(
    State(lookup): State<Arc<NodeLookup>>,
    State(boots): State<Arc<Boots>>,
    State(links): State<Arc<Links>>,
    State(logs): State<Arc<NodeLogs>>,
    Path(path): Path<NodePath>,
    Query(selection): Query<LogSelection>,
) -> Result<Json<LogPage>, HttpError> {
    let mac = lookup.existing(&path.node).await?;
    let all = boots.of_node(mac).await?;
    let running = links.connected(mac).filter(|_| selection.previous == 0);
    let Some(boot) = running.or(all.get(selection.previous).map(|boot| boot.number)) else {
        return match selection.previous {
            0 => Ok(Json(LogPage::default())),
            _ => Err(HttpError::not_found("boot so far back")),
        };
    };
    // A cursor into another boot means that the node has rebooted since.
    let offset =
        selection.after.and_then(|cursor| cursor.strip_prefix(&format!("{boot}-"))?.parse().ok());
    let (text, offset) = tokio::task::block_in_place(|| logs.read(mac, boot, offset.unwrap_or(0)));
    Ok(Json(LogPage {
        lines: text.lines().map(String::from).collect(),
        cursor: format!("{boot}-{offset}"),
    }))
}
