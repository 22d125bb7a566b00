//! The two ways to start a machine that does not answer.

use std::net::Ipv4Addr;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rigboot_formats::Mac;
use tokio::net::UdpSocket;
use tokio::process::Command;

use crate::Head;
use crate::config::{Config, Network};

const WAKE_PORT: u16 = 9;
const HOOK_TIME: Duration = Duration::from_secs(60);

pub fn network_of<'a>(head: &Head, config: &'a Config, mac: Mac) -> Option<&'a Network> {
    let fixed = config.nodes.get(mac).and_then(|node| node.address);
    config.network_of(fixed.or(head.roster.traits(mac).address)?)
}

/// Broadcasts on the node's subnet, or on every served one if it has never had an address.
pub async fn wake(head: &Head, mac: Mac) -> Result<()> {
    let config = head.config();
    let own = network_of(head, &config, mac);
    let packet = [[0xff; 6]].into_iter().chain([mac.0; 16]).flatten().collect::<Vec<u8>>();
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).await?;
    socket.set_broadcast(true)?;
    for network in own.map_or(&config.networks[..], std::slice::from_ref) {
        // Nothing answers, so repeating is the only cure for a lost packet.
        for _ in 0..3 {
            let sent = socket.send_to(&packet, (network.subnet.broadcast(), WAKE_PORT)).await;
            sent.with_context(|| format!("cannot send to {}", network.subnet))?;
        }
    }
    Ok(())
}

/// The hook, and what it calls the node's outlet.
pub fn outlet_of(config: &Config, mac: Mac) -> Result<(&Path, &str)> {
    let hook = config.power.hook.as_deref().context("rigboot.toml sets no power.hook")?;
    let outlet = config.nodes.get(mac).and_then(|node| node.outlet.as_deref());
    Ok((hook, outlet.context("its [[node]] entry names no outlet")?))
}

pub async fn cycle(head: &Head, mac: Mac) -> Result<()> {
    let config = head.config();
    let (hook, outlet) = outlet_of(&config, mac)?;
    let mut command = Command::new(hook);
    command.args(["cycle", outlet]).env("RIGBOOT_NODE", config.nodes.name_of(mac).as_str());
    let output =
        tokio::time::timeout(HOOK_TIME, command.stdin(Stdio::null()).kill_on_drop(true).output())
            .await;
    let output = output
        .context("the hook took over a minute")?
        .with_context(|| format!("cannot run {}", hook.display()))?;
    ensure!(
        output.status.success(),
        "the hook failed ({}): {}",
        output.status,
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(())
}
