//! `rigboot volume remove`.

use anyhow::Result;
use rigboot_api::paths;
use rigboot_delivery::client::Endpoint;
use rigboot_formats::volume::VersionId;
use rigboot_formats::{DataDir, Name, megabytes};
use rigboot_image_builder::volume::service::Message;
use rigboot_server::gc;
use rigboot_volumes::store::VolumeStore;
use serde::{Deserialize, Serialize};

use super::service;
use crate::context::Context;

#[derive(Serialize, Deserialize)]
struct Removal {
    name: Name,
    freed_bytes: u64,
    kept: Vec<VersionId>,
}

#[derive(Serialize, Deserialize)]
pub struct Removed {
    removal: Removal,
    head_was_asked: bool,
}

pub async fn run(context: &Context, name: Name) -> Result<()> {
    let Removed { removal, head_was_asked } = match service::client_for_caller(&context.data) {
        Some(client) => client.ask(&Message::Remove(name))?.0,
        None => {
            let store = VolumeStore::in_data_dir(&context.data);
            remove(&context.data, &store, name, context.head().await.ok().as_ref()).await?
        }
    };
    context.report(&removal, |Removal { name, freed_bytes, kept }| {
        let removed = format!("removed volume {name}, and freed {}", megabytes(*freed_bytes));
        let why = match head_was_asked {
            true => "a node has it mounted or a job belongs to it",
            false => "no head is running to say whether it is in use",
        };
        let kept = kept
            .iter()
            .map(|id| format!("\nkept {} until `rigboot release gc`, since {why}", id.short()));
        removed + &kept.collect::<String>()
    })
}

/// Only a running head knows what is in use, so without one no version is deleted.
pub async fn remove(
    data: &DataDir,
    store: &VolumeStore,
    name: Name,
    head: Option<&Endpoint>,
) -> Result<Removed> {
    store.remove(&name)?;
    let own_versions = || -> Result<Vec<VersionId>> {
        let versions = store.versions(&name)?.into_iter();
        Ok(versions.filter(|own| store.may_change(own)).map(|own| own.id()).collect())
    };
    let mut freed_bytes = 0;
    if let Some(head) = head {
        // The name may have been somebody else's before.
        let is_foreign = |id: &VersionId| {
            store
                .version(id)
                .is_ok_and(|found| found.is_some_and(|found| !store.may_change(&found)))
        };
        let is_wanted = |id: &VersionId| id.name == name && !is_foreign(id);
        let in_use = async || head.get(paths::VOLUMES_IN_USE).await;
        freed_bytes = gc::collect_volumes(data, is_wanted, false, in_use).await?.freed_bytes;
    }
    let kept = own_versions()?;
    Ok(Removed { removal: Removal { name, freed_bytes, kept }, head_was_asked: head.is_some() })
}
