//! `rigboot demo`: a head and its nodes, on a network that nothing else can see.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail, ensure};
use rigboot_delivery::files;
use rigboot_formats::plugin::Origin;
use rigboot_formats::wire::Stage;
use rigboot_image_builder::{check_engine, image, plugin};
use rigboot_lab::{Boot, Machine, MachineSpec, Network, Process, output_of};
use rigboot_server::api::types::{IssuedToken, NewToken, NodeDetail, NodeSummary};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;

use crate::context::Context;
use crate::node::NODES;
use crate::node_text;

const FIRST_LINE: &str = "# Written by `rigboot demo`, anew each time that it starts.";
const DASHBOARD: (&str, u16) = ("127.0.0.1", 8473);
const POLL: Duration = Duration::from_millis(250);
const TIME_PER_NODE: Duration = Duration::from_secs(400);

#[derive(clap::Args)]
pub struct Options {
    /// How many; BIOS and UEFI take turns, and each takes 1 GB of RAM
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..=200))]
    nodes: u8,
    /// Exit once all have proved themselves, or with the cause if one cannot
    #[arg(long)]
    once: bool,
    /// Use hardware virtualisation, which is far faster where it works
    #[arg(long)]
    kvm: bool,
}

pub async fn run(context: &Context, options: &Options) -> Result<()> {
    rigboot_lab::require_qemu()?;
    let network = Network::new(Some("10.77.0.1/24"))?;
    let specs = Vec::from_iter((1..=options.nodes).map(|number| {
        let uefi = number % 2 == 0;
        let spec = MachineSpec::new(number, if uefi { Boot::UefiPxe } else { Boot::Bios });
        MachineSpec { amd_display: uefi, kvm: options.kvm, ..spec }
    }));
    let logs = context.data.join("demo");
    let key = configure(context, &specs, &logs).await?;
    build(context).await?;

    let mut serve = network.command(std::env::current_exe()?);
    let head = Process::start(
        serve.arg("--data").arg(&context.data).arg("serve"),
        &logs.join("head.log"),
    )?;
    let mut demo = Demo { context, head, machines: Vec::new(), started: Instant::now() };
    while context.head().await.is_err() {
        demo.head.require_running()?;
        sleep(POLL).await;
    }
    let (door, dashboard) = open_dashboard(context).await?;
    eprintln!("\nThe head is up, and its dashboard is at\n  {dashboard}");
    eprintln!(
        "Powering on {} diskless machines; consoles are in {}\n",
        specs.len(),
        logs.display()
    );
    for spec in &specs {
        demo.machines.push((Machine::power_on(&network, spec, &logs)?, 0, 0));
    }
    tokio::select! {
        outcome = demo.follow(options.once, &key, &dashboard) => outcome,
        outcome = forward(door, &network) => outcome,
        _ = tokio::signal::ctrl_c() => if options.once { bail!("interrupted") } else { Ok(()) },
    }
}

/// Returns a port on this machine's loopback, and the address that logs in there.
async fn open_dashboard(context: &Context) -> Result<(TcpListener, String)> {
    let door = match TcpListener::bind(DASHBOARD).await {
        Ok(door) => door,
        Err(_) => TcpListener::bind((DASHBOARD.0, 0)).await?,
    };
    let issued: IssuedToken = context
        .api()
        .post("/api/v1/tokens", &NewToken { name: "demo".parse()?, admin: true })
        .await?;
    let address = format!("http://{}/#token={}", door.local_addr()?, issued.token);
    Ok((door, address))
}

/// The head's own loopback lies inside the private network.
async fn forward(door: TcpListener, network: &Network) -> Result<()> {
    loop {
        let (mut browser, _) = door.accept().await?;
        let Ok(head) = network.inside(|| std::net::TcpStream::connect(DASHBOARD))? else {
            continue;
        };
        head.set_nonblocking(true)?;
        let mut head = TcpStream::from_std(head)?;
        tokio::spawn(async move { tokio::io::copy_bidirectional(&mut browser, &mut head).await });
    }
}

/// Starts from empty state, and returns the private key that the nodes accept.
async fn configure(context: &Context, specs: &[MachineSpec], logs: &Path) -> Result<PathBuf> {
    let (settings, state) = (context.data.join("config/rigboot.toml"), context.data.join("state"));
    let ours = fs::read_to_string(&settings)
        .map_or(!settings.exists() && !state.exists(), |text| text.starts_with(FIRST_LINE));
    ensure!(
        ours,
        "{} belongs to a real head; give the demo another --data",
        context.data.display()
    );
    ensure!(
        context.head().await.is_err(),
        "a demo is already running from {}",
        context.data.display()
    );
    if state.exists() {
        fs::remove_dir_all(state)?;
    }
    let mut text = format!(
        "{FIRST_LINE}\n[[network]]\ninterface = \"{}\"\n\n[boot]\nkernel_args = \"console=ttyS0\"\n",
        Network::BRIDGE
    );
    for (number, spec) in (1..).zip(specs) {
        let firmware = if matches!(spec.boot, Boot::Bios) { "bios" } else { "uefi" };
        text += &format!("\n[[node]]\nmac = \"{}\"\nname = \"{firmware}{number}\"\n", spec.mac);
    }
    files::replace(settings, 0o644, text)?;

    fs::create_dir_all(logs)?;
    let (key, authorized) = (logs.join("ssh-key"), context.data.join("config/authorized_keys"));
    if !key.exists() {
        output_of(
            Command::new("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f"]).arg(&key),
        )
        .context("install openssh-client")?;
    }
    let (public, listed) = (
        fs::read_to_string(key.with_extension("pub"))?,
        fs::read_to_string(&authorized).unwrap_or_default(),
    );
    if !listed.contains(&public) {
        files::replace(authorized, 0o644, public + &listed)?;
    }
    Ok(key)
}

async fn build(context: &Context) -> Result<()> {
    let shop = context.workshop(false)?;
    eprintln!("{}", image::build(&shop, Path::new("default")).await?);
    let built_in = |recipe: &str| Origin { source: recipe.into(), ..Origin::default() };
    match check_engine().await {
        Ok(()) => drop(plugin::build(&shop, built_in("amdgpu")).await?),
        Err(error) => eprintln!("Going on without building the amdgpu plugin: {error}"),
    }
    plugin::build(&shop, built_in("pog-miner")).await.map(drop)
}

struct Demo<'a> {
    context: &'a Context,
    head: Process,
    /// Each with the start of its boot, and the number of that boot's events shown.
    machines: Vec<(Machine, u64, usize)>,
    started: Instant,
}

impl Demo<'_> {
    async fn follow(&mut self, once: bool, key: &Path, dashboard: &str) -> Result<()> {
        let nodes = self.wait_for_proofs().await?;
        eprintln!();
        self.context.report(&nodes, |nodes| node_text::describe_all(nodes))?;
        eprintln!("\nEvery node booted from the network and proved its CPU.");
        if nodes.iter().any(|node| !node.gpus.is_empty()) {
            eprintln!(
                "The AMD card is QEMU's: it calls for the amdgpu plugin, but no driver can take it."
            );
        }
        if once {
            return Ok(());
        }
        let rigboot = format!(
            "sudo {} --data {}",
            std::env::current_exe()?.display(),
            self.context.data.display()
        );
        eprintln!("\nThe dashboard is at\n  {dashboard}");
        eprintln!("In another terminal, try:\n  {rigboot} node show bios1");
        eprintln!("  {rigboot} node ssh -i {} bios1\nCtrl-C powers everything off.", key.display());
        loop {
            self.show_news().await?;
        }
    }

    async fn wait_for_proofs(&mut self) -> Result<Vec<NodeSummary>> {
        loop {
            let nodes = self.show_news().await?;
            let out_of_time = self.started.elapsed() > TIME_PER_NODE * nodes.len() as u32;
            let unproved = |node: &NodeSummary| node.stage != Some(Stage::Proved);
            for (node, (machine, ..)) in nodes.iter().zip(&self.machines) {
                if unproved(node) && (out_of_time || node.problem.is_some()) {
                    let cause = node.problem.as_deref().unwrap_or("it ran out of time");
                    bail!("{} is not proved: {cause}\n{}", node.name, machine.console.tail());
                }
            }
            if !nodes.iter().any(unproved) {
                return Ok(nodes);
            }
        }
    }

    async fn show_news(&mut self) -> Result<Vec<NodeSummary>> {
        sleep(POLL).await;
        self.head.require_running()?;
        let mut nodes = Vec::new();
        for (machine, boot, shown) in &mut self.machines {
            machine.console.require_running()?;
            let node: NodeDetail =
                self.context.api().get(&format!("{NODES}/{}", machine.mac.dashed())).await?;
            let began = node.events.first().map_or(0, |event| event.at_ms);
            let seen = if std::mem::replace(boot, began) == began { *shown } else { 0 };
            for timed in node.events.iter().skip(seen) {
                let seconds = self.started.elapsed().as_secs();
                eprintln!(
                    "[{seconds:>3} s] {:<7} {:<8} {}",
                    node.summary.name,
                    node_text::label(timed),
                    timed.detail
                );
            }
            *shown = node.events.len();
            nodes.push(node.summary);
        }
        Ok(nodes)
    }
}
