//! The `rigboot node` commands that reboot nodes, and that switch them off and on.

use std::collections::{BTreeMap, HashSet};
use std::io::IsTerminal;

use anyhow::{Result, ensure};
use clap::Subcommand;
use rigboot_api::{NodeDetail, NodeSummary, OrderReceipt, WaitingOrder, paths};
use rigboot_delivery::client::Endpoint;
use rigboot_formats::Name;

use super::batch;
use super::selection::Selection;
use crate::context::Context;
use crate::output::{ago, as_host_list, table};

#[derive(Subcommand)]
pub enum PowerCommand {
    /// Reboot nodes once their Slurm jobs have ended, also those that are stuck in their boot
    Reboot(OrderOptions),
    /// Power nodes off once their Slurm jobs have ended, and have the head leave them off
    Poweroff {
        #[command(flatten)]
        options: OrderOptions,
        /// Do not ask, even if a node has neither Wake-on-LAN nor an outlet to switch it on again
        #[arg(long)]
        yes: bool,
    },
    /// Switch nodes on by Wake-on-LAN, one after another
    Wake(Selection),
    /// Have the PDU hook switch nodes' outlets off and on, once their Slurm jobs have ended
    Cycle(OrderOptions),
    /// Show the reboots, power-offs and power cycles that are waiting, and for what
    Pending,
    /// Call off a reboot, power-off or power cycle that is waiting
    Cancel(Selection),
}

#[derive(clap::Args)]
pub struct OrderOptions {
    #[command(flatten)]
    nodes: Selection,
    /// Do not wait for Slurm jobs; their work is lost
    #[arg(long)]
    now: bool,
}

pub async fn run(context: &Context, command: PowerCommand) -> Result<()> {
    let head = context.head().await?;
    let order = async |OrderOptions { nodes, now }, path: &str, done: &str| {
        let give = async |node: &Name| {
            let query = if now { "?now=true" } else { "" };
            let path = paths::fill(path, &[node]) + query;
            Ok(head.post::<OrderReceipt>(&path, &()).await?.waits_for)
        };
        batch::order_each(context, nodes.names(&head).await?, done, give).await
    };
    match command {
        PowerCommand::Reboot(options) => order(options, paths::NODE_REBOOT, "told to reboot").await,
        PowerCommand::Poweroff { options, yes } => {
            if !yes {
                confirm_stranding(&head, &options.nodes).await?;
            }
            order(options, paths::NODE_POWEROFF, "told to power off").await
        }
        PowerCommand::Cycle(options) => {
            let done = "queued for cycling; `rigboot events` tells how it goes";
            order(options, paths::NODE_CYCLE, done).await
        }
        PowerCommand::Wake(nodes) => {
            let names = nodes.names(&head).await?;
            batch::post(context, names, paths::NODE_WAKE, "queued for waking").await
        }
        PowerCommand::Pending => {
            context.report(&waiting(context).await?, |orders| describe(orders))
        }
        PowerCommand::Cancel(nodes) => {
            let mut names = nodes.names(&head).await?;
            let orders = waiting(context).await?;
            let with_order = HashSet::<&Name>::from_iter(orders.iter().map(|order| &order.name));
            names.retain(|name| with_order.contains(name));
            ensure!(!names.is_empty(), "no order is waiting there; see `rigboot node pending`");
            batch::post(context, names, paths::NODE_CANCEL, "called off").await
        }
    }
}

/// Asks before nodes are switched off that only a hand could switch on again.
async fn confirm_stranding(head: &Endpoint, nodes: &Selection) -> Result<()> {
    let all: Vec<NodeSummary> = nodes.fetch(head, paths::NODES).await?;
    let mut stranded = Vec::new();
    for node in all.iter().filter(|node| node.online && node.wake_on_lan == Some(false)) {
        let detail: NodeDetail = head.get(&paths::fill(paths::NODE, &[&node.name])).await?;
        stranded.extend(detail.outlet.is_none().then_some(&node.name));
    }
    if stranded.is_empty() {
        return Ok(());
    }
    let risk = format!(
        "the head cannot switch {} on again: no Wake-on-LAN is armed, and no outlet is set",
        as_host_list(stranded)
    );
    ensure!(std::io::stdin().is_terminal(), "{risk}; to power off all the same, add --yes");
    eprint!("{risk}. Power off all the same? [y/N] ");
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    ensure!(
        ["y", "yes"].contains(&answer.trim().to_lowercase().as_str()),
        "no node was powered off"
    );
    Ok(())
}

async fn waiting(context: &Context) -> Result<Vec<WaitingOrder>> {
    context.api().get(paths::POWER_ORDERS).await
}

fn describe(orders: &[WaitingOrder]) -> String {
    if orders.is_empty() {
        return "no order is waiting".into();
    }
    let row = |order: &WaitingOrder| {
        let action = order.action.name().into();
        [order.name.to_string(), action, ago(order.ordered_ms), order.waits_for.clone()]
    };
    table(["NODE", "ORDER", "GIVEN", "WAITS FOR"], orders.iter().map(row))
}

/// Adds the waiting orders of the `shown` nodes below a list or a description of them.
pub async fn mention_waiting<'a>(
    context: &Context,
    shown: impl IntoIterator<Item = &'a Name>,
) -> Result<()> {
    if context.json {
        return Ok(());
    }
    let shown = HashSet::<&Name>::from_iter(shown);
    let orders = waiting(context).await?;
    let mut alike = BTreeMap::<_, Vec<&Name>>::new();
    for order in orders.iter().filter(|order| shown.contains(&order.name)) {
        alike.entry((order.action.name(), &order.waits_for)).or_default().push(&order.name);
    }
    for ((action, what), names) in alike {
        eprintln!("{}: `node {action}` waits for {what}", as_host_list(names));
    }
    Ok(())
}
