//! The node's one link to the head. The agent reports, takes commands, and passes workers' messages
//! on unread.

mod accounts;
mod commands;
mod console;
mod driver_faults;
mod link;
mod machine;
mod problems;
mod programs;
mod sensors;
mod startup;
mod storage;
mod system_log;
mod team;
mod units;
mod workers;

use std::convert::Infallible;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use rigboot_delivery::retry::Delays;
use rigboot_delivery::{files, journal};
use rigboot_formats::wire::{Credentials, HEARTBEAT};
use rigboot_formats::{QuietLog, node_paths};
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::Instant;

pub fn main() -> ExitCode {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    // The storage service shares this program, which keeps the image small.
    let work = async {
        match std::env::args_os().nth(1).unwrap_or_default().to_str() {
            Some("") => match run().await? {},
            Some("storage") => match storage::serve().await? {},
            Some("leave-storage") => storage::leave().await,
            Some("wait-for-storage") => storage::wait_until_ready().await,
            _ => bail!("the arguments are storage, leave-storage and wait-for-storage"),
        }
    };
    let Err(error) = runtime.map_err(Into::into).and_then(|runtime| runtime.block_on(work)) else {
        return ExitCode::SUCCESS;
    };
    eprintln!("rigboot-agent: {error:#}");
    ExitCode::FAILURE
}

async fn run() -> Result<Infallible> {
    let credentials: Credentials = files::read_json(node_paths::CREDENTIALS)
        .context("this is not a node that a head booted")?;
    let listener = workers::listen()?;
    let status = watch::Sender::new(startup::StartupStatus {
        report: journal::load(),
        devices: None,
        machine: None,
    });
    tokio::spawn(startup::watch(status.clone()));
    tokio::spawn(machine::watch(status.clone(), credentials.head));
    let standing = watch::Sender::new(console::Standing::Unreachable);
    tokio::spawn(console::show(standing.subscribe(), credentials.head));
    let (outbox, mut outbox_receiver) = mpsc::channel(2);
    tokio::spawn(system_log::forward(outbox.clone(), status.subscribe()));
    tokio::spawn(sensors::watch(outbox, status.subscribe()));
    let units = watch::Sender::default();
    tokio::spawn(units::watch(units.clone(), status.subscribe()));
    let problems = watch::Sender::new(problems::read());
    tokio::spawn(problems::watch(problems.clone()));
    let team_changed = Arc::new(Notify::new());
    tokio::spawn(team::follow(credentials.into(), team_changed.clone()));

    let mut delays = Delays::default();
    let mut log = QuietLog::default();
    loop {
        let started = Instant::now();
        let news = link::News {
            status: status.subscribe(),
            units: units.subscribe(),
            problems: problems.subscribe(),
            outbox: &mut outbox_receiver,
        };
        let Err(error) =
            link::serve(&credentials.into(), news, &standing, &team_changed, &listener).await;
        standing.send_replace(console::Standing::Unreachable);
        if started.elapsed() > HEARTBEAT {
            delays = Delays::default();
            log = QuietLog::default();
        }
        log.say(format!("no link to the head: {error:#}; trying again"));
        delays.wait().await;
    }
}
