//! The arguments that say which nodes a command is for.

use anyhow::{Result, ensure};
use rigboot_api::{MapCell, NodeState, Page, paths};
use rigboot_delivery::client::Endpoint;
use rigboot_formats::{Name, host_list};
use serde::de::DeserializeOwned;

const PAGE_SIZE: usize = 5000;
/// This limit keeps a request's first line within what the head accepts.
const MAX_LIST_BYTES: usize = 15_000;

/// A node must meet all of the conditions that are given.
#[derive(clap::Args)]
pub struct Selection {
    /// Names, MACs or host lists, as in 'rig[001-240]'
    #[arg(value_name = "NODES", value_parser = checked_list)]
    pub lists: Vec<String>,
    /// Choose the nodes in these groups
    #[arg(long, value_delimiter = ',')]
    group: Vec<Name>,
    /// Choose the nodes in these states, as `node list` prints them
    #[arg(long, value_delimiter = ',')]
    state: Vec<NodeState>,
    /// Choose the nodes that need an apply or a reboot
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

    /// Fetches all pages of a list of nodes. An empty selection fetches every node.
    pub async fn fetch<T: DeserializeOwned>(&self, head: &Endpoint, path: &str) -> Result<Vec<T>> {
        let query = self.query()?;
        let mut all = Vec::new();
        let mut after = String::new();
        loop {
            let page: Page<T> =
                head.get(&format!("{path}?limit={PAGE_SIZE}{query}{after}")).await?;
            all.extend(page.items);
            let Some(next) = page.next else { return Ok(all) };
            after = format!("&after={next}");
        }
    }

    pub fn is_by_name_alone(&self) -> bool {
        !self.lists.is_empty() && self.group.is_empty() && self.state.is_empty() && !self.stale
    }

    /// Returns the nodes for a command that acts on them. Such a command never takes all nodes by
    /// default, so an empty selection is a mistake in the arguments.
    pub async fn names(&self, head: &Endpoint) -> Result<Vec<Name>> {
        if !self.all && self.query()?.is_empty() {
            clap::Error::raw(
                clap::error::ErrorKind::MissingRequiredArgument,
                "name some nodes, or give --group, --state, --stale or --all\n",
            )
            .exit();
        }
        let names = Vec::from_iter(
            self.fetch::<MapCell>(head, paths::MAP).await?.into_iter().map(|cell| cell.name),
        );
        // If no node is stale, the command has nothing left to do, which is not a failure.
        ensure!(!names.is_empty() || self.stale, "no node matches; see `rigboot node list`");
        Ok(names)
    }
}
