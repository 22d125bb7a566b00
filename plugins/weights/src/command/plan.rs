//! `plan` prints the load on each link. It needs no network, and only the tensors' shapes.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use rigboot_formats::megabytes;
use rigboot_formats::text::columns;
use rigboot_formats::version::V1;
use serde::Serialize;

use super::{layout_in, print};
use crate::checkpoint::shapes;
use crate::rank::{MAX_RANKS, Side};
use crate::schedule::{Links, Model, TensorTable, assign};

#[derive(clap::Args)]
pub struct Arguments {
    /// The whole model: a checkpoint, or a JSON file of each tensor's dtype and shape
    model: PathBuf,
    /// How many ranks send
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_RANKS.into()))]
    senders: u32,
    /// How many ranks receive
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_RANKS.into()))]
    receivers: u32,
    /// The senders' layout file [default: every sender has all of every tensor]
    #[arg(long, value_name = "FILE")]
    send_layout: Option<PathBuf>,
    /// The receivers' layout file [default: every receiver gets all of every tensor]
    #[arg(long, value_name = "FILE")]
    receive_layout: Option<PathBuf>,
    /// How many consecutive ranks share a NIC
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    ranks_per_link: u32,
    /// Each link's speed, in Gbit/s
    #[arg(long, value_name = "RATE", default_value_t = 1.0)]
    gbits: f64,
    /// Report as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct PlanSummary {
    format: V1,
    /// The bytes of one version, by link.
    sender_links: Vec<u64>,
    receiver_links: Vec<u64>,
    shared_blocks: u64,
    lower_bound_seconds: f64,
}

fn model(arguments: &Arguments) -> Result<Model> {
    let tensors = shapes(&arguments.model)?;
    let mut senders = TensorTable::default();
    let mut receivers = TensorTable::default();
    let layout = layout_in(arguments.send_layout.as_deref())?;
    layout.check_for_senders()?;
    for rank in 0..arguments.senders as usize {
        let share = layout.share(&tensors, rank, arguments.senders as usize).context("senders")?;
        senders.add_sender(layout.inventory(&share))?;
    }
    let layout = layout_in(arguments.receive_layout.as_deref())?;
    for rank in 0..arguments.receivers as usize {
        let share =
            layout.share(&tensors, rank, arguments.receivers as usize).context("receivers")?;
        receivers.add_receiver(layout.inventory(&share), &senders)?;
    }
    Model::new(&senders, &receivers)
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let Arguments { senders, receivers, ranks_per_link, gbits, .. } = *arguments;
    ensure!(gbits.is_normal() && gbits > 0.0, "--gbits must be a positive number");
    let links = |ranks| Links::named((0..ranks).map(|rank| rank / ranks_per_link));
    let model = model(arguments)?;
    let loads = assign(&model, &links(senders), receivers as usize, |_| {});
    let sender_links = links(senders).loads(&loads.senders);
    let receiver_links = links(receivers).loads(&loads.receivers);
    let busiest = sender_links.iter().chain(&receiver_links).copied().max().unwrap_or(0);
    let plan = PlanSummary {
        format: V1,
        sender_links,
        receiver_links,
        shared_blocks: model.shared_blocks,
        lower_bound_seconds: busiest as f64 * 8.0 / (gbits * 1e9),
    };
    print(if arguments.json { serde_json::to_string(&plan)? } else { text(&plan, arguments) })
}

fn text(plan: &PlanSummary, arguments: &Arguments) -> String {
    let Arguments { senders, receivers, ranks_per_link, gbits, .. } = *arguments;
    let total: u64 = plan.sender_links.iter().sum();
    let mut rows = vec![["LINK OF", "LOAD", "OF AN EVEN SHARE"].map(String::from)];
    for (side, ranks, loads) in [
        (Side::Sender, senders, &plan.sender_links),
        (Side::Receiver, receivers, &plan.receiver_links),
    ] {
        for (first, &load) in (0..ranks).step_by(ranks_per_link as usize).zip(loads) {
            let name = match first.saturating_add(ranks_per_link).min(ranks) - 1 {
                last if last == first => side.rank(first).to_string(),
                last => format!("{side}s {first}-{last}"),
            };
            let percent = 100.0 * load as f64 * loads.len() as f64 / total.max(1) as f64;
            rows.push([name, megabytes(load), format!("{percent:.1}%")]);
        }
    }
    let shared = match plan.shared_blocks {
        0 => String::new(),
        blocks => {
            format!("\nSenders agree on the scales of {blocks} FP8 blocks before each version.")
        }
    };
    format!(
        "{}\n\nA version is {}. At {gbits} Gbit/s it takes at least {:.3} s.{shared}",
        columns("", rows),
        megabytes(total),
        plan.lower_bound_seconds
    )
}
