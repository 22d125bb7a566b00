//! `rigboot-job`: joins a node to Slurm, and runs subtasks on it.

mod batch_output;
mod containment;
mod join;
mod leader;
mod live_log;
mod memory;
mod runner;

use std::net::SocketAddr;
use std::process::ExitCode;

use clap::Parser;
use rigboot_formats::Hash;
use rigboot_spool::runs::RunId;
use serde::{Deserialize, Serialize};

const SETTINGS: &str = "/etc/slurm/slurm.conf";
/// This file tells a runner where the head is. A runner is unprivileged, and cannot read the node's
/// credentials.
const HEAD_FILE: &str = "/etc/slurm/rigboot-head.json";

#[derive(Serialize, Deserialize)]
struct HeadContact {
    address: SocketAddr,
    pin: Hash,
}

/// Rigboot's part of Slurm on a node. Its units and job arrays run it.
#[derive(Parser)]
#[command(name = "rigboot-job", version)]
enum Command {
    /// Write Slurm's settings for this node's hardware, and become slurmd
    Join,
    /// Fetch one run of a job from the head, carry it out, and hand in its result
    Run {
        job: u32,
        run: RunId,
        /// The first of the run's nodes, if it has several
        #[arg(long, requires = "port")]
        first: Option<String>,
        /// The port that the first node has reserved
        #[arg(long, requires = "first")]
        port: Option<u16>,
    },
    /// Start a run on each of the nodes that Slurm has given it
    Lead { job: u32, run: RunId },
    /// Make a place for a batch job's output, as the job starts
    Prolog,
    /// Send the output of running batch jobs to the head
    Forward,
    /// Send the rest of a batch job's output, as the job ends
    Epilog,
}

pub fn main() -> ExitCode {
    let work = async {
        match Command::parse() {
            Command::Join => join::join().await,
            Command::Run { job, run, first, port } => runner::run(job, run, first.zip(port)).await,
            Command::Lead { job, run } => leader::lead(job, run).await,
            Command::Prolog => batch_output::prolog().await,
            Command::Forward => batch_output::forward().await,
            Command::Epilog => batch_output::epilog().await,
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let Err(error) = runtime.map_err(Into::into).and_then(|runtime| runtime.block_on(work)) else {
        return ExitCode::SUCCESS;
    };
    // Slurm discards a job's output, so the error also goes to the journal, which reaches the head.
    let complaint = format!("rigboot-job: {error:#}");
    let _ = std::os::unix::net::UnixDatagram::unbound()
        .and_then(|socket| socket.send_to(format!("<11>{complaint}").as_bytes(), "/dev/log"));
    eprintln!("{complaint}");
    ExitCode::FAILURE
}
