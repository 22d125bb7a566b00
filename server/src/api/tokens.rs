use axum::Json;
use axum::extract::{Path, State};
use rigboot_formats::{Hash, Name, Token};

use super::Shared;
use super::types::{IssuedToken, NewToken, TokenSummary};
use crate::http::Failure;
use crate::store::access;
use crate::unix_ms;

/// The tokens. On the Unix socket alone.
#[utoipa::path(get, path = "/tokens", operation_id = "list_tokens", responses((status = OK, body = [TokenSummary])))]
pub async fn list(State(head): Shared) -> Result<Json<Vec<TokenSummary>>, Failure> {
    Ok(Json(head.store.run(access::all_tokens).await?))
}

/// Makes a token. On the Unix socket alone.
#[utoipa::path(post, path = "/tokens", operation_id = "create_token", responses((status = OK, body = IssuedToken)))]
pub async fn create(
    State(head): Shared,
    Json(request): Json<NewToken>,
) -> Result<Json<IssuedToken>, Failure> {
    let (token, summary) = (
        Token::random()?,
        TokenSummary { name: request.name, admin: request.admin, created_ms: unix_ms() },
    );
    let add = move |database: &_| {
        access::add_token(database, &summary, Hash::of(&token.0)).map(|()| summary)
    };
    Ok(Json(IssuedToken {
        summary: head.store.run(add).await.map_err(Failure::conflict)?,
        token: token.to_string(),
    }))
}

/// Voids a token at once. On the Unix socket alone.
#[utoipa::path(post, path = "/tokens/{name}/revoke", operation_id = "revoke_token", params(("name" = String, Path)), responses((status = OK, description = "Revoked")))]
pub async fn revoke(State(head): Shared, Path(name): Path<Name>) -> Result<Json<()>, Failure> {
    let unknown = Failure::not_found(format!("token {name}; see `rigboot token list`"));
    head.store
        .run(move |database| access::revoke_token(database, &name))
        .await?
        .then_some(Json(()))
        .ok_or(unknown)
}
