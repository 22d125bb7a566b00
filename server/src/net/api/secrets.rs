//! The routes for secrets. No route returns a secret's value.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use bytes::Bytes;
use rigboot_api::{SecretSummary, paths};
use rigboot_formats::Name;
use rigboot_formats::console_password;

use super::lookup::unknown_node;
use crate::config::Config;
use crate::model::secret::{Audience, Secret};
use crate::net::http::HttpError;
use crate::state::live_config::LiveConfig;
use crate::state::secrets::Secrets;

const MAX_SECRET_BYTES: usize = 64 << 10;

/// In a path, a node may be given by its name.
fn audience(config: &Config, text: &str) -> Result<Audience, HttpError> {
    match text.strip_prefix("node:") {
        Some(node) => config.nodes.find(node).map(Audience::Node).ok_or_else(|| unknown_node(node)),
        None => text.parse().map_err(HttpError::bad_request),
    }
}

/// The secrets' names and audiences.
#[utoipa::path(get, path = paths::SECRETS, operation_id = "list_secrets", responses((status = OK, body = [SecretSummary])))]
pub async fn list(
    State(config): State<Arc<LiveConfig>>,
    State(secrets): State<Arc<Secrets>>,
) -> Json<Vec<SecretSummary>> {
    let config = config.get();
    let summary = |secret: &Secret| SecretSummary {
        name: secret.name.clone(),
        audience: match &secret.audience {
            Audience::Node(mac) => format!("node:{}", config.nodes.name_of(*mac)),
            other => other.to_string(),
        },
        set_ms: secret.set_ms,
    };
    let mut all = Vec::from_iter(secrets.snapshot().all().map(summary));
    all.sort_by(|a, b| (&a.name, &a.audience).cmp(&(&b.name, &b.audience)));
    Json(all)
}

/// Sets a secret to the bytes of the body. Nodes get it when they boot or apply their settings.
#[utoipa::path(
    post, path = paths::SECRET, operation_id = "set_secret",
    params(("audience" = String, Path, description = "`all`, `group:NAME` or `node:NAME`"), ("name" = String, Path)),
    request_body(content = String, content_type = "application/octet-stream"),
    responses((status = OK, description = "Set")),
)]
pub async fn set(
    State(config): State<Arc<LiveConfig>>,
    State(secrets): State<Arc<Secrets>>,
    Path((who, name)): Path<(String, Name)>,
    value: Bytes,
) -> Result<Json<()>, HttpError> {
    let audience = audience(&config.get(), &who)?;
    if let Audience::Group(group) = &audience {
        config.require_group(group).map_err(HttpError::conflict)?;
    }
    if !(1..=MAX_SECRET_BYTES).contains(&value.len()) {
        return Err(HttpError(
            StatusCode::BAD_REQUEST,
            format!("a secret has 1 to {MAX_SECRET_BYTES} bytes"),
        ));
    }
    if name.as_str() == console_password::SECRET {
        console_password::hash_in(&value).map_err(HttpError::bad_request)?;
    }
    secrets.set(audience, name, value.into()).await.map(Json).map_err(HttpError::conflict)
}

/// Removes a secret. Running nodes keep it until they apply their settings.
#[utoipa::path(
    post, path = paths::SECRET_REMOVE, operation_id = "remove_secret",
    params(("audience" = String, Path), ("name" = String, Path)), responses((status = OK, description = "Removed")),
)]
pub async fn remove(
    State(config): State<Arc<LiveConfig>>,
    State(secrets): State<Arc<Secrets>>,
    Path((who, name)): Path<(String, Name)>,
) -> Result<Json<()>, HttpError> {
    let audience = audience(&config.get(), &who)?;
    let unknown =
        HttpError::not_found(format!("secret {name} for {audience}; see `rigboot secret list`"));
    secrets.remove(audience, name).await?.then_some(Json(())).ok_or(unknown)
}
