//! The node list and the map: filters and pages of the JSON that the status cache holds.

use std::collections::HashSet;
use std::convert::Infallible;
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::body::Body;
use axum::extract::{Query, State};
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use rigboot_api::{MapCell, NodeState, NodeSummary, Page, paths};
use rigboot_formats::{Mac, Name, host_list};
use serde::Deserialize;
use utoipa::IntoParams;

use super::lookup::unknown_node;
use crate::clock::Now;
use crate::config::Config;
use crate::net::http::HttpError;
use crate::state::live_config::LiveConfig;
use crate::status::cache::StatusCache;
use crate::status::cached_node::CachedNode;

const USUAL_PAGE: usize = 1000;
const MAX_PAGE: usize = 200_000;
/// A piece is small enough to stay in the processor's cache on its way to the socket.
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

/// Every node that is named outright must exist, but a range may have gaps.
fn named(config: &Config, status: &StatusCache, list: &str) -> Result<HashSet<Mac>, HttpError> {
    for name in host_list::items(list).filter(|item| !item.contains(['[', ']'])) {
        config
            .nodes
            .find(name)
            .and_then(|mac| status.get(mac))
            .ok_or_else(|| unknown_node(name))?;
    }
    let names = host_list::expand(list).map_err(HttpError::bad_request)?;
    Ok(names.iter().filter_map(|name| config.nodes.find(name)).collect())
}

fn each<T>(
    list: Option<&String>,
    read: impl Fn(&str) -> Result<T>,
) -> Result<Option<Vec<T>>, HttpError> {
    list.map(|list| list.split(',').map(read).collect()).transpose().map_err(HttpError::bad_request)
}

async fn page(
    config: &LiveConfig,
    status: &StatusCache,
    filter: Filter,
    part: fn(&CachedNode) -> &Bytes,
) -> Result<Response, HttpError> {
    status.refresh(Now::read()).await?;
    let macs = filter.nodes.as_ref().map(|list| named(&config.get(), status, list)).transpose()?;
    let states = each(filter.state.as_ref(), |state| {
        state.parse::<NodeState>().context("there is no such state")
    })?;
    let groups = each(filter.group.as_ref(), |name| {
        name.trim().parse().and_then(|group| config.require_group(&group).map(|()| group))
    })?;
    let search = filter.search.unwrap_or_default().to_lowercase();
    let words = Vec::from_iter(search.split_whitespace().take(10));
    let fits = |node: &CachedNode| {
        macs.as_ref().is_none_or(|macs| macs.contains(&node.mac))
            && states.as_ref().is_none_or(|states| states.contains(&node.state))
            && groups.as_ref().is_none_or(|groups| groups.contains(&node.group))
            && filter.stale.is_none_or(|stale| stale == node.stale.is_some())
            && words.iter().all(|word| node.search_text.contains(word))
    };
    let limit = filter.limit.unwrap_or(USUAL_PAGE).clamp(1, MAX_PAGE);
    let mut nodes = status.page(filter.after, limit + 1, fits);
    let next = (nodes.len() > limit).then(|| nodes[limit - 1].name.to_string());
    nodes.truncate(limit);
    Ok(respond(nodes, part, next))
}

fn respond(
    nodes: Vec<Arc<CachedNode>>,
    part: fn(&CachedNode) -> &Bytes,
    next: Option<String>,
) -> Response {
    let mut opening = Some(format!(r#"{{"next":{},"items":["#, serde_json::Value::from(next)));
    let mut closing = Some("]}");
    let length = opening.as_ref().map_or(0, String::len)
        + nodes.iter().map(|node| part(node).len() + 1).sum::<usize>().saturating_sub(1)
        + closing.map_or(0, str::len);
    let mut nodes = nodes.into_iter().enumerate();
    let pieces = std::iter::from_fn(move || {
        closing?;
        let mut piece = Vec::with_capacity(PIECE_BYTES + PIECE_BYTES / 4);
        piece.extend(opening.take().unwrap_or_default().bytes());
        while piece.len() < PIECE_BYTES && closing.is_some() {
            match nodes.next() {
                Some((place, node)) => {
                    piece.extend((place > 0).then_some(b','));
                    piece.extend_from_slice(part(&node));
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
#[utoipa::path(get, path = paths::NODES, operation_id = "list_nodes", params(Filter), responses((status = OK, body = Page<NodeSummary>)))]
pub async fn list(
    State(config): State<Arc<LiveConfig>>,
    State(status): State<Arc<StatusCache>>,
    Query(filter): Query<Filter>,
) -> Result<Response, HttpError> {
    page(&config, &status, filter, |node| &node.summary_json).await
}

/// The nodes, by name, with their states alone.
#[utoipa::path(get, path = paths::MAP, params(Filter), responses((status = OK, body = Page<MapCell>)))]
pub async fn map(
    State(config): State<Arc<LiveConfig>>,
    State(status): State<Arc<StatusCache>>,
    Query(filter): Query<Filter>,
) -> Result<Response, HttpError> {
    page(&config, &status, filter, |node| &node.map_cell_json).await
}
