//! `/node/v1`: registration, reports and the agents' links, over TLS.

mod events;
mod history;
mod link;
mod links;
mod registration;
mod roster;
mod snapshot;
mod stall;

use std::sync::Arc;

use axum::extract::{FromRequestParts, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::routing::{get, post};
use axum::{Json, Router};
pub use history::History;
pub use links::Links;
use rigboot_formats::Hash;
use rigboot_formats::wire::{self, Report, ReportReply, Stage};
pub use roster::{Roster, Standing};
pub use stall::{Milestone, likely_cause};

use crate::Head;
use crate::http::{Failure, bearer_token};
use crate::store::boots::{self, Boot};
use crate::store::nodes;
use crate::validator::hardware::gpus_among;

pub fn routes(head: Arc<Head>) -> Router {
    Router::new()
        .route(wire::REGISTER_PATH, post(registration::register))
        .route(wire::REPORT_PATH, post(report))
        .route(wire::SETTINGS_PATH, get(snapshot::settings))
        .route(wire::LINK_PATH, get(link::open))
        .route(rigboot_spool::cluster::GPUS_PATH, get(usable_gpus))
        .merge(crate::jobs::routes())
        .with_state(head)
}

/// The boot whose token the request shows. No route takes a node's word for who it is.
struct Caller(Boot);

impl FromRequestParts<Arc<Head>> for Caller {
    type Rejection = Failure;

    async fn from_request_parts(request: &mut Parts, head: &Arc<Head>) -> Result<Self, Failure> {
        let refusal = || {
            Failure(
                StatusCode::UNAUTHORIZED,
                "this token is not that of any node's last boot".into(),
            )
        };
        let token = bearer_token(&request.headers).ok_or_else(refusal)?;
        let boot = head
            .store
            .run(move |database| boots::by_token_hash(database, Hash::of(&token.0)))
            .await?;
        boot.map(Self).ok_or_else(refusal)
    }
}

async fn report(
    State(head): State<Arc<Head>>,
    Caller(boot): Caller,
    Json(report): Json<Report>,
) -> Result<Json<ReportReply>, Failure> {
    Ok(Json(head.answer_report(&boot, report, Stage::Ready).await?))
}

async fn usable_gpus(
    State(head): State<Arc<Head>>,
    Caller(boot): Caller,
) -> Result<Json<Vec<String>>, Failure> {
    let ready = boot.inventory.filter(|_| boot.stage >= Some(Stage::Ready));
    let inventory =
        ready.ok_or_else(|| Failure(StatusCode::CONFLICT, "this node is not ready".into()))?;
    let disabled =
        head.store.run(move |database| nodes::hardware(database, boot.mac)).await?.disabled;
    let addresses = gpus_among(&inventory.pci).map(|gpu| gpu.address.clone());
    Ok(Json(addresses.filter(|address| !disabled.contains(address)).collect()))
}
