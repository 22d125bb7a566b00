use std::collections::{BTreeMap, BTreeSet};

use axum::Json;
use axum::extract::{Path, State};
use rigboot_formats::release::Release;
use rigboot_formats::text::printable;
use rigboot_formats::{Hash, Name};

use super::Shared;
use super::types::{Change, NewRelease, PluginChoice, Promotion, Pruned, Pruning, ReleaseSummary};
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

/// The releases, oldest first.
#[utoipa::path(get, path = "/releases", operation_id = "list_releases", responses((status = OK, body = [ReleaseSummary])))]
pub async fn list(State(head): Shared) -> Json<Vec<ReleaseSummary>> {
    let catalog = head.releases.catalog();
    Json(catalog.releases.values().map(|release| summarise(release, &catalog)).collect())
}

/// Signs an image and its plugins.
#[utoipa::path(post, path = "/releases", operation_id = "create_release", responses((status = OK, body = ReleaseSummary)))]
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

/// Makes a release the one that a group boots next.
#[utoipa::path(post, path = "/groups/{group}/promote", params(("group" = String, Path)), responses((status = OK, body = ReleaseSummary)))]
pub async fn promote(
    State(head): Shared,
    Path(group): Path<Name>,
    Json(request): Json<Promotion>,
) -> Result<Json<ReleaseSummary>, Failure> {
    let _no_rollout = head.rollouts.require_none().await.map_err(Failure::conflict)?;
    head.promote(group.clone(), request.release).await.map_err(Failure::conflict)?;
    current(&head, &group)
}

/// Undoes a group's last promotion.
#[utoipa::path(post, path = "/groups/{group}/rollback", params(("group" = String, Path)), responses((status = OK, body = ReleaseSummary)))]
pub async fn roll_back(
    State(head): Shared,
    Path(group): Path<Name>,
) -> Result<Json<ReleaseSummary>, Failure> {
    let _no_rollout = head.rollouts.require_none().await.map_err(Failure::conflict)?;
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

/// By kind and name, a text that changes whenever that part does.
fn parts(Release { image, plugins, .. }: &Release) -> BTreeMap<(&'static str, String), String> {
    let build = Hash::of(&image.blobs().flat_map(|blob| blob.hash.0).collect::<Vec<u8>>());
    let mut parts = BTreeMap::from([
        (("image", image.name.to_string()), format!("build {}", build.short())),
        (("kernel", "linux".into()), image.kernel_release.clone()),
    ]);
    parts.extend(
        image.packages.iter().map(|(name, version)| (("package", name.clone()), version.clone())),
    );
    for entry in plugins {
        let (info, build) = (&entry.plugin.info, entry.plugin.archive.hash.short());
        let groups = entry.groups.iter().map(|group| format!(" @{group}")).collect::<String>();
        parts.insert(
            ("plugin", info.name.to_string()),
            format!("{}, build {build}{groups}", info.version),
        );
        parts.extend(info.packages.iter().map(|(name, version)| {
            (("package", format!("{}/{name}", info.name)), version.clone())
        }));
    }
    parts
}

/// What differs between two releases.
#[utoipa::path(
    get, path = "/releases/{from}/diff/{to}", operation_id = "diff_releases",
    params(("from" = u32, Path), ("to" = u32, Path)), responses((status = OK, body = [Change])),
)]
pub async fn diff(
    State(head): Shared,
    Path((from, to)): Path<(u32, u32)>,
) -> Result<Json<Vec<Change>>, Failure> {
    let catalog = head.releases.catalog();
    let parts = |number| {
        catalog.get(number).map(|release| parts(&release.contents)).map_err(Failure::conflict)
    };
    let (before, after) = (parts(from)?, parts(to)?);
    let changed = BTreeSet::from_iter(
        before.keys().chain(after.keys()).filter(|key| before.get(key) != after.get(key)),
    );
    let change = |key: &(&'static str, String)| {
        let [from, to] =
            [&before, &after].map(|side| side.get(key).map(|text| printable(text, 200)));
        Change { kind: key.0.into(), name: printable(&key.1, 200), from, to }
    };
    Ok(Json(changed.into_iter().map(change).collect()))
}

/// Drops releases that no group, node or rollout uses. `rigboot release gc` then deletes their files.
#[utoipa::path(post, path = "/releases/prune", operation_id = "prune_releases", responses((status = OK, body = Pruned)))]
pub async fn prune(
    State(head): Shared,
    Json(request): Json<Pruning>,
) -> Result<Json<Pruned>, Failure> {
    let pruned = head.prune_releases(request).await?;
    // A mapping would keep a deleted file's space.
    head.blobs.clear();
    Ok(Json(pruned))
}
