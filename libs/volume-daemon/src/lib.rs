//! `rigboot-volumes`: shows each volume's SquashFS as a file, mounts it on first use, and fetches
//! and verifies its pieces as they are read. It also serves pieces to the node's peers.

mod cache;
mod catalog;
mod check_in;
mod disk_cache;
mod fetch;
mod filesystem;
mod leases;
mod mounts;
mod owners;
mod paths;
mod peer_server;
pub mod peer_tls;
mod peers;
mod prefetch;
mod readahead;
mod reader;
mod session;
mod volume;
mod waits;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sys::mman::{MlockAllFlags, mlockall};
use rigboot_delivery::client::Endpoint;
use rigboot_delivery::files;
use rigboot_formats::wire::Credentials;
use sd_notify::NotifyState;
use tokio::runtime::Handle;
use tokio::sync::watch;

use crate::catalog::Catalog;
use crate::check_in::CheckIns;
use crate::fetch::Fetcher;
use crate::filesystem::VolumeFilesystem;
use crate::leases::LeaseServer;
use crate::mounts::Mounts;
use crate::paths::Paths;
use crate::peer_tls::PeerTls;
use crate::peers::Peers;
use crate::reader::Reader;
use crate::waits::Waits;

const UPKEEP_PERIOD: Duration = Duration::from_secs(5);
const DISK_POLL: Duration = Duration::from_secs(1);

/// The one argument, which only tests give, is a folder that stands for the node's root.
///
/// The process never unwinds, because fuser answers a request that is dropped with an I/O error.
/// The next daemon answers such requests instead.
pub fn main() -> ! {
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("{panic}");
        std::process::abort();
    }));
    let paths = Paths(std::env::args_os().nth(1).unwrap_or("/".into()).into());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let Err(error) = match &runtime {
        Ok(runtime) => runtime.block_on(run(paths)),
        Err(error) => Err(anyhow::anyhow!("{error}")),
    };
    eprintln!("rigboot-volumes: {error:#}");
    std::process::exit(1)
}

async fn run(paths: Paths) -> Result<Infallible> {
    let credentials: Credentials =
        files::read_json(paths.credentials()).context("this is not a node that a head booted")?;
    // When memory runs short, every reader waits for the daemon, so its code must not be paged out.
    if let Err(error) = mlockall(MlockAllFlags::MCL_CURRENT) {
        eprintln!("cannot lock the daemon's code into memory: {error}");
    }
    let head = Endpoint::from(credentials);
    let ram_bytes = nix::sys::sysinfo::sysinfo()?.ram_total();
    let waits = Arc::new(Waits::default());
    let mounts = Mounts(paths.clone());
    let catalog =
        Catalog::load(head.clone(), credentials.signing_key, paths.clone(), waits.clone())?;
    let catalog = Arc::new(catalog);
    let fetcher = Arc::new(Fetcher::new(head.clone(), Peers::new(PeerTls::with_new_key()?)));
    fetcher.cache.lock().resize(cache::size_bytes(None, ram_bytes));
    fetcher.disk.configure(files::read_json(paths.disk_cache_settings()).ok());
    tokio::spawn(follow_disk(fetcher.clone(), paths.clone()));

    let filesystem = VolumeFilesystem {
        catalog: catalog.clone(),
        reader: Arc::new(Reader::start(fetcher.clone(), waits.clone())),
        mounts: mounts.clone(),
        runtime: Handle::current(),
        interrupts: Arc::default(),
    };
    let session = session::open(filesystem, &paths.volumes())?;
    let session = tokio::task::spawn_blocking(|| session.run());
    let listener = leases::listen(&paths.socket())?;

    let is_configured = watch::Sender::new(false);
    let leases = LeaseServer {
        head: head.clone(),
        catalog: catalog.clone(),
        fetcher: fetcher.clone(),
        mounts: mounts.clone(),
        is_configured: is_configured.subscribe(),
    };
    tokio::spawn(leases.run(listener));
    tokio::spawn(release_idle_versions(mounts.clone(), catalog.clone()));
    tokio::spawn(
        CheckIns { head, catalog, fetcher, waits, mounts, ram_bytes, is_configured }.run(),
    );
    sd_notify::notify(&[NotifyState::Ready])?;
    session.await?.context("the connection to the kernel failed")?;
    bail!("{} was unmounted", paths.volumes().display())
}

async fn release_idle_versions(mounts: Mounts, catalog: Arc<Catalog>) {
    loop {
        tokio::time::sleep(UPKEEP_PERIOD).await;
        mounts.release_idle(&catalog).await;
    }
}

/// The storage service may give the daemon a disk at any time, and take it away again.
async fn follow_disk(fetcher: Arc<Fetcher>, paths: Paths) {
    loop {
        tokio::time::sleep(DISK_POLL).await;
        fetcher.disk.configure(files::read_json(paths.disk_cache_settings()).ok());
    }
}
