//! The `rigboot` command. It parses arguments and prints results, and libraries do the work.

mod audit;
mod backup;
mod certificate;
mod checks;
mod context;
mod demo;
mod events;
mod image;
mod import;
mod job;
mod login;
mod manuals;
mod node;
mod output;
mod plugin;
#[cfg(test)]
mod reference;
mod release;
mod rename;
mod secret;
mod token;
mod usage;
mod volume;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use context::Context;
use rigboot_formats::DataDir;
use rigboot_server::config::{AddressRange, Overrides, RENDERER_ARGUMENT, render_templates};

/// Boots diskless GPU nodes from the network, and has them prove their hardware.
#[derive(Parser)]
#[command(name = "rigboot", version)]
struct Arguments {
    /// Where configuration, artifacts and state are kept [default: /var/lib/rigboot]
    #[arg(long, global = true, env = "RIGBOOT_DATA", value_name = "DIR")]
    data: Option<PathBuf>,
    /// Report as JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the head
    Serve(NetworkOptions),
    /// Validate the configuration
    Check {
        #[command(flatten)]
        network: NetworkOptions,
        /// Succeed despite faults that the head can start with
        #[arg(long)]
        can_start: bool,
    },
    /// Look for what would keep nodes from booting: ports, other DHCP servers, limits, damaged files, tools
    Doctor(NetworkOptions),
    /// Boot virtual nodes on a private network, and watch them prove themselves
    Demo(demo::DemoOptions),
    /// Build the system that nodes boot
    #[command(subcommand)]
    Image(image::ImageCommand),
    /// Build what nodes add to the image
    #[command(subcommand)]
    Plugin(plugin::PluginCommand),
    /// Manage software and data that nodes fetch as they read it
    #[command(subcommand)]
    Volume(volume::VolumeCommand),
    /// Move over from another system, or from a spreadsheet
    #[command(subcommand)]
    Import(import::ImportCommand),
    /// Choose what nodes boot, and roll it out
    #[command(subcommand)]
    Release(release::ReleaseCommand),
    /// Look at nodes, switch them, and log in to them
    #[command(subcommand)]
    Node(node::NodeCommand),
    /// Manage groups of nodes
    #[command(subcommand)]
    Group(rename::GroupCommand),
    /// Run work on proved nodes, and check its results
    #[command(subcommand)]
    Job(job::JobCommand),
    /// Run Slurm's controller and the job service beside the head, and drain nodes that may take no jobs
    Slurm,
    /// Let the listed users log in to the head by SSH
    Login {
        /// The TCP port of the SSH server
        #[arg(long, default_value_t = 2222, value_parser = clap::value_parser!(u16).range(1..))]
        port: u16,
    },
    /// Serve the users' homes to the approved nodes
    Nfs,
    /// Forward the nodes' traffic to other networks, where a [[network]] entry asks for that
    Gateway,
    /// Keep the nodes' names in the head's /etc/hosts
    Hosts,
    /// Show the GPU-hours and CPU-hours of each user, by month
    Usage(usage::UsageOptions),
    /// Manage secrets, which only listed or approved nodes get
    #[command(subcommand)]
    Secret(secret::SecretCommand),
    /// Let people and programs into the dashboard and the API
    #[command(subcommand)]
    Token(token::TokenCommand),
    /// Print the certificate of the dashboard and the API, for clients to trust
    Certificate,
    /// Print what happens in the fleet, as it happens
    Events {
        /// Start after the event with this id; 0 is the oldest on record [default: now]
        #[arg(long, value_name = "ID")]
        after: Option<u64>,
    },
    /// Show who changed what
    Audit {
        /// How many of the last entries
        #[arg(short = 'n', long, default_value_t = 50, value_name = "N")]
        count: usize,
    },
    /// Save configuration, keys, database, logs and artifacts, also while the head serves
    Backup(backup::BackupOptions),
    /// Fill an empty data directory from a backup
    Restore(backup::RestoreOptions),
    /// Put back keys, a database or files of releases that are missing or damaged
    Repair(backup::RepairOptions),
    /// Print a shell's completions for this command
    Completions {
        /// The shell that will load the completions
        shell: clap_complete::Shell,
    },
    /// Writes man pages and completions for the packages
    #[command(hide = true)]
    Manuals { share: PathBuf },
    /// Cleans up after the `volume create` that started it, however that ends
    #[command(hide = true)]
    SweepAfterBuild,
}

#[derive(clap::Args)]
struct NetworkOptions {
    /// The interface that faces the nodes, unless rigboot.toml names it
    #[arg(long, value_name = "IF")]
    interface: Option<String>,
    /// The addresses to lease [default: the interface's subnet from its tenth address on]
    #[arg(long, value_name = "FIRST-LAST", requires = "interface")]
    range: Option<AddressRange>,
    /// Leave the addresses to the network's own DHCP server, and only say what to boot
    #[arg(long, requires = "interface", conflicts_with = "range")]
    proxy: bool,
    /// Serve leases even if another DHCP server answers
    #[arg(long, requires = "interface")]
    allow_other_dhcp: bool,
}

impl From<NetworkOptions> for Overrides {
    fn from(NetworkOptions { interface, range, proxy, allow_other_dhcp }: NetworkOptions) -> Self {
        Self { interface, range, proxy, allow_other_dhcp }
    }
}

async fn run(Arguments { data, json, command }: Arguments) -> Result<()> {
    let default_data = if matches!(command, Command::Demo(_)) {
        "/var/lib/rigboot-demo"
    } else {
        "/var/lib/rigboot"
    };
    let data = DataDir::new(data.unwrap_or(default_data.into())).absolute()?;
    let context = Context { data, json };
    match command {
        Command::Serve(network) => {
            tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).init();
            rigboot_server::serve(&context.data, network.into()).await
        }
        Command::Check { network, can_start } => checks::check(&context, network.into(), can_start),
        Command::Doctor(network) => checks::doctor(&context, network.into()).await,
        Command::Demo(options) => demo::run(&context, &options).await,
        Command::Image(command) => image::run(&context, command).await,
        Command::Import(command) => import::run(&context, command).await,
        Command::Plugin(command) => plugin::run(&context, command).await,
        Command::Volume(command) => volume::run(&context, command).await,
        Command::Release(command) => release::run(&context, command).await,
        Command::Node(command) => node::run(&context, command).await,
        Command::Group(command) => rename::group(&context, command).await,
        Command::Job(command) => job::run(&context, command).await,
        Command::Slurm => rigboot_jobs::slurm::supervise(&context.data).await,
        Command::Login { port } => login::serve(&context, port).await,
        Command::Nfs => rigboot_services::nfs::serve(&context.data).await,
        Command::Gateway => rigboot_services::gateway::serve(&context.data).await,
        Command::Hosts => rigboot_services::hosts::serve(&context.data).await,
        Command::Usage(options) => usage::run(&context, options).await,
        Command::Secret(command) => secret::run(&context, command).await,
        Command::Token(command) => token::run(&context, command).await,
        Command::Certificate => certificate::print(&context).await,
        Command::Events { after } => events::follow(&context, after).await,
        Command::Audit { count } => audit::run(&context, count).await,
        Command::Backup(options) => backup::write(&context, &options),
        Command::Restore(options) => backup::restore(&context, &options),
        Command::Repair(options) => backup::repair(&context, &options),
        Command::Completions { shell } => manuals::print_completions(shell),
        Command::Manuals { share } => manuals::write_all(&share),
        Command::SweepAfterBuild => {
            rigboot_image_builder::volume::sweep_after_build(&context.data).await
        }
    }
}

fn run_in_runtime(arguments: Arguments) -> Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(run(arguments));
    // Tasks get a moment to end what they have started. A read of the standard input cannot be
    // cancelled, and must not be waited for.
    runtime.shutdown_timeout(std::time::Duration::from_millis(200));
    outcome
}

fn main() -> ExitCode {
    // The renderer limits its memory, and the runtime's threads would count against that.
    let is_renderer = std::env::args_os().skip(1).eq([RENDERER_ARGUMENT]);
    let outcome = if is_renderer { render_templates() } else { run_in_runtime(Arguments::parse()) };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<output::OutputClosed>() => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("rigboot: {error:#}");
            ExitCode::FAILURE
        }
    }
}
