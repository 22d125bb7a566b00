//! The feed as server-sent events. A reader's place is an id in the database, so a slow or absent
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
use serde::Deserialize;
use utoipa::IntoParams;

use super::Shared;
use super::access::Caller;
use super::types::FleetEvent;
use crate::Head;
use crate::http::Failure;
use crate::store::feed;

const POLL: Duration = Duration::from_millis(250);
const EVENTS_READ: usize = 1000;

impl Head {
    pub(crate) async fn events_after(&self, id: u64, limit: usize) -> Result<Vec<FleetEvent>> {
        let (mut events, config) = (
            self.store.run(move |database| feed::after(database, id, limit)).await?,
            self.config(),
        );
        events
            .iter_mut()
            .for_each(|event| event.node = event.mac.map(|mac| config.nodes.name_of(mac)));
        Ok(events)
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
pub struct Start {
    /// The id of the last event seen; `Last-Event-ID` overrides it. By default the stream starts now.
    after: Option<u64>,
}

/// `None` ends the stream.
async fn next_events(head: &Head, caller: &Caller, after: u64) -> Option<Vec<FleetEvent>> {
    while caller.is_still_valid(head).await {
        let events = head.events_after(after, EVENTS_READ).await.ok()?;
        if !events.is_empty() {
            return Some(events);
        }
        tokio::time::sleep(POLL).await;
    }
    None
}

/// All that happens in the fleet, as server-sent events.
#[utoipa::path(
    get, path = "/events", operation_id = "stream_events", params(Start),
    responses((status = OK, body = FleetEvent, content_type = "text/event-stream")),
)]
pub async fn stream(
    State(head): Shared,
    Extension(caller): Extension<Caller>,
    Query(start): Query<Start>,
    headers: HeaderMap,
) -> Result<impl IntoResponse, Failure> {
    let resumed = headers.get("last-event-id").and_then(|id| id.to_str().ok()?.parse().ok());
    // A restored head may not have come as far as the reader.
    let after =
        head.store.run(feed::last_id).await?.min(resumed.or(start.after).unwrap_or(u64::MAX));
    let batches = stream::unfold(
        (head, caller, after),
        async |(head, caller, after): (Arc<Head>, Caller, u64)| {
            let events = next_events(&head, &caller, after).await?;
            let last = events.last()?.id;
            Some((stream::iter(events), (head, caller, last)))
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
