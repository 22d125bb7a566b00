//! `rigboot token`.

use anyhow::Result;
use clap::Subcommand;
use rigboot_api::{IssuedToken, NewToken, TokenSummary, paths};
use rigboot_formats::Name;

use crate::context::Context;
use crate::output::{ago, table};

#[derive(Subcommand)]
pub enum TokenCommand {
    /// Print a new token, which is read-only unless told otherwise
    Create {
        /// Who it is for; the audit log shows this
        name: Name,
        /// Let the token make changes
        #[arg(long)]
        admin: bool,
    },
    /// Show the tokens' names
    List,
    /// Void a token at once
    Revoke {
        /// The token's name, as `rigboot token list` shows it
        name: Name,
    },
}

pub async fn run(context: &Context, command: TokenCommand) -> Result<()> {
    let head = context.head().await?;
    match command {
        TokenCommand::Create { name, admin } => context.report(
            &head.post::<IssuedToken>(paths::TOKENS, &NewToken { name, admin }).await?,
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
            context.report(&head.get::<Vec<_>>(paths::TOKENS).await?, |all| {
                table(["TOKEN", "ROLE", "MADE"], all.iter().map(row))
            })
        }
        TokenCommand::Revoke { name } => {
            head.post(&paths::fill(paths::TOKEN_REVOKE, &[&name]), &()).await
        }
    }
}
