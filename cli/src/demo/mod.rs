//! `rigboot demo`: a head and its nodes, on a network that nothing else can see.

mod dashboard;
mod setup;
mod watch;

use std::time::Duration;

use anyhow::{Result, bail};
use rigboot_lab::{Boot, Machine, MachineSpec, Network, Process};
use tokio::time::sleep;

use self::dashboard::DashboardProxy;
use self::watch::Demo;
use crate::context::Context;

const POLL: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct DemoOptions {
    /// How many nodes to boot; they alternate between BIOS and UEFI, and each takes 1 GB of RAM
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..=200))]
    nodes: u8,
    /// Exit once all have proved themselves, or with the cause if one cannot
    #[arg(long)]
    once: bool,
    /// Use hardware virtualisation, which is far faster where it works
    #[arg(long)]
    kvm: bool,
}

pub async fn run(context: &Context, options: &DemoOptions) -> Result<()> {
    rigboot_lab::require_qemu()?;
    let network = Network::new(Some("10.77.0.1/24"))?;
    let specs = Vec::from_iter((1..=options.nodes).map(|number| {
        let uefi = number % 2 == 0;
        let spec = MachineSpec::new(number, if uefi { Boot::UefiPxe } else { Boot::Bios });
        MachineSpec { amd_display: uefi, kvm: options.kvm, ..spec }
    }));
    let logs = context.data.demo();
    let key = setup::configure(context, &specs, &logs).await?;
    setup::build(context).await?;

    let mut serve = network.command(std::env::current_exe()?);
    let head = Process::start(
        serve.arg("--data").arg(context.data.root()).arg("serve"),
        &logs.join("head.log"),
    )?;
    let mut demo = Demo::new(context, head);
    while context.head().await.is_err() {
        demo.head.require_running()?;
        sleep(POLL).await;
    }
    let dashboard = DashboardProxy::open(context).await?;
    eprintln!("\nThe head is up, and its dashboard is at\n  {}", dashboard.url);
    eprintln!(
        "Powering on {} diskless machines; consoles are in {}\n",
        specs.len(),
        logs.display()
    );
    for spec in &specs {
        demo.watch(Machine::power_on(&network, spec, &logs)?);
    }
    tokio::select! {
        outcome = demo.follow(options.once, &key, &dashboard.url) => outcome,
        outcome = dashboard.forward(&network) => outcome,
        _ = tokio::signal::ctrl_c() => if options.once { bail!("interrupted") } else { Ok(()) },
    }
}
