//! The `rigboot release` commands about rollouts.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use clap::Subcommand;
use rigboot_delivery::client::{Endpoint, Refused};
use rigboot_formats::Name;
use rigboot_server::api::types::{NewRollout, Rollout, RolloutOptions, RolloutState};

use crate::context::Context;
use crate::output::{ago, columns};
use crate::selection::folded;

const ROLLOUTS: &str = "/api/v1/rollouts";

#[derive(Subcommand)]
pub enum Command {
    /// Reboot a group into a release, canaries first; it goes back by itself if a node does badly
    Rollout(Options),
    /// Show the last rollout
    Status {
        /// Wait for its end; exit 1 if it was rolled back
        #[arg(short, long)]
        follow: bool,
    },
    /// Stop the rollout, and take its nodes back
    Abort,
}

#[derive(clap::Args)]
pub struct Options {
    release: u32,
    /// `default` includes all groups without a release of their own
    #[arg(long, default_value_t)]
    group: Name,
    /// At least this many go first, and one with each GPU model
    #[arg(long, value_name = "N", default_value_t = RolloutOptions::default().canaries)]
    canaries: u32,
    /// The nodes in each further wave
    #[arg(long, value_name = "N", default_value_t = RolloutOptions::default().wave)]
    wave: u32,
    /// How much slower than before a device may be
    #[arg(long, value_name = "PERCENT", default_value_t = RolloutOptions::default().slower_percent)]
    slower: u32,
    /// How long workers are watched after a node's proof
    #[arg(long, value_name = "SECONDS", default_value_t = RolloutOptions::default().settle_seconds)]
    settle: u32,
    /// How long a node has for all of that
    #[arg(long, value_name = "SECONDS", default_value_t = RolloutOptions::default().timeout_seconds)]
    timeout: u32,
    /// How many nodes beside the canaries may fail
    #[arg(long, value_name = "N", default_value_t = RolloutOptions::default().tolerate)]
    tolerate: u32,
    /// Return once it has started
    #[arg(long)]
    detach: bool,
}

pub async fn run(context: &Context, head: &Endpoint, command: Command) -> Result<()> {
    let last = async || {
        head.get::<Vec<Rollout>>(ROLLOUTS)
            .await?
            .into_iter()
            .next()
            .context("there has been no rollout")
    };
    let (rollout, waits) = match command {
        Command::Rollout(Options {
            release,
            group,
            canaries,
            wave,
            slower,
            settle,
            timeout,
            tolerate,
            detach,
        }) => {
            let options = RolloutOptions {
                canaries,
                wave,
                slower_percent: slower,
                settle_seconds: settle,
                timeout_seconds: timeout,
                tolerate,
            };
            (head.post(ROLLOUTS, &NewRollout { release, group, options }).await?, !detach)
        }
        Command::Status { follow } => (last().await?, follow),
        Command::Abort => {
            (head.post(&format!("{ROLLOUTS}/{}/abort", last().await?.number), &()).await?, false)
        }
    };
    let rollout = if waits { follow(head, rollout).await? } else { rollout };
    context.report(&rollout, |rollout| {
        format!("{}\nbegun {}", describe(rollout), ago(rollout.started_ms))
    })?;
    match rollout.cause {
        Some(cause) if waits => bail!("release {} was rolled back: {cause}", rollout.release),
        _ => Ok(()),
    }
}

async fn follow(head: &Endpoint, mut rollout: Rollout) -> Result<Rollout> {
    let mut shown = String::new();
    if rollout.ended_ms.is_none() {
        eprintln!("Ctrl-C leaves it running; `rigboot release abort` stops it.");
    }
    while rollout.ended_ms.is_none() {
        let text = match head.get(&format!("{ROLLOUTS}/{}", rollout.number)).await {
            Ok(now) => {
                rollout = now;
                describe(&rollout)
            }
            Err(error) if error.is::<Refused>() => return Err(error),
            Err(_) => "waiting for the head, which goes on from here when it is back".into(),
        };
        if rollout.ended_ms.is_none() && std::mem::replace(&mut shown, text) != shown {
            eprintln!("{shown}");
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    Ok(rollout)
}

fn describe(rollout: &Rollout) -> String {
    let Rollout { release, group, wave, passed, reached, waiting, .. } = rollout;
    let cause = rollout.cause.as_deref().unwrap_or_default();
    let progress = match rollout.state {
        RolloutState::Running => {
            format!("wave {wave}, {passed} of {} nodes have passed", reached + waiting)
        }
        RolloutState::Done => format!("done, {passed} of {reached} nodes passed in {wave} waves"),
        RolloutState::RollingBack => format!("ROLLING BACK from wave {wave}: {cause}"),
        RolloutState::RolledBack => format!("ROLLED BACK from wave {wave}: {cause}"),
    };
    let mut alike: BTreeMap<_, Vec<&Name>> = BTreeMap::new();
    for node in &rollout.nodes {
        alike
            .entry((node.step, node.canary, node.note.clone().unwrap_or_default()))
            .or_default()
            .push(&node.name);
    }
    let rows = alike.into_iter().map(|((step, canary, note), names)| {
        [folded(names), format!("{}{}", step.name(), if canary { " (canary)" } else { "" }), note]
    });
    format!("release {release} to group {group}: {progress}\n{}", columns("  ", rows))
        .trim_end()
        .into()
}
