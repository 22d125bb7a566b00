//! What makes this node itself: its name, machine ID and SSH keys.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use rigboot_delivery::files;
use rigboot_formats::wire::Welcome;
use rigboot_formats::{Mac, Name};

use crate::machine;

const HOST_KEY: &str = "/etc/ssh/ssh_host_ed25519_key";
const AUTHORIZED_KEYS: &str = "/root/.ssh/authorized_keys";

/// Adds lines after those that the image or a plugin put into a file.
pub fn append(path: &str, mode: u32, lines: &str) -> Result<()> {
    let mut text = fs::read(path).unwrap_or_default();
    if text.last().is_some_and(|&last| last != b'\n') {
        text.push(b'\n');
    }
    text.extend(lines.as_bytes());
    files::replace(path, mode, text)
}

fn set_name(name: &Name) -> Result<()> {
    nix::unistd::sethostname(name.as_str())?;
    files::replace("/etc/hostname", 0o644, format!("{name}\n"))?;
    append("/etc/hosts", 0o644, &format!("127.0.1.1 {name}\n"))
}

pub fn adopt(welcome: &Welcome) -> Result<()> {
    set_name(&welcome.name)?;
    files::replace("/etc/machine-id", 0o444, format!("{}\n", welcome.machine_id))?;
    files::replace(HOST_KEY, 0o600, &welcome.ssh_host_key)?;
    append(AUTHORIZED_KEYS, 0o600, &(welcome.authorized_keys.join("\n") + "\n"))
}

/// With no head, nothing can last from boot to boot but a name taken from the MAC.
pub fn make_up(mac: Option<Mac>) -> Result<()> {
    if let Some(mac) = mac {
        set_name(&Name::for_unnamed_node(mac))?;
    }
    if Path::new("/usr/sbin/sshd").exists() {
        machine::run(
            Command::new("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f", HOST_KEY]),
        )
        .context("cannot make an SSH host key")?;
    }
    Ok(())
}
