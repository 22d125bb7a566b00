//! The event log as server-sent events. A reader's place is an id in the database, so a slow or absent
//! reader loses nothing and holds nothing up.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::Extension;
use axum::extract::{Query, State};
use axum::http::HeaderMap;
use axum::response::IntoResponse;
use axum::response::sse::{Event, KeepAlive, Sse};
use futures_util::{StreamExt, stream};
use rigboot_api::{FleetEvent, paths};
use serde::Deserialize;
use utoipa::IntoParams;

use super::access::ApiCaller;
use crate::net::http::HttpError;
use crate::state::event_log::EventLog;
use crate::store::Store;

const POLL: Duration = Duration::from_millis(250);
const EVENTS_READ: usize = 1000;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
pub struct StreamStart {
    /// The id of the last event seen; `Last-Event-ID` overrides it. By default the stream starts now.
    after: Option<u64>,
}

/// Waits for events. Returning `None` ends the stream.
async fn next_events(
    log: &EventLog,
    store: &Store,
    caller: &ApiCaller,
    after: u64,
) -> Option<Vec<FleetEvent>> {
    while caller.is_still_valid(store).await {
        let events = log.after(after, EVENTS_READ).await.ok()?;
        if !events.is_empty() {
            return Some(events);
        }
        tokio::time::sleep(POLL).await;
    }
    None
}

/// All that happens in the fleet, as server-sent events.
#[utoipa::path(
    get, path = paths::EVENTS, operation_id = "stream_events", params(StreamStart),
    responses((status = OK, body = FleetEvent, content_type = "text/event-stream")),
)]
pub async fn stream(
    State(log): State<Arc<EventLog>>,
    State(store): State<Store>,
    Extension(caller): Extension<ApiCaller>,
    Query(start): Query<StreamStart>,
    headers: HeaderMap,
) -> Result<impl IntoResponse, HttpError> {
    let resumed = headers.get("last-event-id").and_then(|id| id.to_str().ok()?.parse().ok());
    // A restored head may not have come as far as the reader.
    let after = log.last_id().await?.min(resumed.or(start.after).unwrap_or(u64::MAX));
    let batches = stream::unfold(
        (log, store, caller, after),
        async |(log, store, caller, after): (Arc<EventLog>, Store, ApiCaller, u64)| {
            let events = next_events(&log, &store, &caller, after).await?;
            let last = events.last()?.id;
            Some((stream::iter(events), (log, store, caller, last)))
        },
    );
    let encode = |event: FleetEvent| {
        Ok::<_, Infallible>(
            Event::default()
                .id(event.id.to_string())
                .data(serde_json::to_string(&event).unwrap_or_default()),
        )
    };
    Ok(Sse::new(batches.flatten().map(encode)).keep_alive(KeepAlive::default()))
}
