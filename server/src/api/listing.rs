//! The node list and the map: filters, pages, and the overview's bytes strung together.

use std::collections::HashSet;
use std::convert::Infallible;
use std::ops::Bound;
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::body::Body;
use axum::extract::{Query, State};
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use rigboot_formats::{Mac, Name, host_list};
use serde::Deserialize;
use utoipa::IntoParams;

use super::types::{MapCell, NodeState, NodeSummary, Page};
use super::{Shared, nodes};
use crate::Head;
use crate::http::Failure;
use crate::overview::Entry;

const USUAL_PAGE: usize = 1000;
const MAX_PAGE: usize = 200_000;
/// Small enough to stay in the processor's cache on its way to the socket.
const PIECE_BYTES: usize = 64 << 10;

/// All that are given must hold.
#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
pub struct Filter {
    /// Names, MACs and ranges, as in `rig[001-240],spare`. A range may have gaps.
    nodes: Option<String>,
    /// One of these, separated by commas.
    group: Option<String>,
    /// One of these, separated by commas.
    state: Option<String>,
    stale: Option<bool>,
    /// Words that must all occur among a node's name, MAC, address, group, GPUs and causes.
    search: Option<String>,
    /// The `next` of the page before.
    #[param(value_type = Option<String>)]
    after: Option<Name>,
    /// From 1 to 200,000; by default 1,000.
    limit: Option<usize>,
}

fn named(head: &Head, list: &str) -> Result<HashSet<Mac>, Failure> {
    let config = head.config();
    for name in host_list::items(list).filter(|item| !item.contains(['[', ']'])) {
        head.overview.index().get(nodes::find(head, name)?).ok_or_else(|| nodes::unknown(name))?;
    }
    let names = host_list::expand(list).map_err(Failure::bad_request)?;
    Ok(names.iter().filter_map(|name| config.nodes.find(name)).collect())
}

fn each<T>(
    list: Option<&String>,
    read: impl Fn(&str) -> Result<T>,
) -> Result<Option<Vec<T>>, Failure> {
    list.map(|list| list.split(',').map(read).collect()).transpose().map_err(Failure::bad_request)
}

async fn page(
    head: Arc<Head>,
    filter: Filter,
    part: fn(&Entry) -> &Bytes,
) -> Result<Response, Failure> {
    head.refresh_overview().await?;
    let macs = filter.nodes.as_ref().map(|list| named(&head, list)).transpose()?;
    let states = each(filter.state.as_ref(), |state| {
        state.parse::<NodeState>().context("there is no such state")
    })?;
    let groups = each(filter.group.as_ref(), |name| {
        name.trim().parse().and_then(|group| head.require_group(&group).map(|()| group))
    })?;
    let search = filter.search.unwrap_or_default().to_lowercase();
    let words = Vec::from_iter(search.split_whitespace().take(10));
    let fits = |entry: &&Arc<Entry>| {
        macs.as_ref().is_none_or(|macs| macs.contains(&entry.mac))
            && states.as_ref().is_none_or(|states| states.contains(&entry.state))
            && groups.as_ref().is_none_or(|groups| groups.contains(&entry.group))
            && filter.stale.is_none_or(|stale| stale == entry.stale.is_some())
            && words.iter().all(|word| entry.words.contains(word))
    };
    let (limit, start) = (
        filter.limit.unwrap_or(USUAL_PAGE).clamp(1, MAX_PAGE),
        filter.after.map_or(Bound::Unbounded, Bound::Excluded),
    );
    let mut entries = Vec::from_iter(
        head.overview
            .index()
            .by_name
            .range((start, Bound::Unbounded))
            .map(|(_, entry)| entry)
            .filter(fits)
            .take(limit + 1)
            .cloned(),
    );
    let next = (entries.len() > limit).then(|| entries[limit - 1].name.to_string());
    entries.truncate(limit);
    Ok(respond(entries, part, next))
}

fn respond(entries: Vec<Arc<Entry>>, part: fn(&Entry) -> &Bytes, next: Option<String>) -> Response {
    let (mut opening, mut closing) =
        (Some(format!(r#"{{"next":{},"items":["#, serde_json::Value::from(next))), Some("]}"));
    let length = opening.as_ref().map_or(0, String::len)
        + entries.iter().map(|entry| part(entry).len() + 1).sum::<usize>().saturating_sub(1)
        + closing.map_or(0, str::len);
    let mut entries = entries.into_iter().enumerate();
    let pieces = std::iter::from_fn(move || {
        closing?;
        let mut piece = Vec::with_capacity(PIECE_BYTES + PIECE_BYTES / 4);
        piece.extend(opening.take().unwrap_or_default().bytes());
        while piece.len() < PIECE_BYTES && closing.is_some() {
            match entries.next() {
                Some((place, entry)) => {
                    piece.extend((place > 0).then_some(b','));
                    piece.extend_from_slice(part(&entry));
                }
                None => piece.extend(closing.take()?.bytes()),
            }
        }
        Some(Ok::<_, Infallible>(piece))
    });
    let headers = [(CONTENT_TYPE, "application/json".into()), (CONTENT_LENGTH, length.to_string())];
    (headers, Body::from_stream(futures_util::stream::iter(pieces))).into_response()
}

/// The nodes, by name.
#[utoipa::path(get, path = "/nodes", operation_id = "list_nodes", params(Filter), responses((status = OK, body = Page<NodeSummary>)))]
pub async fn list(State(head): Shared, Query(filter): Query<Filter>) -> Result<Response, Failure> {
    page(head, filter, |entry| &entry.summary).await
}

/// The nodes, by name, with their states alone.
#[utoipa::path(get, path = "/map", params(Filter), responses((status = OK, body = Page<MapCell>)))]
pub async fn map(State(head): Shared, Query(filter): Query<Filter>) -> Result<Response, Failure> {
    page(head, filter, |entry| &entry.cell).await
}
