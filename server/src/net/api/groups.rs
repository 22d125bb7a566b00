//! The route by which the head follows the rename of a group.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use rigboot_api::{GroupRename, RenamedGroup, paths};
use rigboot_formats::Name;

use crate::control::rollout::Rollouts;
use crate::net::http::HttpError;
use crate::state::groups::Groups;

/// Moves a group's release, plugins and secrets to the new name that `rigboot.toml` already has.
#[utoipa::path(
    post, path = paths::GROUP_RENAME, operation_id = "rename_group",
    params(("group" = String, Path)), responses((status = OK, body = RenamedGroup)),
)]
pub async fn rename(
    State(groups): State<Arc<Groups>>,
    State(rollouts): State<Arc<Rollouts>>,
    Path(old): Path<Name>,
    Json(GroupRename { to, dry_run }): Json<GroupRename>,
) -> Result<Json<RenamedGroup>, HttpError> {
    let _no_rollout = rollouts.exclude().await.map_err(HttpError::conflict)?;
    let had_state = groups.check_rename(&old, &to).map_err(HttpError::conflict)?;
    if !dry_run {
        groups.rename(old, to.clone()).await.map_err(HttpError::conflict)?;
    }
    Ok(Json(RenamedGroup { name: to, had_state }))
}
