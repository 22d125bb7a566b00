//! `rigboot token`, `rigboot secret` and `rigboot audit`.

use std::io::{IsTerminal, Read};

use anyhow::{Result, ensure};
use clap::Subcommand;
use rigboot_formats::Name;
use rigboot_server::api::types::{
    AuditEntry, IssuedToken, NewToken, Page, SecretSummary, TokenSummary,
};

use crate::context::Context;
use crate::node::node_name;
use crate::output::{ago, table, timestamp};

const TOKENS: &str = "/api/v1/tokens";
const SECRETS: &str = "/api/v1/secrets";
/// Over the head's limit, so that it is the head that refuses.
const MAX_READ_BYTES: u64 = 100_000;

#[derive(Subcommand)]
pub enum TokenCommand {
    /// Print a new token, which is read-only unless told otherwise
    Create {
        /// Who it is for; the audit log shows this
        name: Name,
        /// Let it change things
        #[arg(long)]
        admin: bool,
    },
    /// Show the tokens' names
    List,
    /// Void a token at once
    Revoke { name: Name },
}

pub async fn token(context: &Context, command: TokenCommand) -> Result<()> {
    let head = context.head().await?;
    match command {
        TokenCommand::Create { name, admin } => context.report(
            &head.post::<IssuedToken>(TOKENS, &NewToken { name, admin }).await?,
            |issued| issued.token.clone(),
        ),
        TokenCommand::List => {
            let row = |token: &TokenSummary| {
                [
                    token.name.to_string(),
                    if token.admin { "admin" } else { "read-only" }.into(),
                    ago(token.created_ms),
                ]
            };
            context.report(&head.get::<Vec<_>>(TOKENS).await?, |all| {
                table(["TOKEN", "ROLE", "MADE"], all.iter().map(row))
            })
        }
        TokenCommand::Revoke { name } => head.post(&format!("{TOKENS}/{name}/revoke"), &()).await,
    }
}

#[derive(Subcommand)]
pub enum SecretCommand {
    /// Store the standard input as a secret; nodes get it as /run/rigboot/secrets/NAME
    Set(Secret),
    /// Show the secrets' names, and who gets them
    List,
    /// Withdraw a secret
    Remove(Secret),
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("audience").required(true))]
pub struct Secret {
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

impl Secret {
    fn route(&self) -> String {
        let [group, node] = [("group", &self.group), ("node", &self.node)]
            .map(|(kind, name)| Some(format!("{kind}:{}", name.as_ref()?)));
        format!("{SECRETS}/{}/{}", group.or(node).unwrap_or("all".into()), self.name)
    }
}

pub async fn secret(context: &Context, command: SecretCommand) -> Result<()> {
    let head = context.head().await?;
    match command {
        SecretCommand::List => {
            let row = |secret: &SecretSummary| {
                [secret.name.to_string(), secret.audience.clone(), ago(secret.set_ms)]
            };
            return context.report(&head.get::<Vec<_>>(SECRETS).await?, |all| {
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
            head.send(head.request("POST".parse()?, &secret.route()), value).await?;
        }
        SecretCommand::Remove(secret) => {
            head.post(&format!("{}/remove", secret.route()), &()).await?
        }
    }
    eprintln!("running nodes follow with `rigboot node apply --stale`");
    Ok(())
}

pub async fn audit(context: &Context, count: usize) -> Result<()> {
    let (head, mut entries, mut after) = (context.head().await?, Vec::new(), Some(String::new()));
    while let Some(cursor) = after.filter(|_| entries.len() < count) {
        let page: Page<AuditEntry> =
            head.get(&format!("/api/v1/audit?limit={}{cursor}", count - entries.len())).await?;
        entries.extend(page.items);
        after = page.next.map(|next| format!("&after={next}"));
    }
    entries.reverse();
    let row = |entry: &AuditEntry| {
        [
            timestamp(entry.at_ms),
            entry.actor.clone(),
            entry.status.to_string(),
            entry.request.clone(),
        ]
    };
    context.report(&entries, |all| table(["TIME", "WHO", "STATUS", "REQUEST"], all.iter().map(row)))
}
