//! `rigboot node ssh`, which runs the user's own ssh through the head, with the head's host keys.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context as _, Result};
use rigboot_api::{NodeDetail, paths};
use rigboot_formats::Name;
use tokio::io::{self, AsyncWriteExt};

use crate::context::Context;

pub fn log_in(
    context: &Context,
    node: &NodeDetail,
    identity: Option<&Path>,
    command: &[String],
) -> Result<()> {
    Err(prepare(context, node, identity, &[])?.args(command).exec()).context(NOT_INSTALLED)
}

pub const NOT_INSTALLED: &str = "cannot run ssh; install openssh-client";

/// Returns the ssh command for a node, to which the caller adds the remote command.
pub fn prepare(
    context: &Context,
    node: &NodeDetail,
    identity: Option<&Path>,
    options: &[&str],
) -> Result<Command> {
    let name = &node.summary.name;
    let host_key = node.ssh_host_key.as_ref().context("it has never booted")?;
    let mut ssh = Command::new("ssh");
    // Paths travel in the environment, where neither ssh nor its shell can misread them.
    ssh.env("RIGBOOT_PROGRAM", std::env::current_exe()?).env("RIGBOOT_DATA", context.data.root());
    for option in [
        format!("ProxyCommand=\"$RIGBOOT_PROGRAM\" node tunnel {name}"),
        format!("KnownHostsCommand=/bin/echo %H {host_key}"),
        "HostKeyAlgorithms=ssh-ed25519".into(),
        "StrictHostKeyChecking=yes".into(),
        "UserKnownHostsFile=/dev/null".into(),
        "UpdateHostKeys=no".into(),
    ] {
        ssh.args(["-o", &option]);
    }
    if let Some(identity) = identity {
        ssh.arg("-i").arg(identity);
    }
    ssh.args(options).args(["--", &format!("root@{name}")]);
    Ok(ssh)
}

pub async fn tunnel(context: &Context, node: &Name) -> Result<()> {
    let (mut from_node, mut to_node) =
        io::split(context.api().upgrade(&paths::fill(paths::NODE_SSH, &[node]), "ssh").await?);
    tokio::spawn(async move {
        let _ = io::copy(&mut io::stdin(), &mut to_node).await;
        let _ = to_node.shutdown().await;
    });
    // ssh itself says so if the connection ends early.
    let _ = io::copy(&mut from_node, &mut io::stdout()).await;
    Ok(())
}
