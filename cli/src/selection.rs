//! Which nodes a command is for, and doing one thing to each of them.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use futures_util::{StreamExt, stream};
use rigboot_delivery::client::Endpoint;
use rigboot_formats::{Name, host_list};
use rigboot_server::api::types::{MapCell, NodeState, Page};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::context::Context;
use crate::output::list;

const PAGE: usize = 5000;
const REQUESTS_AT_ONCE: usize = 200;
/// Keeps a request's line within the head's limit.
const MAX_LIST_BYTES: usize = 15_000;

/// All that are given must hold.
#[derive(clap::Args)]
pub struct Selection {
    /// Names, MACs or host lists, as in 'rig[001-240]'
    #[arg(value_name = "NODES", value_parser = checked_list)]
    pub lists: Vec<String>,
    /// Those in these groups
    #[arg(long, value_delimiter = ',')]
    group: Vec<Name>,
    /// Those in these states, as `node list` prints them
    #[arg(long, value_delimiter = ',')]
    state: Vec<NodeState>,
    /// Those that need an apply or a reboot
    #[arg(long)]
    stale: bool,
    /// Every node
    #[arg(long, conflicts_with = "lists")]
    all: bool,
}

fn checked_list(text: &str) -> Result<String, String> {
    host_list::expand(text).map(|_| text.into()).map_err(|error| format!("{error:#}"))
}

fn percent_encoded(text: &str) -> String {
    let encode = |byte: u8| match byte.is_ascii_alphanumeric() || b"-,:".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    text.bytes().map(encode).collect()
}

impl Selection {
    fn query(&self) -> Result<String> {
        let mut names = self.lists.join(",");
        if names.len() > MAX_LIST_BYTES {
            names = host_list::fold(host_list::expand(&names)?.iter().map(String::as_str));
            ensure!(
                names.len() <= MAX_LIST_BYTES,
                "that is too many names; name a group or a range"
            );
        }
        ensure!(
            names.trim_matches([',', ' ']).is_empty() == self.lists.is_empty(),
            "the list of nodes is empty"
        );
        let pairs = [
            ("nodes", names),
            ("group", Vec::from_iter(self.group.iter().map(Name::as_str)).join(",")),
            ("state", Vec::from_iter(self.state.iter().map(|state| state.name())).join(",")),
            ("stale", if self.stale { "true".into() } else { String::new() }),
        ];
        Ok(pairs
            .iter()
            .filter(|(_, value)| !value.is_empty())
            .map(|(key, value)| format!("&{key}={}", percent_encoded(value)))
            .collect())
    }

    /// `route` is `nodes` or `map`. With nothing given, all are fetched.
    pub async fn fetch<T: DeserializeOwned>(&self, head: &Endpoint, route: &str) -> Result<Vec<T>> {
        let (query, mut all, mut after) = (self.query()?, Vec::new(), String::new());
        loop {
            let page: Page<T> =
                head.get(&format!("/api/v1/{route}?limit={PAGE}{query}{after}")).await?;
            all.extend(page.items);
            let Some(next) = page.next else { return Ok(all) };
            after = format!("&after={next}");
        }
    }

    pub fn is_by_name_alone(&self) -> bool {
        !self.lists.is_empty() && self.group.is_empty() && self.state.is_empty() && !self.stale
    }

    /// For commands that act: they never take all nodes by default.
    pub async fn names(&self, head: &Endpoint) -> Result<Vec<Name>> {
        if !self.all && self.query()?.is_empty() {
            clap::Error::raw(
                clap::error::ErrorKind::MissingRequiredArgument,
                "name some nodes, or give --group, --state, --stale or --all\n",
            )
            .exit();
        }
        let names = Vec::from_iter(
            self.fetch::<MapCell>(head, "map").await?.into_iter().map(|cell| cell.name),
        );
        // To find none stale is to be done.
        ensure!(!names.is_empty() || self.stale, "no node matches; see `rigboot node list`");
        Ok(names)
    }
}

pub fn folded<'a>(names: impl IntoIterator<Item = &'a Name>) -> String {
    host_list::fold(names.into_iter().map(Name::as_str))
}

#[derive(Serialize)]
struct Outcome {
    node: Name,
    error: Option<String>,
}

/// Tries `action` on every node, says how it went with equal outcomes folded, and fails if any did.
pub async fn for_each(
    context: &Context,
    names: Vec<Name>,
    done: &str,
    action: impl AsyncFn(&Name) -> Result<()>,
) -> Result<()> {
    let attempt = async |node: Name| Outcome {
        error: action(&node).await.err().map(|error| format!("{error:#}")),
        node,
    };
    let outcomes: Vec<Outcome> =
        stream::iter(names).map(attempt).buffered(REQUESTS_AT_ONCE).collect().await;
    let mut by_error: BTreeMap<Option<&str>, Vec<&Name>> = BTreeMap::new();
    outcomes.iter().for_each(|outcome| {
        by_error.entry(outcome.error.as_deref()).or_default().push(&outcome.node)
    });
    let succeeded = by_error.remove(&None).unwrap_or_default();
    if context.json || !succeeded.is_empty() || by_error.is_empty() {
        context.report(&outcomes, |_| {
            if succeeded.is_empty() {
                "no node is stale".into()
            } else {
                format!("{}: {done}", folded(succeeded))
            }
        })?;
    }
    let failures = Vec::from_iter(
        by_error.into_iter().map(|(error, names)| format!("{}: {}", folded(names), list(error))),
    );
    if !failures.is_empty() {
        bail!("{}", failures.join("\nrigboot: "));
    }
    Ok(())
}

/// Posts `body` to the route `action` of every node.
pub async fn order(
    context: &Context,
    names: Vec<Name>,
    (action, body): (&str, &impl Serialize),
    done: &str,
) -> Result<()> {
    let head = context.api();
    for_each(context, names, done, async |node| {
        head.post::<serde::de::IgnoredAny>(&format!("{}/{node}/{action}", crate::node::NODES), body)
            .await
            .map(drop)
    })
    .await
}
