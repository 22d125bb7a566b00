//! The `rigboot-weights` command.

mod files;
mod plan;
mod receive;
mod send;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use rigboot_formats::text::print;

use crate::launch::RankOptions;
use crate::layout::Layout;
use crate::transport::Transport;

/// Moves model weights from one set of ranks to another, by one-sided writes from all to all.
#[derive(Parser)]
#[command(name = "rigboot-weights", version)]
enum Command {
    /// Print each link's load and the lower bound on time, from shapes alone
    Plan(plan::Arguments),
    /// Send each checkpoint as the next version
    Send(send::Arguments),
    /// Keep a checkpoint up to date until the senders end
    Receive(receive::Arguments),
}

pub fn usage() -> clap::Command {
    <Command as clap::CommandFactory>::command()
}

pub fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Plan(arguments) => plan::run(&arguments),
        Command::Send(arguments) => send::run(&arguments),
        Command::Receive(arguments) => receive::run(&arguments),
    };
    outcome.map_or_else(
        |error| {
            log_line(&format!("rigboot-weights: {error:#}"));
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

/// Prints a line to the standard error in one write, since ranks often share a log.
fn log_line(line: &str) {
    let _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
}

/// Says how this rank `sends` or `receives`.
fn log_transport(RankOptions { rank, ranks, .. }: &RankOptions, verb: &str, transport: &Transport) {
    log_line(&format!("{rank} of {ranks} {verb} over {transport}"));
    if let Some(warning) = &transport.warning {
        log_line(&format!(
            "rigboot-weights: warning: {warning}. To accept TCP, give --provider tcp."
        ));
    }
}

fn layout_in(path: Option<&Path>) -> Result<Layout> {
    path.map_or_else(|| Ok(Layout::default()), Layout::read)
}

/// Fills in `{rank}`, which exists because a launcher gives all ranks the same arguments.
fn for_rank(path: &Path, rank: u32) -> PathBuf {
    path.to_str().map_or(path.into(), |text| text.replace("{rank}", &rank.to_string()).into())
}
