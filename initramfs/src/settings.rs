//! Applies the operator's settings, at boot and whenever the head tells the agent to.

use std::fs::DirBuilder;
use std::net::SocketAddrV4;
use std::os::unix::fs::DirBuilderExt;

use anyhow::{Context, Result};
use rigboot_delivery::client::{Endpoint, address_towards};
use rigboot_delivery::files;
use rigboot_formats::node_paths;
use rigboot_formats::wire::{Credentials, NodeSettings, SETTINGS_PATH};

use crate::managed_files::ManagedFiles;
use crate::names::hosts;
use crate::{console_password, environment, identity, machine, network_settings};

const AUTHORIZED_KEYS: &str = "/root/.ssh/authorized_keys";

pub fn apply(settings: NodeSettings, head: SocketAddrV4) -> Result<()> {
    let NodeSettings { name, group, authorized_keys, mut environment, secrets, network, .. } =
        settings;
    console_password::follow(&secrets)?;
    let mut managed = ManagedFiles::begin("/")?;
    for file in &environment.placed {
        let usual_mode = if file.executable { 0o755 } else { 0o644 };
        managed.write(&file.path, file.private_mode.unwrap_or(usual_mode), &file.text)?;
    }
    for link in &environment.links {
        managed.link(&link.path, &link.target)?;
    }
    identity::set_name(&name, &mut managed)?;
    if let Some(network) = &network {
        let already = String::from_utf8_lossy(&managed.read(hosts::PATH)).into_owned();
        let lines = hosts::lines(&name, address_towards(head)?, *head.ip(), network, &already);
        managed.append(hosts::PATH, 0o644, &lines)?;
        network_settings::write(network, *head.ip(), &mut managed)?;
    } else {
        identity::put_on_loopback(&name, &mut managed)?;
    }
    managed.append(AUTHORIZED_KEYS, 0o600, &(authorized_keys.join("\n") + "\n"))?;
    DirBuilder::new().recursive(true).mode(0o700).create(node_paths::SECRETS)?;
    for (name, value) in secrets {
        managed.write(&format!("{}/{name}", node_paths::SECRETS), 0o600, value)?;
    }
    // The environment comes last, so that its scripts can read all of the files above.
    let built_in = [("RIGBOOT_NODE", name.as_str()), ("RIGBOOT_GROUP", group.as_str())];
    environment.files.splice(..0, environment::of_image_and_plugins(&managed));
    environment::install(&environment::evaluate(&environment, &built_in)?, &mut managed)?;
    managed.finish()
}

pub fn apply_anew() -> Result<()> {
    let head = Endpoint::from(files::read_json::<Credentials>(node_paths::CREDENTIALS)?);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let settings = runtime.block_on(head.get(SETTINGS_PATH))?;
    let address = machine::kernel_args()?.head.context("no head booted this node")?.http;
    network_settings::reloading_after(|| apply(settings, address))
}
