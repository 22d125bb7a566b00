//! `rigboot release`.

use anyhow::{Context as _, Result};
use clap::Subcommand;
use rigboot_delivery::client::Endpoint;
use rigboot_formats::{Name, megabytes};
use rigboot_server::api::types::{
    Change, NewRelease, PluginChoice, Promotion, Pruned, Pruning, ReleaseSummary,
};
use rigboot_server::backup;

use crate::context::Context;
use crate::output::{ago, list, or_dash, table};
use crate::rollout;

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
        /// Take the image's name and the choice of plugins from this group's current release
        #[arg(long, value_name = "GROUP", conflicts_with_all = ["image", "plugins", "no_plugins"])]
        like: Option<Name>,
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
    /// Show which packages and plugins differ between two releases
    Diff { from: u32, to: u32 },
    #[command(flatten)]
    Rollout(rollout::Command),
    /// Drop old releases that nothing uses, and delete the files that nothing needs
    Gc {
        /// The newest releases stay, used or not
        #[arg(long, default_value_t = 5, value_name = "N")]
        keep: u32,
        /// Only say what would go
        #[arg(long)]
        dry_run: bool,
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

async fn current_for(head: &Endpoint, group: &Name) -> Result<ReleaseSummary> {
    let all: Vec<ReleaseSummary> = head.get(RELEASES).await?;
    all.into_iter().find(|release| release.current_for.contains(group)).with_context(|| {
        format!("group {group} has no release of its own; see `rigboot release list`")
    })
}

pub async fn run(context: &Context, command: Command) -> Result<()> {
    let head = context.head().await?;
    let release: ReleaseSummary = match command {
        Command::List => {
            return context
                .report(&head.get::<Vec<ReleaseSummary>>(RELEASES).await?, |all| describe(all));
        }
        Command::Create { image, plugins, no_plugins, like, note, promote: now } => {
            let (image, plugins) = match like {
                Some(group) => {
                    let model = current_for(&head, &group).await?;
                    (model.image, Some(model.plugins))
                }
                None => (image, (no_plugins || !plugins.is_empty()).then_some(plugins)),
            };
            let created: ReleaseSummary =
                head.post(RELEASES, &NewRelease { image, plugins, note }).await?;
            if now { promote(&head, &Name::default(), created.number).await? } else { created }
        }
        Command::Rollout(command) => return rollout::run(context, &head, command).await,
        Command::Diff { from, to } => {
            let changes: Vec<Change> = head.get(&format!("{RELEASES}/{from}/diff/{to}")).await?;
            let row = |change: &Change| {
                [
                    change.kind.clone(),
                    change.name.clone(),
                    or_dash(change.from.as_ref()),
                    or_dash(change.to.as_ref()),
                ]
            };
            return context.report(&changes, |all| {
                table(
                    ["KIND", "NAME", &format!("RELEASE {from}"), &format!("RELEASE {to}")],
                    all.iter().map(row),
                )
            });
        }
        Command::Gc { keep, dry_run } => {
            return collect_garbage(context, &head, Pruning { keep, dry_run }).await;
        }
        Command::Promote { release, group } => promote(&head, &group, release).await?,
        Command::Rollback { group } => {
            head.post(&format!("/api/v1/groups/{group}/rollback"), &()).await?
        }
    };
    context.report(&release, |release| describe(std::slice::from_ref(release)))?;
    if release.current_for.is_empty() {
        eprintln!(
            "no node boots it until you run `rigboot release rollout {0}`, or `promote {0}`",
            release.number
        );
    }
    Ok(())
}

async fn collect_garbage(context: &Context, head: &Endpoint, pruning: Pruning) -> Result<()> {
    // With no build under way, no blob is still waiting for its manifest.
    let (shop, _no_backup) =
        (context.workshop(false)?, backup::lock_artifacts(&context.data, true)?);
    let Pruned { removed, mut blobs_in_use } =
        head.post(&format!("{RELEASES}/prune"), &pruning).await?;
    blobs_in_use.extend(
        shop.artifacts.images()?.iter().flat_map(|image| image.blobs()).map(|blob| blob.hash),
    );
    blobs_in_use.extend(
        shop.artifacts
            .plugins()?
            .iter()
            .flat_map(|built| built.all())
            .map(|plugin| plugin.archive.hash),
    );
    let mut freed_bytes = 0;
    for entry in std::fs::read_dir(context.data.join("artifacts/blobs")).into_iter().flatten() {
        let entry = entry?;
        if entry
            .file_name()
            .to_string_lossy()
            .parse()
            .is_ok_and(|hash| !blobs_in_use.contains(&hash))
        {
            freed_bytes += entry.metadata()?.len();
            if !pruning.dry_run {
                std::fs::remove_file(entry.path())?;
            }
        }
    }
    let verb = if pruning.dry_run { "would drop" } else { "dropped" };
    context.report(&serde_json::json!({"removed": removed, "freed_bytes": freed_bytes}), |_| {
        let releases = if removed.is_empty() {
            "no release".into()
        } else {
            format!("release {}", list(&removed))
        };
        format!("{verb} {releases}, and {} of files", megabytes(freed_bytes))
    })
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
