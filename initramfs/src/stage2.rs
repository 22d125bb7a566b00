//! Stage 2, the root's `init2`. It registers with the head, applies the plugins, the node's
//! identity and the environment, and starts systemd.

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::time::ClockId;
use rigboot_delivery::client::{Endpoint, address_towards};
use rigboot_delivery::files;
use rigboot_formats::kernel_args::{BreakPoint, KernelArgs};
use rigboot_formats::wire::{self, Credentials, NodeInterface, NodeSettings, Stage};
use rigboot_formats::{Mac, node_paths};

use crate::head::HeadClient;
use crate::network::BootLink;
use crate::reporter::Reporter;
use crate::{
    console, driver_packs, identity, interfaces, machine, network, plugins, registration, settings,
};

pub async fn run(reporter: &Reporter) -> Result<Infallible> {
    let arguments = machine::kernel_args()?;
    let link = BootLink::of(&arguments);
    let (address, further) = match arguments.head.zip(link) {
        Some((head, link)) => {
            tokio::spawn(network::keep_lease(link));
            let client = HeadClient::new(head, reporter);
            let further = join(&client, link.mac, &arguments, reporter).await?;
            (address_towards(head.http)?, further)
        }
        None => {
            identity::generate(arguments.boot_mac)?;
            (Ipv4Addr::UNSPECIFIED, Vec::new())
        }
    };
    if let Some(link) = link {
        interfaces::write(link, address, &further)?;
    }
    console::shell_if_asked(&arguments, BreakPoint::Systemd);
    reporter.flush().await;
    if let Some(link) = link.filter(|_| interfaces::bonds_the_boot_nic(&further)) {
        link.remove_vlan().await?;
    }
    // udev starts only now, so it probes each GPU with the driver and its firmware in place.
    let error = Command::new("/usr/lib/systemd/systemd")
        .arg0("/sbin/init")
        .args(std::env::args_os().skip(1))
        .exec();
    Err(error).context("cannot start systemd")
}

/// Returns the interfaces that the node is to set up.
async fn join(
    head: &HeadClient<'_>,
    mac: Mac,
    arguments: &KernelArgs,
    reporter: &Reporter,
) -> Result<Vec<NodeInterface>> {
    console::shell_if_asked(arguments, BreakPoint::Register);
    let inventory = machine::inventory(mac)?;
    let reply = registration::register(head, mac, &inventory, reporter).await?;
    registration::keep_serials_from_users()?;
    ClockId::CLOCK_REALTIME.set_time(Duration::from_millis(reply.unix_time_ms).into())?;
    let credentials = Credentials {
        head: head.arguments.tls(),
        tls_pin: head.arguments.tls_pin,
        signing_key: head.arguments.signing_key,
        token: reply.token,
    };
    files::replace(node_paths::CREDENTIALS, 0o600, serde_json::to_vec(&credentials)?)?;
    reporter.send_to(credentials.into(), wire::REPORT_PATH.into());
    reporter.note(format!("registered as {}", reply.name));

    console::shell_if_asked(arguments, BreakPoint::Plugins);
    let release = head.release().await?;
    let chosen = release.select(&reply.group, &inventory.pci);
    let plugins = Vec::from_iter(chosen.into_iter().map(|(plugin, _)| plugin));
    // Plugins come second, so that they can replace a driver.
    let has_driver_packs = driver_packs::install(&release.image, head, reporter).await?;
    plugins::install(&plugins, release.image.base, has_driver_packs, head, reporter).await?;

    // The identity comes after the plugins, so that no plugin can give all nodes one key or one
    // name.
    identity::adopt(&reply)?;
    let own = Endpoint::from(credentials);
    let fetched: NodeSettings = head.retry("the settings", || own.get(wire::SETTINGS_PATH)).await?;
    let further = fetched.interfaces.clone();
    settings::apply(fetched, head.arguments.http)?;

    let names = Vec::from_iter(plugins.iter().map(|plugin| plugin.info.name.as_str()));
    let summary = if names.is_empty() { "no plugins".into() } else { names.join(", ") };
    reporter.reached(Stage::Plugins, format!("applied {summary}"));
    Ok(further)
}
