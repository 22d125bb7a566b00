//! `rigboot gateway`: routes the nodes' traffic to other networks, behind the head's own address.

mod forwarding;
mod iptables;
mod rules;

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use forwarding::Forwarding;
use ipnet::Ipv4Net;
use rigboot_delivery::files;
use rigboot_formats::command::output_of_async;
use rigboot_formats::{DataDir, QuietLog, unix_ms};
use rigboot_team::ServiceDirectory;
use serde::{Deserialize, Serialize};
use tokio::process::Command;
use tokio::time::Instant;

use crate::daemon::{POLL, require_root, stop_signal};

/// The head writes its [`GatewaySettings`] to this file of `services/`.
pub const SETTINGS_FILE: &str = "gateway.json";
const STATUS_FILE: &str = "gateway-status.json";
/// The service repairs its rules this often, since a firewall that reloads may delete them all.
const CHECK_PERIOD: Duration = Duration::from_secs(5);
/// An older status is that of a service that was killed.
const STATUS_LASTS_MS: u64 = 30_000;
const COMMAND_TIME: Duration = Duration::from_secs(20);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GatewaySettings {
    pub networks: Vec<RoutedNetwork>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RoutedNetwork {
    pub subnet: Ipv4Net,
    /// The network's packets come in on these interfaces.
    pub interfaces: Vec<String>,
    /// Without this, the head only routes between this network and those that have it.
    pub gateway: bool,
}

impl GatewaySettings {
    pub fn is_on(&self) -> bool {
        self.served().next().is_some()
    }

    fn served(&self) -> impl Iterator<Item = &RoutedNetwork> {
        self.networks.iter().filter(|network| network.gateway)
    }
}

#[derive(Serialize, Deserialize)]
struct Status {
    at_ms: u64,
    outcome: Result<String, String>,
}

/// Says what the service is doing, or why the nodes have no gateway.
pub fn check(services: &ServiceDirectory, now_ms: u64) -> Result<String> {
    let status = files::read_json::<Status>(services.path(STATUS_FILE)).ok();
    let status = status.filter(|status| status.at_ms.abs_diff(now_ms) < STATUS_LASTS_MS).context(
        "`gateway = true` is set, and `rigboot gateway` does not run; start the unit \
         rigboot-gateway, or Compose's profile gateway",
    )?;
    status.outcome.map_err(|cause| anyhow!("the gateway does not work: {cause}"))
}

/// Runs until SIGTERM or SIGINT arrives. It then leaves its rules in place, so that the nodes'
/// connections outlast a restart, but switches off the forwarding that it has switched on.
pub async fn serve(data: &DataDir) -> Result<()> {
    require_root()?;
    let services = ServiceDirectory::of(data);
    let opened = rules::opened_earlier().await.context("cannot use nftables")?;
    let mut gateway = Gateway { opened, loaded: None };
    tokio::select! {
        stopped = stop_signal() => stopped?,
        () = gateway.follow(&services) => {}
    }
    let _ = fs::remove_file(services.path(STATUS_FILE));
    Forwarding::read()?.switch_off(&gateway.opened)
}

struct Gateway {
    /// We have switched forwarding on for these interfaces, and so must guard them.
    opened: BTreeSet<String>,
    /// These are our last rules, and how nftables listed them then.
    loaded: Option<(String, String)>,
}

impl Gateway {
    async fn follow(&mut self, services: &ServiceDirectory) {
        let mut done: Option<(GatewaySettings, Instant)> = None;
        let [mut log, mut status_log] = [(); 2].map(|()| QuietLog::default());
        loop {
            match files::read_json::<GatewaySettings>(services.path(SETTINGS_FILE)) {
                Err(error) => log.say(format!("waiting for the head's settings: {error:#}")),
                Ok(settings) if done.as_ref().is_some_and(|own| is_fresh(own, &settings)) => {}
                Ok(settings) => {
                    let outcome = self.apply(&settings).await.map_err(|why| format!("{why:#}"));
                    let (Ok(text) | Err(text)) = &outcome;
                    log.say(text.clone());
                    let status = Status { at_ms: unix_ms(), outcome };
                    status_log.report(services.put(STATUS_FILE, &status));
                    done = Some((settings, Instant::now()));
                }
            }
            tokio::time::sleep(POLL).await;
        }
    }

    async fn apply(&mut self, settings: &GatewaySettings) -> Result<String> {
        let forwarding = Forwarding::read()?;
        // Whoever has switched on forwarding for the whole machine, such as Docker, now owns it.
        if forwarding.is_global {
            self.opened.clear();
        }
        if !settings.is_on() {
            forwarding.switch_off(&self.opened)?;
            self.opened.clear();
            iptables::admit(settings).await?;
            rules::remove().await?;
            return Ok("no [[network]] has `gateway = true`, so nothing is routed".into());
        }
        let subnets = Vec::from_iter(settings.served().map(|network| network.subnet));
        ensure!(
            subnets.iter().all(|subnet| subnet.prefix_len() >= 12),
            "{SETTINGS_FILE} has a subnet that is larger than any the head serves"
        );
        self.opened.retain(|name| forwarding.interfaces.contains_key(name));
        self.opened.extend(forwarding.switched_off());

        // The rules come first, so that nothing is ever forwarded without them.
        let wanted = rules::script(settings, &self.opened, &forwarding.container_bridges())?;
        if self.loaded != Some((wanted.clone(), rules::listing().await.unwrap_or_default())) {
            run("nft", &["--file", "-"], &wanted).await?;
            self.loaded = Some((wanted, rules::listing().await?));
        }
        iptables::admit(settings).await?;
        forwarding.switch_on()?;

        let subnets = Vec::from_iter(subnets.iter().map(Ipv4Net::to_string)).join(", ");
        let caveats = rules::dropping_chains().await?.into_iter();
        let caveats = caveats.map(|chain| format!(", as far as the firewall's {chain} lets it"));
        Ok(format!("the head is the gateway of {subnets}{}", String::from_iter(caveats)))
    }
}

fn is_fresh((applied, at): &(GatewaySettings, Instant), wanted: &GatewaySettings) -> bool {
    applied == wanted && at.elapsed() < CHECK_PERIOD
}

async fn run(program: &str, arguments: &[&str], input: &str) -> Result<String> {
    let mut command = Command::new(program);
    Ok(output_of_async(command.args(arguments), input.as_bytes(), Some(COMMAND_TIME)).await?)
}
