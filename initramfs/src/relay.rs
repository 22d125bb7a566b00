//! The process that serves other nodes. Stage 1 starts one relay, which runs through both stages
//! and systemd's start, until the relay of `rigboot-relay.service` takes over.

use std::io::{BufRead, BufReader};
use std::net::SocketAddrV4;
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::mount::MsFlags;
use nix::unistd::{Gid, Uid};
use rigboot_delivery::client::Endpoint;
use rigboot_delivery::client::address_towards;
use rigboot_delivery::peers::{BlobCache, Relay, UploadLimit};
use rigboot_delivery::retry::{BACKOFF, Retryable};
use tokio::signal::unix::{SignalKind, signal};

use crate::{machine, root};

/// The init's first argument selects one of the two relays.
pub const WHILE_BOOTING: &str = "relay-while-booting";
pub const ONCE_BOOTED: &str = "relay";

/// This file system holds the mounted SquashFS, so it lies where systemd leaves mounts alone.
const MOUNT_POINT: &str = "/run/initramfs/relay";
/// The directory keeps this name, which operators and their scripts can see on a node.
const CACHE: &str = "/run/initramfs/relay/shelf";
/// The first relay stays for good on a node whose unit is masked, so its upload limit applies after
/// this time.
const BOOT_TIME: Duration = Duration::from_secs(120);
const NOBODY: u32 = 65534;
const LISTENING: &str = "serving other nodes";

pub fn cache() -> BlobCache {
    BlobCache::at(CACHE)
}

/// The mount point is closed to other processes that run as nobody.
pub fn mount_cache() -> Result<()> {
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    root::mount("tmpfs", MOUNT_POINT, "tmpfs", flags, "mode=700,size=100%")?;
    std::fs::create_dir(CACHE)?;
    Ok(std::os::unix::fs::chown(CACHE, Some(NOBODY), Some(NOBODY))?)
}

/// Returns once the relay listens, since the head may send nodes here from this node's first
/// request on.
#[allow(clippy::zombie_processes, reason = "systemd inherits it")]
pub fn start() -> Result<()> {
    let mut command = Command::new("/init");
    let mut relay =
        command.arg(WHILE_BOOTING).stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    let mut line = String::new();
    BufReader::new(relay.stdout.take().context("no pipe")?).read_line(&mut line)?;
    ensure!(line.starts_with(LISTENING), "the console shows why");
    Ok(())
}

pub fn main(booted: bool) -> ExitCode {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let outcome = runtime.map_err(Into::into).and_then(|runtime| runtime.block_on(serve(booted)));
    outcome.map(|()| ExitCode::SUCCESS).unwrap_or_else(|error| {
        eprintln!("rigboot: cannot serve other nodes: {error:#}");
        ExitCode::FAILURE
    })
}

async fn serve(booted: bool) -> Result<()> {
    let head = machine::kernel_args()?.head.context("no head booted this node")?;
    let limits = head.peers.context("the head has switched peer delivery off")?;
    // The release is not offered on the node's other networks.
    // A short lease can run out before systemd-networkd has asked for it again.
    let find_address = || async { address_towards(head.http) };
    let own_ip = find_address.retry(BACKOFF).when(|_| booted).await?;
    let address = SocketAddrV4::new(own_ip, limits.port);
    let relay = Relay::open(&cache(), address)?;
    let mut stop = signal(SignalKind::terminate())?;

    // The relay gives up its privileges, so that no bug in it can expose an environment or a key.
    std::os::unix::fs::chroot(CACHE)?;
    std::env::set_current_dir("/")?;
    nix::unistd::setgroups(&[])?;
    nix::unistd::setgid(Gid::from_raw(NOBODY))?;
    nix::unistd::setuid(Uid::from_raw(NOBODY))?;
    println!("{LISTENING} on {address}");

    let cache = BlobCache::at("/");
    let head = Endpoint::Plain(head.http.into());
    // A node that is still booting has no work to disturb.
    let after = if booted { Duration::ZERO } else { BOOT_TIME };
    let limit = UploadLimit { mbit: limits.upload_mbit, after };
    let memory_bytes = u64::from(limits.memory_mb) * 1_000_000;
    tokio::select! {
        outcome = relay.run(cache.clone(), head, limit, memory_bytes) => outcome,
        _ = stop.recv() => {
            cache.clear();
            Ok(())
        }
    }
}
