//! `rigboot release`.

mod rollout;

use anyhow::{Context as _, Result};
use clap::Subcommand;
use rigboot_api::{Change, NewRelease, PluginChoice, Promotion, Pruning, ReleaseSummary, paths};
use rigboot_delivery::client::Endpoint;
use rigboot_formats::{Name, megabytes};
use rigboot_server::gc::{self, CollectedGarbage};

use crate::context::Context;
use crate::output::{ago, list, or_dash, table};

#[derive(Subcommand)]
pub enum ReleaseCommand {
    /// Have the head sign an image and its plugins
    Create {
        /// The image to release
        #[arg(long, default_value_t, value_name = "NAME")]
        image: Name,
        /// A plugin to include, for all nodes or for some groups [default: all that are built]
        #[arg(long = "plugin", value_name = "NAME[@GROUP,...]", value_parser = plugin_choice)]
        plugins: Vec<PluginChoice>,
        /// Include no plugin
        #[arg(long, conflicts_with = "plugins")]
        no_plugins: bool,
        /// Take the image's name and the choice of plugins from this group's current release
        #[arg(long, value_name = "GROUP", conflicts_with_all = ["image", "plugins", "no_plugins"])]
        like: Option<Name>,
        /// A few words for `release list`
        #[arg(long, default_value_t)]
        note: String,
        /// Also promote the new release
        #[arg(long)]
        promote: bool,
        /// Go on although the plugins are too large for some nodes, which then fail to boot it
        #[arg(long)]
        force: bool,
    },
    /// Show all releases, and who boots which
    List,
    /// Make a release the one that nodes boot next
    Promote {
        /// The release's number, as `release list` prints it
        release: u32,
        /// Groups without a release of their own follow `default`
        #[arg(long, default_value_t)]
        group: Name,
        /// Go on although the plugins are too large for some nodes, which then fail to boot it
        #[arg(long)]
        force: bool,
    },
    /// Undo the last promotion; with --reboot, also take the running nodes back
    Rollback {
        /// The group whose last promotion is undone
        #[arg(long, default_value_t)]
        group: Name,
        #[command(flatten)]
        options: rollout::RollbackOptions,
    },
    /// Show which packages and plugins differ between two releases
    Diff {
        /// The number of the earlier release
        from: u32,
        /// The number of the later release
        to: u32,
    },
    #[command(flatten)]
    Rollout(rollout::RolloutCommand),
    /// Drop old releases and old versions of volumes that nothing uses, and delete their files
    Gc {
        /// The newest releases stay, used or not
        #[arg(long, default_value_t = 5, value_name = "N")]
        keep: u32,
        /// Only list what would be deleted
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

async fn promote(
    head: &Endpoint,
    group: &Name,
    release: u32,
    force: bool,
) -> Result<ReleaseSummary> {
    head.post(&paths::fill(paths::GROUP_PROMOTE, &[group]), &Promotion { release, force }).await
}

async fn current_for(head: &Endpoint, group: &Name) -> Result<ReleaseSummary> {
    let all: Vec<ReleaseSummary> = head.get(paths::RELEASES).await?;
    all.into_iter().find(|release| release.current_for.contains(group)).with_context(|| {
        format!("group {group} has no release of its own; see `rigboot release list`")
    })
}

pub async fn run(context: &Context, command: ReleaseCommand) -> Result<()> {
    let head = context.head().await?;
    let release: ReleaseSummary = match command {
        ReleaseCommand::List => {
            return context
                .report(&head.get::<Vec<ReleaseSummary>>(paths::RELEASES).await?, |all| {
                    describe(all)
                });
        }
        ReleaseCommand::Create { image, plugins, no_plugins, like, note, promote: now, force } => {
            let group = like.clone().filter(|_| !now).unwrap_or_default();
            let (image, plugins) = match like {
                Some(group) => {
                    let model = current_for(&head, &group).await?;
                    (model.image, Some(model.plugins))
                }
                None => (image, (no_plugins || !plugins.is_empty()).then_some(plugins)),
            };
            let created: ReleaseSummary = head
                .post(paths::RELEASES, &NewRelease { image, plugins, note, group, force })
                .await?;
            if now {
                promote(&head, &Name::default(), created.number, force).await?
            } else {
                created
            }
        }
        ReleaseCommand::Rollout(command) => return rollout::run(context, &head, command).await,
        ReleaseCommand::Diff { from, to } => {
            return diff(context, &head, from, to).await;
        }
        ReleaseCommand::Gc { keep, dry_run } => {
            return collect_garbage(context, &head, Pruning { keep, dry_run }).await;
        }
        ReleaseCommand::Promote { release, group, force } => {
            promote(&head, &group, release, force).await?
        }
        ReleaseCommand::Rollback { group, options } if options.reboot => {
            return rollout::roll_back(context, &head, group, options).await;
        }
        ReleaseCommand::Rollback { group, .. } => {
            head.post(&paths::fill(paths::GROUP_ROLLBACK, &[&group]), &()).await?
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

async fn diff(context: &Context, head: &Endpoint, from: u32, to: u32) -> Result<()> {
    let changes: Vec<Change> = head.get(&paths::fill(paths::RELEASES_DIFF, &[&from, &to])).await?;
    let row = |change: &Change| {
        [
            change.kind.clone(),
            change.name.clone(),
            or_dash(change.from.as_ref()),
            or_dash(change.to.as_ref()),
        ]
    };
    context.report(&changes, |all| {
        table(
            ["KIND", "NAME", &format!("RELEASE {from}"), &format!("RELEASE {to}")],
            all.iter().map(row),
        )
    })
}

#[derive(serde::Serialize)]
struct Collection {
    #[serde(flatten)]
    releases: CollectedGarbage,
    removed_volumes: Vec<rigboot_formats::volume::VersionId>,
}

async fn collect_garbage(context: &Context, head: &Endpoint, pruning: Pruning) -> Result<()> {
    // While this lock is held, no build can have blobs that still wait for their manifest.
    let _excludes_builds = context.build_context(false)?;
    let prune_releases = async || head.post(paths::RELEASES_PRUNE, &pruning).await;
    let mut releases = gc::collect(&context.data, pruning.dry_run, prune_releases).await?;
    let in_use = async || head.get(paths::VOLUMES_IN_USE).await;
    let volumes = gc::collect_volumes(&context.data, |_| true, pruning.dry_run, in_use).await?;
    releases.freed_bytes += volumes.freed_bytes;
    let verb = if pruning.dry_run { "would drop" } else { "dropped" };
    let collected = Collection { releases, removed_volumes: volumes.removed };
    context.report(&collected, |Collection { releases, removed_volumes }| {
        let mut dropped = match releases.removed.as_slice() {
            [] => "no release".into(),
            numbers => format!("release {}", list(numbers)),
        };
        dropped.extend(removed_volumes.iter().map(|id| format!(", volume {}", id.short())));
        format!("{verb} {dropped}, and {} of files", megabytes(releases.freed_bytes))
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
