//! `rigboot secret`.

use std::io::{IsTerminal, Read};

use anyhow::{Result, ensure};
use clap::Subcommand;
use rigboot_api::{SecretSummary, paths};
use rigboot_formats::Name;

use crate::context::Context;
use crate::node::node_name;
use crate::output::{ago, table};

/// This is more than the head accepts, so that the head refuses a long secret and none is cut short.
const MAX_READ_BYTES: u64 = 100_000;

#[derive(Subcommand)]
pub enum SecretCommand {
    /// Store the standard input as a secret; nodes get it as /run/rigboot/secrets/NAME
    Set(SecretOptions),
    /// Show the secrets' names, and who gets them
    List,
    /// Withdraw a secret
    Remove(SecretOptions),
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("audience").required(true))]
pub struct SecretOptions {
    /// The secret's name, which is also its file's name on the nodes
    name: Name,
    /// For this group's nodes that are listed or approved
    #[arg(long, group = "audience")]
    group: Option<Name>,
    /// For this node, if it is listed or approved
    #[arg(long, group = "audience", value_parser = node_name)]
    node: Option<Name>,
    /// For all nodes that are listed or approved
    #[arg(long, group = "audience")]
    all: bool,
}

impl SecretOptions {
    /// Fills this secret's audience and name into `path`.
    fn fill(&self, path: &str) -> String {
        let audience = match (&self.group, &self.node) {
            (Some(group), _) => format!("group:{group}"),
            (None, Some(node)) => format!("node:{node}"),
            (None, None) => "all".into(),
        };
        paths::fill(path, &[&audience, &self.name])
    }
}

pub async fn run(context: &Context, command: SecretCommand) -> Result<()> {
    let head = context.head().await?;
    match command {
        SecretCommand::List => {
            let row = |secret: &SecretSummary| {
                [secret.name.to_string(), secret.audience.clone(), ago(secret.set_ms)]
            };
            return context.report(&head.get::<Vec<_>>(paths::SECRETS).await?, |all| {
                table(["SECRET", "FOR", "SET"], all.iter().map(row))
            });
        }
        SecretCommand::Set(secret) => {
            ensure!(
                !std::io::stdin().is_terminal(),
                "the terminal would show it; give it as `< FILE`, or through a pipe"
            );
            let mut value = Vec::new();
            std::io::stdin().take(MAX_READ_BYTES).read_to_end(&mut value)?;
            head.send(head.request("POST".parse()?, &secret.fill(paths::SECRET)), value).await?;
        }
        SecretCommand::Remove(secret) => head.post(&secret.fill(paths::SECRET_REMOVE), &()).await?,
    }
    eprintln!("running nodes follow with `rigboot node apply --stale`");
    Ok(())
}
