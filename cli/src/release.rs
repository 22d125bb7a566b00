//! `rigboot release`.

use anyhow::Result;
use clap::Subcommand;
use rigboot_delivery::client::Endpoint;
use rigboot_formats::Name;
use rigboot_server::api::types::{NewRelease, PluginChoice, Promotion, ReleaseSummary};

use crate::context::Context;
use crate::output::{ago, list, table};

const RELEASES: &str = "/api/v1/releases";

#[derive(Subcommand)]
pub enum Command {
    /// Have the head sign an image and its plugins
    Create {
        #[arg(long, default_value_t, value_name = "NAME")]
        image: Name,
        /// A plugin to include, for all nodes or for some groups [default: all that are built]
        #[arg(long = "plugin", value_name = "NAME[@GROUP,...]", value_parser = plugin_choice)]
        plugins: Vec<PluginChoice>,
        /// Include none
        #[arg(long, conflicts_with = "plugins")]
        no_plugins: bool,
        /// A few words for `release list`
        #[arg(long, default_value_t)]
        note: String,
        /// Also promote it
        #[arg(long)]
        promote: bool,
    },
    /// Show all releases, and who boots which
    List,
    /// Make a release the one that nodes boot next
    Promote {
        release: u32,
        /// Groups without a release of their own follow `default`
        #[arg(long, default_value_t)]
        group: Name,
    },
    /// Undo the last promotion
    Rollback {
        #[arg(long, default_value_t)]
        group: Name,
    },
}

fn plugin_choice(text: &str) -> Result<PluginChoice> {
    Ok(match text.split_once('@') {
        Some((name, groups)) => PluginChoice {
            name: name.parse()?,
            groups: groups.split(',').map(str::parse).collect::<Result<_>>()?,
        },
        None => PluginChoice { name: text.parse()?, groups: Vec::new() },
    })
}

async fn promote(head: &Endpoint, group: &Name, release: u32) -> Result<ReleaseSummary> {
    head.post(&format!("/api/v1/groups/{group}/promote"), &Promotion { release }).await
}

pub async fn run(context: &Context, command: Command) -> Result<()> {
    let head = context.head().await?;
    let release: ReleaseSummary = match command {
        Command::List => {
            return context
                .report(&head.get::<Vec<ReleaseSummary>>(RELEASES).await?, |all| describe(all));
        }
        Command::Create { image, plugins, no_plugins, note, promote: now } => {
            let plugins = (no_plugins || !plugins.is_empty()).then_some(plugins);
            let created: ReleaseSummary =
                head.post(RELEASES, &NewRelease { image, plugins, note }).await?;
            if now { promote(&head, &Name::default(), created.number).await? } else { created }
        }
        Command::Promote { release, group } => promote(&head, &group, release).await?,
        Command::Rollback { group } => {
            head.post(&format!("/api/v1/groups/{group}/rollback"), &()).await?
        }
    };
    context.report(&release, |release| describe(std::slice::from_ref(release)))?;
    if release.current_for.is_empty() {
        eprintln!("no node boots it until you run `rigboot release promote {}`", release.number);
    }
    Ok(())
}

fn describe(releases: &[ReleaseSummary]) -> String {
    let plugin = |PluginChoice { name, groups }: &PluginChoice| match groups.as_slice() {
        [] => name.to_string(),
        groups => format!("{name}@{}", list(groups).replace(' ', "")),
    };
    let row = |release: &ReleaseSummary| {
        [
            release.number.to_string(),
            list(&release.current_for),
            list(&release.previous_for),
            release.image.to_string(),
            release.kernel_release.clone(),
            list(release.plugins.iter().map(plugin)),
            ago(release.created_ms),
            release.note.clone(),
        ]
    };
    table(
        ["RELEASE", "CURRENT FOR", "PREVIOUS FOR", "IMAGE", "KERNEL", "PLUGINS", "MADE", "NOTE"],
        releases.iter().map(row),
    )
}
