//! The two ways to start a machine that does not answer.

use std::net::Ipv4Addr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use rigboot_formats::Mac;
use rigboot_formats::command::{CommandFailure, output_of_async};
use tokio::net::UdpSocket;
use tokio::process::Command;

use crate::config::{Config, Network};

const WAKE_PORT: u16 = 9;
const HOOK_TIMEOUT: Duration = Duration::from_secs(60);

/// Broadcasts a Wake-on-LAN packet for each of a node's NICs on each of the `networks`.
pub async fn wake(networks: &[Network], nics: &[Mac]) -> Result<()> {
    let packet =
        |nic: &Mac| [[0xff; 6]].into_iter().chain([nic.0; 16]).flatten().collect::<Vec<u8>>();
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).await?;
    socket.set_broadcast(true)?;
    for network in networks {
        // Nothing answers, so repeating is the only cure for a lost packet.
        for packet in [nics; 3].into_iter().flatten().map(packet) {
            let sent = socket.send_to(&packet, (network.subnet.broadcast(), WAKE_PORT)).await;
            sent.with_context(|| format!("cannot send to {}", network.subnet))?;
        }
    }
    Ok(())
}

/// Returns the hook, and the name by which the hook knows the node's outlet.
pub fn outlet_of(config: &Config, mac: Mac) -> Result<(&Path, &str)> {
    let hook = config.power.hook.as_deref().context("rigboot.toml sets no power.hook")?;
    let outlet = config.nodes.get(mac).and_then(|node| node.outlet.as_deref());
    Ok((hook, outlet.context("its [[node]] entry names no outlet")?))
}

pub async fn cycle(config: &Config, mac: Mac) -> Result<()> {
    let (hook, outlet) = outlet_of(config, mac)?;
    let mut command = Command::new(hook);
    command.args(["cycle", outlet]).env("RIGBOOT_NODE", config.nodes.name_of(mac).as_str());
    let output = output_of_async(&mut command, &[], Some(HOOK_TIMEOUT)).await;
    output.map_err(|error| match error.cause {
        // The path shows which file is missing.
        CommandFailure::CannotRun(_) => error,
        _ => error.named("the hook"),
    })?;
    Ok(())
}
