//! What makes this node itself: its name, machine ID and SSH host key.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use rigboot_delivery::files;
use rigboot_formats::command::output_of;
use rigboot_formats::wire::RegistrationReply;
use rigboot_formats::{Mac, Name};

use crate::managed_files::ManagedFiles;
use crate::names::hosts;

const HOST_KEY: &str = "/etc/ssh/ssh_host_ed25519_key";

pub fn set_name(name: &Name, managed: &mut ManagedFiles) -> Result<()> {
    nix::unistd::sethostname(name.as_str())?;
    managed.write("/etc/hostname", 0o644, format!("{name}\n"))
}

/// Lets the name resolve on a node that no head has told about its network.
pub fn put_on_loopback(name: &Name, managed: &mut ManagedFiles) -> Result<()> {
    managed.append(hosts::PATH, 0o644, &format!("127.0.1.1 {name}\n"))
}

pub fn adopt(reply: &RegistrationReply) -> Result<()> {
    files::replace("/etc/machine-id", 0o444, format!("{}\n", reply.machine_id))?;
    files::replace(HOST_KEY, 0o600, &reply.ssh_host_key)
}

/// With no head, nothing can last from boot to boot but a name taken from the MAC.
pub fn generate(mac: Option<Mac>) -> Result<()> {
    if let Some(mac) = mac {
        let (name, mut managed) = (Name::for_unnamed_node(mac), ManagedFiles::begin("/")?);
        set_name(&name, &mut managed)?;
        put_on_loopback(&name, &mut managed)?;
    }
    if Path::new("/usr/sbin/sshd").exists() {
        output_of(
            Command::new("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f", HOST_KEY]),
        )
        .context("cannot make an SSH host key")?;
    }
    Ok(())
}
