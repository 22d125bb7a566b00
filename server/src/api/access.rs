//! Who may call what, and the record of all who changed something or tried to.
//!
//! A token travels only in a header, never in a cookie, so a page on another site has nothing of
//! the operator's to send.

use std::net::Ipv4Addr;
use std::sync::Arc;

use axum::Json;
use axum::body::{Body, to_bytes};
use axum::extract::{Query, Request, State};
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS};
use axum::http::{HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use rigboot_formats::text::printable;
use rigboot_formats::{Hash, Token};
use serde::Deserialize;
use utoipa::IntoParams;

use super::Shared;
use super::types::{AuditEntry, Page, TokenSummary};
use crate::http::{Failure, MAX_BODY_BYTES, Peer, bearer_token};
use crate::store::access;
use crate::{Head, unix_ms};

const MAX_AUDIT_PAGE: usize = 1000;

#[derive(Clone)]
pub enum Caller {
    Socket,
    Token { token: TokenSummary, hash: Hash, from: Ipv4Addr },
}

impl Caller {
    pub fn is_admin(&self) -> bool {
        !matches!(self, Self::Token { token: TokenSummary { admin: false, .. }, .. })
    }

    fn name(&self) -> String {
        match self {
            Self::Socket => "socket".into(),
            Self::Token { token, from, .. } => format!("{} from {from}", token.name),
        }
    }

    /// Whether its token has not been revoked since.
    pub async fn is_still_valid(&self, head: &Head) -> bool {
        let &Self::Token { hash, .. } = self else { return true };
        head.store
            .run(move |database| access::token_by_hash(database, hash))
            .await
            .is_ok_and(|token| token.is_some())
    }
}

async fn identify(
    head: &Head,
    peer: Option<Peer>,
    token: Option<Token>,
) -> Result<Caller, Failure> {
    let Some(peer) = peer else { return Ok(Caller::Socket) };
    let refusal = || {
        Failure(
            StatusCode::UNAUTHORIZED,
            "this needs a valid token; on the head, run `rigboot token create`".into(),
        )
    };
    let hash = Hash::of(&token.ok_or_else(refusal)?.0);
    let token = head.store.run(move |database| access::token_by_hash(database, hash)).await?;
    Ok(Caller::Token { token: token.ok_or_else(refusal)?, hash, from: peer.remote })
}

pub async fn guard(State(head): Shared, request: Request, next: Next) -> Response {
    let (peer, token) = (request.extensions().get().copied(), bearer_token(request.headers()));
    let mut response = match identify(&head, peer, token).await {
        // A task of its own, so that a caller who hangs up neither halves a change nor escapes the log.
        Ok(caller) => tokio::spawn(serve(head, caller, request, next))
            .await
            .unwrap_or_else(|error| Failure::from(anyhow::Error::from(error)).into_response()),
        Err(failure) => ([(WWW_AUTHENTICATE, "Bearer")], failure).into_response(),
    };
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

async fn serve(head: Arc<Head>, caller: Caller, mut request: Request, next: Next) -> Response {
    request.extensions_mut().insert(caller.clone());
    let path = request.uri().path().to_owned();
    let acts = ![Method::GET, Method::HEAD].contains(request.method())
        || (path.ends_with("/ssh") && path.matches('/').count() > 4);
    let verdict = match &caller {
        // Else a stolen token could outlive its own revocation.
        Caller::Token { .. } if path.starts_with("/api/v1/tokens") => {
            Err("tokens are managed on the head alone")
        }
        _ if (acts || path == "/api/v1/audit") && !caller.is_admin() => {
            Err("this token is read-only")
        }
        _ => Ok(()),
    };
    let mut line = format!("{} {}", request.method(), request.uri());
    let answer = async {
        verdict.map_err(|why| Failure(StatusCode::FORBIDDEN, why.into()))?;
        let (parts, body) = request.into_parts();
        let too_large = |_| {
            Failure(
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("a body is limited to {MAX_BODY_BYTES} bytes and 30 s"),
            )
        };
        let body =
            tokio::time::timeout(crate::http::REQUEST_TIME, to_bytes(body, MAX_BODY_BYTES)).await;
        let body = body.map_err(drop).and_then(|body| body.map_err(drop)).map_err(too_large)?;
        // A loose test, so that a secret sent to a mistyped route stays out of the log too.
        if !line.to_lowercase().contains("secret") && body != "null" {
            line = format!("{line} {}", String::from_utf8_lossy(&body));
        }
        Ok::<_, Failure>(
            in_one_shape(next.run(Request::from_parts(parts, Body::from(body))).await).await,
        )
    };
    let response = answer.await.into_response();
    if acts {
        let (line, status) = (printable(line.trim_end(), 500), response.status().as_u16());
        let logged = head
            .store
            .run(move |database| access::audit(database, &caller.name(), &line, status, unix_ms()));
        if let Err(error) = logged.await {
            tracing::error!("cannot write to the audit log: {error:#}");
        }
    }
    response
}

/// axum's own refusals are plain text.
async fn in_one_shape(response: Response) -> Response {
    let status = response.status();
    if !status.is_client_error()
        || response.headers().get(CONTENT_TYPE).is_some_and(|kind| kind == "application/json")
    {
        return response;
    }
    let text = to_bytes(response.into_body(), MAX_BODY_BYTES).await.unwrap_or_default();
    let text = if text.is_empty() {
        status.to_string()
    } else {
        printable(&String::from_utf8_lossy(&text), 500)
    };
    Failure(status, text).into_response()
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
pub struct AuditPage {
    /// The `next` of the page before.
    after: Option<i64>,
    /// From 1 to 1,000; by default 100.
    limit: Option<usize>,
}

/// Every request that changed something or tried to, newest first. For admins.
#[utoipa::path(get, path = "/audit", params(AuditPage), responses((status = OK, body = Page<AuditEntry>)))]
pub async fn audit(
    State(head): Shared,
    Query(page): Query<AuditPage>,
) -> Result<Json<Page<AuditEntry>>, Failure> {
    let limit = page.limit.unwrap_or(100).clamp(1, MAX_AUDIT_PAGE);
    let read = move |database: &_| {
        access::audit_before(database, page.after.unwrap_or(i64::MAX), limit + 1)
    };
    let mut items = head.store.run(read).await?;
    let next = (items.len() > limit).then(|| items[limit - 1].id.to_string());
    items.truncate(limit);
    Ok(Json(Page { items, next }))
}
