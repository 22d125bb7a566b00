//! `rigboot group rename` and `rigboot node rename`.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Subcommand;
use rigboot_api::{GroupRename, NodeDetail, NodeId, RenamedGroup, Status, paths};
use rigboot_formats::Name;
use rigboot_server::config::{ConfigSource, Overrides, Renaming};

use crate::context::Context;

const RELOAD_WAIT: Duration = Duration::from_secs(20);

#[derive(Subcommand)]
pub enum GroupCommand {
    /// Rename a group, with its release, plugins, secrets, environment, files and rates
    Rename {
        /// The group's present name
        old: Name,
        /// Its new name
        new: Name,
    },
}

pub async fn group(
    context: &Context,
    GroupCommand::Rename { old, new }: GroupCommand,
) -> Result<()> {
    let head = context.head().await?;
    let source = ConfigSource::new(&context.data, Overrides::default());
    let lock = source.lock()?;
    let renaming = Renaming::of_group(&source, &old, &new)?;
    let tell_head = async |dry_run| -> Result<RenamedGroup> {
        let request = GroupRename { to: new.clone(), dry_run };
        head.post(&paths::fill(paths::GROUP_RENAME, &[&old]), &request).await
    };
    let had_state = tell_head(true).await?.had_state;
    ensure!(had_state || renaming.changes_anything(), "nothing names a group {old}");
    let moved = renaming.save(&lock)?;
    let renamed = tell_head(false).await.map_err(|error| {
        error.context("the files are renamed, but the head does not follow; mend this, and run the command again")
    })?;
    warn_of_mentions(&source, &old);
    context.report(&renamed, |_| describe(&old, &new, &moved, &format!("--group {new}")))
}

pub async fn node(context: &Context, old: &Name, new: &Name) -> Result<()> {
    let source = ConfigSource::new(&context.data, Overrides::default());
    let lock = source.lock()?;
    let (renaming, mac) = Renaming::of_node(&source, old, new)?;
    let moved = renaming.save(&lock)?;
    warn_of_mentions(&source, old);
    wait_until_known(context, new).await;
    context.report(&NodeId { name: new.clone(), mac }, |_| describe(old, new, &moved, new.as_str()))
}

/// The operator's next command uses the new name, so a running head gets time to read the edit.
async fn wait_until_known(context: &Context, name: &Name) {
    let (head, path) = (context.api(), paths::fill(paths::NODE, &[name]));
    let began = Instant::now();
    while head.get::<Status>(paths::STATUS).await.is_ok()
        && head.get::<NodeDetail>(&path).await.is_err()
    {
        if began.elapsed() > RELOAD_WAIT {
            return eprintln!("warning: the head has not taken the edit; run `rigboot check`");
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}

fn warn_of_mentions(source: &ConfigSource, old: &Name) {
    for path in source.files_that_mention(old) {
        eprintln!(
            "warning: {} still has the word {old}; change it there if need be",
            path.display()
        );
    }
}

fn describe(old: &Name, new: &Name, moved: &[PathBuf], selection: &str) -> String {
    let moved =
        String::from_iter(moved.iter().map(|path| format!("moved to {}\n", path.display())));
    format!(
        "{moved}{old} is now {new}; to tell running nodes, run `rigboot node apply {selection}`"
    )
}
