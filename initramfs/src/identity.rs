//! What makes this node itself: its name, machine ID and SSH host key.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use rigboot_delivery::files;
use rigboot_formats::wire::Welcome;
use rigboot_formats::{Mac, Name};

use crate::machine;
use crate::placement::Placement;

const HOST_KEY: &str = "/etc/ssh/ssh_host_ed25519_key";

pub fn set_name(name: &Name, placement: &mut Placement) -> Result<()> {
    nix::unistd::sethostname(name.as_str())?;
    placement.write("/etc/hostname", 0o644, format!("{name}\n"))?;
    placement.append("/etc/hosts", 0o644, &format!("127.0.1.1 {name}\n"))
}

pub fn adopt(welcome: &Welcome) -> Result<()> {
    files::replace("/etc/machine-id", 0o444, format!("{}\n", welcome.machine_id))?;
    files::replace(HOST_KEY, 0o600, &welcome.ssh_host_key)
}

/// With no head, nothing can last from boot to boot but a name taken from the MAC.
pub fn make_up(mac: Option<Mac>) -> Result<()> {
    if let Some(mac) = mac {
        set_name(&Name::for_unnamed_node(mac), &mut Placement::begin("/")?)?;
    }
    if Path::new("/usr/sbin/sshd").exists() {
        machine::run(
            Command::new("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f", HOST_KEY]),
        )
        .context("cannot make an SSH host key")?;
    }
    Ok(())
}
