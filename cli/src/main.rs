//! The `rigboot` command: arguments and output only.

mod checks;
mod context;
mod demo;
mod image;
mod import;
mod node;
mod output;
mod plugin;
mod proof;
mod release;
mod ssh;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use context::Context;
use rigboot_server::config::{AddressRange, Overrides};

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
    Check(NetworkOptions),
    /// Look for what would keep nodes from booting: ports, other DHCP servers, limits, tools
    Doctor(NetworkOptions),
    /// Boot virtual nodes on a private network, and watch them prove themselves
    Demo(demo::Options),
    /// Build the system that nodes boot
    #[command(subcommand)]
    Image(image::Command),
    /// Build what nodes add to the image
    #[command(subcommand)]
    Plugin(plugin::Command),
    /// Move over from another system
    #[command(subcommand)]
    Import(import::Command),
    /// Choose what nodes boot next
    #[command(subcommand)]
    Release(release::Command),
    /// Look at nodes, and log in to them
    #[command(subcommand)]
    Node(node::Command),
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
    let usual = if matches!(command, Command::Demo(_)) {
        "/var/lib/rigboot-demo"
    } else {
        "/var/lib/rigboot"
    };
    let context = Context { data: std::path::absolute(data.unwrap_or(usual.into()))?, json };
    match command {
        Command::Serve(network) => {
            tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).init();
            rigboot_server::serve(&context.data, network.into()).await
        }
        Command::Check(network) => checks::check(&context, network.into()),
        Command::Doctor(network) => checks::doctor(&context, network.into()).await,
        Command::Demo(options) => demo::run(&context, &options).await,
        Command::Image(command) => image::run(&context, command).await,
        Command::Import(command) => import::run(&context, command).await,
        Command::Plugin(command) => plugin::run(&context, command).await,
        Command::Release(command) => release::run(&context, command).await,
        Command::Node(command) => node::run(&context, command).await,
    }
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let outcome = tokio::runtime::Runtime::new().map_err(anyhow::Error::from).and_then(|runtime| {
        let outcome = runtime.block_on(run(arguments));
        // A read of the standard input cannot be cancelled, and must not be waited for.
        runtime.shutdown_background();
        outcome
    });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<output::ReaderLeft>() => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("rigboot: {error:#}");
            ExitCode::FAILURE
        }
    }
}
