//! Does one thing to each of many nodes, and reports the nodes with equal results together.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use futures_util::{StreamExt, stream};
use rigboot_api::paths;
use rigboot_formats::Name;
use serde::Serialize;
use serde::de::IgnoredAny;

use crate::context::Context;
use crate::output::as_host_list;

const REQUESTS_AT_ONCE: usize = 200;

#[derive(Serialize)]
struct NodeResult {
    node: Name,
    error: Option<String>,
    /// The head has taken the order, and carries it out when this has happened.
    #[serde(skip_serializing_if = "Option::is_none")]
    waits_for: Option<String>,
}

/// Tries `action` on every node, and fails if it failed on any. `done` is what is printed after the
/// names of the nodes on which it succeeded.
pub async fn for_each(
    context: &Context,
    names: Vec<Name>,
    done: &str,
    action: impl AsyncFn(&Name) -> Result<()>,
) -> Result<()> {
    order_each(context, names, done, async |node| action(node).await.map(|()| None)).await
}

/// Works as [`for_each`] does, for an `order` that returns what the head must still wait for.
pub async fn order_each(
    context: &Context,
    names: Vec<Name>,
    done: &str,
    order: impl AsyncFn(&Name) -> Result<Option<String>>,
) -> Result<()> {
    let attempt = async |node: Name| match order(&node).await {
        Ok(waits_for) => NodeResult { node, error: None, waits_for },
        Err(error) => NodeResult { node, error: Some(format!("{error:#}")), waits_for: None },
    };
    let results: Vec<NodeResult> =
        stream::iter(names).map(attempt).buffered(REQUESTS_AT_ONCE).collect().await;
    let mut by_error: BTreeMap<&str, Vec<&Name>> = BTreeMap::new();
    let mut by_wait: BTreeMap<Option<&str>, Vec<&Name>> = BTreeMap::new();
    for NodeResult { node, error, waits_for } in &results {
        match error {
            Some(error) => by_error.entry(error).or_default().push(node),
            None => by_wait.entry(waits_for.as_deref()).or_default().push(node),
        }
    }
    let some_wait = by_wait.keys().any(Option::is_some);
    let lines = Vec::from_iter(by_wait.into_iter().map(|(waits_for, names)| match waits_for {
        None => format!("{}: {done}", as_host_list(names)),
        Some(what) => format!("{}: the head drains it, and waits for {what}", as_host_list(names)),
    }));
    if context.json || !lines.is_empty() || by_error.is_empty() {
        // Only `--stale` may select no node at all.
        let text = if lines.is_empty() { "no node is stale".into() } else { lines.join("\n") };
        context.report(&results, |_| text)?;
    }
    if some_wait {
        eprintln!(
            "`rigboot node pending` shows the wait, `node cancel` calls it off, and --now skips it"
        );
    }
    let failures = Vec::from_iter(
        by_error.into_iter().map(|(error, names)| format!("{}: {error}", as_host_list(names))),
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
