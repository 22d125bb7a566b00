//! `rigboot volume`.

mod create;
pub mod service;
pub mod text;

use anyhow::Result;
use clap::Subcommand;
use rigboot_api::{VolumeDetail, VolumeVersion, paths};
use rigboot_delivery::client::Endpoint;
use rigboot_formats::volume::VersionId;
use rigboot_formats::{Name, megabytes};
use rigboot_server::gc;
use rigboot_volumes::store::VolumeStore;
use serde::Serialize;

use crate::context::Context;

#[derive(Subcommand)]
pub enum VolumeCommand {
    /// Make a volume, or a new version of one; nodes get it with no release and no reboot
    Create(create::CreateOptions),
    /// List the volumes
    List,
    /// Show a volume's versions, and how much the nodes have fetched from peers and from the head
    Show {
        /// The volume's name
        name: Name,
    },
    /// Remove a volume; versions that a node has mounted or a job uses stay until `release gc`
    Remove {
        /// The volume's name
        name: Name,
    },
}

#[derive(Serialize)]
struct Removal {
    name: Name,
    freed_bytes: u64,
    kept: Vec<VersionId>,
}

pub async fn run(context: &Context, command: VolumeCommand) -> Result<()> {
    let store = VolumeStore::in_data_dir(&context.data);
    match command {
        VolumeCommand::Create(options) => create::run(context, options).await,
        VolumeCommand::List => {
            let all = Vec::from_iter(store.list()?.into_iter().map(VolumeVersion::from));
            context.report(&all, |all| text::describe_all(all))
        }
        VolumeCommand::Show { name } => {
            let head = context.head().await.ok();
            let volume: VolumeDetail = match &head {
                Some(head) => head.get(&paths::fill(paths::VOLUME, &[&name])).await?,
                None => rigboot_server::describe_stored_volume(&store, &name)?,
            };
            context.report(&volume, |volume| text::describe(volume, head.is_some()))
        }
        VolumeCommand::Remove { name } => {
            remove(context, &store, name, context.head().await.ok()).await
        }
    }
}

/// Only a running head knows what is in use, so without one no version is deleted.
async fn remove(
    context: &Context,
    store: &VolumeStore,
    name: Name,
    head: Option<Endpoint>,
) -> Result<()> {
    store.remove(&name)?;
    let mut freed_bytes = 0;
    if let Some(head) = &head {
        let in_use = async || head.get(paths::VOLUMES_IN_USE).await;
        freed_bytes =
            gc::collect_volumes(&context.data, Some(&name), false, in_use).await?.freed_bytes;
    }
    let kept = store.versions(&name)?.iter().map(|version| version.id()).collect();
    context.report(&Removal { name, freed_bytes, kept }, |Removal { name, freed_bytes, kept }| {
        let removed = format!("removed volume {name}, and freed {}", megabytes(*freed_bytes));
        let why = match head {
            Some(_) => "a node has it mounted or a job belongs to it",
            None => "no head is running to say whether it is in use",
        };
        let kept = kept
            .iter()
            .map(|id| format!("\nkept {} until `rigboot release gc`, since {why}", id.short()));
        removed + &kept.collect::<String>()
    })
}
