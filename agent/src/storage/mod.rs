//! The node's writable storage.
//!
//! The agent only notes what the head wants. A service of its own does the rest, with one task for
//! each folder, so that no file server or disk can hold up the agent or another folder. Whatever
//! may hang runs in a child process, and a long wait becomes a problem of the node.

mod disks;
mod fault;
mod homes;
mod mount_table;
mod nfs;
mod root_space;
mod scratch;

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use rigboot_delivery::files;
use rigboot_formats::command::output_of_async;
use rigboot_formats::node_paths;
use rigboot_formats::wire::Credentials;
use rigboot_team::accounts::HOMES;
use rigboot_team::storage::{NfsMount, NodeStorage, READY_FILE, WANTED_FILE};
use tokio::process::Command;
use tokio::sync::watch;
use tokio::time::sleep;

pub use self::nfs::leave;
use self::root_space::RootSpace;

const POLL: Duration = Duration::from_secs(1);
/// A file server or a disk that takes longer than this counts as away.
const PATIENCE: Duration = Duration::from_secs(30);
/// Users edit a file on the head and run it at once. With the usual options, a node could go on
/// seeing the earlier contents of a folder for a minute.
const HOMES_OPTIONS: &str = "nosuid,nodev,vers=4.2,hard,lookupcache=positive,acdirmin=1,acdirmax=3";

/// Takes note of what the head wants. This never waits for a file server or a disk.
pub async fn apply(storage: NodeStorage) -> Result<()> {
    files::replace(WANTED_FILE, 0o600, serde_json::to_vec(&storage)?)
}

pub async fn wait_until_ready() -> Result<()> {
    while NodeStorage::if_ready().is_none() {
        sleep(POLL).await;
    }
    Ok(())
}

/// A restart of this service leaves all mounts as they are.
pub async fn serve() -> Result<Infallible> {
    let credentials: Credentials = files::read_json(node_paths::CREDENTIALS)
        .context("this is not a node that a head booted")?;
    let read = || files::read_json::<NodeStorage>(WANTED_FILE).unwrap_or_default();
    let (mounts, disk) = (watch::Sender::default(), watch::Sender::new(read().scratch));
    tokio::spawn(scratch::keep(disk.subscribe()));
    let mut kept = BTreeSet::new();
    let mut root = RootSpace::default();
    let mut ready = None;
    loop {
        let wanted = read();
        let shares = shares_of(&wanted, credentials.head.ip());
        publish(&mounts, &shares);
        publish(&disk, &wanted.scratch);
        for path in shares.iter().map(|share| share.path.clone()).chain(nfs::recorded_paths()) {
            if kept.insert(path.clone()) {
                tokio::spawn(nfs::keep(path, mounts.subscribe()));
            }
        }
        if ready.as_ref() != Some(&wanted)
            && shares.iter().all(nfs::is_ready)
            && wanted.scratch.as_ref().is_none_or(scratch::is_ready)
        {
            files::replace(READY_FILE, 0o600, serde_json::to_vec(&wanted)?)?;
            ready = Some(wanted);
        }
        root.check()?;
        sleep(POLL).await;
    }
}

fn publish<T: Clone + PartialEq>(channel: &watch::Sender<T>, value: &T) {
    channel.send_if_modified(|known| std::mem::replace(known, value.clone()) != *value);
}

/// The head's address serves also while names do not resolve.
fn shares_of(storage: &NodeStorage, head: IpAddr) -> Vec<NfsMount> {
    let homes = NfsMount {
        share: format!("{head}:{HOMES}"),
        path: HOMES.into(),
        options: HOMES_OPTIONS.into(),
    };
    storage.homes.then_some(homes).into_iter().chain(storage.mounts.clone()).collect()
}

async fn run(command: &mut Command) -> Result<String> {
    Ok(output_of_async(command, b"", Some(PATIENCE)).await?)
}

/// Files that are open stay usable. With these options, umount does not look into the folder.
async fn detach(point: &std::path::Path) -> Result<()> {
    let options = ["--lazy", "--no-canonicalize", "--internal-only", "--no-mtab"];
    run(Command::new("umount").args(options).arg(point)).await.map(drop)
}
