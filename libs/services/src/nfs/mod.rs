//! `rigboot nfs`: serves the listed users' homes to the approved nodes, with nfs-ganesha.

mod exports;
mod jail;
mod server;
mod settings;

use std::convert::Infallible;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};

use anyhow::{Context, Result};
use rigboot_formats::{DataDir, QuietLog};
use rigboot_team::ServiceDirectory;
use rigboot_team::accounts::Accounts;

use self::exports::Exports;
use self::server::Server;
use crate::accounts;
use crate::daemon::{POLL, require_root, stop_signal};

/// Runs until SIGTERM or SIGINT arrives, or until the NFS server ends.
pub async fn serve(data: &DataDir) -> Result<()> {
    require_root()?;
    let data = data.absolute()?;
    server::require_programs()?;
    DirBuilder::new().recursive(true).mode(0o700).create(data.nfs())?;
    tokio::select! {
        stopped = stop_signal() => stopped,
        failed = follow(&data) => match failed? {},
        never = accounts::follow(&data) => match never {},
    }
}

/// While the head is away, the exports and their clients stay as they are.
async fn follow(data: &DataDir) -> Result<Infallible> {
    let services = ServiceDirectory::of(data);
    let mut server: Option<Server> = None;
    let (mut waiting, mut faults, mut news): (QuietLog, QuietLog, QuietLog) = Default::default();
    loop {
        if let Some(server) = &mut server {
            server.require_running()?;
        }
        // A server that started with part of this would fail the nodes' open files.
        let wanted = services
            .accounts()
            .and_then(|accounts| Ok((exports_of(&accounts, data)?, services.nfs_clients()?)));
        if let Some((exports, clients)) = waiting.report(wanted.context("waiting for the head")) {
            faults.say(exports.faults.join("\n"));
            let settings = settings::text(&exports.homes, &clients);
            if let Some(outdated) = server.take_if(|server| !server.jail.serves_as(&exports.jail)) {
                outdated.stop().await?;
            }
            match &mut server {
                Some(server) => server.reload(settings)?,
                None if exports.homes.is_empty() => {}
                None => server = Some(Server::start(data, exports.jail, settings, &clients).await?),
            }
            news.say(format!("serving {} homes to {} nodes", exports.homes.len(), clients.len()));
        }
        tokio::time::sleep(POLL).await;
    }
}

fn exports_of(accounts: &Accounts, data: &DataDir) -> Result<Exports> {
    // The head has written the files in here, so their owner is the owner of its keys.
    let heads_uid = fs::metadata(ServiceDirectory::of(data).path("accounts.json"))?.uid();
    Exports::of(accounts, heads_uid, &data.nfs().join("export-numbers.json"))
}
