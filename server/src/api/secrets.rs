use anyhow::ensure;
use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use bytes::Bytes;
use rigboot_formats::Name;

use super::types::SecretSummary;
use super::{Shared, nodes};
use crate::http::Failure;
use crate::secrets::{Audience, Secret};
use crate::store::secrets;
use crate::{Head, unix_ms};

const MAX_SECRET_BYTES: usize = 64 << 10;
const MAX_SECRETS_PER_AUDIENCE: usize = 32;

/// A node may go by its name here.
fn audience(head: &Head, text: &str) -> Result<Audience, Failure> {
    match text.strip_prefix("node:") {
        Some(node) => nodes::find(head, node).map(Audience::Node),
        None => text.parse().map_err(Failure::bad_request),
    }
}

/// The secrets' names and audiences.
#[utoipa::path(get, path = "/secrets", operation_id = "list_secrets", responses((status = OK, body = [SecretSummary])))]
pub async fn list(State(head): Shared) -> Json<Vec<SecretSummary>> {
    let (vault, config) = (head.secrets.vault(), head.config());
    let summary = |secret: &Secret| SecretSummary {
        name: secret.name.clone(),
        audience: match &secret.audience {
            Audience::Node(mac) => format!("node:{}", config.nodes.name_of(*mac)),
            other => other.to_string(),
        },
        set_ms: secret.set_ms,
    };
    let mut all = Vec::from_iter(vault.0.values().flatten().map(summary));
    all.sort_by(|a, b| (&a.name, &a.audience).cmp(&(&b.name, &b.audience)));
    Json(all)
}

/// Sets a secret to the bytes of the body. Nodes get it when they boot or apply their settings.
#[utoipa::path(
    post, path = "/secrets/{audience}/{name}", operation_id = "set_secret",
    params(("audience" = String, Path, description = "`all`, `group:NAME` or `node:NAME`"), ("name" = String, Path)),
    request_body(content = String, content_type = "application/octet-stream"),
    responses((status = OK, description = "Set")),
)]
pub async fn set(
    State(head): Shared,
    Path((who, name)): Path<(String, Name)>,
    value: Bytes,
) -> Result<Json<()>, Failure> {
    let audience = audience(&head, &who)?;
    if let Audience::Group(group) = &audience {
        head.require_group(group).map_err(Failure::conflict)?;
    }
    if !(1..=MAX_SECRET_BYTES).contains(&value.len()) {
        return Err(Failure(
            StatusCode::BAD_REQUEST,
            format!("a secret has 1 to {MAX_SECRET_BYTES} bytes"),
        ));
    }
    let others = head
        .secrets
        .vault()
        .0
        .get(&audience)
        .map_or(0, |all| all.iter().filter(|own| own.name != name).count());
    let set = move |database: &_| {
        ensure!(
            others < MAX_SECRETS_PER_AUDIENCE,
            "{audience} has {others} secrets already; remove one"
        );
        secrets::set(database, &audience, &name, &value, unix_ms())
    };
    head.change_secrets(set).await.map(Json).map_err(Failure::conflict)
}

/// Removes a secret. Running nodes keep it until they apply their settings.
#[utoipa::path(
    post, path = "/secrets/{audience}/{name}/remove", operation_id = "remove_secret",
    params(("audience" = String, Path), ("name" = String, Path)), responses((status = OK, description = "Removed")),
)]
pub async fn remove(
    State(head): Shared,
    Path((who, name)): Path<(String, Name)>,
) -> Result<Json<()>, Failure> {
    let audience = audience(&head, &who)?;
    let unknown =
        Failure::not_found(format!("secret {name} for {audience}; see `rigboot secret list`"));
    head.change_secrets(move |database| secrets::remove(database, &audience, &name))
        .await?
        .then_some(Json(()))
        .ok_or(unknown)
}
