//! The routes for the API's own tokens.

use axum::Json;
use axum::extract::{Path, State};
use rigboot_api::{IssuedToken, NewToken, TokenSummary, paths};
use rigboot_formats::{Hash, Name, Token};

use crate::clock::unix_ms;
use crate::net::http::HttpError;
use crate::store::{Store, access};

/// The tokens. On the Unix socket alone.
#[utoipa::path(get, path = paths::TOKENS, operation_id = "list_tokens", responses((status = OK, body = [TokenSummary])))]
pub async fn list(State(store): State<Store>) -> Result<Json<Vec<TokenSummary>>, HttpError> {
    Ok(Json(store.run(access::all_tokens).await?))
}

/// Makes a token. On the Unix socket alone.
#[utoipa::path(post, path = paths::TOKENS, operation_id = "create_token", responses((status = OK, body = IssuedToken)))]
pub async fn create(
    State(store): State<Store>,
    Json(request): Json<NewToken>,
) -> Result<Json<IssuedToken>, HttpError> {
    let token = Token::random()?;
    let summary = TokenSummary { name: request.name, admin: request.admin, created_ms: unix_ms() };
    let add = move |database: &_| {
        access::add_token(database, &summary, Hash::of(&token.0)).map(|()| summary)
    };
    Ok(Json(IssuedToken {
        summary: store.run(add).await.map_err(HttpError::conflict)?,
        token: token.to_string(),
    }))
}

/// Voids a token at once. On the Unix socket alone.
#[utoipa::path(post, path = paths::TOKEN_REVOKE, operation_id = "revoke_token", params(("name" = String, Path)), responses((status = OK, description = "Revoked")))]
pub async fn revoke(
    State(store): State<Store>,
    Path(name): Path<Name>,
) -> Result<Json<()>, HttpError> {
    let unknown = HttpError::not_found(format!("token {name}; see `rigboot token list`"));
    store
        .run(move |database| access::revoke_token(database, &name))
        .await?
        .then_some(Json(()))
        .ok_or(unknown)
}
