use axum::Json;
use axum::extract::{Path, State};
use rigboot_formats::Name;

use super::Shared;
use super::types::{NewRelease, PluginChoice, Promotion, ReleaseSummary};
use crate::Head;
use crate::http::Failure;
use crate::releases::{Catalog, Pointer, StoredRelease};

fn summarise(release: &StoredRelease, catalog: &Catalog) -> ReleaseSummary {
    let groups = |side: fn(&Pointer) -> Option<u32>| {
        let pointing =
            catalog.pointers.iter().filter(|(_, pointer)| side(pointer) == Some(release.number));
        pointing.map(|(group, _)| group.clone()).collect()
    };
    let plugins =
        release.contents.plugins.iter().filter(|entry| entry.plugin.info.part_of.is_none());
    ReleaseSummary {
        number: release.number,
        id: release.id,
        created_ms: release.created_ms,
        note: release.note.clone(),
        image: release.contents.image.name.clone(),
        kernel_release: release.contents.image.kernel_release.clone(),
        plugins: plugins
            .map(|entry| PluginChoice {
                name: entry.plugin.info.name.clone(),
                groups: entry.groups.clone(),
            })
            .collect(),
        current_for: groups(|pointer| Some(pointer.current)),
        previous_for: groups(|pointer| pointer.previous),
    }
}

pub async fn list(State(head): Shared) -> Json<Vec<ReleaseSummary>> {
    let catalog = head.releases.catalog();
    Json(catalog.releases.values().map(|release| summarise(release, &catalog)).collect())
}

pub async fn create(
    State(head): Shared,
    Json(request): Json<NewRelease>,
) -> Result<Json<ReleaseSummary>, Failure> {
    let number = head.create_release(request).await.map_err(Failure::conflict)?;
    let catalog = head.releases.catalog();
    let release =
        catalog.releases.get(&number).ok_or_else(|| Failure::not_found("such release"))?;
    Ok(Json(summarise(release, &catalog)))
}

pub async fn promote(
    State(head): Shared,
    Path(group): Path<Name>,
    Json(request): Json<Promotion>,
) -> Result<Json<ReleaseSummary>, Failure> {
    head.promote(group.clone(), request.release).await.map_err(Failure::conflict)?;
    current(&head, &group)
}

pub async fn roll_back(
    State(head): Shared,
    Path(group): Path<Name>,
) -> Result<Json<ReleaseSummary>, Failure> {
    head.roll_back(group.clone()).await.map_err(Failure::conflict)?;
    current(&head, &group)
}

fn current(head: &Head, group: &Name) -> Result<Json<ReleaseSummary>, Failure> {
    let catalog = head.releases.catalog();
    let (release, _) = catalog
        .current_for(group)
        .ok_or_else(|| Failure::not_found(format!("release for group {group}")))?;
    tracing::info!("group {group} boots release {} from now on", release.number);
    Ok(Json(summarise(&release, &catalog)))
}
