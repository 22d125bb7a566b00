//! Who may call what, and the record of all who changed something or tried to.
//!
//! A token travels only in a header, never in a cookie, so a page on another site has nothing of
//! the operator's to send.

use std::net::Ipv4Addr;
use std::sync::Arc;

use axum::Json;
use axum::body::{Body, to_bytes};
use axum::extract::{MatchedPath, Query, Request, State};
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS};
use axum::http::{HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use rigboot_api::{AuditEntry, Page, TokenSummary, paths};
use rigboot_formats::text::printable;
use rigboot_formats::{Hash, Token};
use rigboot_team::accounts::AccountName;
use serde::Deserialize;
use utoipa::IntoParams;

use super::user_rights;
use super::user_socket::PeerUid;
use crate::clock::unix_ms;
use crate::net::http::{Endpoints, HttpError, MAX_BODY_BYTES, REQUEST_TIME, bearer_token};
use crate::state::accounts::UserAccounts;
use crate::store::{Store, access};

const MAX_AUDIT_PAGE: usize = 1000;

#[derive(Clone)]
pub enum ApiCaller {
    Socket,
    Token { token: TokenSummary, hash: Hash, from: Ipv4Addr },
    User { name: AccountName, uid: u32, admin: bool, accounts: Arc<UserAccounts> },
}

impl ApiCaller {
    pub fn is_admin(&self) -> bool {
        match self {
            Self::Socket => true,
            Self::Token { token, .. } => token.admin,
            Self::User { admin, .. } => *admin,
        }
    }

    fn name(&self) -> String {
        match self {
            Self::Socket => "socket".into(),
            Self::Token { token, from, .. } => format!("{} from {from}", token.name),
            Self::User { name, .. } => format!("user {name}"),
        }
    }

    /// Says whether the caller still has the rights with which the request began.
    pub async fn is_still_valid(&self, store: &Store) -> bool {
        match self {
            Self::Socket => true,
            &Self::Token { hash, .. } => store
                .run(move |database| access::token_by_hash(database, hash))
                .await
                .is_ok_and(|token| token.is_some()),
            Self::User { uid, admin, accounts, .. } => {
                accounts.get().by_uid(*uid).is_some_and(|user| user.admin == *admin)
            }
        }
    }
}

fn identify_user(accounts: Arc<UserAccounts>, uid: u32) -> Result<ApiCaller, HttpError> {
    let user = accounts.get().by_uid(uid).cloned().ok_or_else(|| {
        HttpError::forbidden("your account has no [[user]] entry; run this with sudo")
    })?;
    Ok(ApiCaller::User { name: user.name, uid, admin: user.admin, accounts })
}

async fn identify(
    store: &Store,
    ends: Option<Endpoints>,
    token: Option<Token>,
) -> Result<ApiCaller, HttpError> {
    let Some(ends) = ends else { return Ok(ApiCaller::Socket) };
    let refusal = || {
        HttpError(
            StatusCode::UNAUTHORIZED,
            "this needs a valid token; on the head, run `rigboot token create`".into(),
        )
    };
    let hash = Hash::of(&token.ok_or_else(refusal)?.0);
    let token = store.run(move |database| access::token_by_hash(database, hash)).await?;
    Ok(ApiCaller::Token { token: token.ok_or_else(refusal)?, hash, from: ends.remote })
}

pub async fn guard(
    State((store, accounts)): State<(Store, Arc<UserAccounts>)>,
    request: Request,
    next: Next,
) -> Response {
    let ends = request.extensions().get().copied();
    let token = bearer_token(request.headers());
    let caller = match request.extensions().get().copied() {
        // The volume service has no `state/`, and must know what it may delete.
        Some(PeerUid(0))
            if request.method() == Method::GET && request.uri().path() == paths::VOLUMES_IN_USE =>
        {
            Ok(ApiCaller::Socket)
        }
        Some(PeerUid(uid)) => identify_user(accounts, uid),
        None => identify(&store, ends, token).await,
    };
    let mut response = match caller {
        // The request runs as its own task, so that a caller who hangs up neither leaves a change
        // half made nor escapes the audit log.
        Ok(caller) => tokio::spawn(serve(store, caller, request, next))
            .await
            .unwrap_or_else(|error| HttpError::from(anyhow::Error::from(error)).into_response()),
        Err(failure) => ([(WWW_AUTHENTICATE, "Bearer")], failure).into_response(),
    };
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

async fn serve(store: Store, caller: ApiCaller, mut request: Request, next: Next) -> Response {
    request.extensions_mut().insert(caller.clone());
    let path = request.uri().path().to_owned();
    let acts = ![Method::GET, Method::HEAD].contains(request.method())
        || (path.ends_with("/ssh") && path.matches('/').count() > 4);
    let route = request.extensions().get().map(MatchedPath::as_str).unwrap_or_default();
    let verdict = match &caller {
        ApiCaller::User { admin: false, .. } if user_rights::allow(request.method(), route) => {
            Ok(())
        }
        ApiCaller::User { admin: false, .. } => Err("only an admin may do this"),
        // A token would outlast the user's entry.
        ApiCaller::User { .. } if path.starts_with(paths::TOKENS) => {
            Err("only root manages tokens")
        }
        // Otherwise a stolen token could outlive its own revocation.
        ApiCaller::Token { .. } if path.starts_with(paths::TOKENS) => {
            Err("tokens are managed on the head alone")
        }
        _ if (acts || path == paths::AUDIT) && !caller.is_admin() => Err("this token is read-only"),
        _ => Ok(()),
    };
    let mut line = format!("{} {}", request.method(), request.uri());
    let answer = async {
        verdict.map_err(HttpError::forbidden)?;
        let (parts, body) = request.into_parts();
        let too_large = |_| {
            HttpError(
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("a body is limited to {MAX_BODY_BYTES} bytes and 30 s"),
            )
        };
        let body = tokio::time::timeout(REQUEST_TIME, to_bytes(body, MAX_BODY_BYTES)).await;
        let body = body.map_err(drop).and_then(|body| body.map_err(drop)).map_err(too_large)?;
        // The test is loose, so that a secret sent to a mistyped route stays out of the log too.
        if !line.to_lowercase().contains("secret") && body != "null" {
            line = format!("{line} {}", String::from_utf8_lossy(&body));
        }
        Ok::<_, HttpError>(
            as_json_error(next.run(Request::from_parts(parts, Body::from(body))).await).await,
        )
    };
    let response = answer.await.into_response();
    if acts {
        let line = printable(line.trim_end(), 500);
        let status = response.status().as_u16();
        let logged = store
            .run(move |database| access::audit(database, &caller.name(), &line, status, unix_ms()));
        if let Err(error) = logged.await {
            tracing::error!("cannot write to the audit log: {error:#}");
        }
    }
    response
}

/// axum's own refusals are plain text, and the API's are all JSON.
async fn as_json_error(response: Response) -> Response {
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
    HttpError(status, text).into_response()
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
#[utoipa::path(get, path = paths::AUDIT, params(AuditPage), responses((status = OK, body = Page<AuditEntry>)))]
pub async fn audit(
    State(store): State<Store>,
    Query(page): Query<AuditPage>,
) -> Result<Json<Page<AuditEntry>>, HttpError> {
    let limit = page.limit.unwrap_or(100).clamp(1, MAX_AUDIT_PAGE);
    let read = move |database: &_| {
        access::audit_before(database, page.after.unwrap_or(i64::MAX), limit + 1)
    };
    let mut items = store.run(read).await?;
    let next = (items.len() > limit).then(|| items[limit - 1].id.to_string());
    items.truncate(limit);
    Ok(Json(Page { items, next }))
}
