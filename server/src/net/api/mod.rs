//! `/api/v1`: the operator's interface, on a Unix socket and over TCP.

mod access;
pub mod certificate;
mod events;
mod gpus;
mod groups;
mod jobs;
pub mod listener;
mod listing;
mod logs;
mod lookup;
mod metrics;
mod nodes;
mod power;
mod queue;
mod releases;
mod rollouts;
mod secrets;
mod tokens;
mod user_rights;
pub mod user_socket;
mod volumes;

use std::sync::Arc;

use axum::extract::{FromRef, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::{Extension, Json, Router, middleware};
use certificate::ApiCertificate;
pub use lookup::NodeLookup;
use rigboot_api::{Certificate, Refusal, Status, paths};
use rigboot_spool::Spool;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{ContentBuilder, Info, OpenApi, Ref, ResponseBuilder};
use utoipa::{PartialSchema, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::http::HttpError;
use crate::booter::Booter;
use crate::control::power::Power;
use crate::control::power::orders::PowerOrders;
use crate::control::proofs::Proofs;
use crate::control::rollout::Rollouts;
use crate::control::slurm::SlurmMembers;
use crate::state::accounts::UserAccounts;
use crate::state::boots::Boots;
use crate::state::event_log::EventLog;
use crate::state::faults::HeadFaults;
use crate::state::groups::Groups;
use crate::state::links::Links;
use crate::state::live_config::LiveConfig;
use crate::state::logs::NodeLogs;
use crate::state::nodes::Registry;
use crate::state::releases::Releases;
use crate::state::removal::NodeRemoval;
use crate::state::reputation::Reputations;
use crate::state::secrets::Secrets;
use crate::state::volumes::Volumes;
use crate::status::cache::StatusCache;
use crate::status::detail::NodeDetails;
use crate::store::Store;

/// Each handler extracts just the parts that it uses, as `State<Arc<Part>>`.
#[derive(Clone, FromRef)]
pub struct ApiRoutes {
    pub config: Arc<LiveConfig>,
    pub certificate: Arc<ApiCertificate>,
    pub faults: Arc<HeadFaults>,
    pub store: Store,
    pub accounts: Arc<UserAccounts>,
    pub spool: Arc<Spool>,
    pub lookup: Arc<NodeLookup>,
    pub registry: Arc<Registry>,
    pub removal: Arc<NodeRemoval>,
    pub boots: Arc<Boots>,
    pub links: Arc<Links>,
    pub logs: Arc<NodeLogs>,
    pub events: Arc<EventLog>,
    pub releases: Arc<Releases>,
    pub secrets: Arc<Secrets>,
    pub groups: Arc<Groups>,
    pub reputations: Arc<Reputations>,
    pub volumes: Arc<Volumes>,
    pub booter: Arc<Booter>,
    pub status: Arc<StatusCache>,
    pub details: Arc<NodeDetails>,
    pub proofs: Arc<Proofs>,
    pub power: Arc<Power>,
    pub power_orders: Arc<PowerOrders>,
    pub rollouts: Arc<Rollouts>,
    pub slurm_members: Arc<SlurmMembers>,
}

impl ApiRoutes {
    pub fn into_router(self) -> Router {
        let guard = middleware::from_fn_with_state(
            (self.store.clone(), self.accounts.clone()),
            access::guard,
        );
        let routes = described_routes().0.fallback(async || HttpError::not_found("such route"));
        routes.layer(guard).with_state(self)
    }
}

fn described_routes() -> (Router<ApiRoutes>, OpenApi) {
    OpenApiRouter::new()
        .routes(routes!(status))
        .routes(routes!(description))
        .routes(routes!(show_certificate))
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
        .routes(routes!(power::list))
        .routes(routes!(power::cancel))
        .routes(routes!(gpus::prove))
        .routes(routes!(gpus::accept_hardware))
        .routes(routes!(gpus::disable_gpu))
        .routes(routes!(gpus::enable_gpu))
        .routes(routes!(gpus::clear_gpu))
        .routes(routes!(releases::list, releases::create))
        .routes(routes!(releases::diff))
        .routes(routes!(releases::prune))
        .routes(routes!(releases::promote))
        .routes(routes!(releases::roll_back))
        .routes(routes!(groups::rename))
        .routes(routes!(rollouts::list, rollouts::start))
        .routes(routes!(rollouts::show))
        .routes(routes!(rollouts::abort))
        .routes(routes!(rollouts::start_rollback))
        .routes(routes!(jobs::list))
        .routes(routes!(jobs::show))
        .routes(routes!(jobs::cancel))
        .routes(routes!(jobs::members))
        .routes(routes!(jobs::pardon))
        .routes(routes!(queue::list))
        .routes(routes!(queue::cancel))
        .routes(routes!(queue::show_usage))
        .routes(routes!(volumes::list))
        .routes(routes!(volumes::show))
        .routes(routes!(volumes::in_use))
        .routes(routes!(secrets::list))
        .routes(routes!(secrets::set))
        .routes(routes!(secrets::remove))
        .routes(routes!(tokens::list, tokens::create))
        .routes(routes!(tokens::revoke))
        .routes(routes!(access::audit))
        .routes(routes!(events::stream))
        .routes(routes!(metrics::scrape))
        .split_for_parts()
}

/// The head's version, and how its configuration stands.
#[utoipa::path(get, path = paths::STATUS, responses((status = OK, body = Status)))]
async fn status(
    State(config): State<Arc<LiveConfig>>,
    State(certificate): State<Arc<ApiCertificate>>,
    State(accounts): State<Arc<UserAccounts>>,
    State(faults): State<Arc<HeadFaults>>,
    Extension(caller): Extension<access::ApiCaller>,
) -> Json<Status> {
    let warnings = config.get().findings.warnings.clone().into_iter().chain(accounts.faults());
    Json(Status {
        version: env!("CARGO_PKG_VERSION").into(),
        config_fault: config.fault(),
        faults: faults.messages(),
        warnings: warnings.chain(certificate.fault()).collect(),
        admin: caller.is_admin(),
    })
}

/// The certificate that the head presents for the API and the dashboard.
#[utoipa::path(get, path = paths::CERTIFICATE, responses((status = OK, body = Certificate)))]
async fn show_certificate(
    State(certificate): State<Arc<ApiCertificate>>,
) -> Result<Json<Certificate>, HttpError> {
    let needs_none = "the API listens on loopback alone, and needs no certificate; see api.listen";
    let why_none =
        || HttpError(StatusCode::NOT_FOUND, certificate.fault().unwrap_or(needs_none.into()));
    Ok(Json(certificate.current().ok_or_else(why_none)?.describe()))
}

/// This document.
#[utoipa::path(get, path = paths::OPENAPI, responses((status = OK, body = Object)))]
async fn description() -> Result<impl IntoResponse, HttpError> {
    let mut document = described_routes().1;
    document.info = Info::new("Rigboot", env!("CARGO_PKG_VERSION"));
    document.security = Some(vec![SecurityRequirement::new("token", [""; 0])]);
    let components = document.components.get_or_insert_default();
    components
        .add_security_scheme("token", SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)));
    components.schemas.insert(Refusal::name().into(), Refusal::schema());
    let body = ContentBuilder::new().schema(Some(Ref::from_schema_name(Refusal::name()))).build();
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
