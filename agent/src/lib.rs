//! The node's one link to the head. It reports, takes commands, and passes workers' messages on
//! unread.

mod driver_faults;
mod link;
mod orders;
mod sensors;
mod startup;
mod system_log;
mod units;
mod workers;

use std::convert::Infallible;
use std::process::ExitCode;

use anyhow::{Context, Result};
use rigboot_delivery::retry::Backoff;
use rigboot_delivery::{files, journal};
use rigboot_formats::node_paths;
use rigboot_formats::wire::{Credentials, HEARTBEAT};
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;

pub fn main() -> ExitCode {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let Err(error) =
        runtime.map_err(anyhow::Error::from).and_then(|runtime| runtime.block_on(run()));
    eprintln!("rigboot-agent: {error:#}");
    ExitCode::FAILURE
}

async fn run() -> Result<Infallible> {
    let credentials: Credentials = files::read_json(node_paths::CREDENTIALS)
        .context("this is not a node that a head booted")?;
    let listener = workers::listen()?;
    let status = watch::Sender::new(startup::Status { report: journal::load(), devices: None });
    tokio::spawn(startup::watch(status.clone()));
    let (news, mut to_tell) = mpsc::channel(2);
    tokio::spawn(system_log::forward(news.clone(), status.subscribe()));
    tokio::spawn(sensors::watch(news, status.subscribe()));
    let units = watch::Sender::default();
    tokio::spawn(units::watch(units.clone(), status.subscribe()));

    let (mut backoff, mut last_complaint) = (Backoff::default(), String::new());
    loop {
        let started = Instant::now();
        let watched = (status.subscribe(), units.subscribe());
        let Err(error) = link::serve(&credentials.into(), watched, &listener, &mut to_tell).await;
        if started.elapsed() > HEARTBEAT {
            (backoff, last_complaint) = Default::default();
        }
        let complaint = format!("{error:#}");
        if complaint != last_complaint {
            eprintln!("no link to the head: {complaint}; trying again");
            last_complaint = complaint;
        }
        backoff.wait().await;
    }
}
