//! Does one thing to each of many nodes, and reports the nodes with equal results together.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use futures_util::{StreamExt, stream};
use rigboot_api::paths;
use rigboot_formats::Name;
use serde::Serialize;
use serde::de::IgnoredAny;

use crate::context::Context;
use crate::output::{as_host_list, list};

const REQUESTS_AT_ONCE: usize = 200;

#[derive(Serialize)]
struct NodeResult {
    node: Name,
    error: Option<String>,
}

/// Tries `action` on every node, and fails if it failed on any. `done` is what is printed after the
/// names of the nodes on which it succeeded.
pub async fn for_each(
    context: &Context,
    names: Vec<Name>,
    done: &str,
    action: impl AsyncFn(&Name) -> Result<()>,
) -> Result<()> {
    let attempt = async |node: Name| NodeResult {
        error: action(&node).await.err().map(|error| format!("{error:#}")),
        node,
    };
    let results: Vec<NodeResult> =
        stream::iter(names).map(attempt).buffered(REQUESTS_AT_ONCE).collect().await;
    let mut by_error: BTreeMap<Option<&str>, Vec<&Name>> = BTreeMap::new();
    for result in &results {
        by_error.entry(result.error.as_deref()).or_default().push(&result.node);
    }
    let succeeded = by_error.remove(&None).unwrap_or_default();
    if context.json || !succeeded.is_empty() || by_error.is_empty() {
        context.report(&results, |_| {
            // Only `--stale` may select no node at all.
            if succeeded.is_empty() {
                "no node is stale".into()
            } else {
                format!("{}: {done}", as_host_list(succeeded))
            }
        })?;
    }
    let failures = Vec::from_iter(
        by_error
            .into_iter()
            .map(|(error, names)| format!("{}: {}", as_host_list(names), list(error))),
    );
    if !failures.is_empty() {
        bail!("{}", failures.join("\nrigboot: "));
    }
    Ok(())
}

/// Posts an empty request for every node. If `path` has a parameter, the node's name replaces it.
pub async fn post(context: &Context, names: Vec<Name>, path: &str, done: &str) -> Result<()> {
    let head = context.api();
    for_each(context, names, done, async |node| {
        let _: IgnoredAny = head.post(&paths::fill(path, &[node]), &()).await?;
        Ok(())
    })
    .await
}
