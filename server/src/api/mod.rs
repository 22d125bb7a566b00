//! `/api/v1`: the operator's interface, on a Unix socket and over TCP.

mod access;
mod events;
pub(crate) mod gpus;
mod jobs;
mod listing;
mod logs;
mod metrics;
mod nodes;
mod power;
mod releases;
mod rollouts;
mod secrets;
mod tokens;
pub use rigboot_api as types; // TEMPORARY ALIAS

use std::path::{Path, PathBuf};
use std::sync::Arc;

use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::{Extension, Json, Router, middleware};
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{ContentBuilder, Info, OpenApi, Ref, ResponseBuilder};
use utoipa::{PartialSchema, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::Head;
use crate::http::Failure;

type Shared = State<Arc<Head>>;

pub fn socket_path(data: &Path) -> PathBuf {
    data.join("state/api.sock")
}

fn described_routes() -> (Router<Arc<Head>>, OpenApi) {
    let routes = OpenApiRouter::new()
        .routes(routes!(status))
        .routes(routes!(description))
        .routes(routes!(listing::list))
        .routes(routes!(listing::map))
        .routes(routes!(nodes::show))
        .routes(routes!(nodes::history))
        .routes(routes!(nodes::approve))
        .routes(routes!(nodes::forget))
        .routes(routes!(nodes::hand_over))
        .routes(routes!(nodes::apply))
        .routes(routes!(nodes::tunnel))
        .routes(routes!(logs::read))
        .routes(routes!(power::reboot))
        .routes(routes!(power::power_off))
        .routes(routes!(power::wake))
        .routes(routes!(power::cycle))
        .routes(routes!(gpus::prove))
        .routes(routes!(gpus::accept_hardware))
        .routes(routes!(gpus::disable_gpu))
        .routes(routes!(gpus::enable_gpu))
        .routes(routes!(releases::list, releases::create))
        .routes(routes!(releases::diff))
        .routes(routes!(releases::prune))
        .routes(routes!(releases::promote))
        .routes(routes!(releases::roll_back))
        .routes(routes!(rollouts::list, rollouts::start))
        .routes(routes!(rollouts::show))
        .routes(routes!(rollouts::abort))
        .routes(routes!(jobs::list))
        .routes(routes!(jobs::show))
        .routes(routes!(jobs::cancel))
        .routes(routes!(jobs::members))
        .routes(routes!(jobs::pardon))
        .routes(routes!(secrets::list))
        .routes(routes!(secrets::set))
        .routes(routes!(secrets::remove))
        .routes(routes!(tokens::list, tokens::create))
        .routes(routes!(tokens::revoke))
        .routes(routes!(access::audit))
        .routes(routes!(events::stream))
        .routes(routes!(metrics::scrape));
    OpenApiRouter::new().nest("/api/v1", routes).split_for_parts()
}

pub(crate) fn routes(head: Arc<Head>) -> Router {
    let routes = described_routes().0.fallback(async || Failure::not_found("such route"));
    routes.layer(middleware::from_fn_with_state(head.clone(), access::guard)).with_state(head)
}

/// The head's version, and how its configuration stands.
#[utoipa::path(get, path = "/status", responses((status = OK, body = types::Status)))]
async fn status(
    State(head): Shared,
    Extension(caller): Extension<access::Caller>,
) -> Json<types::Status> {
    Json(types::Status {
        version: env!("CARGO_PKG_VERSION").into(),
        config_fault: head.config_fault.borrow().clone(),
        warnings: head.config().warnings.clone(),
        admin: caller.is_admin(),
    })
}

/// This document.
#[utoipa::path(get, path = "/openapi.json", responses((status = OK, body = Object)))]
async fn description() -> Result<impl IntoResponse, Failure> {
    let mut document = described_routes().1;
    document.info = Info::new("Rigboot", env!("CARGO_PKG_VERSION"));
    document.security = Some(vec![SecurityRequirement::new("token", [""; 0])]);
    let components = document.components.get_or_insert_default();
    components
        .add_security_scheme("token", SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)));
    components.schemas.insert(types::Refusal::name().into(), types::Refusal::schema());
    let body =
        ContentBuilder::new().schema(Some(Ref::from_schema_name(types::Refusal::name()))).build();
    let refusal =
        ResponseBuilder::new().description("A refusal").content("application/json", body).build();
    for operation in
        document.paths.paths.values_mut().flat_map(|path| [&mut path.get, &mut path.post]).flatten()
    {
        operation.responses.responses.insert("default".into(), refusal.clone().into());
    }
    Ok((
        [(CONTENT_TYPE, "application/json")],
        document.to_pretty_json().map_err(anyhow::Error::from)?,
    ))
}
