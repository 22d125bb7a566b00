//! `rigboot volume`.

mod create;
mod remove;
pub mod service;
pub mod text;

use anyhow::Result;
use clap::Subcommand;
use rigboot_api::{VolumeDetail, VolumeVersion, paths};
use rigboot_formats::Name;
use rigboot_volumes::store::VolumeStore;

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
        VolumeCommand::Remove { name } => remove::run(context, name).await,
    }
}
