//! The process that serves other nodes. Stage 1 starts one, which runs on through both stages and
//! systemd's start, until that of `rigboot-relay.service` takes over.

use std::io::{BufRead, BufReader};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, UdpSocket};
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::mount::MsFlags;
use nix::unistd::{Gid, Uid};
use rigboot_delivery::client::Endpoint;
use rigboot_delivery::peers::{Relay, Shelf, UploadLimit};
use rigboot_delivery::retry::Backoff;
use tokio::signal::unix::{SignalKind, signal};

use crate::{machine, root};

/// The init's first argument for each of the two.
pub const WHILE_BOOTING: &str = "relay-while-booting";
pub const ONCE_BOOTED: &str = "relay";

/// It holds the mounted SquashFS, so it lies where systemd leaves mounts alone.
const MOUNT_POINT: &str = "/run/initramfs/relay";
const SHELF: &str = "/run/initramfs/relay/shelf";
/// The first relay stays for good on a node whose unit is masked.
const BOOT_TIME: Duration = Duration::from_secs(120);
const NOBODY: u32 = 65534;
const LISTENING: &str = "serving other nodes";

pub fn shelf() -> Shelf {
    Shelf::at(SHELF)
}

/// Other processes that run as nobody cannot pass the mount point.
pub fn mount_shelf() -> Result<()> {
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    root::mount("tmpfs", MOUNT_POINT, "tmpfs", flags, "mode=700,size=100%")?;
    std::fs::create_dir(SHELF)?;
    Ok(std::os::unix::fs::chown(SHELF, Some(NOBODY), Some(NOBODY))?)
}

/// Returns once it listens, since the head may send nodes here from our first request on.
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
    // A short lease can run out before systemd-networkd has asked for it again.
    let mut backoff = Backoff::default();
    let address = loop {
        match address_towards(head.http) {
            Err(_) if booted => backoff.wait().await,
            found => break SocketAddrV4::new(found?, limits.port),
        }
    };
    let relay = Relay::open(&shelf(), address)?;
    let mut stop = signal(SignalKind::terminate())?;

    // From here on, no fault in the relay can show it an environment or a key.
    std::os::unix::fs::chroot(SHELF)?;
    std::env::set_current_dir("/")?;
    nix::unistd::setgroups(&[])?;
    nix::unistd::setgid(Gid::from_raw(NOBODY))?;
    nix::unistd::setuid(Uid::from_raw(NOBODY))?;
    println!("{LISTENING} on {address}");

    let (shelf, head) = (Shelf::at("/"), Endpoint::Plain(head.http.into()));
    // A node that is still booting has no work to disturb.
    let after = if booted { Duration::ZERO } else { BOOT_TIME };
    let limit = UploadLimit { mbit: limits.upload_mbit, after };
    let memory_bytes = u64::from(limits.memory_mb) * 1_000_000;
    tokio::select! {
        outcome = relay.run(shelf.clone(), head, limit, memory_bytes) => outcome,
        _ = stop.recv() => {
            shelf.clear();
            Ok(())
        }
    }
}

/// The node's other networks have no business with the release.
fn address_towards(head: SocketAddrV4) -> Result<Ipv4Addr> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    socket.connect(head).context("there is no route to the head")?;
    let SocketAddr::V4(local) = socket.local_addr()? else { bail!("there is no IPv4 address") };
    Ok(*local.ip())
}
